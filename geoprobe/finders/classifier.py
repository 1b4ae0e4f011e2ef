"""Logistic regression: INLP's inner step, and the fresh probe that tests an erasure."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from geoprobe.core.arrays import matmul
from geoprobe.finders.linear import centred, covariance, reduce_to_row_space, ridge_solver

_STEPS = 150
_PENALTY = 10.0  # in units of a typical coordinate's variance, over the number of states


class Classifier(NamedTuple):
    """A fitted linear classifier, whose logits are `states @ directions + bias`."""

    directions: Float[Array, "d classes"]
    bias: Float[Array, " classes"]
    gap: Float[Array, ""]  # about how many nats one more step would gain


@jax.jit
def fit_classifier(
    states: Float[Array, "n d"], labels: Float[Array, "n classes"], weights: Float[Array, " n"]
) -> Classifier:
    """Minimises the L2-penalised cross-entropy by accelerated steps under Böhning's bound.

    Half the covariance bounds the Hessian, so one factorisation preconditions every step, and
    there is no step size to tune on badly scaled states.
    """
    mean, offsets = centred(states, weights)
    penalty = _PENALTY * jnp.median(matmul(weights, offsets**2)) * (weights**2).sum()
    offsets, basis = reduce_to_row_space(offsets)  # every step lies in their span
    sample = covariance(offsets, weights)
    penalty = jnp.maximum(penalty, 1e-6 * jnp.trace(sample) + 1e-30)
    factor = ridge_solver(sample / 2, penalty)
    inverse = jax.scipy.linalg.cho_solve(factor, jnp.eye(len(sample)))

    def step(carry: tuple, index: Array) -> tuple[tuple, Array]:
        momentum = index / (index + 3)
        directions, bias = jax.tree.map(lambda new, old: new + momentum * (new - old), *carry)
        errors = jax.nn.softmax(matmul(offsets, directions) + bias[None]) - labels
        errors = errors * weights[:, None]
        gradient = matmul(errors.T, offsets).T + penalty * directions
        change = matmul(inverse, gradient)
        updated = directions - change, bias - 2 * errors.sum(0)
        gap = (change * gradient).sum()
        return (updated, carry[0]), gap

    start = jnp.zeros((len(sample), labels.shape[1])), jnp.log(matmul(weights, labels) + 1e-9)
    ((directions, bias), _), gaps = jax.lax.scan(step, (start, start), jnp.arange(_STEPS))
    directions = directions if basis is None else matmul(basis, directions)
    return Classifier(directions, bias - matmul(mean, directions), gaps[-1])
