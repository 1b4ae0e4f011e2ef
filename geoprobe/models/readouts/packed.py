"""Sequences that are packed once and stay on the device, to be run under changing weights.

Every batch is padded to one shape, so that all inputs of a study share their compiled blocks.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core import devices
from geoprobe.core.place import EMBEDDING, FINAL, Place
from geoprobe.core.site import Odds, log_odds
from geoprobe.core.words import Tokens
from geoprobe.models.flax_backend.decoder.attention import View
from geoprobe.models.flax_backend.decoder.forward import Pass
from geoprobe.models.flax_backend.network import FlaxNetwork
from geoprobe.models.flax_backend.packing import pack, power_of_two
from geoprobe.models.network import first_rows
from geoprobe.models.readouts.word_scores import Lookup, ScoredWords, word_logits
from geoprobe.storage.scratch import Room, Store

_MIN_ROW_LENGTH = 64
_MAX_BATCH_TOKENS = 1024  # on each device; an accelerator is busy, and padding stays cheap
_MIN_RESULT_ROWS = 256


def _round_row_count(count: int) -> int:
    return devices.round_to_devices(power_of_two(max(count, _MIN_RESULT_ROWS)))


class _DeviceBatch(NamedTuple):
    """One batch. Each of `copies` has a token index and a result row for up to a batch of reads."""

    tokens: Any
    view: View
    copies: list[tuple[Any, Any]]


@functools.partial(jax.jit, donate_argnames="result")
def _copy_rows(result: Any, activations: jax.Array, reads: Any, targets: Any) -> jax.Array:
    return devices.gather(result.at[targets].set(activations[reads], mode="drop"))


@jax.jit
def _scatter_cotangent(cotangent: jax.Array, activations: jax.Array, copies: Any) -> jax.Array:
    """The transpose of `_copy_rows`: returns the cotangent of one batch's `activations`."""
    result = jnp.zeros_like(activations)
    for reads, targets in copies:
        result = result.at[reads].add(cotangent.at[targets].get(mode="fill", fill_value=0))
    return result


class PackedSequences:
    """Reads activations at the positions `reads[i]` of each of `sequences`.

    With `batch_tokens`, a batch is one row of at least that many tokens.

    Attributes:
        row_count: The number of rows in a result: one for each position, in order, and then zeros.
    """

    def __init__(
        self,
        network: FlaxNetwork,
        sequences: Sequence[Tokens],
        reads: Sequence[Sequence[int]],
        batch_tokens: int | None = None,
    ) -> None:
        self.row_count = _round_row_count(int(first_rows(reads)[-1]))
        self._width = network.width
        length = power_of_two(max(batch_tokens or _MIN_ROW_LENGTH, *map(len, sequences)))
        size = batch_tokens or min(
            network.batch_tokens(length, False), _MAX_BATCH_TOKENS * jax.device_count()
        )
        self.batches = []
        for batch in pack(sequences, reads, size, None, length, pad_batches=True):
            tokens, view = batch.tokens, batch.view
            padding = (0, -len(batch.reads) % tokens.size)
            sources = np.pad(batch.reads, padding).reshape(-1, tokens.size)
            targets = np.pad(batch.targets, padding, constant_values=self.row_count)
            copies = list(
                zip(sources, targets.astype(np.int32).reshape(sources.shape), strict=True)
            )
            self.batches.append(devices.resident(_DeviceBatch(tokens, view, copies)))

    def collect_rows(self, activations: Iterable[jax.Array]) -> jax.Array:
        """(row_count, d): the rows that are read, from each batch's `activations`."""
        result = self._create_result()
        for batch, each in zip(self.batches, activations, strict=True):
            result = self._copy_batch(result, batch, each)
        return result

    def _create_result(self) -> jax.Array:
        return devices.replicate(np.zeros((self.row_count, self._width), np.float32))

    @staticmethod
    def _copy_batch(result: jax.Array, batch: _DeviceBatch, activations: jax.Array) -> jax.Array:
        for reads, targets in batch.copies:
            result = _copy_rows(result, activations, reads, targets)
        return result

    def compute_states(self, network: FlaxNetwork, places: Sequence[Place]) -> list[jax.Array]:
        """Returns (row_count, d) for each of `places`, whose activations have the model's width."""
        results = [self._create_result() for _ in places]
        for batch in self.batches:
            forward_pass = Pass(network.parts, batch.view, wanted=places)
            forward_pass.run(forward_pass.embed(batch.tokens), EMBEDDING, max(places))
            results = [
                self._copy_batch(result, batch, forward_pass.seen[place])
                for result, place in zip(results, places, strict=True)
            ]
        return results

    def compute_final_states(self, network: FlaxNetwork) -> jax.Array:
        """(row_count, d): the final states."""
        return self.compute_states(network, [FINAL])[0]

    def differentiate(
        self, network: FlaxNetwork, edits: Any, compute_cotangent: Callable[[jax.Array], jax.Array]
    ) -> list[Any]:
        """Returns each batch's term of a loss's gradient by `edits`, which act at every token.

        `compute_cotangent` maps the final states to the loss's gradient by them.
        """
        passes = [Pass(network.parts, batch.view, edits, tape=[]) for batch in self.batches]
        finals = [
            forward_pass.run(forward_pass.embed(batch.tokens), EMBEDDING)
            for forward_pass, batch in zip(passes, self.batches, strict=True)
        ]
        cotangent = compute_cotangent(self.collect_rows(finals))
        return [
            forward_pass.gradients(_scatter_cotangent(cotangent, final, batch.copies))
            for forward_pass, final, batch in zip(passes, finals, self.batches, strict=True)
        ]


@jax.jit
def compute_log_odds(output: Any, final: jax.Array, lookup: Lookup, odds: Odds) -> jax.Array:
    """Returns (rows, contrasts) log odds, for `odds` of shape (rows, contrasts, words)."""
    return log_odds(word_logits(output, final, lookup)[:, None], odds)


class PackedOdds:
    """The log odds of some words after each of `sequences`.

    Args:
        words: Lists of words, of which `list_indices` names each sequence's.
        odds: (lists, contrasts, words): the contrasts among each list's words.
        texts: Further sequences, each with the positions whose final states follow the words'.
        batch_tokens: See `PackedSequences`.

    Attributes:
        first_text_row: The row of the final states at which those of `texts` start.
    """

    def __init__(
        self,
        network: FlaxNetwork,
        sequences: Sequence[Tokens],
        words: ScoredWords,
        list_indices: np.ndarray,
        odds: Odds,
        texts: Sequence[tuple[Tokens, Sequence[int]]] = (),
        batch_tokens: int | None = None,
    ) -> None:
        branches = [((), *words.branches[index]) for index in list_indices]
        paths = [
            [*s, *branch] for s, each in zip(sequences, branches, strict=True) for branch in each
        ]
        self.first_text_row = len(paths)
        inputs, reads = zip(*((path, [len(path) - 1]) for path in paths), *texts, strict=True)
        self.packed = PackedSequences(network, inputs, reads, batch_tokens)
        rows = np.resize(np.arange(len(sequences)), _round_row_count(len(sequences)))
        first_reads = first_rows(branches)[rows]
        self.lookup = words.lookup(list_indices[rows], first_reads, self.packed.row_count)
        self.odds = odds.take(list_indices[rows])

    def compute(self, network: FlaxNetwork) -> jax.Array:
        """Returns (rows, contrasts): a row for each of `sequences`, and then padding."""
        final = self.packed.compute_final_states(network)
        output = network.output_layer, network.logit_cap
        return compute_log_odds(output, final, self.lookup, self.odds)


class LayerwisePass:
    """Reads activations place by place in the model's order, while the weights are being edited.

    Each read may be given a network with other weights. The residual stream below the latest place
    is kept, so all reads together cost about two passes.
    """

    def __init__(self, network: FlaxNetwork, sequences: PackedSequences) -> None:
        self._sequences = sequences
        batches = sequences.batches
        self._offsets = np.cumsum([0, *(batch.tokens.size for batch in batches)])
        self._start = EMBEDDING
        self._streams = Store(self._offsets[-1], network.width, Room())
        self._passes = [Pass(network.parts, batch.view) for batch in batches]
        for batch, forward_pass in zip(batches, self._passes, strict=True):
            self._streams.append(forward_pass.embed(batch.tokens))

    def _run(self, network: FlaxNetwork, stop: Place) -> Iterator[jax.Array]:
        spans = itertools.pairwise(self._offsets)
        for forward_pass, span in zip(self._passes, spans, strict=True):
            forward_pass.layers = network.parts
            yield forward_pass.run(self._streams.take(np.arange(*span)), self._start, stop)

    def read(self, network: FlaxNetwork, place: Place) -> jax.Array:
        """Returns the activations at `place` under the weights of `network`.

        Later calls must not change the weights of any block before that of `place`.
        """
        if self._start < place.stream_before:
            streams = Store(self._offsets[-1], network.width, Room())
            for stream in self._run(network, place.stream_before):
                streams.append(stream)
            self._start, self._streams = place.stream_before, streams
        return self._sequences.collect_rows(self._run(network, place))
