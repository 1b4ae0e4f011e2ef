"""Runs a circuit: estimates all heads and MLPs, and measures the largest, alone and in sets."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from geoprobe.core.errors import InputError, notify
from geoprobe.core.place import Place
from geoprobe.core.progress import progress
from geoprobe.core.subspace import Subspace
from geoprobe.data.tasks.task import Task
from geoprobe.models.model import Model
from geoprobe.models.readouts.runner import open_network
from geoprobe.results.pairing import Pairing
from geoprobe.results.rendering.columns import to_interval_fields
from geoprobe.scores.interchange import is_clear
from geoprobe.scores.intervals import Estimate, as_columns, proportion
from geoprobe.studies.circuit.attribution import SubspaceAttribution
from geoprobe.studies.circuit.curve import find_min_size, measure_curves
from geoprobe.studies.circuit.heads import group_tokens_by_region, measure_head
from geoprobe.studies.circuit.options import CircuitOptions
from geoprobe.studies.circuit.patching import Patcher
from geoprobe.studies.circuit.result import (
    DIRECT_PATH_ROW,
    EMBEDDING_ROW,
    TOP_COMPONENTS,
    TOP_HEADS,
    Circuit,
    CircuitPicks,
    Component,
    ComponentRow,
    RankedField,
    SubspaceSite,
)
from geoprobe.studies.circuit.selection import ComponentSelector
from geoprobe.studies.common.given_subspace import load_given_subspace
from geoprobe.studies.common.pairs.alignment import count_region_tokens
from geoprobe.studies.common.pairs.clusters import warn_of_single_clusters
from geoprobe.studies.common.pairs.regions import get_region_index
from geoprobe.studies.common.pairs.selection import get_example_pair, swap_base_and_source
from geoprobe.studies.common.text.spelling import check_spelling

_MAX_TRAINING_PAIRS = 64  # the estimates only rank the components, and converge early

type Measurements = dict[RankedField, dict[str, Estimate]]
"""The values on the test pairs, by field and by a row's name."""


def _resolve_site(subspace: Subspace, site: Any, model: Model, task: Task) -> tuple[int, int]:
    """Returns the layer and region indices of `site`, or else of the subspace's origin."""
    if site is None:
        origin = subspace.origin
        if origin is None or origin.layer is None:
            raise InputError(
                "The subspace records no layer of a model; pass --site LAYER,REGION "
                "(site=(layer, region))."
            )
        site = origin.layer, origin.region or len(task.regions) - 1
    if not subspace.rank:
        raise InputError(
            "The subspace has rank 0, so nothing writes or reads it; choose another site."
        )
    return model.check_layer(site[0]) or 0, get_region_index(site[1], task.regions)


def _create_patcher(
    model: Model, task: Task, split_name: str, extra_places: Sequence[Place], cache: bool
) -> Patcher:
    patcher = Patcher(model, task, extra_places, cache)
    if count := int(np.not_equal(*count_region_tokens(patcher.contexts)).any(1).sum()):
        notify(
            f"In {count:,} of {len(task.pairs):,} {split_name} pairs a region has another length "
            "in the source. Its tokens are matched from its end, and those left over are not "
            "patched."
        )
    return patcher


def _measure_overall(model: Model, task: Task, patcher: Patcher) -> dict[str, Estimate]:
    """Returns the accuracy and the full effect, and warns of a task that is unsuitable."""
    warn_of_single_clusters(task, model.tokenizer.decode)
    accuracy = patcher.average(patcher.unpatched["margins"] < 0, proportion)
    check_spelling(model, patcher.unpatched["final"], sorted({p.base.answer for p in task.pairs}))
    if not is_clear(full := patcher.full_effect):
        notify(
            f"Warning: giving the base all of the source's outputs moves the log odds by only "
            f"{full.value:.2f} nats, so there is no effect to share out; check the task."
        )
    return {"accuracy": accuracy, "full": full}


def _attribute_subspace(
    test: SubspaceAttribution, training: SubspaceAttribution
) -> tuple[Measurements, dict[RankedField, list[str]], SubspaceSite]:
    """Returns the shares on the test pairs, their order on the training pairs, and the site."""
    shares: Measurements = {"writes": test.measure_writers(), "reads": {}}
    order: dict[RankedField, list[str]] = {"writes": training.rank_writers()}
    effect = test.measure_swap()
    if is_clear(effect) or is_clear(-effect):
        shares["reads"], order["reads"] = test.measure_readers(effect), training.rank_readers()
    else:
        notify(f"The subspace's swap has no clear effect ({effect.value:.2f} nats), so no readers.")
    site = {"layer": test.layer, "region": test.region, "rank": test.subspace.rank}
    return shares, order, cast(SubspaceSite, site | as_columns({"log_odds": effect}))


def _build_rows(estimates: Mapping[Component, float], measured: Measurements) -> list[ComponentRow]:
    """Returns the rows of `Circuit.components`. A field that does not apply to a row is None."""
    rows = [{"component": c.name, **c._asdict(), "estimate": estimates[c]} for c in estimates]
    if "writes" in measured:
        blank = dict.fromkeys(("layer", "head", "estimate"))
        rows = [{"component": EMBEDDING_ROW} | blank, *rows, {"component": DIRECT_PATH_ROW} | blank]
    for row in rows:
        row["exact"] = row["component"] in measured["log_odds"]
        for field, values in measured.items():
            value = values.get(row["component"])
            row |= as_columns({field: value}) if value else to_interval_fields(field, [None] * 3)
    return cast(list[ComponentRow], rows)


def run_circuit(model: Model, options: CircuitOptions) -> Circuit:
    """Selects components, set sizes and regions on training pairs, and measures on test pairs."""
    network = open_network(model)
    if options.subspace is None and options.site is not None:
        raise InputError("site locates a subspace, but subspace is None; pass the subspace too.")
    subspace = load_given_subspace(options.subspace, model, None, network.width)
    train, test = options.split(model, options.task, options.test_task)
    if options.direction == "into-source":
        train, test = swap_base_and_source(train), swap_base_and_source(test)
    indices = np.random.default_rng(options.seed).permutation(len(train.pairs))
    sample = tuple(train.pairs[index] for index in sorted(indices[:_MAX_TRAINING_PAIRS]))
    train = dataclasses.replace(train, pairs=sample)
    location = _resolve_site(subspace, options.site, model, test) if subspace else None
    extra_places = [Place(location[0])] if location else []
    patcher = _create_patcher(model, test, "test", extra_places, options.cache)
    if location and not patcher.contexts.paired(location[1]).any():
        raise InputError(f"The region {test.regions[location[1]]!r} is empty in every test pair.")
    overall = _measure_overall(model, test, patcher)
    training = _create_patcher(model, train, "training", extra_places, options.cache)

    picks = CircuitPicks(on="training", order={}, sizes={}, attended=[])
    shares: Measurements = {}
    site = None
    if subspace and location:
        shares, picks["order"], site = _attribute_subspace(
            SubspaceAttribution(patcher, subspace, *location),
            SubspaceAttribution(training, subspace, *location),
        )

    selector = ComponentSelector(training, options.seed)
    largest = selector.select_largest(options.exact)
    picks["order"]["log_odds"] = [component.name for component in largest]
    patched = progress(patcher.compute_single_effects(largest), "Patching", len(largest))
    effects = {component.name: patcher.average(values) for component, values in patched}

    heads = []
    largest_heads = [component for component in largest if component.head is not None]
    for head in progress(largest_heads[: options.heads], "Heads"):
        region = selector.select_region(head, group_tokens_by_region(patcher))
        heads.append(measure_head(patcher, head, region))
        picks["attended"].append(selector.select_attended_region(head, region))

    if options.curve and is_clear(overall["full"]):
        # The first MLP can act as the token's embedding, so heads get a curve of their own.
        ranks = {
            TOP_COMPONENTS: selector.rank_components(include_mlps=True),
            TOP_HEADS: selector.rank_components(include_mlps=False),
        }
        picks["sizes"] = {kind: find_min_size(training, each) for kind, each in ranks.items()}
        curve, kept_curve = measure_curves(patcher, ranks, picks["sizes"], options.seed)
    else:
        curve, kept_curve = [], []

    texts = [[sentence.text for sentence in pair.sentences] for pair in test.pairs]
    return Circuit(
        settings=options.to_settings(
            model,
            model_layers=model.layers,
            model_heads=max(shape.heads for shape in network.shapes),
            pairs={"train": len(train.pairs), "test": len(test.pairs)},
            chat=test.templated,
        ),
        pairing=Pairing.from_estimates(
            texts, patcher.contexts.groups[patcher.pairs.bases], overall
        ),
        regions=list(test.regions),
        example=get_example_pair(test),
        overall=as_columns(overall),
        components=_build_rows(selector.estimates, {"log_odds": effects, **shares}),
        heads=heads,
        curve=curve,
        kept_curve=kept_curve,
        site=site,
        picks=picks,
    )
