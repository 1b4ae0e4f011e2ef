"""From a classifier's scores to logits whose softmax is a calibrated probability.

The map is affine, so a classifier that is linear in the state stays so.
"""

from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

_PENALTY = 0.05  # on the standardised slopes, against the sum of the rows' losses
_NEARLY_BALANCED = 1.5  # the most rows of one value for each row of another


class Calibration(NamedTuple):
    """An affine map from a classifier's scores to calibrated logits: `scores @ matrix + bias`."""

    matrix: np.ndarray
    bias: np.ndarray

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        return scores @ self.matrix + self.bias[None]


def _standardised(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    center, spread = scores.mean(0, dtype=np.float64), scores.std(0, dtype=np.float64)
    scale = np.where(spread > 0, 1 / spread.clip(1e-300), 0)
    return (scores - center[None]) * scale[None], center, scale


def _affine(
    matrix: np.ndarray, bias: np.ndarray, center: np.ndarray, scale: np.ndarray
) -> Calibration:
    matrix = scale[:, None] * matrix
    return Calibration(matrix, bias - center @ matrix)


def fit_calibration(scores: np.ndarray, labels: np.ndarray) -> Calibration:
    """Logistic regression on scores (n, values) of rows that the classifier has not seen.

    The slopes may not turn a value's own score against it. Held-out scores of a classifier that
    has learned nothing run against the labels, and must not be made to look informative.
    """
    inputs, center, scale = _standardised(scores)
    count = scores.shape[1]
    inputs = np.column_stack([inputs, np.ones(len(inputs))])
    onehot = np.eye(count)[labels]
    is_slope = np.arange(count + 1)[:, None] < count

    def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(count + 1, count)
        logs = scipy.special.log_softmax(inputs @ weights, 1)
        slopes = weights * is_slope
        total = _PENALTY * (slopes**2).sum() - (onehot * logs).sum()
        gradient = 2 * _PENALTY * slopes + inputs.T @ (np.exp(logs) - onehot)
        return total / len(inputs), gradient.ravel() / len(inputs)

    is_diagonal = np.eye(count + 1, count, dtype=bool).ravel()
    is_bias = ~np.repeat(is_slope, count)
    free = is_bias | (~is_diagonal & (count > 2))  # of two scores, each is the other's negative
    bounds = scipy.optimize.Bounds(
        np.where(free, -np.inf, 0), np.where(free | is_diagonal, np.inf, 0)
    )
    best = scipy.optimize.minimize(loss, np.zeros(is_diagonal.size), jac=True, bounds=bounds).x
    weights = best.reshape(count + 1, count)
    return _affine(weights[:-1], weights[-1], center, scale)


def decide(logits: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """(n,): the predicted value of each row, given the values' `shares` of the training rows.

    It is the most probable value. If the values are unbalanced, it is the one with the highest
    ratio of probability to share, since otherwise a rare value would hardly ever be predicted.
    """
    is_balanced = shares.max() <= _NEARLY_BALANCED * shares.min()
    return (logits if is_balanced else logits - np.log(shares)[None]).argmax(1)
