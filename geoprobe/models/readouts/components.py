"""Linear algebra on one block's weights, which splits a change among its heads."""

from typing import Any

import jax

from geoprobe.core.arrays import matmul
from geoprobe.core.place import Kind
from geoprobe.models.flax_backend.network import FlaxNetwork


@jax.jit
def _compute_input_deltas(
    block: Any, residual: jax.Array, delta: jax.Array
) -> dict[Kind, jax.Array]:
    return jax.jvp(block().heads, (residual,), (delta,))[1]


@jax.jit
def _project_head_deltas(block: Any, bases: Any, sources: Any, read: jax.Array) -> jax.Array:
    before, after = (matmul(block().output_by_head(each), read[None]) for each in (bases, sources))
    return after - before


def compute_input_deltas(
    network: FlaxNetwork, layer: int, residual: jax.Array, delta: jax.Array
) -> dict[Kind, jax.Array]:
    """Returns the first-order change of block `layer`'s queries, keys, values and gates, by kind.

    It is the Jacobian at the block's input `residual` (n, d), times the `delta` (n, d) of it.
    """
    return _compute_input_deltas(network.parts.blocks[layer], residual, delta)


def project_head_deltas(
    network: FlaxNetwork, layer: int, bases: jax.Array, sources: jax.Array, read: jax.Array
) -> jax.Array:
    """Returns (n, heads, rank): the change of each head's term of the residual, times `read`.

    `bases` and `sources` have the heads' outputs side by side, before the output projection.
    """
    return _project_head_deltas(network.parts.blocks[layer], bases, sources, read)
