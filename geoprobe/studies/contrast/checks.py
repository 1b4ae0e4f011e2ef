"""A contrast's verdict: the chosen direction steers, beats shuffles, and generalises to new words.

The null shuffles the test replies too. That makes it an exact permutation test, and one that PCA
can pass, which a shuffle of the training replies changes only in sign.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core.arrays import matmul
from geoprobe.core.progress import progress
from geoprobe.finders.directions import (
    GRADIENT,
    MEAN_DIFFERENCE,
    PCA,
    Direction,
    against_others,
    fit_vector,
)
from geoprobe.models.model import Model
from geoprobe.results.verdict import Check, Verdict
from geoprobe.scores.intervals import Estimate
from geoprobe.studies.common import checks
from geoprobe.studies.contrast.contrast_split import MIN_GROUP_COUNT, ContrastSplit
from geoprobe.studies.contrast.scoring import SteeringScorer
from geoprobe.studies.contrast.trial import SteeringTrial
from geoprobe.studies.contrast.tuning import SteeringTuner

_PERMUTATION_COUNT = 20
"""The minimum for a test at 5%, counting the identity."""


def _check_effect(shift: Estimate, gain: Estimate) -> Check:
    """Checks the test scores. They are averaged over the values, so harm to all replies cancels."""
    text = f"{shift.value:z.2f} nats"
    if shift.has_interval:
        text += " ({:z.2f} to {:z.2f})".format(*shift.interval())
    passed = checks.decide_threshold(shift, 0, fail_below=math.ulp(0))  # exactly 0 fails too
    if passed is False:
        return Check(False, f"Steering fails on the test contrasts: the shift is {text}.")
    if passed is None:
        amount = checks.format_required_data(shift, 0, min_distance=1e-3)
        return Check(
            None, f"A test shift of {text} may be chance; use {amount} prompts and phrasings."
        )
    if checks.decide_threshold(gain, 0, fail_below=0) is False:
        return Check(
            False, f"Steering only suppresses: the wanted replies lose {-gain.value:.2f} nats."
        )
    return Check(True, f"Steering shifts the test contrasts by {text}, over all values.")


def _generate_permutations(group_ids: np.ndarray, value_count: int) -> Iterator[np.ndarray]:
    """Yields distinct permutations of each group's replies, (contrasts, values), identity first."""
    rng = np.random.default_rng(0)
    group_indices = np.unique(group_ids, return_inverse=True)[1]
    permutations = np.tile(np.arange(value_count), (int(group_indices.max()) + 1, 1))
    yielded_keys = set[bytes]()
    while len(yielded_keys) < _PERMUTATION_COUNT:
        # Permutations that differ only in the values' names have the same key.
        key = np.argsort(permutations[0])[permutations].tobytes()
        if key not in yielded_keys:
            yielded_keys.add(key)
            yield permutations[group_indices]
        permutations = rng.permuted(permutations, axis=1)


@functools.partial(jax.jit, static_argnames="use_pca")
def _fit_permutations(
    train_inputs: jax.Array,
    test_gradients: jax.Array,
    reference: np.ndarray,
    permutations: np.ndarray,
    value_index: int,
    use_pca: bool,
) -> tuple[jax.Array, jax.Array]:
    """Returns each permutation's vector, as long as `reference`, and the test shift's slope.

    `permutations` is (count, training and test contrasts, values). A vector of zeros stays zero.
    """

    def fit_permutation(permutation: jax.Array) -> tuple[jax.Array, jax.Array]:
        train_indices, test_indices = jnp.split(permutation[:, :, None], [len(train_inputs)])
        inputs = jnp.take_along_axis(train_inputs, train_indices, 1)
        vector = fit_vector(PCA if use_pca else MEAN_DIFFERENCE, inputs, inputs, value_index)
        vector = vector / jnp.maximum(jnp.linalg.norm(vector), 1e-30) * jnp.linalg.norm(reference)
        gradients = jnp.take_along_axis(test_gradients, test_indices, 1)
        return vector, matmul(against_others(gradients, value_index).mean(0), vector)

    return jax.lax.map(fit_permutation, permutations)


def _check_null(
    tuner: SteeringTuner, test: ContrastSplit, chosen: Sequence[SteeringTrial]
) -> Check:
    """Runs a permutation test, which permutes the replies of each training and test prompt.

    A permutation's direction is fitted as the chosen one was, and one pass measures its KL, which
    grows with the coefficient's square. The test gradients then give its shift at the budget.
    """
    is_one_direction = len(chosen) == 2 and len({(t.method, t.layer) for t in chosen}) == 1
    trials = chosen[:1] if is_one_direction else chosen
    test_gradients = test.compute_gradients(sorted({trial.layer for trial in trials}))

    group_ids = np.concatenate([tuner.train.group_ids, test.group_ids])
    permutations = np.array(list(_generate_permutations(group_ids, len(chosen))), np.int32)

    def predict_shifts(trial: SteeringTrial) -> Iterator[float]:
        inputs = (tuner.gradients if trial.method == GRADIENT else tuner.states)[trial.layer]
        arrays = inputs, test_gradients[trial.layer], trial.direction.vector, permutations
        outputs = _fit_permutations(*arrays, trial.value_index, trial.method == PCA)
        for vector, slope in zip(*jax.device_get(outputs), strict=True):
            direction = Direction(MEAN_DIFFERENCE, vector, trial.direction.center)
            refitted = dataclasses.replace(trial, direction=direction)
            kl = tuner.validation.compute_side_effect(refitted) if slope else 0.0
            yield float(slope) * trial.coefficient * (tuner.budget / max(kl, 1e-12)) ** 0.5

    shifts = zip(*map(predict_shifts, trials), strict=True)
    observed, *shuffled = (
        float(np.mean(by_trial)) for by_trial in progress(shifts, "Shuffling", _PERMUTATION_COUNT)
    )
    return checks.check_permutation_test(
        observed, shuffled, "nats of predicted shift at equal side effect"
    )


def _decode_reply_tokens(model: Model, split: ContrastSplit) -> list[str]:
    token_ids = np.concatenate(split.batch.replies)[:, None].tolist()
    return [word.strip().casefold() for word in model.tokenizer.decode_after_word(token_ids)]


def _check_new_words(
    model: Model, train: ContrastSplit, test: ContrastSplit, chosen: Sequence[SteeringTrial]
) -> Check:
    """Checks that steering generalises to words that no training reply has.

    Among the test tokens in which a contrast's replies differ, it compares the new ones with all.
    A token's score is how much more it gains from steering to its reply's value than to another.
    """
    words = _decode_reply_tokens(model, test)
    all_values = range(len(chosen))
    row_indices, value_indices = np.divmod(test.batch.reply_indices, len(chosen))
    occurrences = set(zip(row_indices.tolist(), value_indices.tolist(), words, strict=True))
    differs = np.array(
        [
            any((row_index, value_index, word) not in occurrences for value_index in all_values)
            for row_index, word in zip(row_indices.tolist(), words, strict=True)
        ]
    )
    is_new = differs & ~np.isin(words, _decode_reply_tokens(model, train))
    if (group_count := len(set(test.group_ids[row_indices[is_new]]))) < MIN_GROUP_COUNT:
        return Check(
            None,
            f"Only {group_count} test prompts have replies that differ in a word "
            "which no training reply has; word the replies in more ways.",
        )
    deltas = np.stack([test.batch.compute_log_prob_deltas(t) for t in chosen], axis=1)
    scores_by_value = np.array([against_others(deltas, index) for index in all_values])
    scores = scores_by_value[value_indices, np.arange(len(words))]
    overall = test.estimate_mean(scores, differs)
    if not checks.decide_threshold(overall, 0):
        return Check(
            None, "The words in which the replies differ show no clear effect to carry over."
        )
    ratio = test.estimate_mean(scores, is_new).share_of(overall)
    return checks.check_generalization(
        ratio, "Steering", "its effect on a token that differs", "contrasts"
    )


def compute_verdict(
    model: Model, tuner: SteeringTuner, test: SteeringScorer, chosen: Sequence[SteeringTrial]
) -> Verdict:
    """Runs the three checks on the test contrasts, which had no part in the choice."""
    count = len(set(test.contrasts.group_ids))
    if count < MIN_GROUP_COUNT:
        text = f"Only {count} prompts are left for testing; give 20 or more in all, and better 60."
        return Verdict(dict.fromkeys(("effect", "null", "new_words"), Check(None, text)))
    scores = test.estimate_scores(chosen)
    return Verdict(
        {
            "effect": _check_effect(scores["shift"], scores["gain"]),
            "null": _check_null(tuner, test.contrasts, chosen),
            "new_words": _check_new_words(model, tuner.train, test.contrasts, chosen),
        }
    )
