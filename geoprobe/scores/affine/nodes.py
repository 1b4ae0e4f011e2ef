"""At rank 1 a few Chebyshev nodes stand in for the whole pool, so the sums are linear in n.

The pair (i, j) has logits a_i + s_j u, with a scalar s_j. Every quantity that we average over j
is analytic in s on the strip |Im s| < π / (max u − min u), since no sum of the exponentials can
vanish there. Its interpolant at K nodes therefore errs by about ρ^−K, where ρ belongs to the
largest Bernstein ellipse in the strip. K is chosen from that bound, before any sum is taken.

The entropy of q(C | s) is the exception. A value's probability adds up ratios of such sums,
whose phases span twice as much, so it can vanish at half that distance. The probabilities
themselves are analytic on the whole strip, so they are interpolated, and the entropy is taken last.
"""

import functools
import math
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from geoprobe.core.arrays import matmul
from geoprobe.core.checks import ArrayLike, is_traced
from geoprobe.core.head import Head
from geoprobe.core.subspace import Subspace

NODE_COUNTS = (48, 128, 320)
"""The numbers of nodes to choose from. They are few, because each is compiled separately."""

_ERROR = 1e-5
"""The bound on ρ^−K. An entropy over 250,000 words errs by at most some 35 times as much."""

_MARGIN = 1.02  # keeps the coordinates off ±1, where arccos has no derivative


def _interval(coordinates: Array, directions: Array) -> tuple[Array, Array, Array]:
    """The middle and radius of an interval that covers `coordinates`, and the logits' spread.

    `directions` holds each logit's change for a unit of the coordinate. The spread is the most that
    two logits move apart over one radius.
    """
    coordinates, directions = jax.lax.stop_gradient((coordinates, directions))
    span = jnp.maximum(jnp.ptp(directions), 1e-3)
    radius = jnp.maximum(_MARGIN * jnp.ptp(coordinates) / 2, 0.1 / span)
    return (coordinates.max() + coordinates.min()) / 2, radius, radius * span


def _chebyshev(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes between ±1, and the matrix from a function's values there to its coefficients."""
    degrees = np.arange(count)
    angles = (degrees + 0.5) * np.pi / count
    scales = np.where(degrees, 2, 1)[:, None] / count
    return np.cos(angles), np.cos(np.outer(degrees, angles)) * scales


def interpolation(
    coordinates: Float[Array, "m 1"], directions: Float[Array, "words 1"], count: int
) -> tuple[Float[Array, "nodes 1"], Float[Array, "m nodes"]]:
    """Chebyshev nodes that span `coordinates`, and the matrix that interpolates from them.

    The matrix takes a function's values at the nodes to its values at `coordinates`. `directions`
    holds how far each word's logit moves for a unit of the coordinate.
    """
    middle, radius, _ = _interval(coordinates, directions)
    places, to_coefficients = _chebyshev(count)
    position = jnp.clip((coordinates - middle) / radius, -1 + 1e-6, 1 - 1e-6)
    polynomials = jnp.cos(jnp.arccos(position) * np.arange(count, dtype=np.float32)[None])
    nodes = middle + radius * jnp.asarray(places[:, None], jnp.float32)
    return nodes, matmul(polynomials, jnp.asarray(to_coefficients, jnp.float32))


_BAND = math.pi / math.sinh(-math.log(_ERROR) / NODE_COUNTS[0])  # the radius that they serve
BAND_NODES = (_BAND * _chebyshev(NODE_COUNTS[0])[0]).astype(np.float32)
"""The nodes of any band that `bands` yields, as offsets from the band's middle."""


def bands(places: np.ndarray) -> Iterator[tuple[float, Float[np.ndarray, "m nodes"]]]:
    """Covers a pool's coordinates with bands: intervals so short that the fewest nodes suffice.

    `places` holds the coordinates, in units over which the logits move apart by 1. Yields each
    band's middle, and the matrix that interpolates from its nodes to the places. That matrix has
    rows of 0 for the places outside the band.
    """
    uncovered, count = np.ones(len(places), bool), len(BAND_NODES)
    _, to_coefficients = _chebyshev(count)
    while uncovered.any():
        inside = uncovered & (places <= places[uncovered].min() + 2 * _BAND)
        middle = (places[inside].min() + places[inside].max()) / 2
        angles = np.arccos(((places - middle) / _BAND).clip(-1, 1))
        matrix = np.cos(np.outer(angles, np.arange(count))) @ to_coefficients
        yield float(middle), (matrix * inside[:, None]).astype(np.float32)
        uncovered &= ~inside


@jax.jit
def _nodes_needed(subspace: Subspace, pool: Array, head: Head) -> Array:
    coordinates = matmul(pool - pool[:1], subspace.read)
    *_, spread = _interval(coordinates, matmul(head.embeddings, subspace.write))
    return -math.log(_ERROR) / jnp.arcsinh(jnp.pi / spread)


@jax.custom_batching.custom_vmap
def _batch_max(flag: Array) -> Array:
    """The identity, which under `vmap` gives every member the largest value of the batch.

    A `switch` on a batched flag runs all of its branches; on this one it runs the safest needed.
    """
    return flag


@_batch_max.def_vmap
def _batch_max_rule(size: int, batched: list[bool], flag: Array) -> tuple[Array, bool]:
    return _batch_max(flag.max(0)), False


def with_enough_nodes[Result](
    compute: Callable[[int | None], Result],
    subspace: Subspace,
    pool: ArrayLike,
    head: Head,
    fewest: int = 0,
) -> Result:
    """Returns `compute(count)` for the fewest interpolation nodes that meet the error bound.

    `count` is one of `NODE_COUNTS`, and at least `fewest`. Where nodes do not serve, as above rank
    1 or for a small pool, `compute(None)` asks for the exact sum.
    """
    counts = [count for count in NODE_COUNTS if fewest <= count < 0.75 * len(pool)]
    if subspace.rank != 1 or not counts:
        return compute(None)
    needed = _nodes_needed(subspace, pool, head)
    if not is_traced(needed):
        return compute(next((count for count in counts if count >= float(needed)), None))
    # Under `grad` a switch would store every branch's intermediates; recompute them.
    branches = [jax.checkpoint(functools.partial(compute, count)) for count in (*counts, None)]
    return jax.lax.switch(_batch_max((jnp.asarray(counts) < needed).sum()), branches)
