"""The runner with the metric of a trace, a circuit and a probe: the log odds of some words."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core import devices
from geoprobe.core.errors import notify
from geoprobe.core.patch import Edit, Patch
from geoprobe.core.place import FINAL, Place
from geoprobe.core.rows import Rows, as_rows
from geoprobe.core.site import Odds, Outputs, Rerun, log_odds
from geoprobe.core.steps import Step
from geoprobe.core.words import Tokens
from geoprobe.models.model import Model
from geoprobe.models.network import unembed_few
from geoprobe.models.readouts import batches
from geoprobe.models.readouts.batches import RunBatch, Runs
from geoprobe.models.readouts.runner import Runner, allocate_table, is_finite, open_network
from geoprobe.models.readouts.word_scores import Lookup, ScoredWords, word_logits


@Step
def _outputs(fixed: tuple[Any, Lookup], final: jax.Array) -> Outputs:
    output, at = fixed
    return Outputs(word_logits(output, final, at), final[at.first_reads])


@functools.partial(jax.jit, donate_argnames="tables")
def _write_outputs(
    tables: Outputs, output: Any, lookup: Lookup, final: jax.Array, targets: jax.Array
) -> Outputs:
    """Writes a batch's outputs to the rows `targets`. A non-finite state gives NaN word scores."""
    words, states = _outputs((output, lookup), final)
    words = jnp.where(jnp.isfinite(states).all(1, keepdims=True), words, jnp.nan)
    return devices.gather(
        Outputs(
            tables.words.at[targets].set(words, mode="drop"),
            tables.final.at[targets].set(states, mode="drop"),
        )
    )


@jax.jit
def _find_different_rows(values: jax.Array, states: jax.Array) -> jax.Array:
    """Returns whether each row of `values` differs from that of `states` by more than rounding."""
    return ~(jnp.abs(values - states).max(1) <= 1e-6 * jnp.abs(states).max(1))


@jax.jit
@jax.grad
def _odds_gradient(final: jax.Array, output: Any, at: Lookup, odds: Odds, real: Any) -> jax.Array:
    return (log_odds(word_logits(output, final, at), odds) * real).sum()


@Step
def _spread(fixed: tuple[Any, Any], states: jax.Array) -> jax.Array:
    """Scatters `states` into an array with a row for every token of a batch; other rows are zero.

    `fixed` has the states' row indices, and an array whose length is the number of tokens.
    """
    tokens, mask = fixed
    return jnp.zeros((len(mask), states.shape[1])).at[tokens].set(states)


class DeviceOutputs(NamedTuple):
    """`Outputs` whose final states stay on the device.

    Attributes:
        is_computed: (runs,): False for a run that no patch changes, which has unpatched outputs.
    """

    words: np.ndarray
    final: Rows
    is_computed: np.ndarray

    def take(self, runs: np.ndarray) -> "DeviceOutputs":
        """Returns the outputs of the runs at the indices `runs`."""
        return DeviceOutputs(self.words[runs], self.final[runs], self.is_computed[runs])

    def fetch(self) -> Outputs:
        """Copies the final states to the host."""
        return Outputs(self.words, devices.fetch(self.final.table)[self.final.indices])


class Remainder(Runner):
    """The model above some places, as a `Readout` that scores `words[i]` after context i.

    Every context has equally many words.
    """

    def __init__(
        self,
        model: Model,
        sequences: Sequence[Tokens],
        words: Sequence[Sequence[Tokens]],
        places: Collection[Place],
    ) -> None:
        network = open_network(model)
        self.words = ScoredWords(words, model.tokenizer)
        longest = [max(map(len, branches), default=0) for branches in self.words.branches]
        pairs = zip(sequences, longest, strict=True)
        cut = sum(len(sequence) + room > network.window for sequence, room in pairs)
        if cut:
            notify(
                f"{cut:,} contexts lost their start, so that their words fit the model's window."
            )
            sequences = list(map(model.tokenizer.with_room, sequences, longest))
        super().__init__(model, sequences, places, branches=self.words.branches)
        self._output = network.output_layer, network.logit_cap
        self.unembed = jax.tree_util.Partial(unembed_few, *self._output)

    def _find_new_values(self, values: Rows, states: Rows) -> np.ndarray:
        """Returns whether each row of `values` differs from that of the recorded `states`."""
        if values.table is states.table:
            prefix_ids = self.recording.prefix_ids
            return prefix_ids[values.indices] != prefix_ids[states.indices]
        capacity = devices.round_up_rows(len(values))
        arrays = (rows.pad(capacity).gather() for rows in (values, states))
        return devices.fetch(_find_different_rows(*arrays))[: len(values)]

    def _find_active_tokens(self, contexts: np.ndarray, patch: Patch) -> np.ndarray:
        """Returns a mask of the tokens of `patch` that may change an otherwise unpatched run."""
        values, mask, subspace, shift = patch.edit
        patched_contexts = contexts[patch.runs]
        has_swap = values is not None and (subspace is None or subspace.rank > 0)
        is_active = np.full(len(patched_contexts), has_swap)
        if mask is not None:
            is_active &= np.asarray(mask).any(1)
        if is_active.any() and patch.place in self.recording.places:
            states = self.locate_states(patch.place, patched_contexts, patch.positions)
            is_active &= self._find_new_values(values, states)
        if shift is not None:
            is_active |= shift.any(1) if isinstance(shift, np.ndarray) else True
        return is_active & self.reaches_output(patch.place, patched_contexts, patch.positions)

    def _lookup(self, contexts: np.ndarray, batch: RunBatch) -> Lookup:
        """Locates the words' tokens for a batch whose runs are in `contexts`.

        The runs are repeated up to the batch's number of reads, so that few shapes compile.
        """
        count = len(batch.reads)
        return self.words.lookup(
            np.resize(contexts, count), np.resize(batch.first_reads, count), count
        )

    def _compute_outputs(
        self,
        contexts: np.ndarray,
        patches: Sequence[Patch],
        active_masks: Sequence[np.ndarray],
        baseline: DeviceOutputs | None = None,
    ) -> DeviceOutputs:
        """Computes the runs that have active tokens, with one transfer to the host at the end.

        Any other run gets its row of `baseline`, or zeros.
        """
        run_count, capacity = len(contexts), devices.round_up_rows(len(contexts))
        words = np.zeros((capacity, self.words.word_count), np.float32)
        if baseline is None:
            final = allocate_table(capacity, self.width)
        else:
            words[:run_count], final = baseline.words, baseline.final.pad(capacity).gather()
        tables, is_computed = Outputs(devices.replicate(words), final), np.zeros(run_count, bool)
        for runs, batch, states, *_ in self.dispatch(contexts, patches, active_masks):
            targets = np.full(len(batch.reads), capacity, np.int32)
            targets[: len(runs)], is_computed[runs] = runs, True
            lookup = self._lookup(contexts[runs], batch)
            tables = _write_outputs(tables, self._output, lookup, states, targets)
        if is_computed.any():
            words = devices.fetch(tables.words)
        final_rows = Rows(tables.final, np.arange(run_count))
        return DeviceOutputs(words[:run_count].copy(), final_rows, is_computed)

    @functools.cached_property
    def baseline(self) -> DeviceOutputs:
        """The outputs of the unpatched model after each context."""
        contexts = np.arange(len(self.last))
        patch = Patch(FINAL, contexts, self.last, Edit())
        outputs = self._compute_outputs(contexts, [patch], [contexts >= 0])
        return outputs._replace(is_computed=np.zeros(len(contexts), bool))

    @functools.cached_property
    def unchanged(self) -> Outputs:
        """The host's copy of `baseline`."""
        return self.baseline.fetch()

    def run_on_device(self, contexts: np.ndarray, patches: Sequence[Patch]) -> DeviceOutputs:
        """Returns the outputs with `patches` applied; run k is on the context `contexts[k]`.

        A run that its patches do not change is not computed, and gets its row of `baseline`.
        """
        # A shift on the host stays there until `dispatch`, so that its zero rows can be skipped.
        patches = [
            patch._replace(edit=patch.edit._replace(values=as_rows(values, len(patch.runs))))
            if (values := patch.edit.values) is not None
            else patch
            for patch in patches
        ]
        masks = [self._find_active_tokens(contexts, patch) for patch in patches]
        outputs = self._compute_outputs(contexts, patches, masks, self.baseline.take(contexts))
        # A NaN spreads to the other runs of its batch, so each such run is computed again alone.
        for run in np.flatnonzero(~is_finite(outputs.words)):
            alone = [mask & (patch.runs == run) for patch, mask in zip(patches, masks, strict=True)]
            if not is_finite(self._compute_outputs(contexts, patches, alone).words).all():
                patch, mask = next(p for p in zip(patches, alone, strict=True) if p[1].any())
                raise self.not_finite("A swap", contexts, patch, int(mask.argmax()))
        return outputs

    def run(self, contexts: np.ndarray, patches: Sequence[Patch]) -> Outputs:
        """Returns the host's copy of the result of `run_on_device`."""
        return self.run_on_device(contexts, patches).fetch()

    def gradients(self, contexts: np.ndarray, patches: Sequence[Patch], odds: Odds) -> list[Edit]:
        """For each patch, the gradient of its runs' log odds by its `mask` and by its `shift`."""

        def slopes(runs: np.ndarray, batch: RunBatch, final: jax.Array) -> jax.Array:
            padded = np.resize(runs, len(batch.reads))
            at = self._lookup(contexts[runs], batch)
            real = np.arange(len(padded)) < len(runs)
            return _odds_gradient(final, self._output, at, odds.take(padded), real)

        return self.backpropagate(contexts, patches, slopes)

    def reruns(self, place: Place, contexts: np.ndarray, positions: np.ndarray) -> Iterator[Rerun]:
        """Yields a `Rerun` for each row of `contexts` and `positions`, which are (steps, n).

        It takes n states to put at `place` at those tokens, and gives the outputs and their
        pullback. All rows share one compiled shape, so they suit the steps of a fit.
        """
        trees = self.recording.trees
        steps = [Runs(trees, *row) for row in zip(contexts, positions, strict=True)]
        shape = batches.shape_for_steps(steps)
        filled = [batches.fill_rows(step, shape) for step in steps]
        count = devices.round_to_devices(max(map(len, filled)))

        def rerun(step: Runs, batch: RunBatch, states: jax.Array) -> tuple[Outputs, Any]:
            order = np.argsort(batch.runs)
            tokens = batch.zeros[order] + step.firsts
            mask = np.zeros((len(batch.slots), 1), "f4")
            mask[tokens] = 1
            values, to_states = _spread.vjp((tokens, mask), states)
            through, final = self.run_batch(
                batch, {place: [Edit(values, mask)]}, place.stream_before, tape=[]
            )
            at = self.words.lookup(step.contexts, batch.first_reads[order], len(batch.reads))
            outputs, to_final = _outputs.vjp((self._output, at), final)

            def pullback(slopes: Outputs) -> Any:
                by_edit = through.gradients(*to_final(slopes))[place][0]
                return to_states(by_edit.values)[0]

            return outputs, pullback

        for step, rows in zip(steps, filled, strict=True):
            yield functools.partial(rerun, step, batches.build(step, rows, shape, count))
