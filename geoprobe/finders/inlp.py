"""Iterative nullspace projection (Ravfogel et al. 2020)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from geoprobe.core.arrays import in_float32, matmul, orthonormalise
from geoprobe.core.checks import ArrayLike, as_rank
from geoprobe.core.errors import InputError
from geoprobe.finders.classifier import fit_classifier
from geoprobe.finders.fit import Fit, orthogonal
from geoprobe.finders.labelled import as_labelled
from geoprobe.finders.linear import leading_directions


@jax.jit
def _remove_span(directions: Array, basis: Array) -> tuple[Array, Array]:
    """Returns the part of `directions` outside the orthonormal `basis`, and whether any is left."""
    residuals = directions - matmul(basis, matmul(basis.T, directions))
    return residuals, jnp.linalg.norm(residuals) > 1e-4 * jnp.linalg.norm(directions)


@jax.jit
def _extend_basis(basis: Array, directions: Array) -> Array:
    return orthonormalise(jnp.hstack([basis, directions]))


@in_float32
def fit_inlp(
    states: ArrayLike,
    labels: ArrayLike,
    *,
    rank: int | None = None,
    weights: ArrayLike | None = None,
) -> Fit:
    """Trains a linear classifier, erases its directions, and repeats until `rank` are erased.

    `rank` is by default the number of classes minus one, which is one round; the other arguments
    are those of `fit_mean_difference`. `history` has each classifier's distance from its optimum.
    """
    data = as_labelled(states, labels, weights)
    states, labels, weights, center, *_ = data
    rank = as_rank(rank, labels.shape[1], states.shape[1])
    subspace = orthogonal(np.zeros((states.shape[1], 0), np.float32), center)
    gaps = []
    while subspace.rank < rank:
        erased = subspace.erase(states) if subspace.rank else states
        classifier = fit_classifier(erased, labels, weights)
        residuals, has_residual = _remove_span(classifier.directions, subspace.write)
        if not has_residual:
            raise InputError(
                f"After {subspace.rank} directions INLP's classifier finds nothing more; "
                f"choose a rank of at most {subspace.rank}."
            )
        new = leading_directions(residuals, min(labels.shape[1] - 1, rank - subspace.rank))
        subspace = orthogonal(_extend_basis(subspace.write, new), center)
        gaps.append(float(classifier.gap))
    history = np.array(gaps, np.float32)
    return Fit(subspace=data.orient(subspace), converged=max(gaps) < 1e-3, history=history)
