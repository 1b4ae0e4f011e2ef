"""Walks all pairs of a state's h⊥ and a pool state's h∥ (Eq. 17) in tiles.

Neither the (n, words) nor the (n, pool) table is ever whole, also under `grad`.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from geoprobe.core import devices
from geoprobe.core.arrays import matmul, minus_max
from geoprobe.core.head import Head, logits
from geoprobe.core.subspace import Subspace, coordinates_from
from geoprobe.scores.affine.nodes import interpolation
from geoprobe.scores.affine.pairs import pair_sums

# The most logits in a tile of states (on each device) and in a tile of the pool. A pool that
# fits one tile is walked once, and a larger one twice.
STATE_TILE = 2**22
POOL_TILE = 2**26
MOST_ROWS = 2048
_ROWS = 128  # of a tile that is walked from Python
LEAST_TO_SPLIT = 2**20  # logits; with fewer, devices would spend longer talking than summing


class Side(NamedTuple):
    """One side of the counterfactual pairs, h⊥ or h∥, cut into tiles along a first axis."""

    vectors: Array
    weights: Array
    logits: Callable[[Array], Array]  # of one tile's vectors; the largest of each row is 0


class Counterfactual(NamedTuple):
    """All pairs of a state's h⊥ and a pool state's h∥ (Eq. 17), stored as their two sides."""

    rest: Side  # h⊥ of the states, with the bias
    pool: Side  # h∥ of the pool, or the nodes that stand in for it
    own_logits: Callable[[Array], Array]  # what a tile of states' own h∥ adds to the logits
    to_pool: Array | None  # (pool, nodes): interpolates from the nodes, if there are any


Summarise = Callable[[Array, Array, Array, Array], Any]
"""Summarises a tile from its vectors, weights, logits and complete q(x | vector)."""


def state_tile() -> int:
    """The most logits in a tile of states: `STATE_TILE`, or more on an accelerator.

    The size allows for the 16 or so tables of a tile that a backward pass keeps.
    """
    return devices.batch(STATE_TILE, 16 * 4, 2 * POOL_TILE)


def cut(rows: Array, words: int, budget: int, parts: int = 1, pad: str = "edge") -> Array:
    """Cuts rows into equal tiles along a new first axis, padding the end in `jnp.pad`'s mode `pad`.

    A row counts as `words` logits, and a tile has at most `budget` logits for each of `parts`
    devices.
    """
    tiles = -(-len(rows) // (parts * max(1, min(MOST_ROWS, budget // words))))
    size = -(-len(rows) // (tiles * parts)) * parts
    padding = [(0, tiles * size - len(rows))] + [(0, 0)] * (rows.ndim - 1)
    return jnp.pad(rows, padding, mode=pad).reshape(tiles, size, *rows.shape[1:])


def _parts(states: Array, head: Head) -> tuple[int, Callable[[Array], Array]]:
    """How many devices share a tile of these states, and a function that spreads one over them.

    With few logits, that is 1 and the identity.
    """
    if len(states) * len(head.bias) < LEAST_TO_SPLIT:
        return 1, lambda tile: tile
    return jax.device_count(), devices.split_rows


def join(tiles: Array, count: int) -> Array:
    """Joins the tiles that `cut` made into `count` rows again, without the padding."""
    return tiles.reshape(-1, *tiles.shape[2:])[:count]


def map_tiles(function: Callable[..., Any], *tiles: Any) -> Any:
    """`lax.map` that under `grad` keeps one tile's intermediates at a time."""
    if len(tiles[0]) == 1:
        return jax.tree.map(lambda leaf: leaf[None], function(*(tile[0] for tile in tiles)))
    return jax.lax.map(lambda tile: jax.checkpoint(function)(*tile), tiles)


def map_states(function: Callable[[Array], Array], states: Array, head: Head) -> Array:
    """Applies a row-wise function that needs all of a state's logits, one tile at a time."""
    parts, split = _parts(states, head)
    tiles = cut(states, len(head.bias), state_tile(), parts)
    results = map_tiles(lambda tile: function(split(tile)), tiles)
    return devices.gather(join(results, len(states)))


_logits = jax.jit(lambda unembed, tile: devices.gather(unembed(devices.split_rows(tile))))


def padded_rows(count: int) -> np.ndarray:
    """The indices 0 to `count` − 1, repeated from 0 to fill whole tiles, so few shapes compile."""
    return row_tiles(count).ravel()


def row_tiles(count: int) -> np.ndarray:
    """The indices 0 to `count` − 1 in tiles of one size. The last tile is filled from 0 again."""
    size = devices.round_to_devices(_ROWS)
    return np.resize(np.arange(count), (-(-count // size), size))


def logit_tiles(unembed: Callable[[Array], Array], states: np.ndarray) -> Iterator[Array]:
    """Yields the states' logits a tile at a time, in the tiles of `row_tiles`."""
    return (_logits(unembed, states[rows]) for rows in row_tiles(len(states)))


def counterfactual(
    subspace: Subspace,
    states: Float[Array, "n d"],
    weights: Float[Array, " n"],
    pool: Float[Array, "m d"],
    pool_weights: Float[Array, " m"],
    head: Head,
    nodes: int | None,
    known: Float[Array, "n words"] | None = None,
) -> Counterfactual:
    """Sets up all pairs of a state's h⊥ and a pool state's h∥, in tiles.

    If `nodes` is given, that many interpolation nodes stand in for a pool of rank 1. If the states'
    logits are `known`, each state's are appended to its row of a tile.
    """
    # Any origin gives the same pairs. The pool's mean keeps both sides' logits narrow.
    origin = jax.lax.stop_gradient(matmul(pool_weights, pool))[None]
    directions = matmul(head.embeddings, subspace.write)
    coordinates = coordinates_from(subspace, pool, origin)
    to_pool = None
    if subspace.rank == 0:
        coordinates, to_pool = coordinates[:1], jnp.ones((len(pool), 1))
    elif nodes:
        coordinates, to_pool = interpolation(coordinates, directions, nodes)
    if to_pool is not None:
        pool_weights = matmul(pool_weights, to_pool)

    words, width = len(head.bias), states.shape[1]
    parts, split = _parts(states, head)

    def concept_logits(tile: Array) -> Array:
        return tile * directions.T if subspace.rank == 1 else matmul(tile, directions.T)

    def own_logits(tile: Array) -> Array:
        return concept_logits(coordinates_from(subspace, tile[:, :width], origin))

    def rest_logits(tile: Array) -> Array:
        # The logits of `swap(subspace, tile, origin)`. Taken apart like this, their gradient by
        # the subspace needs no product with all the embeddings.
        tile = split(tile)
        whole = logits(head, tile) if known is None else tile[:, width:]
        return minus_max(whole - own_logits(tile))

    # Each tile of states adds to a table the size of the pool's tile, so it should not be far less.
    budget = max(state_tile(), min(len(coordinates) * words, POOL_TILE) // 2)
    return Counterfactual(
        Side(
            cut(states if known is None else jnp.hstack([states, known]), words, budget, parts),
            cut(weights, words, budget, parts, pad="constant"),
            rest_logits,
        ),
        Side(
            cut(coordinates, words, POOL_TILE),
            cut(pool_weights, words, POOL_TILE, pad="constant"),
            lambda tile: minus_max(concept_logits(tile)),
        ),
        own_logits,
        to_pool,
    )


def sweep(
    outer: Side, inner: Side, head: Head, of_outer: Summarise, of_inner: Summarise | None = None
) -> tuple[Any, Any, Array]:
    """Visits every pair, completing q(x | vector) for one tile of `outer` at a time.

    Returns:
        The outer tiles' summaries by `of_outer`, stacked. Then the inner tiles' summaries by
        `of_inner`, which are complete only if `outer` has a single tile. Then the weighted sums
        of the pairs' log normaliser and value entropy.
    """

    def outer_tile(vectors: Array, weights: Array) -> Any:
        outer_logits = outer.logits(vectors)

        def visit(inner_vectors: Array, inner_weights: Array) -> tuple[Array, Any]:
            inner_logits = inner.logits(inner_vectors)
            sums = pair_sums(inner_logits, inner_weights, outer_logits, weights, head)
            summary = None
            if of_inner is not None:
                summary = of_inner(inner_vectors, inner_weights, inner_logits, sums.first)
            return sums.second, (summary, jnp.stack([sums.log_normaliser, sums.value_entropy]))

        def step(total: Array, tile: tuple[Array, Array]) -> tuple[Array, Any]:
            words, rest = jax.checkpoint(visit)(*tile)
            return total + words, rest

        if len(inner.vectors) == 1:
            stacked, rest = map_tiles(visit, inner.vectors, inner.weights)
            words = stacked[0]
        else:
            words, rest = jax.lax.scan(step, jnp.zeros_like(outer_logits), inner[:2])
        return of_outer(vectors, weights, outer_logits, words), *rest

    outer_summaries, inner_summaries, scalars = map_tiles(outer_tile, outer.vectors, outer.weights)
    return outer_summaries, jax.tree.map(lambda leaf: leaf[0], inner_summaries), scalars.sum((0, 1))


def sweep_both(
    pairs: Counterfactual, head: Head, of_rest: Summarise, of_pool: Summarise
) -> tuple[Any, Any, Array]:
    """Visits every pair, and returns the stacked summaries of the h⊥ tiles and of the pool's tiles.

    The third result holds the weighted sums of the pairs' log normaliser and value entropy.
    """
    if len(pairs.pool.vectors) == 1:
        pool, rest, scalars = sweep(pairs.pool, pairs.rest, head, of_pool, of_rest)
    else:
        pool, _, scalars = sweep(pairs.pool, pairs.rest, head, of_pool)
        rest, _, _ = sweep(pairs.rest, pairs.pool, head, of_rest)
    return rest, pool, scalars
