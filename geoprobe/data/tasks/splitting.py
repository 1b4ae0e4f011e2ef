"""Splits a task into training and test pairs that share no sentence.

A template's samples are split by a hash of the seed and the subject, so that tasks on two
attributes share a split. Their sources are drawn after the split, so that it loses no pair.
"""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from geoprobe.core.errors import InputError, notify
from geoprobe.data.splits import (
    TEST,
    TRAIN,
    LinkGraph,
    RowLinks,
    assign_ordered_splits,
    build_links,
    find_unlinked_rows,
    split_rows,
    subsample_rows,
    text_key,
)
from geoprobe.data.tasks.sources import with_other_subjects, with_other_values
from geoprobe.data.tasks.task import Pair, Task, value_by_answer, without_values

_TEST_FRACTION = 0.2
_FEW_VALUES = 6  # with at most this many values, each side of a split must show them all


def build_pair_links(task: Task, pairs: Sequence[Pair]) -> list[RowLinks]:
    """Returns the links of some `pairs` of `task`.

    A template's sentences are similar by design, so only their copies are linked.
    """
    links = list(map(build_links, pairs))
    if task.carriers:
        return [RowLinks((), [*map(text_key, row.texts), *row.keys], row.groups) for row in links]
    return links


def _assign_by_sentence(graph: LinkGraph, rng: np.random.Generator) -> np.ndarray:
    """Assigns about a fifth of the pairs to the test split, so that few others link to them.

    A template's pairs often form one group, which must be cut. The keys are put in a random order
    that keeps each group together, and the test pairs are those wholly before a cut in that order.
    A pair across the cut is lost, so the cut moves to the end of its group unless the test split
    would grow too large.
    """
    key_ids: dict[str, int] = {}
    keys = [[key_ids.setdefault(key, len(key_ids)) for key in row] for row in graph.group_keys]
    group_of_key = np.empty(len(key_ids), int)
    for pair_keys, group_id in zip(keys, graph.group_ids, strict=True):
        group_of_key[pair_keys] = group_id
    positions = rng.permutation(group_of_key.max() + 1)[group_of_key] + rng.random(len(key_ids))
    first = np.array([np.min(positions[pair_keys]) for pair_keys in keys])
    last = np.array([np.max(positions[pair_keys]) for pair_keys in keys])
    distinct_pairs = set(map(frozenset, keys))
    ends = np.sort([positions[list(pair_keys)].max() for pair_keys in distinct_pairs])
    cut = ends[max(round(_TEST_FRACTION * len(ends)), 1) - 1]
    loses_pairs = ((first <= cut) & (last > cut)).any()
    if loses_pairs and (ends < np.ceil(cut)).mean() < 1.5 * _TEST_FRACTION:
        cut = np.ceil(cut)
    return np.where(last <= cut, TEST, TRAIN)


def _assign_by_subject(pairs: Sequence[Pair], seed: int) -> np.ndarray:
    """Assigns the pairs of a fifth of the subjects, or of their groups, to the test split.

    The choice is by hash, so any other task about the same subjects gets the same test subjects.
    """
    keys = [text_key(pair.base.group or pair.base.subject) for pair in pairs]
    order = sorted(set(keys), key=lambda key: text_key(f"{seed}:{key}"))
    rank_of_key = {key: rank for rank, key in enumerate(order)}
    ranks = np.array([rank_of_key[key] for key in keys])
    return assign_ordered_splits(ranks, max(round(_TEST_FRACTION * len(order)), 2), 0)


def drop_linked_pairs(task: Task, pairs: Sequence[Pair], test_pairs: Sequence[Pair]) -> list[Pair]:
    """Returns the `pairs` of `task` that link to none of `test_pairs`; a notice counts the rest."""
    links, test_links = (build_pair_links(task, rows) for rows in (pairs, test_pairs))
    return list(itertools.compress(pairs, find_unlinked_rows(links, test_links, "pairs")))


def _joined(task: Task, test: Task) -> Task:
    if len(task.regions) != len(test.regions) or (
        task.values and test.values and set(task.values) != set(test.values)
    ):
        task_values, test_values = (", ".join(each.values) or "(none)" for each in (task, test))
        raise InputError(
            f"The task has {len(task.regions)} regions and the values {task_values}; "
            f"the test task has {len(test.regions)} and {test_values}. They must match."
        )
    sentences = [s for pair in task.pairs + test.pairs for s in pair.sentences]
    answers = {} if task.concept else value_by_answer(sentences, "The task and the test task")
    return dataclasses.replace(task, words={**task.words, **answers})


def sampled_bases(task: Task, most: int, random: np.random.Generator) -> list[Pair]:
    """Samples at most `most` of the task's pairs.

    If `task.drawn`, their sources become None, to be drawn anew after the split.
    """
    pairs = subsample_rows(task.pairs, most, random)
    return [Pair(pair.base, None, {}) for pair in pairs] if task.drawn else pairs


def _absent_values(task: Task, name: str, pairs: Sequence[Pair]) -> set[str]:
    """The task's values that no sentence of `pairs`, the "training" or "test" (`name`) set, has.

    Refuses a set that is too small to use, or that lacks a value of a task with only a few.
    """
    sentences = [sentence for pair in pairs for sentence in pair.sentences]
    present = {s.value or s.answer.strip() for s in sentences}
    absent = set(task.values) - present
    if absent and (len(task.values) <= _FEW_VALUES or len(present) < 2):
        raise InputError(
            f"The {name} split has no sentence of the value {min(absent)!r} among its "
            f"{len(pairs)} pairs; give more pairs with sentences of their own."
        )
    if not pairs or (task.drawn and len(present) < 2):
        raise InputError(
            f"The {name} split has no two sentences with different answers; give more pairs "
            "with sentences and subjects of their own."
        )
    return absent


def with_sources(task: Task, pairs: Sequence[Pair], random: np.random.Generator) -> Sequence[Pair]:
    """Gives each pair that lacks a source one that is drawn from the bases of these pairs."""
    if task.drawn:
        return with_other_subjects([pair.base for pair in pairs], task.carriers, random)
    return with_other_values(pairs, random)


def split(task: Task, test_task: Task | None, most: int, seed: int) -> tuple[Task, Task]:
    """Returns the training and the test task. Without `test_task`, a fifth of the pairs is tested.

    At most `most` pairs of each given task are used. Both results lose their values, so that each
    pair just has its own answers, if either task has no values, or if there are many values and the
    training or the test pairs lack some.
    """
    random = np.random.default_rng(seed)
    pairs = sampled_bases(task, most, random)
    if test_task:
        task = _joined(task, test_task)
        test = sampled_bases(test_task, most, random)
        train = drop_linked_pairs(task, pairs, test)
    else:

        def assign_splits(graph: LinkGraph) -> np.ndarray:
            if task.drawn:
                return _assign_by_subject(pairs, seed)
            return _assign_by_sentence(graph, random)

        split_ids = split_rows(build_pair_links(task, pairs), assign_splits, "pairs").split_ids
        train, test = (list(itertools.compress(pairs, split_ids == i)) for i in (TRAIN, TEST))
    tested = test_task or task
    absent = _absent_values(task, "training", train) | _absent_values(tested, "test", test)
    training, testing = (
        dataclasses.replace(
            task, pairs=tuple(with_sources(origin, side, random)), drawn=origin.drawn
        )
        for origin, side in ((task, train), (tested, test))
    )
    if absent:
        notify(
            f"{len(absent)} of the {len(task.values)} values are on one side of the split only, "
            "so each pair is traced with its own answers."
        )
    if absent or not (task.values and tested.values):
        return without_values(training), without_values(testing)
    return training, testing


def units(task: Task) -> np.ndarray:
    """Numbers the pairs so that those which share a sentence or a subject share a number.

    Confidence intervals treat each such group as one independent unit. A source does not count as
    shared if it was drawn, or if it serves several bases in a task without values, since such
    sources would tie all pairs into one unit.
    """
    pairs: Sequence[Pair] = task.pairs
    if task.concept or task.drawn:
        pairs = [Pair(pair.base, None, {}) for pair in pairs]
    elif not task.values:
        partners = collections.defaultdict(set)
        for pair in pairs:
            for one, other in itertools.permutations(pair.sentences):
                partners[one.text].add(other.text)
        pairs = [
            pair
            if all(len(partners[sentence.text]) == 1 for sentence in pair.sentences)
            else Pair(pair.base, None, {})
            for pair in pairs
        ]
    return LinkGraph(build_pair_links(task, pairs)).group_ids
