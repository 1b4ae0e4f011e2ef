"""Measures whole replies: their log probabilities, the KL along them, their states and gradients.

An edit acts at every token after the opening, in the prompt too. The shapes of all batches depend
on the model and the row length alone, so all sets of replies share their compiled code.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core import devices
from geoprobe.core.errors import InputError
from geoprobe.core.patch import Edit
from geoprobe.core.place import EMBEDDING, Place
from geoprobe.core.progress import progress
from geoprobe.core.words import Tokens
from geoprobe.models.flax_backend.decoder.forward import Pass, apply_edit
from geoprobe.models.flax_backend.network import pool_states
from geoprobe.models.flax_backend.packing import Batch, choose_row_length, pack, power_of_two
from geoprobe.models.model import Model
from geoprobe.models.network import first_rows
from geoprobe.models.readouts.runner import open_network
from geoprobe.storage.chunks import ChunkList
from geoprobe.storage.scratch import Room

_MAX_TOKENS = 512
"""The maximum size of a batch or a chunk of logits on each device.

It fills an accelerator's matrix units, and bounds the padding of a small set of replies.
"""
_MIN_POOLED_ROWS = 64
_NON_FINITE_STATES = "The model gave NaN or infinite states; check its weights."


def _compute_logits(head: Any, residual: jax.Array) -> jax.Array:
    """Returns the logits of the last block's output. `head` is the final norm and unembedding."""
    final_norm, unembed = head
    return unembed(final_norm()(devices.split_rows(residual)))


@jax.jit
def _compute_log_softmax(head: Any, residual: jax.Array) -> jax.Array:
    return devices.gather(jax.nn.log_softmax(_compute_logits(head, residual)))


@jax.jit
def _compute_log_probs(head: Any, residual: jax.Array, tokens: jax.Array) -> jax.Array:
    logits = _compute_logits(head, residual)
    token_logits = jnp.take_along_axis(logits, tokens[:, None], axis=1)[:, 0]
    return devices.gather(token_logits - jax.nn.logsumexp(logits, axis=1))


@jax.jit
def _compute_kl(head: Any, residual: jax.Array, baseline: jax.Array) -> jax.Array:
    edited = jax.nn.log_softmax(_compute_logits(head, residual))
    return devices.gather((jnp.exp(baseline) * (baseline - edited)).sum(1))


@jax.jit
def _add_cotangent(
    cotangent: Any, head: Any, residual: jax.Array, slots: jax.Array, tokens: jax.Array
) -> jax.Array:
    """Adds the gradient by `residual` of the log probabilities of `tokens`, predicted at `slots`.

    Negative slots are padding.
    """

    def sum_log_probs(residual: jax.Array) -> jax.Array:
        return (_compute_log_probs(head, residual[slots], tokens) * (slots >= 0)).sum()

    return cotangent + jax.grad(sum_log_probs)(residual)


@jax.jit
def _copy_rows(chunk: Any, residual: jax.Array, slots: jax.Array) -> jax.Array:
    """Returns `chunk` with row i replaced by `residual[slots[i]]`, unless that slot is negative."""
    return devices.gather(jnp.where(slots[:, None] >= 0, residual[slots], chunk))


def _split_into_chunks(values: np.ndarray, size: int, offset: int = 0) -> np.ndarray:
    """Returns `values` in rows of `size`, from column `offset` on, and padded with -1."""
    padding = offset, -(offset + len(values)) % size
    return np.pad(values.astype(np.int32), padding, constant_values=-1).reshape(-1, size)


class _ReplyBatch(NamedTuple):
    """A packed batch, with one entry in each of the other arrays for each token of its texts.

    Attributes:
        text_indices, positions: The token's text, and its position there.
        token_indices: The index among all replies' tokens of the one that it predicts; else -1.
    """

    packed: Batch
    text_indices: np.ndarray
    positions: np.ndarray
    token_indices: np.ndarray

    def select_predictions(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the slots that predict a reply's token, and those tokens' indices."""
        is_prediction = self.token_indices >= 0
        return self.packed.reads[is_prediction], self.token_indices[is_prediction]

    def create_pooling_weights(self, weights: np.ndarray) -> Any:
        """Returns the matrix that sums each text's tokens with `weights`, in the texts' order."""
        rows = np.unique(self.text_indices, return_inverse=True)[1]
        row_count = power_of_two(max(_MIN_POOLED_ROWS, int(rows.max()) + 1))
        matrix = np.zeros((row_count, self.packed.tokens.size), np.float32)
        matrix[rows, self.packed.reads] = weights
        return devices.resident(matrix)


class Replies:
    """Scores a reply to each prompt, with and without edits. Each pair must fit the window.

    Results by token have all replies' tokens in one array, reply by reply. Edits, states and
    gradients are at the outputs of the blocks `layers`.
    """

    def __init__(
        self,
        model: Model,
        prompts: Sequence[Tokens],
        replies: Sequence[Tokens],
        layers: Sequence[int],
    ) -> None:
        self._model, self._network = model, open_network(model)
        self._texts = [[*prompt, *reply] for prompt, reply in zip(prompts, replies, strict=True)]
        model.check_tokens(self._texts)
        self._last_block = Place(model.layers - 1)
        self._places = {*map(Place, layers), self._last_block}
        self._prompt_lengths = np.array(list(map(len, prompts)))
        self._offsets = first_rows(replies)
        self._tokens = np.concatenate(replies).astype(np.int32)
        chunk_size = devices.batch(128, 16 * self._network.vocabulary, _MAX_TOKENS)
        self._chunk_size = chunk_size * jax.device_count()

    @functools.cached_property
    def _head(self) -> Any:
        return self._network.parts.final_norm, self._model.unembed

    def _pack_texts(self, for_gradients: bool) -> Iterator[_ReplyBatch]:
        row_length = choose_row_length(self._texts)
        slot_count = power_of_two(max(row_length, *map(len, self._texts)))
        token_count = self._network.batch_tokens(slot_count, keeping_layers=for_gradients)
        token_count = min(token_count, _MAX_TOKENS * jax.device_count())
        reads = [range(len(text)) for text in self._texts]
        starts = first_rows(reads)
        options = {"share_prefixes": not for_gradients, "pad_batches": True}
        for packed in pack(self._texts, reads, token_count, None, row_length, **options):
            texts = np.searchsorted(starts, packed.targets, "right") - 1
            positions = packed.targets - starts[texts]
            indices = self._offsets[texts] + positions + 1 - self._prompt_lengths[texts]
            is_prediction = (self._offsets[texts] <= indices) & (indices < self._offsets[texts + 1])
            packed = packed._replace(view=devices.resident(packed.view))
            yield _ReplyBatch(packed, texts, positions, np.where(is_prediction, indices, -1))

    @functools.cached_property
    def _batches(self) -> list[_ReplyBatch]:
        return list(self._pack_texts(for_gradients=False))

    def _create_pass(self, batch: _ReplyBatch, **options: Any) -> Pass:
        return Pass(self._network.parts, batch.packed.view, fuse_blocks=True, **options)

    @functools.cached_property
    def _activation_cache(self) -> dict[Place | None, ChunkList]:
        """Each batch's unedited residual stream at each place, and under None any `luggage`."""
        row_count = sum(batch.packed.tokens.size for batch in self._batches)
        memory_budget = Room()
        cache = dict[Place | None, ChunkList]()
        for batch in progress(self._batches, "Encoding"):
            baseline = self._create_pass(batch, wanted=self._places)
            baseline.run(baseline.embed(batch.packed.tokens), EMBEDDING, self._last_block)
            for key, rows in [*baseline.seen.items(), (None, baseline.luggage)]:
                if rows is not None:
                    cache.setdefault(key, ChunkList(row_count, memory_budget)).append(rows)
        return cache

    @functools.cached_property
    def _edit_masks(self) -> list[Any]:
        """For each batch, whether each token is after the opening."""
        masks = []
        for batch in self._batches:
            mask = np.zeros(batch.packed.tokens.shape, bool)
            mask.flat[batch.packed.reads] = batch.positions >= self._model.tokenizer.unedited
            masks.append(mask)
        return devices.resident(masks)

    def _run_edited(self, layer: int, edit: Edit) -> Iterator[jax.Array]:
        """Yields each batch's output of the last block, with `edit` at block `layer`'s output."""
        edit = devices.resident(edit)
        cache = self._activation_cache
        luggages = cache.get(None, [None] * len(self._batches))
        inputs = zip(self._batches, self._edit_masks, cache[Place(layer)], luggages, strict=True)
        for batch, mask, residual, luggage in inputs:
            edited = self._create_pass(batch, luggage=luggage)
            yield edited.run(apply_edit(edit, mask, residual), Place(layer), self._last_block)

    @functools.cached_property
    def _token_order(self) -> np.ndarray:
        """The indices of the replies' tokens, in the order in which the batches predict them."""
        return np.concatenate([batch.select_predictions()[1] for batch in self._batches])

    def _gather_chunks(self, residuals: Iterable[Any]) -> Iterator[jax.Array]:
        """Yields the rows of the batches' `residuals` that predict `_token_order`, in chunks."""
        size = self._chunk_size
        chunk: Any = devices.replicate(np.zeros((size, self._network.width), np.float32))
        filled_count = 0
        for batch, residual in zip(self._batches, residuals, strict=True):
            for slots in _split_into_chunks(batch.select_predictions()[0], size, filled_count):
                chunk = _copy_rows(chunk, residual, slots)
                filled_count = (filled_count + int((slots >= 0).sum())) % size
                if not filled_count:
                    yield chunk
        if filled_count:
            yield chunk

    def _evaluate_metric(
        self, metric: Callable[..., jax.Array], residuals: Iterable[Any], arguments: Iterable[Any]
    ) -> np.ndarray:
        """Returns `metric(head, chunk, argument)` by reply token. `arguments` has one a chunk."""
        pairs = zip(self._gather_chunks(residuals), arguments, strict=True)
        outputs = [metric(self._head, *pair) for pair in pairs]
        for output in outputs:
            output.copy_to_host_async()
        values = np.empty(len(self._tokens), np.float32)
        values[self._token_order] = np.concatenate(outputs)[: len(values)]
        return values

    def _score_tokens(self, residuals: Iterable[Any]) -> np.ndarray:
        tokens = _split_into_chunks(self._tokens[self._token_order], self._chunk_size)
        return self._evaluate_metric(_compute_log_probs, residuals, tokens)

    @functools.cached_property
    def baseline_log_probs(self) -> np.ndarray:
        """Each reply token's log probability with no edit."""
        log_probs = self._score_tokens(self._activation_cache[self._last_block])
        if not np.isfinite(log_probs).all():
            raise InputError(_NON_FINITE_STATES)
        return log_probs

    @functools.cached_property
    def _baseline_distributions(self) -> ChunkList:
        distributions = ChunkList(len(self._tokens) + self._chunk_size, Room())
        for chunk in self._gather_chunks(self._activation_cache[self._last_block]):
            distributions.append(_compute_log_softmax(self._head, chunk))
        return distributions

    def _check_finite(self, values: np.ndarray, layer: int) -> np.ndarray:
        # `baseline_log_probs` raises first if the model is at fault and not the edit.
        if not np.isfinite(values).all() and self.baseline_log_probs.size:
            raise InputError(f"An edit at layer {layer} gave NaN or infinity; lower its dose.")
        return values

    def compute_log_prob_deltas(self, layer: int, edit: Edit) -> np.ndarray:
        """Returns by how many nats `edit` raises each reply token's log probability."""
        log_probs = self._score_tokens(self._run_edited(layer, edit))
        return self._check_finite(log_probs, layer) - self.baseline_log_probs

    def compute_kl(self, layer: int, edit: Edit) -> np.ndarray:
        """Returns KL(baseline ‖ edited) in bits, of the prediction of each reply token."""
        residuals = self._run_edited(layer, edit)
        nats = self._evaluate_metric(_compute_kl, residuals, self._baseline_distributions)
        return self._check_finite(nats, layer).clip(0) / np.log(2)

    def _fetch_by_text(
        self, text_indices: list[np.ndarray], pooled: list[list[jax.Array]]
    ) -> np.ndarray:
        """Copies each batch's `pooled` rows by layer to the host, as (layers, replies, d)."""
        result = np.empty((len(pooled[0]), len(self._texts), self._network.width), np.float32)
        for indices, by_layer in zip(text_indices, jax.device_get(pooled), strict=True):
            result[:, indices] = [rows[: len(indices)] for rows in by_layer]
        return result

    def compute_mean_states(self, layers: Sequence[int], skip_counts: np.ndarray) -> np.ndarray:
        """Returns each reply's mean state after `skip_counts` tokens, (layers, replies, d).

        A reply's last token is never skipped.
        """
        counts = np.maximum(np.diff(self._offsets) - skip_counts, 1)
        first_positions = self._prompt_lengths + np.diff(self._offsets) - counts
        residuals = zip(*(self._activation_cache[Place(layer)] for layer in layers), strict=True)
        pooled = []
        for batch, by_layer in zip(self._batches, residuals, strict=True):
            is_included = batch.positions >= first_positions[batch.text_indices]
            weights = batch.create_pooling_weights(is_included / counts[batch.text_indices])
            pooled.append([pool_states(weights, residual) for residual in by_layer])
        states = self._fetch_by_text([np.unique(b.text_indices) for b in self._batches], pooled)
        if not np.isfinite(states).all():
            raise InputError(_NON_FINITE_STATES)
        return states

    def _backpropagate(self, batch: _ReplyBatch, places: list[Place]) -> list[jax.Array]:
        lower = self._create_pass(batch)
        residual = lower.run(lower.embed(batch.packed.tokens), EMBEDDING, min(places))
        upper = self._create_pass(batch, luggage=lower.luggage, wanted=places, tape=[])
        residual = upper.run(residual, min(places), self._last_block)
        slots, token_indices = batch.select_predictions()
        cotangent = devices.replicate(np.zeros(residual.shape, np.float32))
        chunks = (
            _split_into_chunks(values, self._chunk_size)
            for values in (slots, self._tokens[token_indices])
        )
        for chunk in zip(*chunks, strict=True):
            cotangent = _add_cotangent(cotangent, self._head, residual, *chunk)
        upper.gradients(cotangent)
        weights = batch.create_pooling_weights(batch.positions >= self._model.tokenizer.unedited)
        return [pool_states(weights, upper.residual_gradients[place]) for place in places]

    def compute_gradients(self, layers: Sequence[int]) -> np.ndarray:
        """Returns each reply's gradient by an added vector, (layers, replies, d).

        The vector is zero, and is added to the layer's output at every token after the opening, in
        the prompt too. The gradient is that of the sum of the reply's log probabilities.
        """
        batches = list(self._pack_texts(for_gradients=True))
        places = list(map(Place, layers))
        pooled = [self._backpropagate(batch, places) for batch in progress(batches, "Gradients")]
        gradients = self._fetch_by_text([np.unique(b.text_indices) for b in batches], pooled)
        if not np.isfinite(gradients).all():
            raise InputError("A reply's gradient is NaN or infinite; check the model's weights.")
        return gradients
