"""The Fantope: symmetric matrices with eigenvalues in [0, 1] that sum to the rank.

It is the convex hull of the orthogonal projections of that rank (Vu et al. 2013).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from geoprobe.core.arrays import matmul


class Point(NamedTuple):
    """A point of the Fantope, kept as the factors of `vectors @ diag(values) @ vectors.T`.

    The largest eigenvalue comes first.
    """

    vectors: Float[Array, "d columns"]
    values: Float[Array, " columns"]

    def times(self, other: Array) -> Array:
        """Multiplies the point's matrix by `other`, without forming the matrix."""
        return matmul(self.vectors, self.values[:, None] * matmul(self.vectors.T, other))


def project_capped_simplex(values: Float[Array, " k"], total: int) -> Float[Array, " k"]:
    """The nearest vector with entries in [0, 1] that sum to `total`.

    It is `clip(values - shift, 0, 1)`. The sum is piecewise linear in the shift, with a corner
    wherever an entry meets a bound, so interpolating between the corners is exact.
    """
    shifts = jnp.sort(jnp.concatenate([values, values - 1]))[::-1]
    sums = jnp.clip(values[None] - shifts[:, None], 0, 1).sum(1)
    return jnp.clip(values - jnp.interp(float(total), sums, shifts), 0, 1)


def _project(matrix: Array, rank: int, columns: int) -> Point:
    values, vectors = jnp.linalg.eigh(matrix)
    values, vectors = values[::-1][:columns], vectors[:, ::-1][:, :columns]
    return Point(vectors, project_capped_simplex(values, rank))


def dense_step(
    point: Point, left: Float[Array, "d k"], right: Float[Array, "d k"], rank: int
) -> Point:
    """Adds the symmetric part of `left @ right.T` to the point, and projects on the Fantope.

    It takes a d × d eigendecomposition.
    """
    current = matmul(point.vectors * point.values[None], point.vectors.T)
    return _project(current + matmul(left, right.T), rank, len(point.values))


def thin_step(
    point: Point, left: Float[Array, "d k"], right: Float[Array, "d k"], rank: int
) -> Point:
    """Adds the symmetric part of `left @ right.T` to the point, and projects on the Fantope.

    Unlike `dense_step` it works within the span of the point and the update. The point keeps its
    number of columns.
    """
    basis, factors = jnp.linalg.qr(jnp.hstack([point.vectors, left, right]))
    columns = len(point.values)
    vectors, left, right = jnp.split(factors, [columns, columns + left.shape[1]], axis=1)
    small = dense_step(Point(vectors, point.values), left, right, rank)
    return Point(matmul(basis, small.vectors), small.values)
