"""The balanced factors in the form that the tests compare."""

from geoprobe.finders.balanced import compute_balanced_factors


def balance(gradients, deltas, max_rank):
    """Returns the nonzero columns of `compute_balanced_factors`: `read` and `write`."""
    read, write, rank = compute_balanced_factors(gradients, deltas, max_rank)
    return read[:, : int(rank)], write[:, : int(rank)]
