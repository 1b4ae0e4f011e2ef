"""Answers beside a task's own: some to train on, and some that only the audit sees."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from geoprobe.core.links import linked
from geoprobe.data.tasks.answers import members_of
from geoprobe.data.tasks.task import Pair, Task, pair_of
from geoprobe.models.model import Model
from geoprobe.studies.erase.neighbours import WordIndex, get_word_shape
from geoprobe.studies.erase.splitting import TaskSplits
from geoprobe.studies.erase.task_scores import TaskScores

FROM_TASK, FROM_VOCABULARY = "task", "vocabulary"
_MAX_VALUE_PAIRS = 6  # with more, the vocabulary is not searched
_MAX_CANDIDATES = 12  # pairs of answers, for each two values
_MIN_GAP_FRACTION = 0.3  # of the task's own gap, that a pair of answers must show
_SCREENED_PAIR_COUNT = 16  # training pairs on which that is measured
_MIN_UNSEEN_PAIRS = 5  # test pairs with new answers; with fewer, the vocabulary gives them
_AUDIT_INTERVAL = 3  # of the pairs that are found, each third is held out for the audit

type Forms = dict[str, str]
"""Two competing answers, by their values."""


class OtherAnswers(NamedTuple):
    """The answers that training adds, and the test pairs with answers that it never sees.

    Attributes:
        training: The pairs of answers for the task to erase, and then for each kept task.
        audit_task: None if there are no such answers.
        source: Where the answers of `audit_task` are from.
    """

    training: list[list[Forms]]
    audit_task: Task | None
    source: str


def _get_forms(pair: Pair) -> Forms:
    return dict(zip((s.value for s in pair.sentences), pair.answers, strict=True))


def _list_forms(pairs: Iterable[Pair]) -> list[Forms]:
    """Returns the distinct pairs of answers, the most frequent first."""
    counts = collections.Counter(tuple(sorted(_get_forms(pair).items())) for pair in pairs)
    return [dict(items) for items, _ in counts.most_common()]


def _replace_answers(pair: Pair, forms: Forms) -> Pair:
    return pair_of(*(s._replace(answer=forms[s.value]) for s in pair.sentences))


def _normalize_answer(answer: str) -> str:
    return answer.strip().casefold()


def _collect_answers(pairs: Iterable[Pair]) -> set[str]:
    members = (m for pair in pairs for answer in pair.answers for m in members_of(answer))
    return {_normalize_answer(member) for member in members if isinstance(member, str)}


def hold_out_answers(splits: TaskSplits) -> TaskSplits:
    """Leaves one of a template's alternative sets of answers, such as was and were, to the test.

    The training and validation pairs that had it get the other sets in turn. A table's answers
    belong to its sentences, and stay.
    """
    fitted_pairs = splits.train.pairs + splits.validation.pairs
    if not (splits.train.carriers and splits.train.values):
        return splits
    all_forms = sorted(_list_forms(fitted_pairs), key=lambda forms: sorted(forms.values()))
    set_ids = linked([list(forms.values()) for forms in all_forms])
    remaining = list(itertools.compress(all_forms, set_ids != set_ids[-1]))

    def replace_held_out(index: int, pair: Pair) -> Pair:
        own = _get_forms(pair)
        options = [forms for forms in remaining if forms.keys() == own.keys()]
        if own in remaining or not options:
            return pair
        return _replace_answers(pair, options[index % len(options)])

    train, validation = (
        dataclasses.replace(t, pairs=tuple(itertools.starmap(replace_held_out, enumerate(t.pairs))))
        for t in (splits.train, splits.validation)
    )
    return splits._replace(train=train, validation=validation)


def cross_with_answers(task: Task, all_forms: Sequence[Forms]) -> tuple[Task, np.ndarray]:
    """Returns each pair of `task` with each of `all_forms` that has its values, and their index."""
    crossed = [
        (_replace_answers(pair, forms), index)
        for index, forms in enumerate(all_forms)
        for pair in task.pairs
        if forms.keys() == _get_forms(pair).keys()
    ]
    pairs = tuple(pair for pair, _ in crossed)
    return dataclasses.replace(task, pairs=pairs), np.array([index for _, index in crossed], int)


def _propose_answers(model: Model, index: WordIndex, forms: Forms, known: set[str]) -> list[Forms]:
    """Returns analogues of `forms` in the vocabulary, none of which is a `known` answer."""
    members = [members_of(answer)[0] for answer in forms.values()]
    first, second = (model.tokenizer.spell([m])[0][0] if isinstance(m, str) else m for m in members)
    if first == second:
        return []
    is_allowed = index.find_shape(get_word_shape(index.texts[first]))
    is_allowed &= np.array([_normalize_answer(text) not in known for text in index.texts])
    proposals = [
        dict(zip(forms, (index.texts[token] for token in tokens), strict=True))
        for tokens in index.find_analogies((first, second), is_allowed)
    ]
    return proposals[:_MAX_CANDIDATES]


def find_nearest_answers(
    model: Model, index: WordIndex, train: Task, known: set[str]
) -> list[Forms]:
    """Returns pairs of words near the answers of `train` in which the model shows its effect.

    The pairs whose embeddings differ most as the task's answers do come first.
    """
    own_forms = {tuple(forms): forms for forms in reversed(_list_forms(train.pairs))}
    if not train.values or len(own_forms) > _MAX_VALUE_PAIRS:
        return []
    found: list[Forms] = []
    for forms in own_forms.values():
        pairs = [pair for pair in train.pairs if _get_forms(pair).keys() == forms.keys()]
        sample = dataclasses.replace(train, pairs=tuple(pairs[:_SCREENED_PAIR_COUNT]))
        proposals = _propose_answers(model, index, forms, known)
        crossed, indices = cross_with_answers(sample, [forms, *proposals])
        gaps = TaskScores.measure_baseline(model, crossed).log_odds.sum(1)
        own_gap, *others = np.bincount(indices, gaps)
        found += itertools.compress(proposals, np.array(others) > _MIN_GAP_FRACTION * abs(own_gap))
    return found


def choose_other_answers(
    model: Model, index: WordIndex, splits: TaskSplits, kept_splits: Sequence[TaskSplits]
) -> OtherAnswers:
    """Chooses the audit's answers from the test pairs if those have new ones, or else by nearness.

    The nearest words that the audit does not take are for training.
    """
    fitted = _collect_answers(
        pair for each in (splits, *kept_splits) for pair in each.train.pairs + each.validation.pairs
    )
    unseen = [pair for pair in splits.test.pairs if fitted.isdisjoint(_collect_answers([pair]))]
    known = fitted | _collect_answers(splits.test.pairs)
    nearest = find_nearest_answers(model, index, splits.train, known)
    if unseen and splits.test.carriers and splits.test.values:  # a template's answers fit any pair
        audit_task, source = cross_with_answers(splits.test, _list_forms(unseen))[0], FROM_TASK
    elif len(unseen) >= _MIN_UNSEEN_PAIRS:
        audit_task, source = dataclasses.replace(splits.test, pairs=tuple(unseen)), FROM_TASK
    else:
        audit_forms = nearest[1::_AUDIT_INTERVAL] or nearest
        audit_task, source = cross_with_answers(splits.test, audit_forms)[0], FROM_VOCABULARY
    known |= _collect_answers(audit_task.pairs)
    training = [
        [forms for forms in nearest if known.isdisjoint(map(_normalize_answer, forms.values()))],
        *(find_nearest_answers(model, index, each.train, known) for each in kept_splits),
    ]
    return OtherAnswers(training, audit_task if audit_task.pairs else None, source)
