"""The input of the supervised finders."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from geoprobe.core.arrays import matmul
from geoprobe.core.checks import ArrayLike, as_labels, as_states, as_weights
from geoprobe.core.errors import InputError
from geoprobe.core.subspace import Subspace
from geoprobe.finders.linear import centred
from geoprobe.finders.signs import orient_subspace


class Labelled(NamedTuple):
    """Checked, labelled states and their moments."""

    states: Float[Array, "n d"]
    labels: Float[Array, "n classes"]  # one-hot
    weights: Float[Array, " n"]
    mean: Float[Array, " d"]
    variance: Float[Array, ""]  # summed over the coordinates
    prior: Float[Array, " classes"]
    # The covariance of the states with the labels. It spans the differences of the class means.
    signal: Float[Array, "d classes"]

    def orient(self, subspace: Subspace) -> Subspace:
        """Flips the subspace's directions so that the last class's mean coordinates are positive.

        Positive is relative to the mean of all states. The projection stays the same.
        """
        return orient_subspace(subspace, self.states, self.labels, self.weights)


@jax.jit
def _compute_moments(states: Array, labels: Array, weights: Array) -> tuple[Labelled, Array]:
    """Returns the data with their moments, and whether the classes' mean states differ."""
    mean, offsets = centred(states, weights)
    prior, label_offsets = centred(labels, weights)
    signal = matmul((label_offsets * weights[:, None]).T, offsets).T
    variance = matmul(weights, (offsets**2).sum(1))
    has_signal = jnp.abs(signal / prior[None]).max() > 1e-5 * jnp.sqrt(variance)
    return Labelled(states, labels, weights, mean, variance, prior, signal), has_signal


def as_labelled(states: ArrayLike, labels: ArrayLike, weights: ArrayLike | None) -> Labelled:
    """Checks labelled states and computes their moments. Refuses classes with equal mean states."""
    states = as_states(states)
    weights = as_weights(weights, len(states))
    data, has_signal = _compute_moments(states, as_labels(labels, weights), weights)
    if not has_signal:
        raise InputError(
            "Every class has the same mean state (are the rows identical?), so no direction "
            "tells them apart; check that the states belong to the labels."
        )
    return data
