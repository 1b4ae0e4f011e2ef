"""DAS on the linearised network, which needs one gradient for each context and no further pass.

With a base's margin m, its gradient g and Δ = h_source − h_base, the margin after a swap along the
orthonormal columns U is about m + (gᵀU)(UᵀΔ).
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from geoprobe.core.arrays import matmul, orthonormalise
from geoprobe.core.errors import InputError
from geoprobe.finders import minimise
from geoprobe.finders.fit import Fit, orthogonal
from geoprobe.finders.linear import compute_weighted_mean
from geoprobe.finders.training import Training
from geoprobe.scores.interchange import margins

_STEPS, _RATE = 100, 0.1
_REWARD = 0.05  # for each nat of margin, so that a swap which already wins still counts
_OVERSAMPLING, _POWER_STEPS = 8, 4


def _initialize_basis(
    key: Array, gradients: Array, deltas: Array, rank: int
) -> Float[Array, "d rank"]:
    """Returns the top eigenvectors of the symmetric part of Σ g Δᵀ, which maximise the mean margin.

    g is a row of `gradients` and Δ one of `deltas`.
    """

    def multiply(vectors: Array) -> Array:
        return matmul(gradients.T, matmul(deltas, vectors)) + matmul(
            deltas.T, matmul(gradients, vectors)
        )

    width = gradients.shape[1]
    basis = jax.random.normal(key, (width, min(width, 2 * rank + _OVERSAMPLING)))
    basis = jax.lax.fori_loop(0, _POWER_STEPS, lambda _, b: jnp.linalg.qr(multiply(b))[0], basis)
    return matmul(basis, jnp.linalg.eigh(matmul(basis.T, multiply(basis)))[1][:, ::-1][:, :rank])


@functools.partial(jax.jit, static_argnames="rank")
def _optimize_basis(
    key: Array,
    baseline_margins: Float[Array, " pairs"],
    gradients: Float[Array, "pairs d"],
    deltas: Float[Array, "pairs d"],
    weights: Float[Array, " pairs"],
    rank: int,
) -> tuple[Array, Array, Array]:
    """Returns the basis, the loss history, and whether any weighted gradient is nonzero."""

    def compute_loss(vectors: Array) -> Array:
        basis = orthonormalise(vectors)
        swapped = baseline_margins + (matmul(gradients, basis) * matmul(deltas, basis)).sum(1)
        return matmul(weights, jax.nn.softplus(-swapped) - _REWARD * swapped)

    optimiser = minimise.cosine_adam(_RATE / gradients.shape[1] ** 0.5, _STEPS)

    def take_step(carry: tuple[Array, Any], _: None) -> tuple[tuple[Array, Any], Array]:
        loss, gradient = jax.value_and_grad(compute_loss)(carry[0])
        return minimise.step(optimiser, *carry, gradient), loss

    weighted = gradients * weights[:, None]
    start = _initialize_basis(key, weighted, deltas, rank)
    (vectors, _), losses = jax.lax.scan(take_step, (start, optimiser.init(start)), length=_STEPS)
    return orthonormalise(vectors), losses[:: minimise.BLOCK], weighted.any()


def fit_linear_das(training: Training) -> Fit:
    """Fits DAS on the linearised network, by minimising softplus(−margin) − 0.05 · margin.

    The margin is a training pair's log odds of the source's answer after the swap.
    """
    site, pairs = training.site, training.pairs
    assert site and pairs and training.pair_gradients, "a training with pairs has their gradients"
    weights = training.weights[pairs.bases] * training.get_pair_mask()
    basis, history, has_gradient = _optimize_basis(
        training.key,
        margins(site.unchanged_words[pairs.bases], pairs),
        training.pair_gradients(),
        training.deltas,
        (weights / weights.sum()).astype(np.float32),
        training.rank,
    )
    if not has_gradient:
        raise InputError("The log odds of the values do not depend on these states.")
    center = compute_weighted_mean(training.states, training.weights)
    return Fit(subspace=orthogonal(basis, center), history=np.asarray(history))
