"""The sign of each coordinate, which a subspace's span leaves open."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from geoprobe.core.arrays import matmul
from geoprobe.core.checks import ArrayLike
from geoprobe.core.subspace import Subspace

_MIN_OFFSET = 1e-4  # in standard deviations of the coordinate; a smaller one is rounding error


@jax.jit
def orient_factors(
    read: Array, write: Array, states: Array, memberships: Array, weights: Array
) -> tuple[Array, Array]:
    """Returns `read` and `write` with the signs of `orient_subspace`. Zero columns stay zero."""
    weights = weights / weights.sum()
    # An offset that all states share would cancel their differences in float32.
    coordinates = matmul(states - states[weights.argmax()][None], read)
    coordinates -= matmul(weights, coordinates)[None]
    deviations = jnp.sqrt(matmul(weights, coordinates**2))
    masses = memberships.T * weights[None]
    means = matmul(masses, coordinates) / jnp.maximum(masses.sum(1, keepdims=True), 1e-30)
    columns = jnp.arange(read.shape[1])
    # The last nonzero row decides a column's sign.
    candidates = jnp.vstack(
        [
            write[jnp.abs(write).argmax(0), columns],
            jnp.where(jnp.abs(means) > _MIN_OFFSET * deviations[None], means, 0),
        ]
    )[::-1]
    signs = jnp.sign(candidates[(candidates != 0).argmax(0), columns])[None]
    return read * signs, write * signs


def orient_subspace(
    subspace: Subspace, states: ArrayLike, memberships: ArrayLike, weights: ArrayLike
) -> Subspace:
    """Flips the subspace's directions so that the last value is on the positive side of each.

    The projection stays the same. The last value's mean coordinate ends up above the mean of all
    states. Where the two are equal, the value before it decides, and so on. Along a coordinate that
    tells no values apart, the largest entry of `write` is positive.

    Args:
        states: (n, d).
        memberships: (n, values): one-hot labels, or each value's probability.
        weights: (n,), on any scale.
    """
    if not subspace.rank:
        return subspace
    # One argument type, so that all callers share a compilation.
    arrays = [
        array if isinstance(array, jax.Array) else np.asarray(array, np.float32)
        for array in (subspace.read, subspace.write, states, memberships, weights)
    ]
    read, write = orient_factors(*arrays)
    return dataclasses.replace(subspace, read=read, write=write)
