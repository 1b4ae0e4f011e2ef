"""The Flax decoder as a `Network`: packed encoding, and decoding with a key-value cache."""

import collections
import copy
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core import devices
from geoprobe.core.arrays import matmul
from geoprobe.core.patch import Edit
from geoprobe.core.place import EMBEDDING, FINAL, Place
from geoprobe.core.progress import progress
from geoprobe.core.weight_edit import StoredMatrix, WeightEdit, edit_matrix
from geoprobe.core.words import Tokens
from geoprobe.models.flax_backend.decoder.architecture import Architecture
from geoprobe.models.flax_backend.decoder.blocks import WRITERS
from geoprobe.models.flax_backend.decoder.embedding import Decoder
from geoprobe.models.flax_backend.decoder.forward import Layers, Pass
from geoprobe.models.flax_backend.decoding import CachedDecoder
from geoprobe.models.flax_backend.packing import Batch, pack, power_of_two
from geoprobe.models.flax_backend.weights import Weights
from geoprobe.models.network import Advance, PersistentSteering, first_rows

_MOST_TOKENS = 16_384  # in a batch, on each device
_THIN = 2**19  # a model is thin if a block's matrices have at most this many entries


@jax.jit
def pool_states(weights: Any, states: jax.Array) -> jax.Array:
    """Returns the sums of `states` (tokens, d) with each row of `weights` (..., tokens)."""
    return devices.gather(matmul(weights, states))


@jax.jit
def _split_in_half(states: jax.Array) -> tuple[jax.Array, jax.Array]:
    return states[: len(states) // 2], states[len(states) // 2 :]


def _prefetch[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Yields each item after creating the next, so that the device works while the host reads."""
    pending = collections.deque[Item]()
    for item in items:
        pending.append(item)
        if len(pending) > 1:
            yield pending.popleft()
    yield from pending


@functools.partial(jax.jit, static_argnames="stored_type")
def _edit_kernel(change: Any, dose: float, stored_type: str, kernel: Any) -> jax.Array:
    rows = kernel.astype(jnp.float32).reshape(-1, kernel.shape[-1])
    stored = jnp.finfo(stored_type)
    edited = edit_matrix(rows, change, dose).reshape(kernel.shape)
    # XLA may drop a pair of casts, but never this rounding.
    return jax.lax.reduce_precision(edited, 8, min(stored.nmant, 23)).astype(kernel.dtype)


@jax.tree_util.register_pytree_node_class
class FlaxNetwork:
    """A `Network` that runs in Flax. It reads its weights on first use, and is a pytree of them."""

    masked = False

    def __init__(
        self, architecture: Architecture, weights: Weights, dtype: str, shard: bool | None = None
    ) -> None:
        self.window, self.logit_cap = architecture.window, architecture.logit_cap
        self.layers = len(architecture.layers)
        self.width = architecture.block.width
        self.vocabulary = architecture.vocabulary
        self._weights = weights
        self._dtype = jnp.dtype(dtype)
        self._shard = shard
        self._architecture = architecture
        self.shapes = architecture.shapes
        self.cache_bytes = sum(shape.cache_bytes(self._dtype.itemsize) for shape in self.shapes)

    def tree_flatten(self) -> tuple[tuple[Any, Any], "FlaxNetwork"]:
        """Gives the weights as children, and the original network as static data."""
        return (self.parts, self.output_layer), vars(self).get("_original", self)

    @classmethod
    def tree_unflatten(cls, original: "FlaxNetwork", children: tuple[Any, Any]) -> "FlaxNetwork":
        """A copy of the `original` network with the weights `children`."""
        network = copy.copy(original)
        vars(network).update(_original=original, parts=children[0], output_layer=children[1])
        return network

    @functools.cached_property
    def decoder(self) -> Decoder:
        """The weights up to the final state."""
        return self._weights.decoder(self._dtype, self._shard)

    @functools.cached_property
    def parts(self) -> Layers:
        """The decoder as a `Pass` takes it."""
        return Layers.of(self.decoder, self._architecture)

    @functools.cached_property
    def output_layer(self) -> tuple[jax.Array, jax.Array]:
        return self._weights.output_embeddings, self._weights.output_bias()

    @property
    def writers(self) -> list[Place]:
        """The places at the outputs of all matrices that write to the stream, in layer order."""
        return [Place(layer, kind) for layer in range(self.layers) for kind in WRITERS]

    def output_scale(self, layer: int) -> float:
        """The factor by which a block scales the whole stream at its end; 1 in most families."""
        block = self.parts.blocks[layer]
        return float(block().output_scale.get_value()[0]) if self.shapes[layer].scaled_output else 1

    def stored_matrix(self, place: Place) -> StoredMatrix:
        """Where and how the checkpoint stores the matrix whose output is this place."""
        return self._weights.stored_matrix(place)

    def output_bias(self, place: Place) -> np.ndarray:
        """(d,): the bias of the matrix whose output is this place; zeros if it has none."""
        bias = self.parts.blocks[place.layer]().writer(place.kind).bias
        return np.zeros(self.width, "f4") if bias is None else np.asarray(bias.get_value(), "f4")

    def erased(
        self, edit: WeightEdit, rounded_to: Mapping[Place, str] | None = None
    ) -> "FlaxNetwork":
        """A copy with edited matrices, which shares all other weights.

        `rounded_to` names the type in which a checkpoint would store each matrix.
        """
        parts = self.parts
        for place, change in edit.changes.items():
            dtype = rounded_to[place] if rounded_to else "float32"
            parts = parts.with_kernel(
                place, functools.partial(_edit_kernel, change, edit.dose, dtype)
            )
        return self.tree_unflatten(self, (parts, self.output_layer))

    def batch_tokens(self, slots: int, keeping_layers: bool) -> int:
        """The number of tokens in a batch, if each attends to `slots` tokens.

        With `keeping_layers`, there is room for every layer's activations, as gradients need.

        On a CPU, matrix products reach their full rate at 256 rows. A thin model takes more, or
        calling a block would cost more than running it. So does a mixture, whose experts each get
        only a part of the tokens.
        """
        is_thin_or_sparse = self.shapes[0].parameters <= _THIN or self.shapes[-1].experts
        on_cpu = 1024 if is_thin_or_sparse else 256
        by_layer = [shape.token_bytes(slots) for shape in self.shapes]
        token_bytes = sum(by_layer) if keeping_layers else max(by_layer)
        return devices.batch(on_cpu, token_bytes, _MOST_TOKENS) * jax.device_count()

    def _encoding_tokens(self, sequences: Sequence[Tokens]) -> int:
        slots = power_of_two(max(map(len, sequences)))
        token_bytes = max(shape.token_bytes(slots) for shape in self.shapes)
        return devices.batch(1024, token_bytes, _MOST_TOKENS) * jax.device_count()

    def states(
        self,
        sequences: Sequence[Tokens],
        reads: Sequence[Sequence[int]],
        batch_size: int | None,
        place: Place = FINAL,
    ) -> np.ndarray:
        def encode(batch: Batch) -> tuple[np.ndarray, jax.Array]:
            size = devices.round_to_devices(power_of_two(max(len(batch.reads), 64)))
            forward_pass = Pass(self.parts, batch.view)
            residual = forward_pass.embed(batch.tokens)
            states = forward_pass.run(residual, EMBEDDING, place, np.resize(batch.reads, size))
            return batch.targets, states

        result = np.empty((first_rows(reads)[-1], self.width), np.float32)
        batches = pack(sequences, reads, self._encoding_tokens(sequences), batch_size)
        with progress(None, "Encoding", len(result)) as bar:
            for targets, states in _prefetch(map(encode, batches)):
                result[targets] = devices.fetch(states)[: len(targets)]
                bar.update(len(targets))
        return result

    def pooled(
        self, sequences: Sequence[Tokens], reads: Sequence[Sequence[int]], places: Sequence[Place]
    ) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        starts = first_rows(reads)

        def encode(batch: Batch) -> tuple[np.ndarray, list[jax.Array]]:
            owners = np.searchsorted(starts, batch.targets, "right") - 1
            indices, rows = np.unique(owners, return_inverse=True)
            weights = np.zeros((2, power_of_two(len(indices)), batch.tokens.size), np.float32)
            weights[0, rows, batch.reads] = 1 / np.diff(starts)[owners]
            weights[1, rows, batch.reads] = batch.targets + 1 == starts[owners + 1]
            device_weights = devices.resident(weights)
            pooled = {}

            def capture(place: Place, states: jax.Array) -> jax.Array:
                pooled[place] = pool_states(device_weights, states)
                return states

            hooks = {place: functools.partial(capture, place) for place in places}
            forward_pass = Pass(self.parts, batch.view, hooks=hooks, fuse_blocks=True)
            forward_pass.run(forward_pass.embed(batch.tokens), EMBEDDING, max(places))
            return indices, [pooled[place] for place in places]

        batches = pack(sequences, reads, self._encoding_tokens(sequences), None)
        for indices, pooled in _prefetch(map(encode, batches)):
            yield indices, [states[:, : len(indices)] for states in jax.device_get(pooled)]

    def start(
        self, prompts: Sequence[Tokens], steps: int, steering: PersistentSteering | None = None
    ) -> tuple[Any, Advance]:
        decoder = CachedDecoder(self.parts, self.window, prompts, steps, steering)
        return decoder.prefill(), decoder.step

    def start_with_transient_edits(
        self, prompts: Sequence[Tokens], steps: int, place: Place, edits: Iterator[Edit]
    ) -> tuple[Any, Advance]:
        """Starts decoding as `start` does, but every step returns baseline and edited states.

        The next of `edits` acts at `place` on the newest token alone; later tokens do not see it.
        """
        decoder = CachedDecoder(self.parts, self.window, prompts, steps)
        decoder.prefill()

        def step(tokens: Any) -> Any:
            return decoder.step_with_transient_edit(tokens, place, next(edits))

        return step(decoder.pop_last_tokens()), step

    def start_with_baseline(
        self, prompts: Sequence[Tokens], steps: int, steering: PersistentSteering
    ) -> tuple[Any, Advance]:
        """Starts decoding as `start` does, but every step returns baseline and steered states.

        Both are rows of one batch, so that a step reads the weights once.
        """
        rows = np.tile(np.arange(len(prompts)), 2)
        steering = steering._replace(edit=devices.resident(steering.edit.take(rows)))
        decoder = CachedDecoder(
            self.parts, self.window, [*prompts, *prompts], steps, steering, len(prompts)
        )

        def step(tokens: Any) -> Any:
            return _split_in_half(decoder.step(devices.take_rows(tokens, rows)))

        return _split_in_half(decoder.prefill()), step
