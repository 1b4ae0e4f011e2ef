"""Evaluates a classifier on the test split and the transfer sets."""

from typing import cast

import numpy as np
import scipy.special

from geoprobe.data.labelled.splitting import LabelledSplits
from geoprobe.scores import classification
from geoprobe.scores.intervals import Estimate, as_columns
from geoprobe.studies.detect.result import ClassifierMetrics, ScoreHistogram, SetRow
from geoprobe.studies.detect.scoring import compute_score_weights
from geoprobe.studies.detect.selection import Candidate

_BIN_COUNT, _MAX_MISTAKE_COUNT = 24, 8


def estimate_metrics(
    candidate: Candidate, dataset: LabelledSplits, indices: np.ndarray
) -> dict[str, Estimate]:
    """Returns the `accuracy` on the rows `indices`, and the `auroc` unless they have one label."""
    labels, group_ids = dataset.labels[indices], dataset.group_ids[indices]
    predictions = candidate.predict_labels(dataset)[indices]
    accuracy = classification.balanced_accuracy(predictions, labels, group_ids)
    auroc = classification.auroc(candidate.logits[indices], labels, group_ids)
    return {"accuracy": accuracy, "auroc": auroc} if auroc else {"accuracy": accuracy}


def compute_metrics(
    candidate: Candidate, dataset: LabelledSplits, indices: np.ndarray
) -> ClassifierMetrics:
    """Returns `estimate_metrics` as the fields of a row."""
    fields = as_columns(estimate_metrics(candidate, dataset, indices))
    return cast(ClassifierMetrics, dict.fromkeys(["auroc", "auroc_low", "auroc_high"]) | fields)


def evaluate_set(
    name: str, candidate: Candidate, dataset: LabelledSplits, indices: np.ndarray
) -> SetRow:
    """Returns the row of the set `name`, whose texts are the rows `indices`."""
    logits, labels = candidate.logits[indices], dataset.labels[indices]
    recall, low, high = classification.recall_at_few_false_positives(
        logits, labels, dataset.group_ids[indices]
    )
    probabilities = scipy.special.softmax(logits, 1)
    return {
        "set": name,
        "texts": len(indices),
        **compute_metrics(candidate, dataset, indices),
        "recall": recall,
        "recall_low": low,
        "recall_high": high,
        "calibration_error": classification.calibration_error(probabilities, labels),
    }


def compute_histogram(candidate: Candidate, dataset: LabelledSplits) -> ScoreHistogram:
    """Bins the test texts' scores by label. With over two values, a text is scored for its own."""
    labels, value_count = dataset.labels[dataset.test], len(dataset.values)
    scores = (candidate.logits[dataset.test] * compute_score_weights(labels, value_count)).sum(1)
    edges = np.histogram_bin_edges(scores, _BIN_COUNT)
    counts = [np.histogram(scores[labels == value], edges)[0] for value in range(value_count)]
    return {"edges": edges.tolist(), "counts": np.array(counts).tolist()}


def find_mistakes(candidate: Candidate, dataset: LabelledSplits) -> np.ndarray:
    """Returns the indices of the misclassified test rows whose labels got the least probability."""
    indices = dataset.test[(candidate.predict_labels(dataset) != dataset.labels)[dataset.test]]
    log_probabilities = scipy.special.log_softmax(candidate.logits[indices], 1)
    order = np.argsort(log_probabilities[np.arange(len(indices)), dataset.labels[indices]])
    return indices[order[:_MAX_MISTAKE_COUNT]]
