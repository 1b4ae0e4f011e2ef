"""What a finder returns."""

import dataclasses

import jax
import numpy as np

from geoprobe.core.checks import ArrayLike
from geoprobe.core.subspace import Subspace


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Fit:
    """A fitted subspace.

    Attributes:
        subspace: Its center is the weighted mean of the training states.
        converged: Whether the finder's stopping test passed; True for closed forms.
        history: What that test watches, at the start and after each block of steps; empty for
            closed forms.
    """

    subspace: Subspace
    converged: bool = True
    history: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.float32))


FitAttempt = Fit | str
"""A fit, or the reason why the method found nothing."""


def orthogonal(basis: ArrayLike, center: ArrayLike) -> Subspace:
    """The orthogonal subspace with this orthonormal basis and center."""
    basis, center = jax.device_put((basis, center))
    return Subspace(basis, basis, center)
