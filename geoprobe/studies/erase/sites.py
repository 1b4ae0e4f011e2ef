"""The token positions at which an erasure compares a pair's sentences: the cue and the last."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from geoprobe.core.errors import without_notices
from geoprobe.core.patch import Edit, Patch
from geoprobe.core.place import Place
from geoprobe.data.tasks.task import Task
from geoprobe.models.model import Model
from geoprobe.models.readouts.packed import LayerwisePass, PackedSequences
from geoprobe.studies.common.pairs.contexts import build_paired_contexts
from geoprobe.studies.common.pairs.selection import swap_base_and_source


def append_swapped_pairs(task: Task) -> Task:
    """Returns `task` with its pairs twice: as given, and then with base and source swapped."""
    return dataclasses.replace(task, pairs=task.pairs + swap_base_and_source(task).pairs)


class PairSites:
    """The tokens at which the two sentences of each pair are compared.

    These are the last token, and the end of each region in which the sentences differ. Each pair
    has a row for each such site, and again with its sentences exchanged.

    Attributes:
        pair_indices: (rows,): each row's pair, as an index into `append_swapped_pairs(task).pairs`.
        contexts: (rows, 2): the base's context and the source's.
        positions: (rows, 2): the site's token in each.
        is_cue: (rows,): whether the site is its pair's first, which may be the last token too.
        is_last: (rows,): whether the site is the last token.
    """

    def __init__(self, model: Model, task: Task, places: Sequence[Place] = ()) -> None:
        task = append_swapped_pairs(task)
        with without_notices():  # scoring the task gives the same notices
            self.paired = paired = build_paired_contexts(model, task, {}, places)
        contexts = np.column_stack([paired.pairs.bases, paired.pairs.sources])
        rows = []
        for index, (pair, pair_contexts) in enumerate(zip(task.pairs, contexts, strict=True)):
            differs = np.not_equal(*(np.array(s.spans, object) for s in pair.sentences))
            ends = paired.positions[pair_contexts].T[differs]
            last = tuple(paired.remainder.last[pair_contexts])
            cues = sorted({tuple(end) for end in ends if min(end) >= 0} - {last})
            rows += [(index, *positions, positions == last) for positions in (*cues, last)]
        table = np.array(rows, int)
        self.pair_indices = table[:, 0]
        self.positions = table[:, 1:3]
        self.is_last = table[:, 3] == 1
        self.contexts = contexts[self.pair_indices]
        self.is_cue = np.diff(self.pair_indices, prepend=-1) > 0

    def gather_activations(self, place: Place, side: int = 0) -> jax.Array:
        """(rows, d): the baseline's activations in each row's base, or with `side` 1 its source."""
        contexts, positions = self.contexts[:, side], self.positions[:, side]
        return self.paired.remainder.gather_states(place, contexts, positions)

    def compute_deltas(self, place: Place) -> jax.Array:
        """(rows, d): the baseline's activations in the source, less those in the base."""
        return self.gather_activations(place, 1) - self.gather_activations(place)

    def compute_gradients(self, places: Sequence[Place]) -> dict[Place, jax.Array]:
        """(rows, d) at each place: the gradient of the log odds of the source's answer."""
        remainder, pairs = self.paired.remainder, self.paired.pairs
        zero_shift = Edit(shift=np.zeros((1, remainder.width), np.float32))
        patches = [
            Patch(place, self.pair_indices, self.positions[:, 0], zero_shift) for place in places
        ]
        gradients = remainder.gradients(pairs.bases, patches, pairs.odds)
        return {place: edit.shift for place, edit in zip(places, gradients, strict=True)}

    def pack(self, contexts: np.ndarray, positions: np.ndarray) -> PackedSequences:
        """Packs `contexts`, to read each at its entry of `positions`."""
        remainder = self.paired.remainder
        sequences = [remainder.sequences[context] for context in contexts.flat]
        return PackedSequences(remainder.network, sequences, positions.reshape(-1, 1).tolist())

    @functools.cached_property
    def _packed_rows(self) -> PackedSequences:
        return self.pack(self.contexts, self.positions)

    def create_layerwise_pass(self) -> LayerwisePass:
        """Returns a pass that reads each row's site, in the base and then in the source."""
        return LayerwisePass(self.paired.remainder.network, self._packed_rows)
