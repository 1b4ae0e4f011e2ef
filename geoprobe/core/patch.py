"""An intervention as data. Swapping, erasing, setting and adding are all one formula."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from geoprobe.core.arrays import matmul
from geoprobe.core.place import Place
from geoprobe.core.rows import Rows
from geoprobe.core.subspace import Subspace, project


class Edit(NamedTuple):
    """Turns each token's activation h into `h + mask · P(values − h) + shift`.

    One row may stand for all tokens. The gradient with respect to `mask` is each unit's
    attribution. The gradient with respect to `shift` equals the activation's gradient.

    Attributes:
        values: (tokens, width), or None to swap nothing. A subspace's center here erases it.
        mask: (tokens, units), where the units, such as heads, split the width evenly; None for 1.
        subspace: P projects on it; None swaps the whole activation.
        shift: (tokens, width), or None.
    """

    values: Any = None
    mask: Any = None
    subspace: Subspace | None = None
    shift: Any = None

    def __call__(self, activations: Any, product: Callable[[Any, Any], Any] = matmul) -> Any:
        """Edits activations (tokens, width). For NumPy or torch, pass its matmul as `product`."""
        edited = activations
        if self.values is not None:
            change = self.values - activations
            if self.subspace is not None:
                change = project(self.subspace, change, product)
            if self.mask is not None:
                by_unit = change.reshape(len(change), self.mask.shape[1], -1)
                change = (by_unit * self.mask[:, :, None]).reshape(change.shape)
            edited = activations + change
        return edited if self.shift is None else edited + self.shift

    def only(self, acts: Any) -> "Edit":
        """Restricts the edit to the tokens at which the boolean array `acts` (tokens,) is true.

        The other tokens keep their rows, with a mask and a shift of 0.
        """
        weights = acts[:, None].astype(np.float32)
        mask = weights if self.mask is None else weights * self.mask
        shift = None if self.shift is None else weights * self.shift
        return self._replace(mask=None if self.values is None else mask, shift=shift)

    def take(self, rows: Any) -> "Edit":
        """The edit for the tokens `rows` alone. An array with one row for all tokens is kept."""
        values, mask, shift = (
            part if part is None or len(part) == 1 else part[rows]
            for part in (self.values, self.mask, self.shift)
        )
        return Edit(values, mask, self.subspace, shift)


def erasing(subspace: Subspace) -> Edit:
    """The edit that sets every token's coordinates in the subspace to 0."""
    return Edit(subspace.center[None], subspace=subspace)


class Patch(NamedTuple):
    """An edit at one place, of k tokens in some runs of the model.

    Attributes:
        runs: (k,): the run that each token is in.
        positions: (k,): its position there; a token with a negative position is skipped.
        edit: Its arrays have k rows, or one row for all tokens. Its `values` and `shift` may be
            `Rows`, such as those of a recording, which are then gathered batch by batch.
    """

    place: Place
    runs: np.ndarray
    positions: np.ndarray
    edit: Edit


def one_token_each(place: Place, positions: np.ndarray, edit: Edit) -> Patch:
    """The patch that edits one token in each run of the model: `positions[i]` in run i."""
    return Patch(place, np.arange(len(positions)), positions, edit)


def merge_patches(patches: Sequence[Patch]) -> list[Patch]:
    """Merges the whole-state swaps of each place and table of `Rows`, so that one shape compiles.

    Other patches are kept as they are. No token may be in two patches of a place.
    """
    merged, groups = [], collections.defaultdict(list)
    for patch in patches:
        values, mask, subspace, shift = patch.edit
        if subspace is not None or shift is not None or not isinstance(values, Rows):
            merged.append(patch)
        else:
            unit_count = 1 if mask is None else mask.shape[1]
            groups[patch.place, unit_count, id(values.table)].append(patch)
    for (place, unit_count, _), group in groups.items():
        columns = []
        for _, runs, positions, (values, mask, _, _) in group:
            mask = np.broadcast_to(np.float32(1) if mask is None else mask, (len(runs), unit_count))
            columns.append((runs, positions, np.broadcast_to(values.indices, len(runs)), mask))
        runs, positions, indices, mask = map(np.concatenate, zip(*columns, strict=True))
        merged.append(Patch(place, runs, positions, Edit(Rows(values.table, indices), mask)))
    return merged
