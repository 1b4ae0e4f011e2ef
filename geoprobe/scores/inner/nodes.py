"""Nested Chebyshev nodes, and interpolation from them."""

import functools

import numpy as np

NODE_COUNTS = (2, 3, 5, 9, 17, 33)
"""Numbers of nodes. Each set holds the one before it, so no run of the network is wasted."""


def nodes(count: int) -> np.ndarray:
    """The `count` points at which a Chebyshev polynomial has its extrema, from 1 down to −1."""
    return np.cos(np.pi * np.arange(count) / (count - 1))


@functools.cache
def _to_coefficients(count: int) -> np.ndarray:
    return np.linalg.inv(np.polynomial.chebyshev.chebvander(nodes(count), count - 1))


def interpolation(points: np.ndarray, count: int) -> np.ndarray:
    """The matrix (points, count) that interpolates from `nodes(count)` to `points` in [−1, 1].

    Times a function's values at the nodes, it gives those at the points.
    """
    polynomials = np.cos(np.outer(np.arccos(np.clip(points, -1, 1)), np.arange(count)))
    return (polynomials @ _to_coefficients(count)).astype(np.float32)
