"""Patches heads and MLPs with their outputs from the source, and estimates all such effects."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core import devices
from geoprobe.core.arrays import matmul
from geoprobe.core.patch import Edit, Patch, merge_patches
from geoprobe.core.place import EMBEDDING, Place
from geoprobe.data.tasks.task import Task
from geoprobe.models.model import Model
from geoprobe.models.readouts.runner import open_network
from geoprobe.scores.interchange import margins, needing_groups
from geoprobe.scores.intervals import Estimate, mean
from geoprobe.storage.cache import Arrays, Stage
from geoprobe.storage.tensors import digest
from geoprobe.studies.circuit.result import Component
from geoprobe.studies.common.pairs.alignment import (
    AlignedTokens,
    create_source_patch,
    find_differing_tokens,
)
from geoprobe.studies.common.pairs.contexts import build_paired_contexts

_PAIRS_PER_BATCH = 64  # on a CPU; a batch's gradients at all components are in memory together
_RUNS_PER_CALL = 4096  # bounds the table of outputs

type PatchBuilder = Callable[[np.ndarray], list[Patch]]
"""An intervention: maps sorted pair indices to its patches, with one run for each pair."""


@functools.partial(jax.jit, static_argnames="unit_count", donate_argnames="totals")
def _add_attributions(
    totals: jax.Array, column: int, masks: jax.Array, arrays: list[jax.Array], unit_count: int
) -> jax.Array:
    """Adds each unit's gradient · (source − base) to `totals`, from the index `column` on.

    `arrays` are the gradients, the sources' states and the bases', each (tokens, width). Row i of
    `totals` gets the sum over the tokens in `masks[i]`.
    """
    gradients, sources, bases = arrays
    by_unit = (gradients * (sources - bases)).reshape(len(gradients), unit_count, -1).sum(2)
    return devices.gather(totals.at[:, column + jnp.arange(unit_count)].add(matmul(masks, by_unit)))


class Patcher:
    """Patches a model's components on the pairs of one split, and caches the effects.

    Attributes:
        components: Each layer's heads, and then its MLP.
        places: The components' outputs, in the same order.
        tokens: All tokens at which a base's activations can differ from its source's.
    """

    def __init__(
        self, model: Model, task: Task, extra_places: Sequence[Place] = (), cache: bool = False
    ) -> None:
        self.network = open_network(model)
        self.components = [
            Component(layer, head)
            for layer, shape in enumerate(self.network.shapes)
            for head in (*range(shape.heads), None)
        ]
        self._columns: dict[Place, list[int]] = {}
        for index, component in enumerate(self.components):
            self._columns.setdefault(component.place, []).append(index)
        self.places = list(self._columns)
        self.contexts = build_paired_contexts(
            model, task, {}, [EMBEDDING, *self.places, *extra_places]
        )
        self.pairs, self.forward = self.contexts.pairs, self.contexts.remainder
        self.pair_count = len(self.pairs.bases)
        self.tokens = find_differing_tokens(self.contexts)
        identity = [model.fingerprint, model.dtype, self.contexts.identity]
        self.stage = Stage("circuits", identity, cache)

    def compute_region_masks(self) -> np.ndarray:
        """Returns (regions, tokens): whether each of `tokens` is in that region of its base."""
        bases = self.pairs.bases[self.tokens.pairs]
        starts, ends = self.contexts.starts[bases].T, self.contexts.positions[bases].T
        return (starts <= self.tokens.in_base) & (self.tokens.in_base <= ends)

    def split_batches(self) -> list[np.ndarray]:
        """Returns the pair indices in batches that fit in memory."""
        token_count = int(self.forward.last.max()) + 1
        pair_bytes = 16 * token_count * self.network.layers * self.network.width
        size = devices.batch(_PAIRS_PER_BATCH, pair_bytes, 1024)
        return np.split(np.arange(self.pair_count), range(size, self.pair_count, size))

    def average(self, values: np.ndarray, estimator: Any = mean, mask: Any = True) -> Estimate:
        """Averages `values` over the pairs in `mask`; with too few groups there is no interval."""
        return needing_groups(self.contexts.average(values, estimator, mask))

    @functools.cached_property
    def unpatched(self) -> Arrays:
        """Without patches, each pair's `margins` for the source's answer, and `final` states."""

        def compute() -> Arrays:
            words, final = self.forward.unchanged
            return {"margins": margins(words[self.pairs.bases], self.pairs), "final": final}

        return self.stage("unpatched", compute)

    def patch_components(
        self, is_patched: Any, tokens: AlignedTokens | None = None
    ) -> PatchBuilder:
        """Returns the intervention that patches components at `tokens`, by default at all.

        `is_patched` is a mask that broadcasts to (pairs, components).
        """
        is_patched = np.broadcast_to(is_patched, (self.pair_count, len(self.components)))
        masks = {
            place: is_patched[:, columns].astype(np.float32)
            for place, columns in self._columns.items()
            if is_patched[:, columns].any()
        }
        return lambda rows: [
            create_source_patch(
                self.contexts, rows, tokens or self.tokens, place, Edit(mask=mask[rows])
            )
            for place, mask in masks.items()
        ]

    def patch_component(
        self, component: Component, tokens: AlignedTokens | None = None
    ) -> PatchBuilder:
        """Returns the intervention that patches only `component`."""
        return self.patch_components([each == component for each in self.components], tokens)

    def _compute_margins(self, builders: Sequence[PatchBuilder]) -> Arrays:
        result = np.empty((len(builders), self.pair_count), np.float32)
        all_rows = np.arange(self.pair_count)
        for rows in np.array_split(all_rows, -(-self.pair_count // _RUNS_PER_CALL)):
            builder_count = _RUNS_PER_CALL // len(rows)
            for start in range(0, len(builders), builder_count):
                batch = builders[start : start + builder_count]
                patches = [
                    patch._replace(runs=patch.runs + index * len(rows))
                    for index, build_patches in enumerate(batch)
                    for patch in build_patches(rows)
                ]
                pairs = self.pairs.take(np.tile(rows, len(batch)))
                words = self.forward.run_on_device(pairs.bases, merge_patches(patches)).words
                batch_margins = margins(words, pairs)
                result[start : start + len(batch), rows] = batch_margins.reshape(len(batch), -1)
        return {"margins": result}

    def compute_effects(self, cache_key: Any, builders: Sequence[PatchBuilder]) -> np.ndarray:
        """Returns (builders, pairs): each intervention's change in log odds.

        They run together from the lowest layer that any patches, so they should start in one layer.
        """
        patched = self.stage(cache_key, lambda: self._compute_margins(builders))
        return patched["margins"] - self.unpatched["margins"][None]

    @functools.cached_property
    def full_effect(self) -> Estimate:
        """The mean change in log odds when all components and the embedding are patched."""

        def build_patches(rows: np.ndarray) -> list[Patch]:
            embedding = create_source_patch(self.contexts, rows, self.tokens, EMBEDDING)
            return [embedding, *self.patch_components(True)(rows)]

        return self.average(self.compute_effects("full", [build_patches])[0])

    def measure_set(self, is_patched: np.ndarray) -> Estimate:
        """Returns the mean change in log odds for the mask `is_patched` (pairs, components)."""
        if not is_patched.any():
            return self.average(np.zeros(self.pair_count))
        cache_key = ["set", digest({"": is_patched})]
        return self.average(self.compute_effects(cache_key, [self.patch_components(is_patched)])[0])

    def compute_single_effects(
        self, components: Sequence[Component]
    ) -> Iterator[tuple[Component, np.ndarray]]:
        """Yields each component, with (pairs,) the change in log odds when it alone is patched."""
        ordered = sorted(components, key=lambda component: component.place)
        for _, group in itertools.groupby(ordered, lambda component: component.layer):
            batch = list(group)
            builders = list(map(self.patch_component, batch))
            yield from zip(batch, self.compute_effects(["single", batch], builders), strict=True)

    def _accumulate_attributions(
        self, totals: jax.Array, rows: np.ndarray, fractions: np.ndarray
    ) -> jax.Array:
        """Adds the attributions of the pairs `rows` to `totals`, interpolated by `fractions`."""
        runs, in_base, in_source = self.tokens.among(rows)
        pairs, capacity = self.pairs.take(rows), devices.round_up_rows(len(runs))
        padding = 0, capacity - len(runs)
        padded_tokens = np.pad(runs, padding), np.pad(in_base, padding, constant_values=-1)
        interpolation = Edit(mask=fractions[:, None])
        embedding = create_source_patch(self.contexts, rows, self.tokens, EMBEDDING, interpolation)
        patches = [embedding]
        for place in self.places:
            zero_shift = np.zeros((1, self.forward.recording[place].shape[1]), np.float32)
            patches.append(Patch(place, *padded_tokens, Edit(shift=zero_shift)))
        region_masks = self.compute_region_masks()[:, np.isin(self.tokens.pairs, rows)]
        masks = np.pad(np.array([np.ones(len(runs)), *region_masks], "f4"), ((0, 0), padding))
        gradients = self.forward.gradients(pairs.bases, patches, pairs.odds)[1:]
        for (place, columns), gradient in zip(self._columns.items(), gradients, strict=True):
            states = [
                self.forward.locate_states(place, contexts[runs], positions).pad(capacity).gather()
                for contexts, positions in ((pairs.sources, in_source), (pairs.bases, in_base))
            ]
            arrays = [gradient.shift, *states]
            totals = _add_attributions(totals, columns[0], masks, arrays, len(columns))
        return totals

    def estimate_effects(self, seed: int) -> np.ndarray:
        """Returns (1 + regions, components): the mean gradient · delta, from one backward pass.

        The first row sums over all tokens, and each other over one region's. The gradients are
        taken at a random point between each base and its source, since attention that is
        saturated at the base would hide the heads that control it.
        """
        ranks = np.random.default_rng(seed).permutation(self.pair_count)
        fractions = ((ranks + 0.5) / self.pair_count).astype("f4")

        def compute() -> Arrays:
            shape = 1 + self.contexts.positions.shape[1], len(self.components)
            totals = devices.replicate(np.zeros(shape, np.float32))
            for rows in self.split_batches():
                totals = self._accumulate_attributions(totals, rows, fractions[rows])
            return {"": devices.fetch(totals) / self.pair_count}

        return self.stage(["estimates", seed], compute)[""]
