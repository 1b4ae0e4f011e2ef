"""The difference of the class means, which is also R-LACE's optimum."""

from geoprobe.core.arrays import in_float32
from geoprobe.core.checks import ArrayLike
from geoprobe.core.subspace import Subspace
from geoprobe.finders.fit import Fit, orthogonal
from geoprobe.finders.labelled import Labelled, as_labelled
from geoprobe.finders.linear import leading_directions


def mean_subspace(data: Labelled) -> Subspace:
    """The span of the class means' differences."""
    return orthogonal(leading_directions(data.signal, len(data.prior) - 1), data.mean)


@in_float32
def fit_mean_difference(
    states: ArrayLike, labels: ArrayLike, *, weights: ArrayLike | None = None
) -> Fit:
    """The orthogonal subspace spanned by the differences of the class means.

    Args:
        states: (n, d).
        labels: (n,) integers, strings or booleans, or (n, classes) one-hot rows. The class that
            sorts last, such as 1 or True, is on the positive side of each coordinate.
        weights: (n,), on any scale; uniform if None.

    >>> fit_mean_difference([[5, 0], [5, 2]], ["sg", "pl"]).subspace.erase([[5, 0]]).tolist()
    [[5.0, 1.0]]
    """
    data = as_labelled(states, labels, weights)
    return Fit(subspace=data.orient(mean_subspace(data)))
