"""A mixture of experts that runs only each token's chosen ones.

The tokens are sorted by expert into tiles of a fixed size, and each tile meets one expert's
matrices. So the work grows with the active experts, and no shape depends on the routing.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from geoprobe.core import devices
from geoprobe.models.flax_backend.decoder.architecture import Experts
from geoprobe.models.flax_backend.decoder.products import product

_SMALLEST_TILE, _LARGEST_TILE = 8, 512


class Stacked(nnx.Module):
    """One matrix for each expert, as (experts, inputs, outputs)."""

    bias = None

    def __init__(self, count: int, inputs: int, outputs: int, dtype: Any) -> None:
        self.kernel = nnx.Param(jnp.zeros((count, inputs, outputs), dtype))


def route(logits: Float[Array, "tokens experts"], experts: Experts) -> Array:
    """Each token's weight on each expert, which is 0 for all but its chosen ones."""
    weights, chosen = jax.lax.top_k(jax.nn.softmax(logits), experts.active)
    weights = weights / weights.sum(1, keepdims=True) if experts.normalised else weights
    return (jax.nn.one_hot(chosen, experts.count) * weights[:, :, None]).sum(1)


def _tiles(chosen: Array, count: int, size: int) -> tuple[Array, Array, Array]:
    """Groups the tokens' choices of experts into tiles of `size` rows, each for one expert.

    `chosen` has the expert of each choice. Those outside 0 to `count` − 1 are left out. An expert's
    choices fill consecutive tiles, of which the last may be partly empty. The number of tiles is
    the most that any routing could need, so some tiles are empty too.

    Returns:
        tile_experts: (tiles,): each tile's expert, or `count` for an empty tile.
        choices: (tiles, size): the index in `chosen` of each row, or `len(chosen)` if it is empty.
        rows: Each choice's row, counted through all tiles; past the last if it is left out.
    """
    tile_count = min(len(chosen), len(chosen) // size + count)
    onehot = jax.nn.one_hot(chosen, count, dtype=jnp.int32)
    ends = (-(-onehot.sum(0) // size)).cumsum()  # of each expert, in tiles
    starts = size * jnp.concatenate([jnp.zeros(1, jnp.int32), ends[:-1]])  # in rows
    rows = (onehot * (starts[None] + onehot.cumsum(0) - 1)).sum(1)
    rows = jnp.where(onehot.any(1), rows, tile_count * size)
    choices = jnp.full(tile_count * size, len(chosen))
    choices = choices.at[rows].set(jnp.arange(len(chosen)), mode="drop")
    tile_experts = (jnp.arange(tile_count)[:, None] >= ends[None]).sum(1)
    return tile_experts, choices.reshape(tile_count, size), rows


def _weighted_sum(
    activation: Callable[[Array], Array], size: int, first: Any, kernels: Any, tokens: Any
) -> Array:
    """Each token's weighted sum over those of its experts whose matrices are in `kernels`.

    These experts are numbered from `first` on; other devices may hold the rest. `tokens` has the
    inputs, the chosen experts and their weights. `size` is the number of rows in a tile.
    """
    inputs, chosen, weights = tokens
    count = len(kernels[0])
    experts, choices, rows = _tiles(chosen.ravel() - first, count, size)

    def through(expert: Array, tile: Array) -> Array:
        gate, up, down = (kernel[expert] for kernel in kernels)
        return product(activation(product(tile, gate)) * product(tile, up), down)

    @jax.checkpoint  # or the backward pass would keep a copy of an expert's matrices for each tile
    def of_tile(pair: tuple[Array, Array]) -> Array:
        return jax.lax.cond(pair[0] < count, through, lambda _, tile: jnp.zeros_like(tile), *pair)

    tiles = inputs.at[choices // chosen.shape[1]].get(mode="fill", fill_value=0)
    outputs = jax.lax.map(of_tile, (experts, tiles)).reshape(-1, inputs.shape[1])
    outputs = outputs.at[rows.reshape(chosen.shape)].get(mode="fill", fill_value=0)
    return (outputs * weights[:, :, None]).sum(1)


def mixture(
    inputs: Float[Array, "tokens d"],
    routed: Float[Array, "tokens experts"],
    kernels: tuple[Array, Array, Array],
    experts: Experts,
    activation: Callable[[Array], Array],
) -> Float[Array, "tokens d"]:
    """The sum of the outputs of each token's experts, weighted by `routed`.

    `kernels` are the experts' gate, up and down matrices. Only the `experts.active` weights of a
    token that are largest in size count.
    """
    chosen = jax.lax.top_k(abs(routed), experts.active)[1]
    tokens = inputs, chosen, jnp.take_along_axis(routed, chosen, 1)
    # A tile holds about half of an expert's even share of the choices, as a power of two.
    half_a_share = max(chosen.size // experts.count // 2, 1)
    size = min(max(1 << (half_a_share - 1).bit_length(), _SMALLEST_TILE), _LARGEST_TILE)
    work = functools.partial(_weighted_sum, activation, size)
    return devices.sum_over_parts(work, kernels, tokens)
