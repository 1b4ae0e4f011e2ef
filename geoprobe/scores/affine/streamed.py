"""Sums over the whole vocabulary for states whose logits are known, and come a tile at a time.

The pair (i, j) has state i's own logits plus (s_j − s_i) · U, with its coordinates s and the
subspace's effect U on the logits. So no product with the embeddings is left but that for U.

At rank 1 the pool is cut into `bands`. Within one the logits move too little for a sum to
underflow, and all directions share one compiled shape, however far they move the logits.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from geoprobe.core import devices
from geoprobe.core.arrays import entropy, log_matmul, matmul
from geoprobe.core.head import Head
from geoprobe.core.subspace import Subspace, coordinates_from
from geoprobe.scores.affine import tiles
from geoprobe.scores.affine.nodes import BAND_NODES, bands
from geoprobe.scores.affine.sums import split_entropy
from geoprobe.scores.definitions import to_bits

# A band costs about what its 48 nodes would as states of the pool. Timed with a study's largest
# pool, of 512, the exact sum is cheaper from 16 bands on for spillover, and from 11 for the rest.
_MOST_BANDS = 16


class Line(NamedTuple):
    """A subspace of rank 1, prepared for sums over the vocabulary.

    A state's place is its coordinate, in units over which the logits move apart by 1.
    """

    slopes: Float[Array, " words"]  # between ±1/2
    common: float  # the slope that all logits have besides
    factors: Float[Array, "nodes words"]  # by which each of `BAND_NODES` multiplies their weights
    state_places: np.ndarray
    pool: np.ndarray  # the places of the pool's states
    bands: list[tuple[float, np.ndarray]]

    def moves(self, rows: np.ndarray, middle: float) -> np.ndarray:
        """(rows, 1): `middle` less the coordinate of each state in `rows`, in the line's units."""
        return (middle - self.state_places[rows, None]).astype(np.float32)


@jax.jit
def _slopes(embeddings: Array, write: Array) -> tuple[Array, ...]:
    directions = matmul(embeddings, write)[:, 0]
    span = jnp.maximum(jnp.ptp(directions), 1e-3)
    middle = (directions.max() + directions.min()) / 2
    slopes = (directions - middle) / span
    return devices.gather((span, slopes, middle / span, jnp.exp(jnp.outer(BAND_NODES, slopes))))


_project_offsets = jax.jit(coordinates_from)


def _line(subspace: Subspace, head: Head, states: np.ndarray, pool: np.ndarray) -> Line | None:
    if subspace.rank != 1:
        return None
    span, slopes, common, factors = _slopes(head.embeddings, subspace.write)
    state_places, pool_places = (
        float(span) * np.asarray(_project_offsets(subspace, rows, pool[:1]), float)[:, 0]
        for rows in (states, pool)
    )
    found = list(itertools.islice(bands(pool_places), _MOST_BANDS + 1))
    line = Line(slopes, float(common), factors, state_places, pool_places, found)
    return line if len(found) <= _MOST_BANDS else None


@functools.partial(jax.jit, donate_argnames="room", keep_unused=True)
def _moved(known: Array, moves: Array, slopes: Array, room: Array) -> tuple[Array, Array]:
    """Returns `exp(logits − top)` and each row's `top` logit, for logits `known + moves * slopes`.

    The first result overwrites the buffer `room`: on a CPU, fresh memory of this size costs more
    than the sum.
    """
    logits = devices.split_rows(known + moves * slopes[None])
    peak = logits.max(-1, keepdims=True)
    return jnp.exp(logits - peak), devices.gather(peak)


_room = jax.jit(lambda known: devices.split_rows(jnp.zeros_like(known)))


class Tile:
    """A reused buffer, `weights`, of the words' unnormalised probabilities in a tile of states."""

    def __init__(self, line: Line) -> None:
        self._line = line
        self.weights: Any = None

    def move(self, rows: np.ndarray, known: Any, middle: float) -> Array:
        """Sets `weights` for the states `rows` once their coordinate is moved to `middle`.

        `known` holds their logits before the move. Returns each row's top logit after it, which was
        subtracted before the exponential.
        """
        room = _room(known) if self.weights is None else self.weights
        self.weights, peak = _moved(known, self._line.moves(rows, middle), self._line.slopes, room)
        return peak


@jax.jit
def _products(weights: Array, factors: Array) -> Float[Array, "n nodes"]:
    return devices.gather(matmul(weights, factors.T))


@jax.jit
def _log_normalisers(
    subspace: Subspace, directions: Array, pool: Array, states: Array, known: Array
) -> Float[Array, "n m"]:
    if subspace.rank == 0:  # XLA would spend seconds on folding the empty products
        return jax.nn.logsumexp(known, axis=1, keepdims=True).repeat(len(pool), 1)
    origin = pool.mean(0, keepdims=True)
    coordinates, places = (coordinates_from(subspace, part, origin) for part in (states, pool))
    rest = devices.split_rows(known - matmul(coordinates, directions.T))
    table = tiles.map_tiles(
        lambda places: log_matmul(rest, matmul(places, directions.T)).T,
        tiles.cut(places, known.shape[1], tiles.POOL_TILE),
    )
    return devices.gather(tiles.join(table, len(pool)).T)


def log_normalisers(
    subspace: Subspace, states: np.ndarray, head: Head, pool: np.ndarray, known: Iterable[Any]
) -> np.ndarray:
    """log Z_ij, of shape (n, m): the softmax's normaliser for h⊥ of state i and h∥ of pool state j.

    Forced choice compares small probabilities and multiplies them along a word. At rank 1 this
    interpolates the logarithm, so they keep their relative accuracy.
    `known` is the states' `logit_tiles`.
    """
    parts = zip(tiles.row_tiles(len(states)), known, strict=True)
    line = _line(subspace, head, states, pool)
    if not line:
        fixed = subspace, matmul(head.embeddings, subspace.write), pool
        found = [
            np.asarray(_log_normalisers(*fixed, states[rows], logits)) for rows, logits in parts
        ]
        return np.concatenate(found)[: len(states)]
    tile, found = Tile(line), []
    for rows, logits in parts:
        found.append(line.common * (line.pool[None] - line.state_places[rows, None]))
        for middle, to_pool in line.bands:
            peak = np.asarray(tile.move(rows, logits, middle), float)
            at_nodes = np.log(np.asarray(_products(tile.weights, line.factors), float))
            found[-1] += at_nodes @ to_pool.T + peak * to_pool.any(1, keepdims=True).T
    return np.concatenate(found)[: len(states)].astype(np.float32)


@functools.partial(jax.jit, donate_argnames="sums")
def _add_tile(sums: Array, weights: Array, shares: Array, normalisers: Array) -> Array:
    """Adds one tile's terms of Σ_i w_i A_i / Z_ik to `sums`.

    w is `shares`, A the words' `weights`, and Z the `normalisers` at each node k, as in `pairs.py`.
    """
    return devices.gather(sums + matmul((shares[:, None] / normalisers).T, weights))


@jax.jit
def _marginal(sums: Array, shares: Array, factors: Array, to_pool: Array) -> Array:
    return matmul(matmul(shares, to_pool), sums * factors)


@jax.jit
@jax.value_and_grad
def _merged_entropy(words: Array, head: Head) -> Array:
    others, merged = split_entropy(head, words)
    return others + entropy(merged)


@functools.partial(jax.jit, donate_argnames="sums")
@functools.partial(jax.grad, argnums=(0, 1), has_aux=True)
def _band_terms(
    sums: Array, shares: Array, factors: Array, to_pool: Array, head: Head, slopes: Array
) -> tuple[Array, Array]:
    """Differentiates one band's part of spillover with respect to `sums` and `shares`.

    The marginal's entropy enters through its gradient, `slopes`. Through its decorator, the
    function returns the two gradients, and the band's part of the conditional entropy.
    """
    words, at_nodes = sums * factors, matmul(shares, to_pool)
    others, merged = split_entropy(head, words)
    conditional = matmul(at_nodes, others) + matmul(shares, entropy(matmul(to_pool, merged)))
    return matmul(matmul(at_nodes, words), slopes) - conditional, conditional


def spillover(
    subspace: Subspace, states: np.ndarray, head: Head, weights: np.ndarray, known: Iterable[Any]
) -> tuple[float, np.ndarray] | None:
    """Spillover in bits, and its gradient with respect to weights that are held to a sum of 1.

    Returns None if the rank is not 1 or the states need too many bands; `spillover_sum` handles
    those cases. `known`, the states' `logit_tiles`, is iterated twice.
    """
    rows, count = tiles.row_tiles(len(states)), len(states)
    line = _line(subspace, head, states, states[rows.ravel()])
    if not line:
        return None
    shares = np.pad(weights, (0, rows.size - count))
    tile = Tile(line)
    sums = [jnp.zeros_like(line.factors) for _ in line.bands]
    normalisers = []
    for tile_rows, logits, share in zip(rows, known, shares.reshape(rows.shape), strict=True):
        for band, (middle, _) in enumerate(line.bands):
            tile.move(tile_rows, logits, middle)
            normalisers.append(np.asarray(_products(tile.weights, line.factors)))
            sums[band] = _add_tile(sums[band], tile.weights, share, normalisers[-1])

    fixed = [(shares, line.factors, to_pool) for _, to_pool in line.bands]
    marginal = sum(_marginal(band_sums, *rest) for band_sums, rest in zip(sums, fixed, strict=True))
    nats, slopes = _merged_entropy(marginal, head)
    gradient = np.zeros(rows.shape)
    for band, rest in enumerate(fixed):
        (sums[band], direct), conditional = _band_terms(sums[band], *rest, head, slopes)
        nats = nats - conditional
        gradient = gradient + np.asarray(direct).reshape(rows.shape)

    divisors = iter(normalisers)
    for tile_rows, logits, slope in zip(rows, known, gradient, strict=True):
        for (middle, _), by_sums in zip(line.bands, sums, strict=True):
            tile.move(tile_rows, logits, middle)
            slope += (np.asarray(_products(tile.weights, by_sums)) / next(divisors)).sum(1)
    in_bits = gradient.ravel()[:count] / np.log(2)
    return float(to_bits(nats)), in_bits - np.average(in_bits, weights=weights)
