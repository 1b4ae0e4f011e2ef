"""Float32 ridge regression and its closed-form cross-validation, against float64 refits."""

import jax
import numpy as np
import pytest

from geoprobe.finders import ridge

pytestmark = pytest.mark.quick


def draw_problem(row_count, width):
    """Returns states with an offset, a dominant direction and unequal scales, and two targets."""
    rng = np.random.default_rng(0)
    states = rng.normal(size=(row_count, width))
    states += 2 * rng.normal(size=(row_count, 1))
    targets = states[:, :2] + rng.normal(size=(row_count, 2)) + 3
    states = states * np.geomspace(0.1, 100, width) + 50
    return states.astype(np.float32), targets.astype(np.float32)


def refit_in_float64(states, targets, is_training, strength):
    """Returns all rows' predictions, and the weights, from the normal equations."""
    states, targets = states.astype(float), targets.astype(float)
    features = (states - states[is_training].mean(0)) / states.std(0)
    training = features[is_training]
    gram = training.T @ training + len(states) * strength * np.eye(states.shape[1])
    weights = np.linalg.solve(gram, training.T @ targets[is_training])
    return features @ weights + targets[is_training].mean(0), weights / states.std(0)[:, None]


@jax.jit
def fit_ridge(states, targets, folds, strength):
    decomposition = ridge.decompose_states(states)
    held_out = ridge.make_held_out_predictor(decomposition, targets, folds)(strength)
    return held_out, ridge.solve_weights(decomposition, targets, strength * np.ones(2))


@pytest.mark.parametrize(("row_count", "width"), [(60, 300), (60, 60), (66, 60), (200, 4)], ids=str)
def test_closed_form_matches_refitting_each_fold(row_count, width):
    states, targets = draw_problem(row_count, width)
    fold_ids = np.random.default_rng(1).choice([2, 3, 5, 8], row_count, p=[0.1, 0.2, 0.3, 0.4])
    for strength in (min(ridge.STRENGTHS), max(ridge.STRENGTHS)):
        held_out, weights = fit_ridge(states, targets, ridge.make_folds(fold_ids), strength)
        for fold_id in np.unique(fold_ids):
            in_fold = fold_ids == fold_id
            expected, _ = refit_in_float64(states, targets, ~in_fold, strength)
            np.testing.assert_allclose(held_out[in_fold], expected[in_fold], atol=0.01)
        _, expected = refit_in_float64(states, targets, np.ones(row_count, bool), strength)
        deviations = states.std(0)[:, None]
        np.testing.assert_allclose(weights * deviations, expected * deviations, atol=2e-3)


@pytest.mark.parametrize("width", [4, 300])
def test_constant_states_predict_the_training_mean(width):
    _, targets = draw_problem(60, width)
    folds = ridge.make_folds(np.arange(60) % 2)
    held_out, weights = fit_ridge(np.full((60, width), 0.3, np.float32), targets, folds, 0.003)
    np.testing.assert_allclose(held_out[0], targets[1::2].mean(0), atol=1e-4)
    assert not weights.any()


@pytest.mark.parametrize("width", [4, 300])
def test_a_row_mask_equals_dropping_the_rows(width):
    states, targets = draw_problem(60, width)
    is_training = np.arange(60) % 3 > 0
    targets[~is_training] += 5

    @jax.jit
    def fit_masked(states, targets, row_mask):
        return ridge.solve_weights(ridge.decompose_states(states, row_mask), targets, np.ones(2))

    kept_states = states[is_training]
    _, expected = refit_in_float64(kept_states, targets[is_training], np.ones(40, bool), 1)
    deviations = kept_states.std(0)[:, None]
    weights = fit_masked(states, targets, is_training)
    np.testing.assert_allclose(weights * deviations, expected * deviations, atol=1e-4)
