"""A behaviour's direction by each method, from the contrasts' states and gradients at one layer.

The gradient is not preconditioned: neither the Fisher matrix nor the states' covariance raised the
validation shift by more than a twentieth.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from geoprobe.core.arrays import matmul
from geoprobe.core.checks import ArrayLike
from geoprobe.core.errors import InputError
from geoprobe.core.patch import Edit
from geoprobe.core.subspace import Subspace

MEAN_DIFFERENCE, PCA, GRADIENT = "mean-difference", "pca", "gradient"
DO, ERASURE, RANDOM = "do", "erasure", "random"


class Direction(NamedTuple):
    """One method's direction towards one value, at one layer.

    Attributes:
        vector: (d,). For `do` and erasure it leads from `center` to the value's mean state.
        center: (d,): the mean state of all replies.
    """

    method: str
    vector: np.ndarray
    center: np.ndarray

    def edit(self, dose: float) -> Edit:
        """The edit that steers along the direction. Most methods add `dose` times the vector.

        `do` at a dose of 1 sets the coordinate along the vector to the value's mean. A lower dose
        goes that part of the way, and a higher one sets it so many times as far from the center.
        Erasure moves it to the center, and a dose above 1 does no more.
        """
        if self.method not in (DO, ERASURE):
            return Edit(shift=_scale_vector(self.vector, np.float32(dose)))
        distance = np.float32(math.copysign(max(abs(dose), 1), dose) if self.method == DO else 0)
        mask = np.full((1, 1), min(abs(dose), 1), np.float32)
        target, subspace = _compute_target(self.vector, self.center, distance)
        return Edit(target, mask, subspace)


@jax.jit
def _scale_vector(vector: Array, coefficient: Array) -> Float[Array, "1 d"]:
    return coefficient * vector[None]


@jax.jit
def _compute_target(vector: Array, center: Array, distance: Array) -> tuple[Array, Subspace]:
    """Returns the state (1, d) at `distance` times `vector` from `center`, and its span."""
    unit = (vector / jnp.linalg.norm(vector))[:, None]
    return (center + distance * vector)[None], Subspace(unit, unit, center)


def against_others(by_value: Any, value: Any) -> Any:
    """For an array (contrasts, values, ...): one value's entry less the mean of the others'.

    It takes NumPy or JAX arrays, and `value` may be traced.
    """
    differences = by_value[:, value][:, None] - by_value
    return differences.sum(1) / (by_value.shape[1] - 1)


def _compute_principal_component(differences: Float[Array, "n d"]) -> Float[Array, " d"]:
    """Returns the rows' first principal component, with the sign of their mean.

    The rows are not centred, since that would remove what they share. The smaller of the two Gram
    matrices is decomposed.
    """
    rows = differences / jnp.maximum(jnp.abs(differences).max(), 1e-30)
    if len(rows) < rows.shape[1]:
        vector = matmul(jnp.linalg.eigh(matmul(rows, rows.T))[1][:, -1], rows)
        vector /= jnp.maximum(jnp.linalg.norm(vector), 1e-30)
    else:
        vector = jnp.linalg.eigh(matmul(rows.T, rows))[1][:, -1]
    return jnp.where(matmul(vector, rows.mean(0)) < 0, -vector, vector)


@functools.partial(jax.jit, static_argnames="method")
def fit_vector(method: str, states: ArrayLike, gradients: ArrayLike, value: int) -> Array:
    """The unscaled steering vector towards the concept value with the index `value`.

    It comes from that value's entries less the mean of the other values': the mean of those
    differences in `gradients` for the gradient method, their first principal component in `states`
    for PCA, and else their mean in `states`. Both arrays are (contrasts, values, d).
    """
    differences = against_others(gradients if method == GRADIENT else states, value)
    return _compute_principal_component(differences) if method == PCA else differences.mean(0)


@functools.partial(jax.jit, static_argnames="use_pca")
def _compute_direction(
    states: Array, inputs: Array, value: Array, use_pca: bool
) -> tuple[Array, Array, Array, Array]:
    """Returns the scaled vector of `inputs`, the value's offset, the center and a validity flag.

    All methods but PCA differ only in `inputs`, and so share one compilation.
    """
    center = states.mean((0, 1))
    length = jnp.linalg.norm(against_others(states, value).mean(0))
    vector = fit_vector(PCA if use_pca else MEAN_DIFFERENCE, inputs, None, value)
    norm = jnp.linalg.norm(vector)
    is_valid = (length > 1e-6 * jnp.linalg.norm(center)) & (norm > 0)
    return vector * length / norm, states[:, value].mean(0) - center, center, is_valid


def fit_direction(
    method: str, states: ArrayLike, gradients: ArrayLike, value: int, noise: ArrayLike
) -> Direction:
    """Fits a steering direction towards `value`, from arrays of shape (contrasts, values, d).

    A vector that steering adds is scaled to the length of the mean difference. The random method
    uses `noise` in place of `states`. The result's arrays are on the host, for storing.
    """
    inputs = {GRADIENT: gradients, RANDOM: noise}.get(method, states)
    outputs = _compute_direction(states, inputs, value, method == PCA)
    vector, mean_offset, center, is_valid = jax.device_get(outputs)
    if not is_valid:
        raise InputError(
            "The training replies of the values do not differ on average, so there is no "
            "direction; check that each column holds one value."
        )
    return Direction(method, mean_offset if method in (DO, ERASURE) else vector, center)
