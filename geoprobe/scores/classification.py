"""How well some scores tell the values of labelled texts apart, with intervals over their groups.

Every value counts equally, however few rows it has. A value without rows does not count.
"""

import dataclasses
from typing import Any

import numpy as np
import scipy.stats

from geoprobe.scores.intervals import Estimate, by_group, proportion

FALSE_POSITIVES = 0.01
LEAST_NEGATIVES, LEAST_POSITIVES = 300, 20
"""For a recall at 1% false positives. With fewer negatives, under three would set the threshold."""
LEAST_FOR_CALIBRATION = 200
_RESAMPLES = 400
_BINS = 10


def balancing(labels: np.ndarray) -> np.ndarray:
    """(n,): row weights that give each label the same total, and add up to 1."""
    counts = np.bincount(labels)
    return 1 / counts[labels] / np.count_nonzero(counts)


def balanced_accuracy(predicted: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> Estimate:
    """The accuracy within each label, averaged over the labels.

    `groups` numbers each row's group; the interval treats rows of one group as dependent.
    """
    return proportion((predicted == labels).astype(float), balancing(labels), groups)


def _contests(scores: np.ndarray, labels: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """The one-against-rest problems: for each value, its centred scores and a mask of its rows.

    Two values make only one problem, on the difference of their scores.
    """
    present = np.unique(labels)
    centred = scores - scores.mean(1, keepdims=True)
    if len(present) == 2:
        return [(scores[:, present[1]] - scores[:, present[0]], labels == present[1])]
    return [(centred[:, value], labels == value) for value in present if len(present) > 1]


def _placements(scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """DeLong's placement values: for each row, the share of the other class that it ranks rightly.

    That is the share of negatives below a positive, or of positives above a negative.
    """
    below = scipy.stats.rankdata(scores)
    for side in (is_positive, ~is_positive):
        below[side] -= scipy.stats.rankdata(scores[side])
    return np.where(is_positive, below / (~is_positive).sum(), 1 - below / is_positive.sum())


def auroc(scores: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> Estimate | None:
    """The area under the ROC curve, one value against the rest, averaged over the values.

    It is the chance that a row of a value outscores a row of another, and None if there is only one
    value. The influences for the interval are those of DeLong et al. (1988).
    """
    areas, influences = [], []
    for contest, is_positive in _contests(scores, labels):
        placements = _placements(contest, is_positive)
        areas.append(placements[is_positive].mean())
        sizes = np.where(is_positive, is_positive.sum(), (~is_positive).sum())
        influences.append((placements - areas[-1]) / sizes)
    if not areas:
        return None
    weights = balancing(labels)
    influence = by_group(np.mean(influences, 0), groups)
    found = Estimate(float(np.mean(areas)), influence, groups=np.unique(groups))
    return dataclasses.replace(found, trials=1 / float(weights @ weights))


def area(scores: np.ndarray, labels: np.ndarray) -> float:
    """The area under the ROC curve of each value against the rest, averaged over the values.

    `scores` has a column for each value. It is 0.5 if all `labels` are the same. `auroc` gives the
    same number with an interval.
    """
    areas = [
        (scipy.stats.rankdata(contest)[rows].mean() - (rows.sum() + 1) / 2) / (~rows).sum()
        for contest, rows in _contests(scores, labels)
    ]
    return float(np.mean(areas)) if areas else 0.5


def _recalls(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The recall at 1% false positives under each weighting of the examples, a row of `weights`."""
    order = np.lexsort((is_positive, -scores))  # at a tie, the negatives come first
    positives, negatives = (
        weights[:, order] * side[order][None] for side in (is_positive, ~is_positive)
    )
    is_above = negatives.cumsum(1) <= FALSE_POSITIVES * negatives.sum(1, keepdims=True) + 1e-9
    return (positives * is_above).sum(1) / positives.sum(1).clip(1)


def recall_at_few_false_positives(
    scores: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> list[Any]:
    """The recall at 1% false positives and its interval's ends, or three Nones for too few rows.

    The interval is a bootstrap's over the groups, since the threshold is uncertain too.
    """
    contests = _contests(scores, labels)
    if not contests or any(
        rows.sum() < LEAST_POSITIVES or (~rows).sum() < LEAST_NEGATIVES for _, rows in contests
    ):
        return [None] * 3
    names, member = np.unique(groups, return_inverse=True)
    draws = np.random.default_rng(0).poisson(size=(_RESAMPLES + 1, len(names))).astype(np.float32)
    draws[0] = 1
    value, *resampled = np.mean([_recalls(*each, draws[:, member]) for each in contests], 0)
    low, high = np.quantile(resampled, [0.025, 0.975])
    return [float(value), float(min(low, value)), float(max(high, value))]


def calibration_error(probabilities: np.ndarray, labels: np.ndarray) -> float | None:
    """The expected calibration error over ten bins of equal count; None for too few rows.

    It is the mean gap between the top probability and how often that prediction is right.
    """
    if len(labels) < LEAST_FOR_CALIBRATION:
        return None
    confidence = probabilities.max(1)
    gaps = ((probabilities.argmax(1) == labels) - confidence)[np.argsort(confidence)]
    return float(sum(abs(part.sum()) for part in np.array_split(gaps, _BINS)) / len(labels))
