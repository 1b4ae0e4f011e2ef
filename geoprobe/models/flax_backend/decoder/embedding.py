"""From tokens to the residual stream, and the whole decoder around its blocks."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from geoprobe.models.flax_backend.decoder.architecture import Architecture
from geoprobe.models.flax_backend.decoder.blocks import Block, norm_of
from geoprobe.models.flax_backend.decoder.products import linear


class Embedding(nnx.Module):
    """The token and position embeddings, and in Gemma 4 a further token embedding a block."""

    def __init__(self, architecture: Architecture, dtype: Any, rngs: nnx.Rngs) -> None:
        shape = architecture.block
        self.scale = architecture.embedding_scale
        self.tokens = nnx.Embed(architecture.vocabulary, shape.width, rngs=rngs)
        self.learned_positions = architecture.learned_positions
        if self.learned_positions:
            self.positions = nnx.Embed(architecture.window, shape.width, rngs=rngs)
        if shape.layer_input:
            width = len(architecture.layers) * shape.layer_input
            self.by_layer = nnx.Embed(architecture.vocabulary, width, param_dtype=dtype, rngs=rngs)
            self.to_layers = linear(shape.width, width, dtype, rngs)
            self.layer_norm = norm_of(shape, shape.layer_input, rngs)

    def __call__(self, tokens: Array, positions: Array) -> Float[Array, "tokens d"]:
        stream = self.tokens(tokens) * self.scale
        return stream + self.positions(positions) if self.learned_positions else stream

    def layer_inputs(self, tokens: Array) -> Float[Array, "layers tokens size"]:
        """Gemma 4's per-layer embeddings: an extra input for each block, made from the tokens."""
        stream = self.tokens(tokens) * self.scale
        size = self.layer_norm.num_features
        projected = self.to_layers(stream).reshape(len(tokens), -1, size) / stream.shape[1] ** 0.5
        stored = self.by_layer(tokens).astype(jnp.float32).reshape(projected.shape) * size**0.5
        return ((self.layer_norm(projected) + stored) / 2**0.5).swapaxes(0, 1)


class Decoder(nnx.Module):
    """All weights up to the final state. The output embedding stands apart."""

    def __init__(self, architecture: Architecture, dtype: Any, rngs: nnx.Rngs) -> None:
        layers = range(len(architecture.layers))
        self.embedding = Embedding(architecture, dtype, rngs)
        self.blocks = nnx.List([Block(architecture, layer, dtype, rngs) for layer in layers])
        self.final_norm = norm_of(architecture.block, architecture.block.width, rngs)
