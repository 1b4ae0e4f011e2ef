"""`pattern` reads what the network reads, and writes as the data vary (after Haufe et al. 2014)."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from geoprobe.core.arrays import matmul
from geoprobe.core.checks import ArrayLike
from geoprobe.core.errors import InputError
from geoprobe.core.head import Head, by_value, logits, narrow
from geoprobe.core.subspace import Subspace, truncate_subspace
from geoprobe.finders.balanced import fit_balanced
from geoprobe.finders.fit import Fit, FitAttempt
from geoprobe.finders.linear import centred, compute_singular_basis
from geoprobe.finders.training import Training


@jax.jit
def head_gradients(states: Float[Array, "n d"], head: Head) -> Float[Array, "n later d"]:
    """For each final state, the gradients of the log odds of values 1, 2, ... against value 0.

    Each is the value's mean output embedding less that of value 0, with words weighted by their
    probability within their value.
    """
    words = narrow(head)
    parts = zip(
        by_value(words, logits(words, states)), by_value(words, words.embeddings.T), strict=True
    )
    means = jnp.stack(
        [matmul(jax.nn.softmax(value_logits), vectors.T) for value_logits, vectors in parts], axis=1
    )
    return means[:, 1:] - means[:, :1]


def _compute_pattern(read: Float[Array, "d rank"], states: Array, weights: Array) -> Subspace:
    """The subspace that reads along `read`, with write = Σ read (readᵀ Σ read)⁻¹.

    Σ is the states' covariance. The columns of `write` are scaled to length 1. Zero columns of
    `read` stay zero in both.
    """
    center, offsets = centred(states, weights)
    # The small ridge keeps `write` defined where the states do not vary along `read`.
    ridge = 1e-6 * matmul(weights, offsets**2).mean() + 1e-12
    covariances = matmul(offsets.T, weights[:, None] * matmul(offsets, read)) + ridge * read
    is_padding = ~read.any(0)
    gram = matmul(read.T, covariances) + jnp.diag(is_padding.astype(read.dtype))
    write = matmul(covariances, jnp.linalg.inv(gram))
    lengths = jnp.where(is_padding, 1, jnp.linalg.norm(write, axis=0))[None]
    return Subspace(read * lengths, write / lengths, center)


@functools.partial(jax.jit, static_argnames=("max_rank", "mean_rank"))
def _compute_subspace(
    states: Array, gradients: Array, weights: Array, max_rank: int, mean_rank: int
) -> tuple[Subspace, Array, Array]:
    """Returns `fit_pattern`'s subspace, padded with zero columns, and two ranks.

    The first is the subspace's. The second is that of the mean gradients, up to `max_rank`; the
    subspace is valid only if `mean_rank` equals it.
    """
    weights = weights / weights.sum()
    mean = jnp.tensordot(weights, gradients, 1, precision="highest").T
    basis, actual_mean_rank = compute_singular_basis(mean, max_rank)
    read, rank = -basis[:, :mean_rank], actual_mean_rank
    if mean_rank < max_rank:
        scaled = (gradients * jnp.sqrt(weights)[:, None, None]).reshape(-1, len(mean)).T
        residuals = scaled - matmul(read, matmul(read.T, scaled))
        has_residual = jnp.linalg.norm(residuals) > 1e-4 * jnp.linalg.norm(scaled)
        extra, extra_rank = compute_singular_basis(residuals * has_residual, max_rank - mean_rank)
        read, rank = jnp.hstack([read, extra]), rank + extra_rank
    return _compute_pattern(read, states, weights), rank, actual_mean_rank


def fit_pattern(states: ArrayLike, gradients: ArrayLike, weights: ArrayLike, rank: int) -> Fit:
    """The oblique subspace that reads along the mean gradient of the values' log odds.

    It needs no labels. h⊥ and h∥ come out uncorrelated, and for a linear network a swap of h∥ has
    exactly the effect of a swap of the whole state. Above rank values − 1 it also reads along the
    directions in which the contexts' gradients differ most.

    Args:
        states: (n, d).
        gradients: (n, values − 1, d).
        weights: (n,), on any scale.
        rank: The maximum number of directions; the gradients may span fewer.
    """
    compute = functools.partial(_compute_subspace, states, gradients, weights, rank)
    expected_mean_rank = min(rank, *gradients.shape[1:])
    subspace, actual_rank, mean_rank = compute(expected_mean_rank)
    if not mean_rank:
        raise InputError("The log odds of the values do not depend on these states.")
    if int(mean_rank) < expected_mean_rank:
        subspace, actual_rank, _ = compute(int(mean_rank))
    return Fit(subspace=truncate_subspace(subspace, int(actual_rank)))


def fit_pattern_sites(trainings: Sequence[Training]) -> list[FitAttempt]:
    """Fits the method `pattern` at some sites of one layer, and orients the subspaces.

    It uses `fit_pattern` if they have `gradients`. Otherwise each pair has answers of its own, and
    `fit_balanced` uses the pairs' gradients.
    """
    if trainings[0].gradients is None:
        return fit_balanced(trainings)
    return [training.orient(fit_own_pattern(training)) for training in trainings]


def fit_own_pattern(training: Training) -> Fit:
    """Fits the method `pattern` at one site; see `fit_pattern_sites`."""
    if training.gradients:
        return fit_pattern(training.states, training.gradients(), training.weights, training.rank)
    (attempt,) = fit_balanced([training])
    if isinstance(attempt, str):
        raise InputError(attempt)
    return attempt
