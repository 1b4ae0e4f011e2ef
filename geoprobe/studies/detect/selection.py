"""Selects the layer, pooling, method and penalty by grouped cross-validation.

The folds cover the training and the validation rows together. The shuffles of the permutation test
make the same selection, each with its own labels.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from geoprobe.core import devices
from geoprobe.core.place import EMBEDDING, Place
from geoprobe.core.progress import progress
from geoprobe.core.subspace import Subspace
from geoprobe.data.labelled.splitting import LabelledSplits
from geoprobe.data.splits import shuffle_labels
from geoprobe.finders.calibration import Calibration, decide, fit_calibration
from geoprobe.finders.ridge import STRENGTHS, make_folds
from geoprobe.finders.whitened import build_dual_subspace
from geoprobe.scores.classification import area
from geoprobe.studies.detect import fitting
from geoprobe.studies.detect.fitting import METHODS, FitDesign, LayerFit
from geoprobe.studies.detect.pooling import POOLINGS

_BINARY_SHUFFLE_COUNT = 199
_MULTICLASS_SHUFFLE_COUNT = 39  # a shuffle costs one column of targets per value
_CPU_BATCH_BYTES = 2**28


class ClassifierSite(NamedTuple):
    """A layer, a pooling and a method, which together name one row of the result."""

    layer: int
    pooling: str
    method: str


class Candidate(NamedTuple):
    """One classifier at its best penalty, fitted on all of `LabelledSplits.fitted`.

    Attributes:
        strength: The ridge penalty; None for the mean difference.
        loss: The logarithm of the cross-validated Brier score, with all values weighted equally.
        calibration: Fitted to the cross-validated scores.
        logits: (n, values): the calibrated logits of all rows.
    """

    strength: float | None
    loss: float
    calibration: Calibration
    logits: np.ndarray

    def predict_labels(self, dataset: LabelledSplits) -> np.ndarray:
        """Returns the index (n,) of each row's predicted value."""
        return decide(self.logits, dataset.value_fractions)


class ClassifierSelection(NamedTuple):
    """The result of `select_classifier`.

    Attributes:
        candidates: The classifier of every site.
        site: The selected site, whose arrays are in `fit`.
        embedding_control: The best ridge classifier on the embedding.
        null_aurocs: The test AUROC with the true labels, and then with each shuffle.
        test_labelling_count: The number of distinct test labellings among those.
    """

    candidates: dict[ClassifierSite, Candidate]
    site: ClassifierSite
    fit: LayerFit
    embedding_control: Candidate
    null_aurocs: list[float]
    test_labelling_count: int

    def compute_weights(self) -> tuple[np.ndarray, np.ndarray, Subspace]:
        """Returns the calibrated weight (values, d) and bias (values,), and the concept's subspace.

        The subspace reads with the classifier and writes along the mean difference, which has the
        larger effect on the model.
        """
        fit, calibration = self.fit, self.candidates[self.site].calibration
        weights = fit.weights[METHODS.index(self.site.method)]
        weight, bias = fitting.compose_calibration(weights, fit.center, *calibration)
        subspace = build_dual_subspace(*_subtract_first_value(weights, fit.value_means))
        weight, bias, subspace = jax.device_get((weight, bias, subspace))
        return weight, bias, dataclasses.replace(subspace, center=fit.center)  # type: ignore[arg-type]


@jax.jit
def _subtract_first_value(weights: Any, value_means: Any) -> tuple[jax.Array, jax.Array]:
    """Returns each later value's weights and mean state less the first's, both (d, values − 1)."""
    return weights[:, 1:] - weights[:, :1], (value_means[1:] - value_means[:1]).T


def calibrate_candidate(
    strength: float | None,
    loss: float,
    held_out: np.ndarray,
    scores: np.ndarray,
    dataset: LabelledSplits,
) -> Candidate:
    """Calibrates `scores` of all rows, on the `held_out` scores of the fitted rows."""
    calibration = fit_calibration(held_out, dataset.labels[dataset.fitted])
    return Candidate(strength, loss, calibration, calibration(scores))


def make_candidate(fit: LayerFit, dataset: LabelledSplits, method_index: int = 0) -> Candidate:
    """Calibrates the classifier `METHODS[method_index]` of `fit`, by default ridge regression."""
    strength = None if method_index else STRENGTHS[fit.strength_index]
    held_out, scores = fit.held_out_scores[method_index], fit.scores[method_index]
    loss = float(fit.losses[method_index, 0])
    return calibrate_candidate(strength, loss, held_out, scores, dataset)


def make_design(dataset: LabelledSplits, labellings: np.ndarray, seed: int) -> FitDesign:
    """Builds the design for `labellings` (labellings, n), which label all rows of `dataset`."""
    folds = make_folds(dataset.assign_folds(seed))
    return FitDesign(dataset.fitted, dataset.test, folds, labellings[:, dataset.fitted])


def _draw_labellings(dataset: LabelledSplits, seed: int) -> np.ndarray:
    """Returns the true labels, and then shuffles within the fitted and within the test rows."""
    shuffle_count = _BINARY_SHUFFLE_COUNT if len(dataset.values) == 2 else _MULTICLASS_SHUFFLE_COUNT
    rng = np.random.default_rng(seed)
    labellings = np.tile(dataset.labels, (1 + shuffle_count, 1))
    for labels, rows in itertools.product(labellings[1:], (dataset.fitted, dataset.test)):
        labels[rows] = shuffle_labels(dataset.labels[rows], dataset.group_ids[rows], rng)
    return labellings


def fit_sites[Key](
    states: Any, keys: Sequence[Key], design: FitDesign, value_count: int
) -> Iterator[tuple[Key, LayerFit]]:
    """Yields each key with the fit of `states[key]` (n, d), on the host.

    Consecutive keys of one width are fitted in batches that fit the device's memory. The last batch
    is padded, so that one shape compiles.
    """
    items = ((key, states[key]) for key in keys)
    for shape, same_shape in itertools.groupby(items, lambda item: item[1].shape):
        layer_bytes = fitting.estimate_layer_bytes(shape, design, value_count)
        max_size = devices.batch(max(_CPU_BATCH_BYTES // layer_bytes, 1), layer_bytes, len(keys))
        batch_size = math.ceil(len(keys) / math.ceil(len(keys) / max_size))
        for batch in itertools.batched(same_shape, batch_size):
            arrays = [array for _, array in batch]
            arrays += arrays[-1:] * (batch_size - len(arrays))
            fits = jax.device_get(fitting.fit_layers(arrays, design, value_count))
            for index, (key, _) in enumerate(batch):
                yield key, LayerFit(*(array[index] for array in fits))


def select_classifier(
    states: Any,
    layers: Sequence[int],
    selectable_layers: Collection[int],
    dataset: LabelledSplits,
    seed: int,
) -> ClassifierSelection:
    """Fits every site, and selects the one of `selectable_layers` with the lowest held-out loss.

    `states[place, pooling]` has shape (n, d), for the embedding and for each of `layers`.
    """
    labellings = _draw_labellings(dataset, seed)
    design = make_design(dataset, labellings, seed)
    keys = list(itertools.product([EMBEDDING, *map(Place, layers)], POOLINGS))
    fits = fit_sites(states, keys, design, len(dataset.values))
    candidates: dict[ClassifierSite, Candidate] = {}
    embedding_controls = []
    best_losses = np.full(len(labellings), np.inf)
    test_scores = np.zeros((len(dataset.test), len(labellings), len(dataset.values)), np.float32)
    for (place, pooling), fit in progress(fits, "Fitting", len(keys)):
        if place == EMBEDDING:
            embedding_controls.append(make_candidate(fit, dataset))
            continue
        sites = [ClassifierSite(place.layer, pooling, method) for method in METHODS]
        for method_index, site in enumerate(sites):
            candidates[site] = make_candidate(fit, dataset, method_index)
        if place.layer not in selectable_layers:
            continue
        is_better = fit.losses.min(0) < best_losses
        best_losses[is_better] = fit.losses.min(0)[is_better]
        test_scores[:, is_better] = fit.test_scores[:, is_better]
        if is_better[0]:
            best_site, best_fit = sites[fit.losses[:, 0].argmin()], fit
    test_labellings = labellings[:, dataset.test]
    return ClassifierSelection(
        candidates,
        best_site,
        best_fit,
        min(embedding_controls, key=lambda candidate: candidate.loss),
        [area(test_scores[:, index], labels) for index, labels in enumerate(test_labellings)],
        len(np.unique(test_labellings, axis=0)),
    )
