"""Joins rows that have something in common, directly or through other rows."""

from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import scipy.sparse.csgraph


def linked(rows: Sequence[Iterable[Hashable]]) -> np.ndarray:
    """Labels the connected components of the rows, where two rows are joined if they share a key.

    The labels count from 0, in order of first appearance.

    >>> linked([["a"], ["b"], ["c", "d"], ["d", "a"]]).tolist()
    [0, 1, 0, 0]
    """
    first: dict[Hashable, int] = {}
    links = [(row, first.setdefault(key, row)) for row, keys in enumerate(rows) for key in keys]
    ends = np.array(links, int).reshape(-1, 2).T
    graph = scipy.sparse.coo_array((np.ones(len(links)), ends), (len(rows),) * 2)
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
