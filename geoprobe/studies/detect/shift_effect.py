"""The test of use: shifts texts along the detector's direction, and measures the model's answer."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core.errors import InputError
from geoprobe.core.patch import Edit, Patch
from geoprobe.core.place import Place
from geoprobe.core.rows import Rows
from geoprobe.core.words import with_ends
from geoprobe.data.labelled.loading import Content
from geoprobe.data.labelled.splitting import LabelledSplits
from geoprobe.data.spacing import space_after, with_space
from geoprobe.data.tables.cells import as_cell, is_list
from geoprobe.models.model import Model
from geoprobe.models.readouts.remainder import Remainder
from geoprobe.models.text.spans import SLOT, spans_of
from geoprobe.scores.classification import balancing
from geoprobe.scores.intervals import Estimate, mean
from geoprobe.studies.detect.options import DetectOptions

MAX_SHIFTED_TEXTS = 200


class Question(NamedTuple):
    """A text with `{text}` in it, and the word that answers it for each value."""

    text: str
    answers: list[str]


class ShiftEffect(NamedTuple):
    """How far a shift of the test texts' states changes the model's answer to `question`.

    Attributes:
        gap: The difference in the answers' log odds between the unshifted texts of two values.
        turned: The change in log odds from a shift to another value, as a fraction of `gap`.
        random: That fraction for a shift of equal norm in a random direction.
    """

    question: Question
    text_count: int
    gap: Estimate
    turned: Estimate
    random: Estimate


def check_question(options: DetectOptions, values: Sequence[str]) -> Question | None:
    """Returns the question with its answers in the order of `values`; None if neither is given."""
    question, answers = options.question, options.answers
    if question is None and answers is None:
        return None
    if not isinstance(question, str) or question.count(SLOT) != 1:
        raise InputError(
            f'question must have {SLOT} once, as in "{SLOT} Overall it was", not {question!r:.60}.'
        )
    if isinstance(answers, Mapping):
        by_value = {str(as_cell(value)).casefold(): word for value, word in answers.items()}
        is_complete = len(by_value) == len(values)
        answers = [by_value.get(value.casefold()) for value in values] if is_complete else None
    words = list(answers) if is_list(answers) else []
    are_words = all(isinstance(word, str) and word.strip() for word in words)
    if not (are_words and len(words) == len({word.strip() for word in words}) == len(values)):
        raise InputError(
            f"answers needs a distinct word for each of the values {', '.join(values):.200}."
        )
    return Question(question, [word.strip() for word in words])


def _sample_test_rows(dataset: LabelledSplits, seed: int) -> np.ndarray:
    """Samples up to `MAX_SHIFTED_TEXTS` test indices, balanced over the values where possible."""
    indices = np.random.default_rng(seed).permutation(dataset.test)
    labels, value_count = dataset.labels[indices], len(dataset.values)
    max_count = max(MAX_SHIFTED_TEXTS // value_count, 1)
    return np.concatenate([indices[labels == value][:max_count] for value in range(value_count)])


def _prepare_forward_pass(
    model: Model, contents: list[Content], question: Question, place: Place, options: DetectOptions
) -> tuple[Remainder, list[range]]:
    """Returns the pass from `place` on with each text in the question, and the texts' positions."""
    answer_tokens = {
        space: model.tokenizer.answers([with_space(word, space) for word in question.answers])
        for space in (None, True, False)
    }
    max_answer_length = max(len(tokens) for each in answer_tokens.values() for tokens in each)
    max_tokens = min(options.max_tokens, model.tokenizer.window - max_answer_length)
    spans = spans_of(model, contents, options.chat, max_tokens, question.text)
    default_space = space_after(question.text)
    spaces = [default_space if span.space is None else span.space for span in spans]
    answers = [with_ends(answer_tokens[space]) for space in spaces]
    forward_pass = Remainder(model, [span.tokens for span in spans], answers, [place])
    return forward_pass, [span.positions for span in spans]


@jax.jit
def _compute_shifts(value_means: Any, labels: Any, targets: Any, noise: Any) -> tuple[Any, Any]:
    """Returns each text's shift (texts, d) to its target value, and `noise` scaled to its norm."""
    shifts = value_means[targets] - value_means[labels]
    scales = jnp.linalg.norm(shifts, axis=1) / jnp.linalg.norm(noise, axis=1)
    return shifts, noise * scales[:, None]


def measure_shift_effect(
    model: Model,
    dataset: LabelledSplits,
    question: Question,
    place: Place,
    value_means: np.ndarray,
    options: DetectOptions,
) -> ShiftEffect:
    """Shifts all tokens of sampled test texts at `place`, each text towards another value.

    The shift is the difference of two rows of `value_means` (values, d), the mean pooled states, so
    it lies in the subspace. A random shift of equal norm is the control.
    """
    indices = _sample_test_rows(dataset, options.seed)
    labels, group_ids = dataset.labels[indices], dataset.group_ids[indices]
    contents = [dataset.rows[index].content for index in indices]
    forward_pass, positions = _prepare_forward_pass(model, contents, question, place, options)
    rng = np.random.default_rng(options.seed)
    targets = (labels + rng.integers(1, len(value_means), len(labels))) % len(value_means)
    noise = rng.normal(size=(len(labels), value_means.shape[1])).astype(np.float32)
    shifts, noise = _compute_shifts(value_means, labels, targets, noise)
    text_ids = np.arange(len(labels))
    token_text_ids = np.repeat(text_ids, list(map(len, positions)))
    baseline, weights = forward_pass.baseline.words, balancing(labels)

    def compute_log_odds(log_probabilities: np.ndarray) -> np.ndarray:
        target_values = log_probabilities[text_ids, targets].astype(float)
        return target_values - log_probabilities[text_ids, labels]

    def measure_change(deltas: Any) -> Estimate:
        edit = Edit(shift=Rows(deltas, token_text_ids))
        patch = Patch(place, token_text_ids, np.concatenate(positions), edit)
        shifted = forward_pass.run_on_device(text_ids, [patch]).words
        return mean(compute_log_odds(shifted) - compute_log_odds(baseline), weights, group_ids)

    # A text's log odds lie half the gap from the midpoint. Subtracting each answer's mean removes
    # the model's prior for that answer, which would only widen the interval.
    gap = mean(-2 * compute_log_odds(baseline - (weights @ baseline)[None]), weights, group_ids)
    turned, random = (measure_change(deltas).share_of(gap) for deltas in (shifts, noise))
    return ShiftEffect(question, len(labels), gap, turned, random)
