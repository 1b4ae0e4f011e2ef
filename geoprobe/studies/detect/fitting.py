"""Fits and cross-validates the linear classifiers of a batch of layers, in one compiled function.

A *labelling* is one assignment of labels to the fitted rows. The first is the true one, and the
others are the shuffles of the permutation test. Each is only more columns of regression targets,
so all of them share a layer's eigendecomposition and are treated alike.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from geoprobe.core.arrays import matmul
from geoprobe.finders import ridge
from geoprobe.finders.ridge import Folds

METHODS = "classifier", "mean-difference"  # the first is ridge regression


class FitDesign(NamedTuple):
    """The rows, folds and labels that all layers share.

    Attributes:
        fitted_indices, test_indices: Indices into the states' rows.
        folds: Over the positions in `fitted_indices`.
        labellings: (labellings, fitted rows): the true labels, and then any shuffles.
    """

    fitted_indices: np.ndarray
    test_indices: np.ndarray
    folds: Folds
    labellings: np.ndarray


class LayerFit(NamedTuple):
    """The classifiers of one layer and pooling. A `methods` axis follows `METHODS`.

    Attributes:
        strength_index: The index in `ridge.STRENGTHS` of the true labelling's best penalty.
        losses: (methods, labellings): `compute_log_brier`, for ridge at each one's best penalty.
        test_scores: (test rows, labellings, values): the scores of each labelling's best method.
        held_out_scores: (methods, fitted rows, values), for the true labelling like those below.
        scores: (methods, all rows, values): `(states - center) @ weights`.
        weights: (methods, d, values).
        center: (d,).
        value_means: (values, d): the mean state of each value's fitted rows.
    """

    strength_index: np.ndarray
    losses: np.ndarray
    test_scores: np.ndarray
    held_out_scores: np.ndarray
    scores: np.ndarray
    weights: np.ndarray
    center: np.ndarray
    value_means: np.ndarray


@jax.jit
def compute_log_brier(scores: Array, is_positive: Array) -> Array:
    """Returns the log Brier score of held-out `scores` (n, ..., values), with shape (...).

    Each value is scored against the rest, with both classes weighted equally; chance scores 0.5.
    Linear discriminant analysis turns a score into a probability in closed form, so the loss does
    not depend on the scores' scale. Its slope is at least 0: the held-out scores of a classifier
    that has learned nothing are anticorrelated with the labels.

    The logarithm ranks classifiers that make no error, by their margins, where the score
    itself would underflow to 0.
    """
    positive_weights = is_positive / jnp.maximum(is_positive.sum(0, keepdims=True), 1)
    negative_weights = ~is_positive / jnp.maximum((~is_positive).sum(0, keepdims=True), 1)
    weights = (positive_weights + negative_weights) / 2
    positive_mean = (positive_weights * scores).sum(0, keepdims=True)
    negative_mean = (negative_weights * scores).sum(0, keepdims=True)
    deviations = scores - jnp.where(is_positive, positive_mean, negative_mean)
    variance = (weights * deviations**2).sum(0, keepdims=True)
    difference = jnp.maximum(positive_mean - negative_mean, 0)
    slope = difference / (variance + 1e-6 * difference**2 + 1e-30)
    logits = slope * (scores - (positive_mean + negative_mean) / 2)
    log_errors = jax.nn.log_sigmoid(jnp.where(is_positive, -logits, logits))
    return jax.nn.logsumexp(2 * log_errors, (0, -1), b=2 * weights / scores.shape[-1])


def compute_targets[Indicators: (Array, np.ndarray)](is_positive: Indicators) -> Indicators:
    """Returns centred regression targets for indicators (n, ...), with the values weighted equally.

    Each column is a value's indicator, divided by that value's fraction of the rows, minus 1.
    """
    return is_positive / is_positive.mean(0, keepdims=True).clip(1e-9) - 1


def _fit_mean_difference(centered: Array, targets: Array, folds: Folds) -> tuple[Array, Array]:
    """Returns the covariances (d, k) of centred states and targets, and held-out scores (n, k)."""
    products = matmul(centered.T, targets)

    def score_fold(fold: tuple[Array, Array, Array]) -> Array:
        fold_states, fold_targets, training_count = fold
        state_mean = -fold_states.sum(0) / training_count
        target_mean = -fold_targets.sum(0) / training_count
        moments = (products - matmul(fold_states.T, fold_targets)) / training_count
        return matmul(fold_states - state_mean[None], moments - jnp.outer(state_mean, target_mean))

    training_counts = len(targets) - (folds.indices < len(targets)).sum(1)
    by_fold = folds.gather_rows(centered), folds.gather_rows(targets), training_counts
    return products / len(targets), folds.restore_rows(jax.lax.map(score_fold, by_fold))


def _fit_layer(states: Array, design: FitDesign, value_count: int) -> LayerFit:
    is_positive = design.labellings.T[:, :, None] == jnp.arange(value_count)[None, None]
    row_count, labelling_count, _ = is_positive.shape
    targets = compute_targets(is_positive).reshape(row_count, -1)

    def evaluate_scores(held_out: Array) -> tuple[Array, Array]:
        held_out = held_out.reshape(is_positive.shape)
        return compute_log_brier(held_out, is_positive), held_out[:, 0]

    decomposition = ridge.decompose_states(states[design.fitted_indices])
    predict_held_out = ridge.make_held_out_predictor(decomposition, targets, design.folds)
    strengths = jnp.array(ridge.STRENGTHS)
    ridge_losses, ridge_held_out = jax.lax.map(
        lambda strength: evaluate_scores(predict_held_out(strength)), strengths
    )
    # A tie goes to the strongest penalty.
    strength_indices = len(strengths) - 1 - ridge_losses[::-1].argmin(0)
    column_strengths = jnp.repeat(strengths[strength_indices], value_count)
    ridge_weights = ridge.solve_weights(decomposition, targets, column_strengths)

    centered = states - decomposition.center[None]
    mean_weights, held_out = _fit_mean_difference(
        centered[design.fitted_indices], targets, design.folds
    )
    mean_losses, mean_held_out = evaluate_scores(held_out)

    losses = jnp.stack([ridge_losses.min(0), mean_losses])
    uses_ridge = jnp.repeat(losses.argmin(0) == 0, value_count)
    best_weights = jnp.where(uses_ridge[None], ridge_weights, mean_weights)
    test_scores = matmul(centered[design.test_indices], best_weights)
    weights = jnp.stack([ridge_weights[:, :value_count], mean_weights[:, :value_count]])
    arrays = (
        strength_indices[0],
        losses,
        test_scores.reshape(-1, labelling_count, value_count),
        jnp.stack([ridge_held_out[strength_indices[0]], mean_held_out]),
        matmul(centered, weights),
        weights,
        decomposition.center,
        weights[1].T + decomposition.center[None],
    )
    return LayerFit(*arrays)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnames="value_count")
def fit_layers(states: Sequence[Any], design: FitDesign, value_count: int) -> LayerFit:
    """Fits each layer's `states` (rows, d). Every result gains a leading layer axis."""
    return jax.vmap(lambda layer: _fit_layer(layer, design, value_count))(jnp.asarray(states))


def estimate_layer_bytes(shape: tuple[int, ...], design: FitDesign, value_count: int) -> int:
    """Estimates the peak memory that `fit_layers` needs for one layer's states of this `shape`."""
    row_count, width = shape
    column_count = len(design.labellings) * value_count
    return 4 * 8 * (row_count + design.folds.indices.size) * (width + column_count)


@jax.jit
def compose_calibration(
    weights: np.ndarray, center: np.ndarray, matrix: np.ndarray, bias: np.ndarray
) -> tuple[Array, Array]:
    """Returns `(h - center) @ weights @ matrix + bias` as a weight (values, d) and a bias."""
    weight = matmul(weights, matrix).T
    return weight, bias - matmul(weight, center)
