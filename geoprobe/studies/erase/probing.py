"""The audit's linear probe, cross-validated by cue word on the test pairs, at every layer.

An edit removes the directions that separate its own training words. A probe fitted on those words
therefore drops to chance even if the concept remains readable, so the probe uses test words only.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core.arrays import matmul
from geoprobe.core.place import Place
from geoprobe.data.tasks.task import Task
from geoprobe.finders.ridge import decompose_states, solve_weights
from geoprobe.models.model import Model
from geoprobe.models.readouts.runner import open_network
from geoprobe.scores.draws import Draws
from geoprobe.scores.intervals import as_columns, proportion
from geoprobe.studies.common.pairs.clusters import Decode
from geoprobe.studies.common.pairs.cue_words import find_cues, list_labellings
from geoprobe.studies.erase.result import MIN_PROBE_WORDS, PROBE_SITES, NoProbeReason
from geoprobe.studies.erase.rows import ProbeAudit, ProbeLayerRow
from geoprobe.studies.erase.sites import PairSites
from geoprobe.studies.erase.splitting import TaskSplits, collect_words

RIDGE_STRENGTH = 1.0
"""Fixed, since the probe has no validation words on which to tune it."""
_MAX_FOLD_COUNT = 10


@dataclasses.dataclass(frozen=True, eq=False)
class ProbeDataset:
    """The test pairs that the probe uses, with each sentence's label and fold.

    Attributes:
        pair_indices: (pairs,): indices into the test pairs.
        labels: (pairs, 2): the value index of the base and of the source.
        folds: (pairs, 2): the fold of the base's cue word and of the source's.
        word_count: The number of distinct cue words.
    """

    pair_indices: np.ndarray
    labels: np.ndarray
    folds: np.ndarray
    word_count: int


def _select_pairs(word_ids: np.ndarray, labels: np.ndarray, is_unseen: np.ndarray) -> np.ndarray:
    """Returns the indices of the `is_unseen` pairs whose two labels have `MIN_PROBE_WORDS` each.

    Dropping one label's pairs can take another label below the minimum, hence the loop.
    """
    indices = np.flatnonzero(is_unseen)
    while indices.size:
        label_of_word = np.unique([labels[indices].ravel(), word_ids[indices].ravel()], axis=1)[0]
        has_enough_words = (np.bincount(label_of_word)[labels[indices]] >= MIN_PROBE_WORDS).all(1)
        if has_enough_words.all():
            break
        indices = indices[has_enough_words]
    return indices


def _assign_folds(word_ids: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns (pairs, 2) fold indices: one fold per word, round-robin within each label."""
    _, first_rows, word_indices = np.unique(
        word_ids.ravel(), return_index=True, return_inverse=True
    )
    ranks = np.argsort(np.argsort(labels.ravel()[first_rows], kind="stable"))
    return (ranks % _MAX_FOLD_COUNT)[word_indices].reshape(word_ids.shape)


def build_probe_dataset(
    splits: TaskSplits, kept_splits: Sequence[TaskSplits], decode: Decode
) -> ProbeDataset | NoProbeReason:
    """Selects the test pairs whose cue words the edit never saw, or returns why there is no probe.

    The edit saw every word of the training and validation splits, those of `kept_splits` included.
    """
    tasks = splits.test, splits.train, splits.validation
    if splits.holds_out == "sentences" or any(task.concept for task in tasks):
        return NoProbeReason.UNKNOWN_WORDS
    pairs = [pair for task in tasks for pair in task.pairs]
    values = [value for task in tasks for value in list_labellings(task.pairs, decode)[0]]
    cues = find_cues(pairs, values)
    test_count = len(splits.test.pairs)
    seen_words = collect_words(
        pair for each in (splits, *kept_splits) for pair in each.train.pairs + each.validation.pairs
    )
    is_seen = np.isin(cues.lexemes[:test_count], cues.lexemes[test_count:])
    is_seen |= np.isin(cues.texts[:test_count], list(seen_words))
    indices = _select_pairs(cues.lexemes, cues.values, ~is_seen.any(axis=1))
    if not indices.size:
        return NoProbeReason.TOO_FEW_WORDS
    labels = np.unique(cues.values[indices].ravel(), return_inverse=True)[1].reshape(-1, 2)
    folds = _assign_folds(cues.lexemes[indices], labels)
    if any((folds == fold).any(axis=1).all() for fold in np.unique(folds)):
        return NoProbeReason.TOO_FEW_WORDS  # that fold would have no training pair
    return ProbeDataset(indices, labels, folds, len(np.unique(cues.words[indices])))


@jax.jit
def _predict_held_out(states: jax.Array, targets: jax.Array, is_train: jax.Array) -> jax.Array:
    """Fits one probe per fold on its rows `is_train`, and returns (folds, rows, labels) scores.

    `targets` is one-hot (rows, labels). Any further rows of `states` are padding.
    """
    states = states[: len(targets)]
    strengths = jnp.full(targets.shape[1], RIDGE_STRENGTH)

    def score_fold(fold_is_train: jax.Array) -> jax.Array:
        decomposition = decompose_states(states, fold_is_train)
        weights = solve_weights(decomposition, targets, strengths)
        return matmul(states - decomposition.center[None], weights)

    return jax.lax.map(score_fold, is_train)


def cross_validate_probe(
    states: Sequence[jax.Array], labels: np.ndarray, folds: np.ndarray
) -> np.ndarray:
    """Returns the out-of-fold accuracy (layers, pairs) of a ridge probe.

    A sentence counts as correct if its own label outscores its partner's, so chance is 0.5 for any
    number of labels. A fold's training set excludes whole pairs: a held-out sentence's partner has
    the same frame and another label, and would bias the probe below chance.

    Args:
        states: For each layer (rows, d): all bases, then all sources, then any padding.
        labels: (pairs, 2): label indices from 0.
        folds: (pairs, 2): each sentence's fold.
    """
    own_labels, partner_labels = labels.T.ravel(), labels[:, ::-1].T.ravel()
    targets = np.eye(labels.max() + 1, dtype=np.float32)[own_labels]
    fold_ids, row_folds = np.unique(folds.T.ravel(), return_inverse=True)
    is_train = np.tile((folds != fold_ids[:, None, None]).all(axis=2), 2)
    scores = np.array(jax.device_get([_predict_held_out(s, targets, is_train) for s in states]))
    rows = np.arange(len(own_labels))
    margins = scores[:, row_folds, rows, own_labels] - scores[:, row_folds, rows, partner_labels]
    return ((1 + np.sign(margins)) / 2).reshape(len(states), 2, -1).mean(axis=1)


def _probe_layers(
    model: Model, task: Task, dataset: ProbeDataset, draws: Draws
) -> list[ProbeLayerRow]:
    """Returns one row per layer, with the probe's accuracy at the cue and at the last token."""
    places = [Place(layer) for layer in range(model.layers)]
    sites = PairSites(model, task)
    rows: list[dict[str, Any]] = [{"layer": place.layer} for place in places]
    for field, site_rows in zip(PROBE_SITES, (sites.is_cue, sites.is_last), strict=True):
        packed = sites.pack(sites.contexts[site_rows, 0], sites.positions[site_rows, 0])
        states = packed.compute_states(open_network(model), places)
        accuracies = cross_validate_probe(states, dataset.labels, dataset.folds)
        for row, pair_accuracies in zip(rows, accuracies, strict=True):
            row |= as_columns({field: draws.average(pair_accuracies, proportion)})
    return cast(list[ProbeLayerRow], rows)


def run_probe(
    model: Model,
    erased_model: Model,
    splits: TaskSplits,
    kept_splits: Sequence[TaskSplits],
    test_draws: Draws,
) -> ProbeAudit:
    """Probes both models, and returns the result's field `probe`.

    `test_draws` describes the dependence between the pairs of `splits.test`, for the intervals.
    """
    dataset = build_probe_dataset(splits, kept_splits, model.tokenizer.decode)
    if isinstance(dataset, NoProbeReason):
        return {"skip_reason": dataset.value, "word_count": 0, "before": [], "after": []}
    pairs = tuple(splits.test.pairs[index] for index in dataset.pair_indices)
    task = dataclasses.replace(splits.test, pairs=pairs)
    draws = test_draws.take(dataset.pair_indices)
    return {
        "skip_reason": None,
        "word_count": dataset.word_count,
        "before": _probe_layers(model, task, dataset, draws),
        "after": _probe_layers(erased_model, task, dataset, draws),
    }
