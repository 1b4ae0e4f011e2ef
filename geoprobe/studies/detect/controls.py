"""The control classifiers that see only a text's tokens or its length.

They are cross-validated on the detector's folds, and selected by the same loss.
"""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from geoprobe.core.words import Tokens
from geoprobe.data.labelled.splitting import LabelledSplits
from geoprobe.studies.detect.fitting import compute_log_brier, compute_targets
from geoprobe.studies.detect.selection import (
    Candidate,
    calibrate_candidate,
    fit_sites,
    make_candidate,
    make_design,
)

_PENALTIES = 10.0, 1.0, 0.1
_POWERS = 0, 1, 2


def fit_length_control(lengths: Sequence[int], dataset: LabelledSplits, seed: int) -> Candidate:
    """Fits a ridge regression on a cubic in the logarithm of each text's token count."""
    logs = np.log(lengths) - np.log(lengths).mean()
    features = np.column_stack([logs, logs**2, logs**3]).astype(np.float32)
    design = make_design(dataset, dataset.labels[None], seed)
    ((_, fit),) = fit_sites({"length": features}, ["length"], design, len(dataset.values))
    return make_candidate(fit, dataset)


def _count_ngrams(sequences: Sequence[Tokens]) -> Any:
    """Returns a sparse indicator matrix (texts, features) of unigrams and bigrams."""
    feature_ids: dict[Any, int] = collections.defaultdict(lambda: len(feature_ids))
    rows = [
        [feature_ids[feature] for feature in {*tokens, *itertools.pairwise(tokens)}]
        for tokens in sequences
    ]
    columns = np.concatenate(rows)
    offsets = np.cumsum([0, *map(len, rows)])
    return scipy.sparse.csr_array((np.ones(len(columns)), columns, offsets))


def _scale_features(indicators: Any, targets: np.ndarray, power: int) -> np.ndarray:
    """Returns each feature's scale, such that the rows of `indicators` have a mean square of 1.

    At `power` 0 it is the inverse document frequency. Otherwise it is that power of the feature's
    correlation with `targets`: at 2, a word that determines the label outweighs all others.
    """
    frequencies = indicators.sum(0) / len(targets)
    if power:
        deviations = np.outer(np.sqrt(frequencies * (1 - frequencies)), targets.std(0))
        correlations = indicators.T @ targets / len(targets) / deviations.clip(1e-9)
        scale = abs(correlations).max(1) ** power
    else:
        scale = -np.log(frequencies.clip(1 / len(targets)))
    scale = scale * ((frequencies > 0) & (frequencies < 1))
    return scale / max(np.sqrt(frequencies @ scale**2), 1e-12)


def _solve_sparse_ridge(
    indicators: Any, scale: np.ndarray, targets: np.ndarray, penalty: float
) -> np.ndarray:
    """Returns the weights (features, k) of a ridge regression with an intercept.

    Conjugate gradients solve the dual system for all columns of the centred `targets` at once.
    """
    transposed = indicators.T

    def compute_weights(dual: np.ndarray) -> np.ndarray:
        return scale[:, None] ** 2 * (transposed @ dual.reshape(targets.shape))

    def multiply_gram(dual: np.ndarray) -> np.ndarray:
        products = indicators @ compute_weights(dual)
        return (products - products.mean(0)).ravel() + penalty * dual

    gram = scipy.sparse.linalg.LinearOperator((targets.size,) * 2, multiply_gram, dtype=float)
    return compute_weights(scipy.sparse.linalg.cg(gram, targets.ravel(), rtol=1e-3)[0])


def _score_ngrams(
    fitted: Any, targets: np.ndarray, scored: Any, power: int, penalties: Sequence[float]
) -> np.ndarray:
    """Fits on the rows `fitted`, and returns the scores (rows, penalties, k) of `scored`."""
    targets = targets - targets.mean(0)
    scale = _scale_features(fitted, targets, power)
    weights = [_solve_sparse_ridge(fitted, scale, targets, penalty) for penalty in penalties]
    return np.stack([scored @ each - (fitted @ each).mean(0) for each in weights], 1)


def fit_bag_of_words(sequences: Sequence[Tokens], dataset: LabelledSplits, seed: int) -> Candidate:
    """Fits a ridge regression on which tokens, and which pairs of adjacent tokens, a text has.

    The feature scales depend on the labels, so each fold is refitted.
    """
    indicators = _count_ngrams(sequences)
    fitted = indicators[dataset.fitted]
    is_positive = np.eye(len(dataset.values), dtype=bool)[dataset.labels[dataset.fitted]]
    targets = compute_targets(is_positive)
    fold_ids = dataset.assign_folds(seed)
    held_out = np.empty(
        (len(targets), len(_POWERS), len(_PENALTIES), len(dataset.values)), np.float32
    )
    for fold_id in np.unique(fold_ids):
        in_fold = fold_ids == fold_id
        training, scored = fitted[~in_fold], fitted[in_fold]
        for index, power in enumerate(_POWERS):
            held_out[in_fold, index] = _score_ngrams(
                training, targets[~in_fold], scored, power, _PENALTIES
            )
    losses = np.asarray(compute_log_brier(held_out, is_positive[:, None, None]))
    power_index, penalty_index = np.unravel_index(losses.argmin(), losses.shape)
    power, penalty = _POWERS[power_index], _PENALTIES[penalty_index]
    scores = _score_ngrams(fitted, targets, indicators, power, [penalty])[:, 0]
    best_held_out = held_out[:, power_index, penalty_index]
    return calibrate_candidate(penalty, float(losses.min()), best_held_out, scores, dataset)
