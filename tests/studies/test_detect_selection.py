"""The cross-validated selection of a detector, on synthetic states and against refits."""

import numpy as np
import pytest
import scipy.sparse
import scipy.special
from sklearn import linear_model

from geoprobe.core import devices
from geoprobe.core.place import EMBEDDING, Place
from geoprobe.data.labelled.splitting import LabelledSplits
from geoprobe.finders.ridge import STRENGTHS
from geoprobe.studies.detect import controls, fitting
from geoprobe.studies.detect.selection import _draw_labellings, select_classifier

ROW_COUNT, WIDTH, LAYERS = 150, 96, [0, 1, 2]


def make_split(labels, group_ids=None):
    group_ids = np.arange(len(labels)) if group_ids is None else group_ids
    indices = np.split(np.arange(len(labels)), [90, 120])
    values = list(map(str, range(labels.max() + 1)))
    return LabelledSplits([], values, labels, group_ids, *indices, {})


def draw_states(labels, signals, seed=0):
    """Returns noise at each site, plus the labels times `signals[layer, pooling]`."""
    rng = np.random.default_rng(seed)
    return {
        (place, pooling): np.float32(
            rng.normal(size=(ROW_COUNT, WIDTH))
            + signals.get((place.layer, pooling), 0) * np.eye(WIDTH)[labels]
        )
        for place in [EMBEDDING, *map(Place, LAYERS)]
        for pooling in ("mean", "last")
    }


def compute_brier(scores, labels):
    errors = []
    for value, column in enumerate(scores.T):
        positives, negatives = column[labels == value], column[labels != value]
        slope = max(positives.mean() - negatives.mean(), 0) * 2
        slope /= positives.var() + negatives.var()
        middle = (positives.mean() + negatives.mean()) / 2
        errors.append(np.mean(scipy.special.expit(slope * (middle - positives)) ** 2))
        errors.append(np.mean(scipy.special.expit(slope * (negatives - middle)) ** 2))
    return 2 * np.mean(errors)


def test_losses_and_penalty_match_refitting_each_fold():
    labels = np.resize([0, 0, 1], ROW_COUNT)
    split, states = make_split(labels), draw_states(labels, {(1, "last"): 2})
    selection = select_classifier(states, LAYERS, LAYERS, split, 0)
    fitted, labels = states[Place(1), "last"][:120].astype(float), labels[:120]
    targets = np.eye(2)[labels] / np.bincount(labels)[None] * 120 - 1
    features = fitted / fitted.std(0)[None]
    fold_ids = split.assign_folds(0)
    held_out = np.empty((len(STRENGTHS) + 1, 120, 2))
    for in_fold in (fold_ids == fold_id for fold_id in range(10)):
        for index, strength in enumerate(STRENGTHS):
            reference = linear_model.Ridge(120 * strength).fit(
                features[~in_fold], targets[~in_fold]
            )
            held_out[index, in_fold] = reference.predict(features[in_fold])
        centered = fitted - fitted[~in_fold].mean(0)[None]
        covariance = centered[~in_fold].T @ targets[~in_fold] / (~in_fold).sum()
        held_out[-1, in_fold] = centered[in_fold] @ covariance
    *ridge_losses, mean_loss = [compute_brier(scores, labels) for scores in held_out]
    ridge, mean = (selection.candidates[1, "last", m] for m in ("classifier", "mean-difference"))
    assert selection.site[:2] == (1, "last")
    assert ridge.strength == STRENGTHS[np.argmin(ridge_losses)]
    assert np.exp([ridge.loss, mean.loss]) == pytest.approx([min(ridge_losses), mean_loss], 1e-3)
    expected_means = [fitted[labels == value].mean(0) for value in (0, 1)]
    np.testing.assert_allclose(selection.fit.value_means, expected_means, atol=1e-5)


def test_test_rows_and_unselectable_layers_do_not_decide():
    labels = np.resize([0, 1], ROW_COUNT)
    states = draw_states(labels, {(0, "mean"): 2, (2, "mean"): 9})
    states[Place(1), "mean"][120:, 0] += 9 * labels[120:]
    states[Place(0), "mean"][120:] = 0
    selection = select_classifier(states, LAYERS, [0, 1], make_split(labels), 0)
    assert selection.site[:2] == (0, "mean")


def test_copies_in_a_group_do_not_validate_each_other():
    group_ids = np.arange(ROW_COUNT) // 3
    labels = group_ids % 2
    states = draw_states(labels, {(1, "mean"): 2.5})
    states[Place(2), "last"] = states[Place(2), "last"][group_ids]  # can only be memorised
    ungrouped = select_classifier(states, LAYERS, LAYERS, make_split(labels), 0)
    grouped = select_classifier(states, LAYERS, LAYERS, make_split(labels, group_ids), 0)
    assert (ungrouped.site[:2], grouped.site[:2]) == ((2, "last"), (1, "mean"))


def test_a_shuffle_is_selected_as_true_labels_would_be():
    labels = np.resize([0, 1], ROW_COUNT)
    split, states = make_split(labels), draw_states(labels, {(0, "mean"): 3})
    selection = select_classifier(states, LAYERS, LAYERS, split, 0)
    for index, shuffled in enumerate(_draw_labellings(split, 0)[1:4], 1):
        shuffled_split = make_split(shuffled)
        object.__setattr__(shuffled_split, "assign_folds", split.assign_folds)
        expected = select_classifier(states, LAYERS, LAYERS, shuffled_split, 0).null_aurocs[0]
        assert selection.null_aurocs[index] == pytest.approx(expected)


def test_batches_are_padded_to_one_shape(monkeypatch):
    labels = np.resize([0, 1], ROW_COUNT)
    split, states = make_split(labels), draw_states(labels, {(2, "last"): 3})
    expected = select_classifier(states, LAYERS, LAYERS, split, 0)
    shapes, fit_layers = [], fitting.fit_layers

    def record_shape(batch, *arguments):
        shapes.append(np.shape(batch))
        return fit_layers(batch, *arguments)

    monkeypatch.setattr(fitting, "fit_layers", record_shape)
    monkeypatch.setattr(devices, "batch", lambda *_: 3)
    selection = select_classifier(states, LAYERS, LAYERS, split, 0)
    assert shapes == [(3, ROW_COUNT, WIDTH)] * 3 and selection.site == expected.site
    for site, candidate in selection.candidates.items():
        assert candidate.loss == pytest.approx(expected.candidates[site].loss, abs=1e-4)


@pytest.mark.quick
def test_sparse_ridge_matches_scikit_learn():
    rng = np.random.default_rng(0)
    indicators, scale = rng.random((40, 70)) < 0.2, rng.random(70)
    targets = rng.normal(size=(40, 3))
    sparse = scipy.sparse.csr_array(indicators.astype(float))
    weights = controls._solve_sparse_ridge(sparse, scale, targets - targets.mean(0), 0.5)
    expected = linear_model.Ridge(0.5).fit(indicators * scale, targets).coef_ * scale
    np.testing.assert_allclose(weights, expected.T, atol=5e-3)
