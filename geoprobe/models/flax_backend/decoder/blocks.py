"""A block's weights in Flax NNX, and all that it does to each position alone."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from geoprobe.core.arrays import matmul
from geoprobe.core.place import Kind
from geoprobe.models.flax_backend.decoder.architecture import ACTIVATIONS, Architecture, BlockShape
from geoprobe.models.flax_backend.decoder.experts import Stacked, mixture, route
from geoprobe.models.flax_backend.decoder.products import linear

WRITERS = (Kind.ATTENTION_OUT, Kind.MLP_OUT)
"""The kinds of place at the outputs of the two matrices by which a block writes to the stream."""


def writer_name(shape: BlockShape, kind: Kind) -> str:
    """The name of the `Block` attribute that holds the matrix for `kind`, one of `WRITERS`."""
    if kind == Kind.ATTENTION_OUT:
        return "out"
    return "down" if shape.has_dense_mlp else "expert_down"


def norm_of(shape: BlockShape, width: int, rngs: nnx.Rngs) -> nnx.LayerNorm | nnx.RMSNorm:
    """The family's norm, for vectors of this width."""
    if shape.norm == "rms":
        return nnx.RMSNorm(width, epsilon=shape.epsilon, rngs=rngs)
    return nnx.LayerNorm(width, epsilon=shape.epsilon, use_fast_variance=False, rngs=rngs)


def _unscaled_norm(vectors: Array, epsilon: float) -> Array:
    return vectors * jax.lax.rsqrt((vectors**2).mean(-1, keepdims=True) + epsilon)


def _norm_heads(
    norm: nnx.LayerNorm | nnx.RMSNorm, vectors: Float[Array, "tokens heads size"]
) -> Array:
    """Norms the heads one at a time or all together, as the norm's width decides."""
    return norm(vectors.reshape(len(vectors), -1, norm.num_features)).reshape(vectors.shape)


def _rotate(
    vectors: Float[Array, "tokens heads size"], angles: Array, gain: Array, interleaved: bool
) -> Array:
    """Applies rotary positions (Su et al. 2021): for n angles, coordinate k turns with k + n.

    If `interleaved`, 2k turns with 2k + 1. The result has the pair at k and k + n all the same,
    which changes no product of a query and a key.
    """
    turning, rest = jnp.split(vectors, [2 * angles.shape[-1]], axis=-1)
    if interleaved:
        first, second = turning[..., ::2], turning[..., 1::2]
    else:
        first, second = jnp.split(turning, 2, axis=-1)
    cos, sin = gain * jnp.cos(angles)[:, None], gain * jnp.sin(angles)[:, None]
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin, rest], -1)


class Block(nnx.Module):
    """One layer. Its matrices are in `dtype`; sums and the residual stream are in float32."""

    def __init__(self, architecture: Architecture, layer: int, dtype: Any, rngs: nnx.Rngs) -> None:
        self.shape = shape = architecture.shapes[layer]
        options = architecture.layers[layer].arrays()
        width = shape.width
        self.scales = nnx.Variable(options["scales"])
        self.reach = nnx.Variable(options["reach"])
        self.frequencies = nnx.Variable(options["frequencies"])
        matrix = functools.partial(linear, dtype=dtype, rngs=rngs)
        norm = functools.partial(norm_of, shape, rngs=rngs)
        self._make_heads(matrix, norm)
        self._make_mlp(matrix, norm, dtype)
        if shape.input_norms:
            self.attention_norm, self.mlp_norm = norm(width), norm(width)
        if shape.output_norms:
            self.out_norm, self.down_norm = norm(width), norm(width)
        if shape.layer_input:
            self.layer_gate = matrix(width, shape.layer_input)
            self.layer_out = matrix(shape.layer_input, width)
            self.layer_norm = norm(width)
        if shape.scaled_output:
            self.output_scale = nnx.Param(jnp.ones(1))

    def _make_heads(self, matrix: Any, norm: Any) -> None:
        shape, size = self.shape, self.shape.head_size
        self.qkv = matrix(shape.width, shape.projected, bias=shape.qkv_bias)
        self.out = matrix(shape.heads * size, shape.width, bias=shape.out_bias)
        if shape.head_norms:
            together = shape.head_norms == "together"
            self.query_norm = norm(shape.heads * size if together else size)
            if not shape.takes_keys:
                self.key_norm = norm(shape.groups * size if together else size)
        if shape.recurrence:
            self.taps = nnx.Param(jnp.zeros((shape.convolved, 1, shape.recurrence.taps)))
            self.log_fade = nnx.Param(jnp.zeros(shape.heads))
            self.fade_bias = nnx.Param(jnp.zeros(shape.heads))
            self.recall_norm = norm(size)

    def _make_mlp(self, matrix: Any, norm: Any, dtype: Any) -> None:
        shape, width, experts = self.shape, self.shape.width, self.shape.experts
        if shape.has_dense_mlp:
            self.up = matrix(width, shape.inner, bias=shape.mlp_bias)
            self.down = matrix(shape.inner, width, bias=shape.mlp_bias)
            if shape.gated:
                self.gate = matrix(width, shape.inner, bias=shape.mlp_bias)
        if experts:
            self.router = matrix(width, experts.count, dtype=jnp.float32)
            self.expert_gate = Stacked(experts.count, width, experts.inner, dtype)
            self.expert_up = Stacked(experts.count, width, experts.inner, dtype)
            self.expert_down = Stacked(experts.count, experts.inner, width, dtype)
        if experts and experts.beside_dense:
            self.router_scale = nnx.Param(jnp.ones(width))
            self.expert_scales = nnx.Param(jnp.ones(experts.count))
            self.dense_norm, self.expert_norm, self.mixture_norm = (norm(width) for _ in range(3))

    def activation(self, hidden: Array) -> Array:
        """Applies the family's nonlinearity."""
        return ACTIVATIONS[self.shape.activation](hidden)

    def _recurrent_inputs(self, projected: Array) -> dict[Kind, Array]:
        """Splits a recurrent layer's projection into queries, keys, values and gates.

        The projection ends in two more numbers a head, for the strength of writing and the rate of
        fading. They are appended to that head's value.
        """
        shape = self.shape
        units = self.shape.head_inputs[Kind.KEY]
        ends = [units.number * units.size, 2 * units.number * units.size, shape.convolved]
        ends.append(shape.convolved + shape.heads * shape.head_size)
        queries, keys, values, gates, rates = jnp.split(projected, ends, axis=1)
        rates = rates.reshape(-1, 2, shape.heads).swapaxes(1, 2)
        values = jnp.dstack([values.reshape(len(rates), shape.heads, -1), rates])
        return {Kind.QUERY: queries, Kind.KEY: keys, Kind.VALUE: values, Kind.GATE: gates}

    def _attention_inputs(self, projected: Array) -> dict[Kind, Array]:
        """Splits attention's projection into the heads' inputs, normed if the family does that."""
        shape = self.shape
        inputs = {}
        parts = projected.reshape(len(projected), -1, shape.head_size)
        queries, others = jnp.split(parts, [shape.heads * (1 + shape.gated_heads)], axis=1)
        if shape.gated_heads:  # each head's gate follows its query
            queries, inputs[Kind.GATE] = queries[:, ::2], queries[:, 1::2]
        inputs[Kind.QUERY] = _norm_heads(self.query_norm, queries) if shape.head_norms else queries
        if not shape.takes_keys:
            keys, values = others[:, : shape.groups], others[:, -shape.groups :]
            inputs[Kind.KEY] = _norm_heads(self.key_norm, keys) if shape.head_norms else keys
            inputs[Kind.VALUE] = (
                _unscaled_norm(values, shape.epsilon) if shape.value_norm else values
            )
        return inputs

    def heads(self, stream: Float[Array, "tokens d"]) -> dict[Kind, Array]:
        """Projects the stream to queries, keys, values and any gates, with the heads side by side.

        They are normed if the family does that, and do not yet depend on the position. A block that
        reuses an earlier block's keys and values gives neither.
        """
        projected = self.qkv(self.attention_norm(stream) if self.shape.input_norms else stream)
        split = self._recurrent_inputs if self.shape.recurrence else self._attention_inputs
        return {kind: part.reshape(len(stream), -1) for kind, part in split(projected).items()}

    def positioned(
        self, queries: Array, keys: Array, positions: Int[Array, " tokens"]
    ) -> tuple[Array, Array]:
        """The queries and keys that attention multiplies: rotated, and the queries scaled."""
        scale, gain, growth, period = self.scales.get_value()
        if not self.frequencies.size:
            return queries * scale, keys
        angles = positions[:, None] * self.frequencies.get_value()[None]
        queries, keys = (_rotate(v, angles, gain, self.shape.interleaved) for v in (queries, keys))
        scales = scale * (1 + growth * jnp.log1p(positions // period.astype(jnp.int32)))
        return queries * scales[:, None, None], keys

    def gated_heads(self, mixed: Float[Array, "tokens mixed"], gates: Array) -> Array:
        """The heads' outputs after their gates. A recurrence's are normed first."""
        if not self.shape.recurrence:
            return mixed * jax.nn.sigmoid(gates)
        return _norm_heads(self.recall_norm, mixed) * jax.nn.silu(gates)

    def writer(self, kind: Kind) -> nnx.Linear | Stacked:
        """The matrix whose output is the place of this kind, one of `WRITERS`."""
        return getattr(self, writer_name(self.shape, kind))

    def normed_output(self, kind: Kind, written: Float[Array, "tokens d"]) -> Array:
        """What attention or the MLP adds to the stream, from the output of its last matrix."""
        if not self.shape.output_norms:
            return written
        return self.out_norm(written) if kind == Kind.ATTENTION_OUT else self.down_norm(written)

    def output_by_head(self, mixed: Float[Array, "tokens mixed"]) -> Float[Array, "tokens heads d"]:
        """Splits what attention adds to the stream into one term for each head.

        The bias is divided equally among the heads. An output norm scales every term by the factor
        that it gives their sum.
        """
        shape = self.shape
        kernel = self.out.kernel.get_value().astype(jnp.float32)
        by_head = mixed.reshape(len(mixed), shape.heads, -1).swapaxes(0, 1)
        parts = matmul(by_head, kernel.reshape(shape.heads, -1, shape.width)).swapaxes(0, 1)
        parts += self.out(jnp.zeros_like(mixed[:1]))[:, None] / shape.heads
        if not shape.output_norms:
            return parts
        squares = (parts.sum(1, keepdims=True) ** 2).mean(2, keepdims=True)
        assert self.out_norm.scale is not None
        return parts * jax.lax.rsqrt(squares + shape.epsilon) * self.out_norm.scale[None, None]

    def _mlp_inputs(self, stream: Float[Array, "tokens d"], attended: Array) -> Array:
        """The MLP's input, from the block's input `stream` and what attention adds, `attended`."""
        inputs = stream if self.shape.parallel else stream + attended
        return self.mlp_norm(inputs) if self.shape.input_norms else inputs

    def neurons(self, stream: Float[Array, "tokens d"], attended: Array) -> Array:
        """The plain MLP's hidden layer, from the block's input and what attention adds to it."""
        inputs = self._mlp_inputs(stream, attended)
        if self.shape.gated:
            return self.activation(self.gate(inputs)) * self.up(inputs)
        return self.activation(self.up(inputs))

    def routed(self, stream: Float[Array, "tokens d"], attended: Array) -> Array:
        """(tokens, experts): the weights with which the experts' outputs are added."""
        experts = self.shape.experts
        assert experts
        if not experts.beside_dense:
            return route(self.router(self._mlp_inputs(stream, attended)), experts)
        inputs = _unscaled_norm(stream + attended, self.shape.epsilon) / self.shape.width**0.5
        logits = self.router(inputs * self.router_scale.get_value()[None])
        return route(logits, experts) * self.expert_scales.get_value()[None]

    def mixed_experts(self, stream: Array, attended: Array, routed: Array) -> Array:
        """The sum of the experts' outputs, with the weights `routed` (tokens, experts).

        `stream` is the block's input, and `attended` is what attention adds to it.
        """
        experts = self.shape.experts
        stacks = (self.expert_gate, self.expert_up, self.expert_down)
        assert experts
        gate, up, down = (stack.kernel.get_value() for stack in stacks)
        if experts.beside_dense:
            inputs = self.expert_norm(stream + attended)
        else:
            inputs = self._mlp_inputs(stream, attended)
        return mixture(inputs, routed, (gate, up, down), experts, self.activation)

    def finished(self, stream: Float[Array, "tokens d"], layer_input: Array | None) -> Array:
        """The block's output, from the stream to which attention and the MLP have been added.

        `layer_input` is the block's own embedding of the tokens (Gemma 4), or None if it has none.
        """
        if layer_input is not None:
            gated = self.activation(self.layer_gate(stream)) * layer_input
            stream = stream + self.layer_norm(self.layer_out(gated))
        return stream * self.output_scale.get_value()[0] if self.shape.scaled_output else stream
