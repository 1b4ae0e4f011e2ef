"""LEACE (Belrose et al. 2023): the least change after which no linear probe finds the labels.

`concept-erasure` also bounds the covariance's trace. That is left out, since its result is no
projection.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from geoprobe.core.arrays import in_float32, matmul
from geoprobe.core.checks import ArrayLike
from geoprobe.core.subspace import Subspace
from geoprobe.finders.fit import Fit
from geoprobe.finders.labelled import as_labelled
from geoprobe.finders.linear import covariance, reduce_to_row_space, ridge_solver
from geoprobe.finders.mean_difference import mean_subspace


@jax.jit
def _read(
    states: Float[Array, "n d"], weights: Float[Array, " n"], means: Subspace
) -> Float[Array, "d rank"]:
    """LEACE's `read`, Σ⁻¹ W (Wᵀ Σ⁻¹ W)⁻¹, for the states' covariance Σ and W = `means.write`.

    It makes the erased states uncorrelated with the coordinates.
    """
    offsets, basis = reduce_to_row_space(states - means.center[None])
    write = means.write if basis is None else matmul(basis.T, means.write)  # it lies in their span
    sample = covariance(offsets, weights)
    sample = sample / jnp.trace(sample)
    # The optimal linear shrinkage of Bodnar et al. (2014), toward a multiple of the identity.
    width = states.shape[1]
    excess = (sample**2).sum() - 1 / width
    shrinkage = jnp.minimum((weights**2).sum() / jnp.maximum(excess, 1e-12), 1)
    factor = ridge_solver((1 - shrinkage) * sample, shrinkage / width)
    solved = jax.scipy.linalg.cho_solve(factor, write)
    solved = solved if basis is None else matmul(basis, solved)
    return matmul(solved, jnp.linalg.inv(matmul(means.write.T, solved)))


@in_float32
def fit_leace(states: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None) -> Fit:
    """The affine, oblique eraser of LEACE. The arguments are those of `fit_mean_difference`.

    It writes along the class means' differences, so erasure equalises the means exactly, however
    poor the covariance estimate. That estimate is shrunk, as in the `concept-erasure` package,
    which keeps it invertible with fewer states than dimensions.
    """
    data = as_labelled(states, labels, weights)
    means = mean_subspace(data)
    read = _read(data.states, data.weights, means)
    return Fit(subspace=data.orient(Subspace(read, means.write, means.center)))
