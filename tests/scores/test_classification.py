"""The scores of a classifier, against scikit-learn and against counting."""

import numpy as np
import pytest
import scipy.special
from sklearn import metrics

from geoprobe.data.splits import assign_stratified_splits, shuffle_labels
from geoprobe.finders.calibration import decide, fit_calibration
from geoprobe.scores import classification

pytestmark = pytest.mark.quick


def drawn(count, shares, seed=0, signal=1.0):
    random = np.random.default_rng(seed)
    labels = random.choice(len(shares), count, p=shares)
    return signal * np.eye(len(shares))[labels] + random.normal(size=(count, len(shares))), labels


@pytest.mark.parametrize("shares", [[0.9, 0.1], [0.2, 0.3, 0.5]])
def test_accuracy_and_auroc_are_scikit_learns(shares):
    scores, labels = drawn(300, shares)
    scores, groups = scores.round(1), np.arange(300)
    accuracy = classification.balanced_accuracy(scores.argmax(1), labels, groups)
    assert accuracy.value == pytest.approx(
        metrics.balanced_accuracy_score(labels, scores.argmax(1))
    )
    centred = scores - scores.mean(1, keepdims=True)
    areas = [metrics.roc_auc_score(labels == v, centred[:, v]) for v in range(len(shares))]
    assert classification.auroc(scores, labels, groups).value == pytest.approx(
        np.mean(areas), abs=2e-3
    )
    assert classification.area(scores, labels) == pytest.approx(np.mean(areas), abs=2e-3)


def test_the_aurocs_interval_covers_when_rows_are_copies():
    truth, hits = scipy.special.ndtr(1), 0
    for seed in range(200):
        scores, labels = drawn(60, [0.7, 0.3], seed)
        rows = np.repeat(np.arange(60), 4)
        low, high = classification.auroc(scores[rows], labels[rows], rows).interval()
        hits += low <= truth <= high
    assert hits >= 184


def test_recall_at_one_percent_and_none_from_few_rows():
    scores, labels = drawn(1000, [0.6, 0.4], signal=2)
    found, low, high = classification.recall_at_few_false_positives(scores, labels, np.arange(1000))
    false, true, _ = metrics.roc_curve(labels, scores[:, 1] - scores[:, 0])
    assert low < found == pytest.approx(true[false <= 0.01].max()) and found < high
    few = scores[:200], labels[:200], np.arange(200)
    assert classification.recall_at_few_false_positives(*few) == [None] * 3
    assert (
        classification.calibration_error(scipy.special.softmax(scores[:50], 1), labels[:50]) is None
    )


@pytest.mark.parametrize("shares", [[0.85, 0.15], [0.2, 0.3, 0.5]])
def test_calibration_finds_the_true_probabilities(shares):
    scores, labels = drawn(6000, shares, signal=1.5)
    truth = scipy.special.softmax(1.5 * scores + np.log(shares), 1)
    skewed = 7 * (scores - scores.mean(1, keepdims=True)) + 3
    found = scipy.special.softmax(fit_calibration(skewed, labels)(skewed), 1)
    assert abs(found - truth).mean() < 0.015
    assert classification.calibration_error(found, labels) < 0.02
    assert classification.calibration_error(scipy.special.softmax(skewed, 1), labels) > 0.1


def test_a_rare_value_is_given_where_it_is_likelier_than_usual():
    logits = np.log([[0.7, 0.3], [0.97, 0.03], [0.51, 0.49]])
    assert decide(logits, np.array([0.95, 0.05])).tolist() == [1, 0, 1]
    assert decide(logits, np.array([0.55, 0.45])).tolist() == [0, 0, 0]


def test_a_split_keeps_units_whole_and_each_values_share():
    random = np.random.default_rng(0)
    units = random.integers(150, size=400)
    labels = (units % 10 == 0).astype(int)
    parts = assign_stratified_splits(labels, units, (0.6, 0.2, 0.2), random)
    assert all(len(set(parts[units == unit])) == 1 for unit in set(units))
    for value in (0, 1):
        shares = np.bincount(parts[labels == value]) / (labels == value).sum()
        np.testing.assert_allclose(shares, [0.6, 0.2, 0.2], atol=0.05)
    mixed = shuffle_labels(labels, units, random)
    assert mixed.sum() == labels.sum() and (mixed != labels).any()
    assert all(len(set(mixed[units == unit])) == 1 for unit in set(units))
