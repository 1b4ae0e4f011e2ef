"""Which tokens of each forward pass an edit of a user's model acts on."""

from typing import Any

import numpy as np
import torch

from geoprobe.core.checks import to_numpy
from geoprobe.core.errors import InputError, notify
from geoprobe.models.torch_backend.passes import PassTokens


class AfterOpening:
    """Chooses every token but the first `unedited` ones of each text."""

    def __init__(self, unedited: int) -> None:
        self._unedited = unedited
        self._met: Any = False

    def among(self, tokens: PassTokens) -> Any:
        """A mask (rows, new tokens) that is true at the pass's tokens to edit."""
        chosen = tokens.indices >= self._unedited
        self._met = chosen.any() | self._met
        return chosen

    def report(self) -> None:
        """Gives a notice if no token was ever chosen."""
        if not self._met:
            notify(
                "No token came after the opening, which is left alone, so nothing was changed; "
                "to edit the opening too, pass positions."
            )


class _Indices:
    """Chooses tokens by index in every row, without padding. Negative ones count from the end."""

    def __init__(self, indices: np.ndarray) -> None:
        self._indices = torch.tensor(indices.astype(int))
        self._met = torch.zeros(len(indices), dtype=torch.bool)
        self._may_be_mask = sorted(indices) == [0, 1]
        self._longest = 0
        self.count_from_start = bool((indices >= 0).any())

    def among(self, tokens: PassTokens) -> Any:
        """A mask (rows, new tokens) that is true at the pass's tokens to edit."""
        device = tokens.indices.device
        self._indices, self._met = self._indices.to(device), self._met.to(device)
        self._longest = max(self._longest, tokens.end)
        from_start, from_end = tokens.indices[..., None], tokens.from_end()[..., None]
        hits = ((from_start == self._indices) | (from_end == self._indices)) & (from_start >= 0)
        self._met = self._met | hits.flatten(0, 1).any(0)
        return hits.any(2)

    def report(self) -> None:
        if unmet := self._indices[~self._met].tolist():
            notify(f"No token stood at the positions {unmet}, so nothing was changed there.")
        elif self._may_be_mask and self._longest == 2:
            notify("positions was read as the indices 0 and 1; for a mask, pass False and True.")


class _Mask:
    """Chooses tokens by flags: a row for each row of the input, or one row for all.

    Tokens past the flags are not chosen.
    """

    count_from_start = True

    def __init__(self, flags: np.ndarray) -> None:
        self._flags = torch.tensor(np.atleast_2d(flags).astype(bool))
        self._met: Any = False
        # Numbers may have been meant as indices, so they must fit the first input exactly.
        self._must_fit = flags.dtype != bool

    def among(self, tokens: PassTokens) -> Any:
        """A mask (rows, new tokens) that is true at the pass's tokens to edit."""
        rows, new = tokens.indices.shape
        flags = self._flags.to(tokens.indices.device)
        length = tokens.prompt_end
        if self._must_fit and flags.shape[1] != length:
            raise InputError(
                f"positions is a mask of 0s and 1s for {flags.shape[1]} tokens, and the input has "
                f"{length}; pass a mask of its shape, or each index once."
            )
        self._must_fit = False
        if rows % len(flags):
            raise InputError(f"positions has {len(flags)} rows, and the batch has {rows}.")
        if flags[:, length:].any():
            raise InputError(f"positions reaches past the input's {length} tokens.")
        chosen = torch.nn.functional.pad(flags, (0, tokens.end - flags.shape[1]))[:, -new:]
        self._met = chosen.any() | self._met
        return chosen.repeat_interleave(rows // len(flags), 0)  # as beam search does

    def report(self) -> None:
        if not self._met:
            notify("No token stood at the given positions, so nothing was changed.")


def indices_or_mask(positions: Any) -> _Indices | _Mask:
    """Reads a user's `positions` as token indices or as a mask.

    A list of whole numbers is indices, unless it has only 0s and 1s and repeats one of them.
    """
    given = np.atleast_1d(to_numpy(positions, "positions"))
    if given.size and given.ndim <= 2 and given.dtype.kind in "biuf":
        flags = np.isin(given, (0, 1)).all()
        listed = given.ndim == 1 and given.dtype.kind in "iu"
        if listed and not (flags and len(np.unique(given)) < len(given)):
            return _Indices(given)
        if flags:
            return _Mask(given)
    raise InputError(
        "positions must be token indices, or a mask of the shape of input_ids that holds False "
        "and True, or 0 and 1."
    )
