"""Packs sequences into rows of fixed length as prefix trees, so that no work goes to padding.

A token attends to its ancestors in the tree, which are the tokens before it in its own sequence.
So a prefix that several sequences share is computed once a row.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from geoprobe.core import devices
from geoprobe.core.sequences import count_common_prefix
from geoprobe.core.words import Tokens
from geoprobe.models.flax_backend.decoder.attention import Plain, View
from geoprobe.models.network import first_rows

_SHORTEST_ROW = 64  # attention's cost a token grows with the row
_LOOKAHEAD = 24  # sequences tried for the end of a row


class Batch(NamedTuple):
    """The input of one pass through the model."""

    tokens: np.ndarray  # (rows, length)
    view: View
    reads: np.ndarray  # the slots to read, counted through all rows
    targets: np.ndarray  # their rows in the result


@dataclasses.dataclass
class _Row:
    slots: dict[tuple[int, int], int]  # (parent's slot, token) to slot, in the order of the slots
    paths: dict[int, list[int]]  # a sequence's index to its tokens' slots

    def add(self, index: int, sequence: Tokens, length: int, share_prefixes: bool) -> bool:
        """Adds sequence number `index` to the row's prefix tree, and returns True.

        If the tree would then need more than `length` slots, it adds nothing and returns False.
        """
        path = [-1 if share_prefixes else -1 - index]  # the root, which has no slot
        for shared, token in enumerate(sequence):
            key = (path[-1], token)
            if key not in self.slots and len(self.slots) + len(sequence) - shared > length:
                return False
            path.append(self.slots.setdefault(key, len(self.slots)))
        self.paths[index] = path[1:]
        return True


def power_of_two(least: int) -> int:
    """The smallest power of two from `least` up. Sizes are rounded so that few shapes compile."""
    return 1 << max(least - 1, 0).bit_length()


def choose_row_length(sequences: Sequence[Tokens]) -> int:
    """Returns a row length that fits several texts beside their common prefix."""
    return min(256, power_of_two(max(_SHORTEST_ROW, 8 * count_common_prefix(sequences))))


def _rows(
    sequences: Sequence[Tokens], order: list[int], length: int, share_prefixes: bool
) -> Iterator[_Row]:
    waiting = collections.deque(order)
    while waiting:
        row = _Row({}, {})
        skipped = list[int]()
        while waiting and len(skipped) < _LOOKAHEAD:
            index = waiting.popleft()
            if not row.add(index, sequences[index], length, share_prefixes):
                skipped.append(index)
        waiting.extendleft(reversed(skipped))
        yield row


def _batch(
    rows: list[_Row], count: int, length: int, reads: Sequence[Sequence[int]], starts: np.ndarray
) -> Batch:
    tokens = np.zeros((count, length), np.int32)
    mask = np.tile(np.eye(length, dtype=bool), (count, 1, 1))
    slots, targets = [], list[int]()
    for number, row in enumerate(rows):
        for (parent, token), slot in row.slots.items():
            tokens[number, slot] = token
            if parent >= 0:
                mask[number, slot] |= mask[number, parent]
        for index, path in row.paths.items():
            slots += [number * length + path[position] for position in reads[index]]
            targets += range(starts[index], starts[index + 1])
    positions = mask.sum(-1, dtype=np.int32) - 1
    # Short rows never count as plain, or the same batches would compile in two ways.
    is_plain = length > _SHORTEST_ROW and all(len(row.paths) == 1 for row in rows)
    view = View(positions, mask, positions, plain=Plain.ROWS if is_plain else None)
    return Batch(tokens, view, np.array(slots, np.int32), np.array(targets, int))


def pack(
    sequences: Sequence[Tokens],
    reads: Sequence[Sequence[int]],
    batch_tokens: int,
    batch_size: int | None,
    shortest_row: int = _SHORTEST_ROW,
    *,
    share_prefixes: bool = True,
    pad_batches: bool = False,
) -> Iterator[Batch]:
    """Packs sequences into batches of about `batch_tokens` slots, sharing common prefixes.

    `reads[i]` are the positions of sequence i whose states are wanted. A batch has at most
    `batch_size` sequences, if that is given. A longer `shortest_row` lets more sequences share a
    long prefix, such as a system prompt. Without `share_prefixes`, each token has its own slot, as
    gradients by sequence need. With `pad_batches`, a batch's shape depends only on its row length.
    """

    def row_length(index: int) -> int:
        return max(shortest_row, power_of_two(len(sequences[index])))

    starts = first_rows(reads)
    order = sorted(range(len(sequences)), key=lambda i: (row_length(i), tuple(sequences[i])))
    for length, group in itertools.groupby(order, row_length):
        members = list(group)
        count = 0
        size = batch_size or len(members)
        for begin in range(0, len(members), size):
            rows = _rows(sequences, members[begin : begin + size], length, share_prefixes)
            most = devices.round_to_devices(max(1, batch_tokens // length))
            while taken := list(itertools.islice(rows, most)):
                # The last batch keeps the shape of those before it.
                count = max(count, min(most, devices.round_to_devices(power_of_two(len(taken)))))
                used = power_of_two(max(_SHORTEST_ROW, *(len(row.slots) for row in taken)))
                shape = (most, length) if pad_batches else (count, used)
                yield _batch(taken, *shape, reads, starts)
