"""The sites of a split task in a model, with all that is needed to fit and to swap them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from geoprobe.core.checks import as_rank
from geoprobe.core.errors import InputError, notify
from geoprobe.core.place import Place
from geoprobe.core.subspace import Subspace
from geoprobe.data.tables.cells import listed
from geoprobe.data.tasks.task import Task
from geoprobe.models.model import Model
from geoprobe.models.readouts.runner import open_network
from geoprobe.studies.common.pairs.contexts import (
    PairedContexts,
    build_paired_contexts,
    get_concept_words,
)
from geoprobe.studies.common.pairs.regions import get_region_index
from geoprobe.studies.trace.fits import INTERPOLATION_PLACE, SiteFitter
from geoprobe.studies.trace.options import TraceOptions
from geoprobe.studies.trace.result import REGION_SEPARATOR
from geoprobe.studies.trace.swaps import SwapExtent, SwapRequest, Swaps

FEW_VALUES = 8
"""With up to this many values the rank is their number minus one; with more it is chosen."""
_FOLD_COUNT = 5


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Grid:
    """The layers and regions of a trace, with their fits and swaps.

    Attributes:
        regions: The indices of the regions that are traced.
        region_names: The names of the task's regions, and then of the regions that join several.
        concept_token_mask: (V,): marks the first tokens of the concept's words.
    """

    model: Model
    options: TraceOptions
    train_task: Task
    test_task: Task
    fitter: SiteFitter
    train: Swaps
    test: Swaps
    layers: list[int]
    regions: list[int]
    region_names: list[str]
    concept_token_mask: np.ndarray

    def split_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Splits indices into all pairs, training pairs first, into indices into each split."""
        train_count = len(self.train_task.pairs)
        return rows[rows < train_count], rows[rows >= train_count] - train_count

    def measure_effects(self, rows: np.ndarray, layer: int, request: SwapRequest) -> np.ndarray:
        """Returns how far a swap moves the log odds in the sorted `rows` of all pairs."""
        effects = [
            swaps.take(indices).measure_effects(layer, [request])[0]
            for swaps, indices in zip((self.train, self.test), self.split_rows(rows), strict=True)
            if len(indices)
        ]
        return np.concatenate(effects)


def _parse_region(region: Any, names: Sequence[str]) -> tuple[int, ...]:
    """Returns the indices of one region, of a list, or of a string such as `subject+verb`."""
    members = listed(region)
    if isinstance(region, str) and region not in names:
        members = [member.strip() for member in region.split(REGION_SEPARATOR)]
    return tuple(sorted({get_region_index(member, names) for member in members or [region]}))


def _assign_folds(task: Task, contexts: PairedContexts, seed: int) -> np.ndarray:
    """Returns (pairs, 2): each sentence's fold. A subject is in one fold, in all its pairs."""
    keys = [
        [sentence.subject or str(group) for sentence in pair.sentences]
        for pair, group in zip(task.pairs, contexts.groups[contexts.pairs.bases], strict=True)
    ]
    distinct, ids = np.unique(keys, return_inverse=True)
    return np.random.default_rng(seed).permutation(len(distinct))[ids.reshape(-1, 2)] % _FOLD_COUNT


def _filter_swappable_regions(
    regions: Sequence[int], names: Sequence[str], splits: Sequence[Swaps]
) -> list[int]:
    """Returns the `regions` that some pair of each split can swap. Notices count the others."""
    cause = "is empty in the base or the source"
    if splits[0].extent.all_tokens:
        cause += ", or has not the same number of tokens in both"
    kept = [r for r in regions if all(swaps.get_swappable_mask(r).any() for swaps in splits)]
    if not kept:
        raise InputError(f"Every region that was asked for {cause}.")
    if dropped := [names[region] for region in regions if region not in kept]:
        notify(f"No site for the region {', '.join(map(repr, dropped))}: it {cause}.")
    for region in kept:
        if count := sum(int((~swaps.get_swappable_mask(region)).sum()) for swaps in splits):
            notify(f"{count:,} pairs do not count at {names[region]!r}, which {cause}.")
    return kept


def build_grid(
    model: Model, train: Task, test: Task, options: TraceOptions, given: Subspace | None = None
) -> Grid:
    """Builds the grid of sites for a split task, without running the model."""
    network = open_network(model)
    single_regions: list[tuple[int, ...]] = [(region,) for region in range(len(train.regions))]
    requested = single_regions
    if options.regions is not None:
        requested = [_parse_region(region, train.regions) for region in options.regions]
    members = tuple(dict.fromkeys([*single_regions, *requested]))
    names = [REGION_SEPARATOR.join(train.regions[region] for region in each) for each in members]
    extent = SwapExtent(members, model.layers, options.tokens == "all", options.window)
    layers = options.resolve_layers(model)
    swapped_layers = sorted({layer for first in layers for layer in extent.list_layers(first)})
    places = [INTERPOLATION_PLACE, *map(Place, swapped_layers)]
    words = get_concept_words(model, train)
    train_swaps = Swaps(build_paired_contexts(model, train, words, places), extent)
    test_words = words if options.information else {}
    test_swaps = Swaps(build_paired_contexts(model, test, test_words, places), extent)
    regions = sorted(set(map(members.index, requested)))
    regions = _filter_swappable_regions(regions, names, [train_swaps, test_swaps])
    has_fixed_rank = options.rank is not None or 0 < len(train.values) <= FEW_VALUES
    first_tokens = [word[0] for word in words | get_concept_words(model, test)]
    return Grid(
        model=model,
        options=options,
        train_task=train,
        test_task=test,
        fitter=SiteFitter(
            train=train_swaps.contexts,
            layers=swapped_layers,
            regions=sorted({member for region in regions for member in members[region]}),
            rank=as_rank(options.rank, len(train.values), network.width)
            if has_fixed_rank
            else None,
            folds=_assign_folds(train, train_swaps.contexts, options.seed),
            interpolate=not train.concept,
            options=options,
            model_identity=[model.fingerprint, model.dtype],
            given=given,
        ),
        train=train_swaps,
        test=test_swaps,
        layers=layers,
        regions=regions,
        region_names=names,
        concept_token_mask=np.isin(np.arange(len(network.output_layer[1])), first_tokens),
    )
