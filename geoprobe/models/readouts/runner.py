"""The one runner beneath the studies: patches in, and any function of the final states out."""

import collections
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core import devices
from geoprobe.core.arrays import matmul
from geoprobe.core.errors import InputError
from geoprobe.core.patch import Edit, Patch, one_token_each
from geoprobe.core.place import FINAL, Kind, Place
from geoprobe.core.rows import Rows, as_rows
from geoprobe.core.sequences import count_common_prefix
from geoprobe.core.words import Branches, Tokens
from geoprobe.models.flax_backend.decoder.forward import Edits, Pass
from geoprobe.models.flax_backend.families.table import FAMILIES
from geoprobe.models.flax_backend.network import FlaxNetwork
from geoprobe.models.model import Model
from geoprobe.models.readouts import batches
from geoprobe.models.readouts.batches import RunBatch, Runs
from geoprobe.models.readouts.recording import Recording

Metric = Callable[[np.ndarray, RunBatch, jax.Array], Any]
"""Computes a batch's results from the indices of its runs, the batch and its final states."""
_SHALLOW_LAYERS = 16
"""With fewer layers, the last MLP skips unread tokens. With more, that is not worth its shapes."""
_UNPATCHED = np.iinfo(np.int32).max


def open_network(model: Model) -> FlaxNetwork:
    """The model's Flax network, which can be run from any layer. Refuses a torch model."""
    if not isinstance(model.network, FlaxNetwork):
        titles = ", ".join(dict.fromkeys(family.title for family in FAMILIES.values()))
        raise InputError(
            f"{model.name} runs through torch, where geoprobe cannot intervene inside the model. "
            f"That needs one of these families, with options that it implements: {titles}."
        )
    return model.network


def is_finite(arrays: Any) -> np.ndarray:
    """Whether each row is finite in all of these arrays."""
    return np.all([np.isfinite(array).all(1) for array in jax.tree.leaves(arrays)], axis=0)


def allocate_table(row_count: int, width: int) -> jax.Array:
    """Returns zeros (row_count, width) on the device. Only one row is uploaded."""
    return as_rows(np.zeros((1, width), np.float32), row_count).gather()


def upload_patch(patch: Patch) -> Patch:
    """Returns `patch` with its `values` and `shift` as `Rows`, and its `mask` on the host."""
    values, shift = (
        None if array is None else as_rows(array, len(patch.runs))
        for array in (patch.edit.values, patch.edit.shift)
    )
    mask = None if patch.edit.mask is None else np.asarray(patch.edit.mask)
    return patch._replace(edit=Edit(values, mask, patch.edit.subspace, shift))


@functools.partial(jax.jit, donate_argnames="table")
def _write_rows(
    table: jax.Array, all_finite: jax.Array, rows: jax.Array, targets: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Writes `rows[i]` to `table[targets[i]]` if that is in range, and updates `all_finite`."""
    is_valid = jnp.isfinite(rows).all(1) | (targets >= len(table))
    return devices.gather((table.at[targets].set(rows, mode="drop"), all_finite & is_valid.all()))


@functools.partial(jax.jit, donate_argnames="table")
def _write_attention(
    table: jax.Array, weights: jax.Array, slot_positions: jax.Array, tokens: Any, targets: Any
) -> jax.Array:
    """Writes the attention `weights` of `tokens` to `table[targets]`, indexed by position."""
    rows, columns = jnp.divmod(tokens, weights.shape[2])
    one_hot = jax.nn.one_hot(slot_positions[rows], table.shape[2])
    by_position = matmul(weights[rows, :, columns], one_hot)
    return devices.gather(table.at[targets].set(by_position, mode="drop"))


@jax.jit
def _apply_edit(edit: Edit, residual: jax.Array) -> jax.Array:
    return edit(residual)


class Dispatch(NamedTuple):
    """A batch whose forward pass has been dispatched to the device.

    Attributes:
        runs: The indices of its runs in the request.
        final: The activations at which the pass stopped.
        patched_tokens: For each patch, its rows that are in the batch, and their token indices.
    """

    runs: np.ndarray
    batch: RunBatch
    final: jax.Array
    forward_pass: Pass
    patched_tokens: list[tuple[np.ndarray, np.ndarray]]

    def get_targets(self, patch_index: int, table: jax.Array) -> np.ndarray:
        """Returns each token's row in a patch; `len(table)` for a token that is not in it."""
        rows, tokens = self.patched_tokens[patch_index]
        targets = np.full(len(self.batch.slots), len(table), np.int32)
        targets[tokens] = rows
        return targets


class Runner:
    """Reruns a model on fixed contexts with patches. It records their plain pass on first use.

    Patches may act at `places`, and anywhere above the lowest of them in a run that has one there.
    A context's final states are read from its token `last` on, and at each of its `branches`.
    Without `with_past`, no keys and values are kept: every run starts at the first token, and
    `recording.edited` runs one edit in all contexts.
    """

    def __init__(
        self,
        model: Model,
        sequences: Sequence[Tokens],
        places: Collection[Place],
        *,
        last: np.ndarray | None = None,
        branches: Sequence[Branches] | None = None,
        with_past: bool = True,
    ) -> None:
        self.network = open_network(model)
        self.sequences = sequences
        model.check_tokens(sequences)
        self.width = self.network.width
        self._decode = model.tokenizer.decode
        self.last = np.array([len(tokens) - 1 for tokens in sequences]) if last is None else last
        self._recorded = branches or [()] * len(sequences), self.last + 1, places, with_past

    @functools.cached_property
    def recording(self) -> Recording:
        """The recorded activations of the unpatched pass."""
        return Recording(self.network, self.sequences, *self._recorded)

    def slots(self, contexts: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """The row in the recording's arrays of the token at `positions[i]` of `contexts[i]`."""
        trees = self.recording.trees
        return trees.slots[trees.starts[contexts] + positions]

    def locate_states(self, place: Place, contexts: np.ndarray, positions: np.ndarray) -> Rows:
        """Returns the unpatched activations; a negative position means the context's `last`."""
        positions = np.where(positions < 0, self.last[contexts], positions)
        return Rows(self.recording[place], self.slots(contexts, positions))

    def states(self, place: Place, contexts: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Copies the rows of `locate_states` to the host."""
        return self.recording[place].fetch(self.locate_states(place, contexts, positions).indices)

    def gather_states(self, place: Place, contexts: np.ndarray, positions: np.ndarray) -> jax.Array:
        """Returns `states` on the device, (*contexts.shape, width). Each shape compiles once."""
        return jax.device_put(self.locate_states(place, contexts, positions).gather())

    def shared_start(self, first: int, second: int) -> int:
        """The length in tokens of the common prefix of the contexts with these two indices."""
        return count_common_prefix([self.sequences[first], self.sequences[second]])

    def reaches_output(self, place: Place, contexts: np.ndarray, positions: np.ndarray) -> Any:
        """Whether a patch at `place` can affect the output, for each of these tokens.

        Past the last block's keys and values, only tokens whose final state is read can.
        """
        # A recurrence's convolution also carries a token's query to the next few.
        first_unseen = Kind.GATE if self.network.shapes[-1].recurrence else Kind.QUERY
        is_early = place < Place(self.network.layers - 1, first_unseen)
        return (positions >= 0) & (is_early | (positions >= self.last[contexts]))

    def run_batch(
        self, batch: RunBatch, edits: Edits, start: Place, stop: Place = FINAL, **options: Any
    ) -> tuple[Pass, jax.Array]:
        """Runs a batch from the recorded stream at `start`: the `Pass`, and activations at `stop`.

        At `FINAL` these are the states of `batch.reads` alone. `options` are those of a `Pass`.
        """
        residual = self.recording[start].take(batch.slots)
        if options.get("tape") is None:
            # Applied one at a time, the edits compile once for each rank, and not for each list.
            for edit in edits.get(start, ()):
                residual = _apply_edit(edit, residual)
            edits = {place: each for place, each in edits.items() if place != start}
        past = functools.partial(self.recording.past, batch.past_slots)
        luggage = self.recording.luggage(batch.slots)
        forward_pass = Pass(self.network.parts, batch.view, edits, past, luggage=luggage, **options)
        readout_positions = (
            batch.reads if stop == FINAL and len(batch.reads) < len(batch.slots) else None
        )
        return forward_pass, forward_pass.run(residual, start, stop, readout_positions)

    def dispatch(
        self,
        contexts: np.ndarray,
        patches: Sequence[Patch],
        active_masks: Sequence[np.ndarray],
        differentiable: bool = False,
        capture_points: Collection[Place] = (),
    ) -> Iterator[Dispatch]:
        """Dispatches, batch by batch, every run that has a token in `active_masks`.

        Run k is in `contexts[k]`, and is computed from its first such token on. `active_masks` has
        a mask over each patch's tokens. Nothing waits for the device.
        """
        first_positions = np.full(len(contexts), _UNPATCHED)
        start = FINAL
        for patch, mask in zip(patches, active_masks, strict=True):
            np.minimum.at(first_positions, patch.runs[mask], patch.positions[mask])
            start = min(start, patch.place.stream_before) if mask.any() else start
        active_runs = np.flatnonzero(first_positions < _UNPATCHED)
        if not len(active_runs):
            return
        if not self.recording.trees.has_past:
            first_positions[active_runs] = 0
        patches = list(map(upload_patch, patches))
        runs = Runs(self.recording.trees, contexts[active_runs], first_positions[active_runs])
        batch_tokens = functools.partial(self.network.batch_tokens, keeping_layers=differentiable)
        select_reads = self.network.layers < _SHALLOW_LAYERS
        for batch in batches.in_batches(runs, batch_tokens, select_reads):
            offsets = np.full(len(contexts), _UNPATCHED)
            offsets[active_runs[batch.runs]] = batch.zeros
            edits, patched_tokens = collections.defaultdict(list), []
            for place, run_ids, positions, edit in patches:
                in_batch = (offsets[run_ids] < _UNPATCHED) & (positions >= first_positions[run_ids])
                rows = np.flatnonzero(in_batch & (place >= start))
                tokens = offsets[run_ids[rows]] + positions[rows]
                patched_tokens.append((rows, tokens))
                if len(rows) and jax.tree.leaves(edit):
                    edits[place].append(batch.scatter_edit(edit.take(rows), tokens))
            options = {"tape": [] if differentiable else None, "wanted": capture_points}
            stop = max(capture_points, default=FINAL)
            forward_pass, final = self.run_batch(batch, dict(edits), start, stop, **options)
            yield Dispatch(active_runs[batch.runs], batch, final, forward_pass, patched_tokens)

    def capture_states(
        self, contexts: np.ndarray, patch: Patch, places: Sequence[Place]
    ) -> dict[Place, Rows]:
        """Returns the activations at `places` above `patch`, with it applied, at its own tokens.

        The result is empty if the patch has no tokens.
        """
        tables: dict[Place, jax.Array] = {}
        capacity, all_finite = devices.round_up_rows(len(patch.runs)), devices.replicate(np.True_)
        for dispatch in self.dispatch(contexts, [patch], [patch.positions >= 0], False, places):
            for place, states in dispatch.forward_pass.seen.items():
                if place not in tables:
                    tables[place] = allocate_table(capacity, states.shape[1])
                targets = dispatch.get_targets(0, tables[place])
                tables[place], _ = _write_rows(tables[place], all_finite, states, targets)
        return {place: Rows(table, np.arange(len(patch.runs))) for place, table in tables.items()}

    def compute_attention(
        self, layer: int, contexts: np.ndarray, positions: np.ndarray
    ) -> np.ndarray:
        """Returns (contexts, heads, positions): the attention weights from one token of each."""
        place = Place(layer, Kind.ATTENTION)
        patch = one_token_each(place.stream_before, positions, Edit())
        position_count = int(self.last.max()) + 1
        head_count = self.network.shapes[layer].heads
        shape = batches.padded_size(len(contexts)), head_count, batches.padded_size(position_count)
        table = devices.replicate(np.zeros(shape, np.float32))
        for dispatch in self.dispatch(contexts, [patch], [positions >= 0], False, [place]):
            batch, ((rows, tokens),) = dispatch.batch, dispatch.patched_tokens
            rows, tokens = (np.resize(array, len(batch.reads)) for array in (rows, tokens))
            weights = dispatch.forward_pass.seen[place]
            table = _write_attention(table, weights, batch.view.slot_positions, tokens, rows)
        return devices.fetch(table)[: len(contexts), :, :position_count]

    def not_finite(self, what: str, contexts: np.ndarray, patch: Patch, row: int) -> InputError:
        """Makes, but does not raise, the error for NaN or infinity at the patch's token `row`.

        `what` starts the message, such as "A swap".
        """
        tokens = self.sequences[contexts[patch.runs[row]]][: patch.positions[row] + 1]
        return InputError(
            f"{what} at {patch.place}, at the end of {self._decode(tokens)[-40:]!r}, gave NaN or "
            "infinity; check the scale of the subspace, and the model's weights."
        )

    def backpropagate(
        self, contexts: np.ndarray, patches: Sequence[Patch], compute_cotangents: Metric
    ) -> list[Edit]:
        """For each patch, the gradient of a sum over the runs by its `mask` and by its `shift`.

        `compute_cotangents` gives that sum's gradient by the final states. Each result is on the
        device, with a row for every token of the patch, if the edit has that field. One backward
        pass serves all patches.
        """

        def allocate(patch: Patch, array: Any) -> jax.Array | None:
            return None if array is None else allocate_table(len(patch.runs), array.shape[1])

        tables = [[allocate(p, p.edit.mask), allocate(p, p.edit.shift)] for p in patches]
        all_finite = devices.replicate(np.True_)
        masks = [self.reaches_output(p.place, contexts[p.runs], p.positions) for p in patches]
        for dispatch in self.dispatch(contexts, patches, masks, differentiable=True):
            by_edit = dispatch.forward_pass.gradients(compute_cotangents(*dispatch[:3]))
            by_place = {place: iter(each) for place, each in by_edit.items()}
            for index, (patch, pair) in enumerate(zip(patches, tables, strict=True)):
                dense = (
                    next(by_place[patch.place])
                    if len(dispatch.patched_tokens[index][0])
                    else Edit()
                )
                for field, rows in enumerate((dense.mask, dense.shift)):
                    if (table := pair[field]) is not None and rows is not None:
                        targets = dispatch.get_targets(index, table)
                        pair[field], all_finite = _write_rows(table, all_finite, rows, targets)
        gradients = [Edit(mask=mask, shift=shift) for mask, shift in tables]
        if not devices.fetch(all_finite):
            for patch, result in zip(patches, gradients, strict=True):
                if not (finite := is_finite(result)).all():
                    raise self.not_finite("A gradient", contexts, patch, int(finite.argmin()))
        return gradients
