"""Linear algebra that several finders use."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from geoprobe.core.arrays import matmul, orthonormalise
from geoprobe.core.checks import ArrayLike


def centred(
    states: Float[Array, "n d"], weights: Float[Array, " n"]
) -> tuple[Float[Array, " d"], Float[Array, "n d"]]:
    """Returns the states' weighted mean, and the states with that mean subtracted."""
    mean = matmul(weights, states)
    return mean, states - mean[None]


def reduce_to_row_space(
    rows: Float[Array, "n d"],
) -> tuple[Float[Array, "n k"], Float[Array, "d k"] | None]:
    """Returns `rows` in an orthonormal basis of k = min(n, d) columns, and that basis.

    So no later step decomposes a d × d matrix for fewer rows. If n ≥ d, the rows are returned as
    they are, and the basis is None.
    """
    if len(rows) >= rows.shape[1]:
        return rows, None
    basis, triangle = jnp.linalg.qr(rows.T)
    return triangle.T, basis


def covariance(offsets: Float[Array, "n d"], weights: Float[Array, " n"]) -> Float[Array, "d d"]:
    """The covariance of centred states."""
    scaled = offsets * jnp.sqrt(weights)[:, None]
    return matmul(scaled.T, scaled)


def ridge_solver(matrix: Float[Array, "d d"], ridge: Array) -> tuple[Array, bool]:
    """The Cholesky factor of `matrix + ridge * I`, in the form that `cho_solve` takes.

    A ridge too small for float32 to resolve is raised to 1e-6 of the matrix's trace.
    """
    ridge = jnp.maximum(ridge, 1e-6 * jnp.trace(matrix) + 1e-30)
    return jax.scipy.linalg.cho_factor(matrix + ridge * jnp.eye(len(matrix)), lower=True)


@functools.partial(jax.jit, static_argnames=("width", "rank"))
def sample_basis(key: Array, width: int, rank: int) -> Float[Array, "d rank"]:
    """Returns the orthonormal basis of a uniformly random subspace."""
    return orthonormalise(jax.random.normal(key, (width, rank)))


@jax.jit
def compute_weighted_mean(states: ArrayLike, weights: ArrayLike) -> Float[Array, " d"]:
    """Returns the mean of `states` (n, d) under `weights` (n,), which may have any scale."""
    return matmul(weights / weights.sum(), states)


@functools.partial(jax.jit, static_argnames="max_rank")
def compute_singular_basis(vectors: ArrayLike, max_rank: int) -> tuple[Array, Array]:
    """Returns the first left singular vectors of `vectors` (d, k) as columns, and their rank.

    There are min(d, k, `max_rank`) columns. Those beyond the rank have negligible singular values,
    and are 0. Each has a product of 0 or less with the first column of `vectors`, so that its sign
    is deterministic.
    """
    basis, singular_values, mixtures = jnp.linalg.svd(vectors, full_matrices=False)
    is_kept = singular_values > 1e-5 * singular_values[0]
    basis = basis * (jnp.where(mixtures[:, 0] > 0, -1, 1) * is_kept)[None]
    return basis[:, :max_rank], is_kept[:max_rank].sum()


def leading_directions(vectors: ArrayLike, max_rank: int) -> Float[Array, "d rank"]:
    """Returns the nonzero columns of `compute_singular_basis`. Waits for their count."""
    basis, rank = compute_singular_basis(vectors, max_rank)
    return basis if int(rank) == basis.shape[1] else basis[:, : int(rank)]
