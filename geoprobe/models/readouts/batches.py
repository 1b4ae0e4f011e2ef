"""Packs runs into rows of fixed shape.

A run's *new* tokens are those from its first patched position on, and the branches. They attend to
each other and to the *past*: the context's earlier tokens. A row holds the new tokens of several
runs, and each token of their past once, so a long common prefix takes its room once.

The encoder's prefix trees would not do here, since they would leak a patch into other contexts.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from geoprobe.core import devices
from geoprobe.core.patch import Edit
from geoprobe.models.flax_backend.decoder.attention import View
from geoprobe.models.flax_backend.packing import power_of_two
from geoprobe.models.readouts.recording import Trees, limit_batch_tokens

_LEAST_PAST, _LEAST_READS = 32, 16
_PAST_A_TOKEN = 16  # the most slots of the past that a batch holds for each new token
_TRIED_ROWS = 8  # the latest ones, in which room for a run is looked for


class Runs(NamedTuple):
    """Some runs of the model, each on one context with some patches.

    Attributes:
        contexts: (runs,): the index of each run's context in `trees`.
        firsts: (runs,): the first position that each run must compute again.
    """

    trees: Trees
    contexts: np.ndarray
    firsts: np.ndarray

    @property
    def sizes(self) -> np.ndarray:
        """The number of new tokens, those that are computed again, in each run."""
        return self.trees.starts[self.contexts + 1] - self.trees.starts[self.contexts] - self.firsts

    def pasts(self) -> list[frozenset[int]]:
        """Each run's past: the recording's slots of its earlier tokens. Equal pasts share a set."""
        starts = self.trees.starts[self.contexts]
        spans = list(zip(starts.tolist(), (starts + self.firsts).tolist(), strict=True))
        known = {(a, b): frozenset(self.trees.slots[a:b].tolist()) for a, b in set(spans)}
        return [known[span] for span in spans]


class Shape(NamedTuple):
    """A row's room in tokens: `length` to compute, and `past` earlier ones that they attend to."""

    length: int
    past: int


@dataclasses.dataclass
class RunRow:
    """One row of a batch, while it is being filled.

    Attributes:
        runs: The indices of the runs in it.
        past: The recording's slots of the earlier tokens that those runs attend to.
        used: How many tokens those runs compute again.
    """

    runs: list[int] = dataclasses.field(default_factory=list)
    past: set[int] = dataclasses.field(default_factory=set)
    used: int = 0


class RunBatch(NamedTuple):
    """The input of one pass. Tokens are counted through all rows."""

    runs: np.ndarray  # (count,): the numbers of its runs
    zeros: np.ndarray  # (count,): the token at which each one's position 0 would stand
    view: View
    slots: np.ndarray  # (tokens,): the new tokens in the recording
    past_slots: np.ndarray  # (rows, past)
    reads: np.ndarray  # the tokens whose final state is computed, padded; it may be all tokens
    first_reads: np.ndarray  # (count,): where each run's reads start, at its context's last token

    def scatter_edit(self, edit: Edit, tokens: np.ndarray) -> Edit:
        """Returns `edit` with a row for every token of the batch; only `tokens` are changed.

        `edit.values` and `edit.shift` are `Rows` or None, and `edit.mask` is on the host.
        """
        token_count, mask = len(self.slots), None
        if edit.values is not None or edit.mask is not None:
            weights = np.ones((1, 1)) if edit.mask is None else edit.mask
            mask = np.zeros((token_count, weights.shape[1]), np.float32)
            mask[tokens] = weights
        values, shift = (
            None if rows is None else rows.scatter(tokens, token_count).gather()
            for rows in (edit.values, edit.shift)
        )
        return Edit(values, mask, edit.subspace, shift)


def choose_shape(runs: Runs) -> Shape:
    """Chooses how many new tokens a row holds for these runs, and how many earlier (past) ones.

    Both are rounded to a few sizes. The past gets about as much room as a full row needs.
    """
    sizes = runs.sizes
    pasts = set(runs.pasts())
    length = 32 if sizes.max() <= 8 else max(64, power_of_two(int(sizes.max())))
    longest = max(map(len, pasts))
    distinct = len(frozenset().union(*pasts))
    if not runs.trees.has_past:
        return Shape(length, 0)
    wanted = longest + (distinct - longest) * min(1, length / sizes.sum())
    past = _LEAST_PAST if wanted <= _LEAST_PAST else power_of_two(max(int(wanted), 128))
    return Shape(length, past)


def shape_for_steps(steps: Sequence[Runs]) -> Shape:
    """One row shape for all `steps`, each the runs of one small batch, so that they compile once.

    If no step has more than 96 new tokens, the shape is just large enough for each to fit one row.
    """
    tokens = max(int(step.sizes.sum()) for step in steps)
    if tokens > 96:
        return Shape(*np.max(list(map(choose_shape, steps)), 0).tolist())
    past = max(len(frozenset().union(*step.pasts())) for step in steps)
    return Shape(-(-tokens // 8) * 8, power_of_two(past))


def fill_rows(runs: Runs, shape: Shape) -> list[RunRow]:
    """Packs runs into rows, context by context: each takes the first recent row that has room."""
    rows: list[RunRow] = []
    open_rows: list[RunRow] = []
    sizes = runs.sizes.tolist()
    pasts = runs.pasts()
    for run in np.argsort(runs.contexts, kind="stable").tolist():
        size = sizes[run]
        past = pasts[run]
        for row in open_rows:
            if (
                row.used + size <= shape.length
                and len(past - row.past) + len(row.past) <= shape.past
            ):
                break
        else:
            row = RunRow()
            rows.append(row)
            open_rows = [recent for recent in rows[-_TRIED_ROWS:] if recent.used < shape.length]
        row.runs.append(run)
        row.past |= past
        row.used += size
    return rows


def _ranges(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Concatenates the ranges of `sizes[i]` whole numbers from `starts[i]` on."""
    return np.arange(sizes.sum()) + np.repeat(starts - (sizes.cumsum() - sizes), sizes)


def padded_size(count: int) -> int:
    """Rounds a count of states up to a power of two, at least 16, so that few shapes compile.

    The result is then rounded up to a multiple of the number of devices.
    """
    return devices.round_to_devices(max(_LEAST_READS, power_of_two(count)))


def build(
    runs: Runs, rows: Sequence[RunRow], shape: Shape, count: int, select_reads: bool = True
) -> RunBatch:
    """Builds the arrays of a batch of `count` rows: the given `rows`, and then empty ones.

    With `select_reads`, `reads` is a quarter of the tokens if that holds all that are read.
    Otherwise it is all tokens.
    """
    trees = runs.trees
    numbers = np.concatenate([row.runs for row in rows])
    contexts, firsts = runs.contexts[numbers], runs.firsts[numbers]
    sizes = Runs(trees, contexts, firsts).sizes
    used = _ranges(shape.length * np.arange(len(rows)), np.array([row.used for row in rows]))

    def laid_out(of_tokens: np.ndarray) -> np.ndarray:
        whole = np.zeros(count * shape.length, np.int32)
        whole[used] = of_tokens
        return whole.reshape(count, shape.length)

    index = laid_out(_ranges(trees.starts[contexts] + firsts, sizes))  # in the trees' list
    run, first, start = (
        laid_out(by_run.repeat(sizes))[:, :, None]
        for by_run in (numbers + 1, firsts, trees.starts[contexts])
    )
    among_new = (run == run.swapaxes(1, 2)) & (index[:, None] <= index[:, :, None])
    among_new &= index[:, :, None] <= trees.seen_until[index][:, None]

    past_slots = np.full((count, shape.past), -1, np.int32)
    for slots, row in zip(past_slots, rows, strict=False):
        slots[: len(row.past)] = sorted(row.past)
    past_positions = trees.slot_positions[past_slots]
    # A token sees a slot of the past if its own context has that slot, before its first new token.
    context_slots = trees.slots.take(start + past_positions[:, None], mode="clip")
    sees_past = (context_slots == past_slots[:, None]) & (past_positions[:, None] < first)

    positions = trees.slot_positions[trees.slots[index]]
    zeros = used[sizes.cumsum() - sizes] - firsts
    read_counts = firsts + sizes - trees.lengths[contexts] + 1
    first_reads = zeros + trees.lengths[contexts] - 1
    reads, capacity = np.arange(index.size), padded_size(index.size // 4)
    if select_reads and read_counts.sum() <= capacity < index.size:
        reads = np.pad(_ranges(first_reads, read_counts), (0, capacity - read_counts.sum()))
        first_reads = read_counts.cumsum() - read_counts
    mask = np.concatenate([sees_past, among_new], axis=2)
    return RunBatch(
        runs=numbers,
        zeros=zeros,
        view=View(positions, mask, np.hstack([past_positions, positions])),
        slots=trees.slots[index].ravel(),
        past_slots=past_slots.clip(0),
        reads=reads.astype(np.int32),
        first_reads=first_reads,
    )


def in_batches(
    runs: Runs, batch_tokens: Callable[[int], int], select_reads: bool = True
) -> Iterator[RunBatch]:
    """Packs runs into batches of one shape, with at most `batch_tokens(slots)` new tokens.

    `slots` is how many tokens a row attends to: its new ones and their past.
    """
    shape = choose_shape(runs)
    rows = fill_rows(runs, shape)
    tokens = limit_batch_tokens(batch_tokens(shape.length + shape.past))
    max_rows = min(tokens // shape.length, _PAST_A_TOKEN * tokens // max(shape.past, 1))
    row_count = devices.round_to_devices(max(1, max_rows))
    for start in range(0, len(rows), row_count):
        yield build(runs, rows[start : start + row_count], shape, row_count, select_reads)
