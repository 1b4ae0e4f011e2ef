"""Swaps a base's states for its source's: at one token or more, in one layer or several."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from geoprobe.core.patch import Edit, Patch, merge_patches
from geoprobe.core.place import Place
from geoprobe.core.subspace import Subspace
from geoprobe.models.readouts.remainder import DeviceOutputs
from geoprobe.scores.interchange import margins, needing_groups
from geoprobe.scores.intervals import Estimate, mean
from geoprobe.studies.common.pairs.alignment import (
    align_tokens,
    count_region_tokens,
    create_source_patch,
)
from geoprobe.studies.common.pairs.contexts import PairedContexts

SubspaceLookup = Callable[[int, int], Subspace]
"""Returns the subspace to swap in a layer and one of the task's regions."""
PairMask = np.ndarray | Literal[True]
"""A mask over pairs; True selects all."""


@dataclasses.dataclass(frozen=True)
class SwapExtent:
    """Which regions, tokens and layers are swapped together in one cell of a trace.

    Attributes:
        members: For each of a trace's regions, the regions of the task that it joins. The task's
            single regions come first.
        all_tokens: Whether all of a region's tokens are swapped, or its last.
        window: In how many layers, from the cell's own up, as far as the model's `depth` allows.
    """

    members: tuple[tuple[int, ...], ...]
    depth: int
    all_tokens: bool = False
    window: int = 1

    def list_layers(self, first: int) -> range:
        """Returns the layers that are swapped for a cell in layer `first`."""
        return range(first, min(first + self.window, self.depth))

    def is_one_state(self, region: int) -> bool:
        """Returns whether a cell in `region` swaps a single state."""
        return len(self.members[region]) == self.window == 1 and not self.all_tokens


class SwapRequest(NamedTuple):
    """A swap to run in all pairs: its region, and its subspaces (None for whole states)."""

    region: int
    subspaces: SubspaceLookup | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Swaps:
    """Runs swaps in the pairs of one split."""

    contexts: PairedContexts
    extent: SwapExtent

    @functools.cached_property
    def _token_counts(self) -> np.ndarray:
        """(pairs, the task's regions): how many tokens are swapped."""
        base, source = count_region_tokens(self.contexts)
        if self.extent.all_tokens:
            return base * (base == source)
        return np.minimum(base, source).clip(0, 1)

    def take(self, rows: np.ndarray) -> "Swaps":
        """Returns the swaps of only the pairs in `rows`."""
        return Swaps(self.contexts.take(rows), self.extent)

    def get_swappable_mask(self, region: int) -> np.ndarray:
        """Returns a mask of the pairs that can be swapped in `region`."""
        return self._token_counts[:, self.extent.members[region]].min(1) > 0

    def _build_patches(self, first_layer: int, request: SwapRequest) -> list[Patch]:
        contexts, rows = self.contexts, np.arange(len(self._token_counts))
        counts = self._token_counts * self.get_swappable_mask(request.region)[:, None]
        patches = []
        for member in self.extent.members[request.region]:
            tokens = align_tokens(contexts, [member], counts)
            for layer in self.extent.list_layers(first_layer):
                subspace = request.subspaces(layer, member) if request.subspaces else None
                if subspace is None or subspace.rank:
                    edit = Edit(subspace=subspace)
                    patches.append(create_source_patch(contexts, rows, tokens, Place(layer), edit))
        return patches

    def run(self, layer: int, requests: Sequence[SwapRequest]) -> list[DeviceOutputs]:
        """Runs each request in all pairs. A pair that cannot be swapped has unchanged outputs."""
        bases = np.tile(self.contexts.pairs.bases, len(requests))
        runs = np.arange(len(bases)).reshape(len(requests), -1)
        patches = [
            patch._replace(runs=indices[patch.runs])
            for indices, request in zip(runs, requests, strict=True)
            for patch in self._build_patches(layer, request)
        ]
        outputs = self.contexts.remainder.run_on_device(bases, merge_patches(patches))
        return list(map(outputs.take, runs))

    def compute_margins(self, outputs: DeviceOutputs) -> np.ndarray:
        """Returns each pair's log odds for the source's answer."""
        return margins(outputs.words, self.contexts.pairs)

    @functools.cached_property
    def baseline_margins(self) -> np.ndarray:
        """Each pair's log odds for the source's answer, with no swap."""
        pairs = self.contexts.pairs
        return margins(self.contexts.remainder.baseline.words[pairs.bases], pairs)

    def measure_margins(self, layer: int, requests: Sequence[SwapRequest]) -> np.ndarray:
        """Returns (requests, pairs): the log odds for the source's answer after each swap."""
        return np.stack(list(map(self.compute_margins, self.run(layer, requests))))

    def measure_effects(self, layer: int, requests: Sequence[SwapRequest]) -> np.ndarray:
        """Returns (requests, pairs): how far each swap moves the log odds."""
        return self.measure_margins(layer, requests) - self.baseline_margins

    def average(
        self,
        values: np.ndarray,
        region: int,
        estimator: Callable[..., Estimate] = mean,
        mask: PairMask = True,
    ) -> Estimate:
        """Averages per-pair `values` over the pairs in `mask` that can be swapped in `region`."""
        rows = self.get_swappable_mask(region) & mask
        return needing_groups(self.contexts.average(values, estimator, rows))
