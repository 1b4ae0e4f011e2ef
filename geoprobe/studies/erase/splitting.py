"""Training, validation and test pairs that share no word which tells the values apart.

The cue is the word that gives a sentence its value, such as *nurse* in *The nurse said that*. An
edit of the weights can memorise words, so only new ones show that the concept is gone.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from geoprobe.core.errors import InputError, notify
from geoprobe.data.splits import (
    LEFT_OUT,
    TEST,
    TRAIN,
    VALIDATION,
    LinkGraph,
    RowLinks,
    assign_cyclic_splits,
    resolve_conflicts,
    separate_numbered_groups,
    split_rows,
)
from geoprobe.data.tasks.splitting import (
    build_pair_links,
    drop_linked_pairs,
    sampled_bases,
    with_sources,
)
from geoprobe.data.tasks.task import Pair, Task
from geoprobe.models.model import Model
from geoprobe.studies.common.pairs.clusters import Decode
from geoprobe.studies.common.pairs.cue_words import (
    Cues,
    find_cues,
    list_labellings,
    split_casefolded_words,
)
from geoprobe.studies.common.pairs.selection import PairSelection, filter_correct_pairs
from geoprobe.studies.common.text.formatting import format_task
from geoprobe.studies.erase.refilling import hash_frame, refill_pairs

SPLIT_NAMES = ("training", "validation", "test")
_FRACTIONS = 0.5, 0.2, 0.3
_CYCLE = (TEST, VALIDATION, TRAIN, TRAIN, TEST, VALIDATION, TRAIN, TRAIN, TEST, TRAIN)
"""The order in which words are assigned to the splits. Six words give each split two."""
_CYCLE_WITHOUT_TEST = (VALIDATION, TRAIN, TRAIN, VALIDATION, TRAIN, TRAIN)
_MIN_WORDS = 6  # of each value
_MAX_STRATIFIED_VALUES = 6  # with more, the values are not balanced over the splits


class TaskSplits(NamedTuple):
    """A task's training, validation and test pairs.

    `holds_out` names what is new in the test pairs, such as "words and frames".
    """

    train: Task
    validation: Task
    test: Task
    holds_out: str


class _Proposal(NamedTuple):
    """Some of one task's pairs, and the split index of each."""

    task: Task
    pairs: Sequence[Pair]
    split_ids: np.ndarray


def _has_given_sources(task: Task) -> bool:
    """Whether the task's pairs are given. Only those show which words tell the values apart."""
    return not task.drawn and all(pair.source is not None for pair in task.pairs)


def _is_stratified(task: Task) -> bool:
    return 0 < len(task.values) <= _MAX_STRATIFIED_VALUES


def collect_words(pairs: Iterable[Pair]) -> set[str]:
    """Returns the case-folded words of all sentences of `pairs`."""
    return {
        word
        for pair in pairs
        for one in pair.sentences
        for word in split_casefolded_words(one.text)
    }


def _sample_pairs(task: Task, max_count: int, rng: np.random.Generator) -> list[Pair]:
    """Samples the task's pairs. Of a given pair and its reverse, only one is kept."""
    pairs = sampled_bases(task, max_count, rng)
    if not _has_given_sources(task):
        return pairs
    distinct: dict[frozenset, Pair] = {}
    for pair in pairs:
        texts = (sentence.text for sentence in pair.sentences)
        distinct.setdefault(frozenset(zip(texts, pair.answers, strict=True)), pair)
    return list(distinct.values())


def _find_joint_cues(pair_sets: Sequence[Sequence[Pair]], decode: Decode) -> Cues:
    """Returns the cues of the concatenated `pair_sets`, each of which is of one task."""
    values = [each for pairs in pair_sets if pairs for each in list_labellings(pairs, decode)[0]]
    return find_cues(list(itertools.chain(*pair_sets)), values)


def _assign_groups(
    task: Task,
    group_ids: np.ndarray,
    values: np.ndarray,
    cycle: Sequence[int],
    rng: np.random.Generator,
) -> np.ndarray:
    """Returns the split index of each of `group_ids`, stratified by the groups' `values`."""
    distinct_ids, members = np.unique(group_ids, return_inverse=True)
    strata: list[set] = [set() for _ in distinct_ids]
    for member, value in zip(members.flat, values.flat, strict=True):
        strata[member].add(value if _is_stratified(task) else None)
    split_ids = assign_cyclic_splits(list(map(frozenset, strata)), cycle, rng)
    return split_ids[members].reshape(group_ids.shape)


def _describe_missing_words(task: Task, cues: Cues, mask: np.ndarray, min_count: int) -> str | None:
    """Says what to add for the pairs in `mask` to have `min_count` cues of each value.

    Returns None if they have enough.
    """
    if not _is_stratified(task):
        count = len(np.unique(cues.units[mask]))
        missing_count = 2 * min_count - count
        return f"{count} cue words; add {missing_count} or more" if missing_count > 0 else None
    for value in task.values:
        has_value = np.array(cues.value_names)[cues.values[mask]] == value
        count = len(np.unique(cues.units[mask][has_value]))
        if count < min_count:
            words = ", ".join(sorted(set(filter(None, cues.texts[mask][has_value]))))[:80] or "none"
            return f"{count} cue words for {value!r} ({words}); add {min_count - count} or more"
    return None


def _assign_cues(
    task: Task,
    cues: Cues,
    pair_count: int,
    is_test_cue: np.ndarray | None,
    rng: np.random.Generator,
) -> np.ndarray:
    """(pairs, 2): returns the split index of each sentence's cue.

    The first `pair_count` pairs are the task's, and any others a test task's. `is_test_cue` marks
    the cues that the test task has, and is None without one.
    """
    if is_test_cue is not None:
        is_free = ~np.isin(cues.units, cues.units[is_test_cue])
        if not _describe_missing_words(task, cues, is_free.all(1), _MIN_WORDS - 2):
            split_ids = np.full(cues.units.shape, TEST)
            free_cues = cues.units[is_free], cues.values[is_free]
            split_ids[is_free] = _assign_groups(task, *free_cues, _CYCLE_WITHOUT_TEST, rng)
            return split_ids
    is_own = np.arange(len(cues.units)) < pair_count
    if missing := _describe_missing_words(task, cues, is_own, _MIN_WORDS):
        raise InputError(
            f"The task {task.name!r} has {missing}, and better ten for each value. Training, "
            "validation and test each need words of their own."
        )
    if is_test_cue is not None and is_test_cue.any():
        notify("The test task has the task's own cue words, so its other pairs are left out.")
    return _assign_groups(task, cues.units, cues.values, _CYCLE, rng)


def _propose_by_cue(
    task: Task,
    pairs: Sequence[Pair],
    test: _Proposal | None,
    rng: np.random.Generator,
    decode: Decode,
) -> list[_Proposal]:
    """Proposes splits for given `pairs` by their cues, and drops test pairs with a fitted cue."""
    test_pairs = test.pairs if test and _has_given_sources(test.task) else []
    cues = _find_joint_cues([pairs, test_pairs], decode)
    is_test_cue = None
    if test_pairs:
        is_test_cue = np.zeros(cues.units.shape, bool)
        is_test_cue[len(pairs) :] = True
    elif test:
        is_test_cue = np.isin(cues.texts, list(collect_words(test.pairs)))
    cue_split_ids = _assign_cues(task, cues, len(pairs), is_test_cue, rng)
    base_ids, source_ids = cue_split_ids.T
    pair_split_ids = np.where(base_ids == source_ids, base_ids, LEFT_OUT)
    own_ids, own_cue_ids = pair_split_ids[: len(pairs)], cue_split_ids[: len(pairs)]
    if test:
        own_ids = np.where(own_ids == TEST, LEFT_OUT, own_ids)
        own_cue_ids = np.where(own_cue_ids == TEST, LEFT_OUT, own_cue_ids)
    proposals = [_Proposal(task, pairs, own_ids)]
    if task.carriers and (cues.units[: len(pairs), 0] != cues.units[: len(pairs), 1]).any():
        is_usable = own_cue_ids[:, 0] != LEFT_OUT
        usable = list(itertools.compress(pairs, is_usable))
        refilled = refill_pairs(usable, task.carriers, own_cue_ids[is_usable], _CYCLE, rng)
        split_ids = np.array([split_id for _, split_id in refilled], int)
        proposals = [_Proposal(task, [pair for pair, _ in refilled], split_ids)]
    if test:
        is_new = pair_split_ids[len(pairs) :] == TEST
        if not test_pairs:
            fitted_cues = set(cues.texts[cue_split_ids != TEST])
            is_new = np.array([fitted_cues.isdisjoint(collect_words([p])) for p in test.pairs])
        proposals.append(test._replace(split_ids=np.where(is_new, TEST, LEFT_OUT)))
    return proposals


def _propose_by_sentence(
    task: Task, bases: Sequence[Pair], test: _Proposal | None, rng: np.random.Generator
) -> list[_Proposal]:
    """Proposes splits for examples, or for a table of subjects, whose sources are drawn later."""
    if test:
        bases = drop_linked_pairs(task, bases, test.pairs)
    values = np.array([pair.base.value for pair in bases])
    cycle = _CYCLE_WITHOUT_TEST if test else _CYCLE
    group_ids = LinkGraph(build_pair_links(task, bases)).group_ids
    proposal = _Proposal(task, bases, _assign_groups(task, group_ids, values, cycle, rng))
    return [proposal, test] if test else [proposal]


def _list_telling_words(
    proposals: Sequence[_Proposal], decode: Decode
) -> tuple[list[set[str]], dict[str, int]]:
    """Returns the telling words of each pair of `proposals`, and each such word's lexeme ID.

    Given pairs show which words those are. An example has any of them that occurs in it.
    """
    pair_sets = [proposal.pairs for proposal in proposals if _has_given_sources(proposal.task)]
    if not any(pair_sets):
        return [set() for proposal in proposals for _ in proposal.pairs], {}
    cues = _find_joint_cues(pair_sets, decode)
    lexeme_ids = cues.map_words_to_lexemes()
    given_words = (base | source for base, source in cues.telling_words)
    word_sets: list[set[str]] = []
    for proposal in proposals:
        if _has_given_sources(proposal.task):
            word_sets += itertools.islice(given_words, len(proposal.pairs))
        else:
            word_sets += [collect_words([pair]) & lexeme_ids.keys() for pair in proposal.pairs]
    return word_sets, lexeme_ids


def _drop_test_words_from_frames(
    pairs: Sequence[Pair], split_ids: np.ndarray, test_words: set[str]
) -> np.ndarray:
    """Leaves out the training and validation pairs that have one of `test_words` anywhere.

    Nothing is left out if either split would lose over half of its pairs.
    """
    has_test_word = np.array([not test_words.isdisjoint(collect_words([p])) for p in pairs])
    for split_id in (TRAIN, VALIDATION):
        is_member = split_ids == split_id
        if 2 * has_test_word[is_member].sum() > is_member.sum():
            return split_ids
    return np.where(has_test_word & (split_ids != TEST), LEFT_OUT, split_ids)


def _separate_splits(
    proposals: Sequence[_Proposal], decode: Decode
) -> tuple[list[_Proposal], set[str]]:
    """Leaves out pairs until no telling word, group or sentence is in two splits.

    Returns the proposals with their final splits, and the telling words of the test split.
    """
    word_sets, lexeme_ids = _list_telling_words(proposals, decode)
    links: list[RowLinks] = []
    for proposal in proposals:
        new_links = build_pair_links(proposal.task, proposal.pairs)
        links += separate_numbered_groups(links, new_links, "pairs", "the test set")
    links = [
        row._replace(keys=[*row.keys, *(f"lexeme {lexeme_ids[word]}" for word in words)])
        for row, words in zip(links, word_sets, strict=True)
    ]
    proposed_ids = np.concatenate([proposal.split_ids for proposal in proposals])

    def assign_splits(graph: LinkGraph) -> np.ndarray:
        return resolve_conflicts(graph.keys, proposed_ids, _FRACTIONS)

    split_ids = split_rows(links, assign_splits, "pairs").split_ids
    test_words = set().union(*itertools.compress(word_sets, split_ids == TEST))
    pairs = [pair for proposal in proposals for pair in proposal.pairs]
    split_ids = _drop_test_words_from_frames(pairs, split_ids, test_words)
    chunks = np.split(split_ids, [len(proposals[0].pairs)])
    return [
        proposal._replace(split_ids=ids) for proposal, ids in zip(proposals, chunks, strict=False)
    ], test_words


def _build_split(proposal: _Proposal, split_id: int, name: str, rng: np.random.Generator) -> Task:
    """Returns one split as a task, with a source for each base. `name` is for an error."""
    pairs = list(itertools.compress(proposal.pairs, proposal.split_ids == split_id))
    if not _has_given_sources(proposal.task):
        if len({pair.base.value or pair.base.answer for pair in pairs}) < 2:
            raise InputError(
                f"The {SPLIT_NAMES[split_id]} split of the task {name!r} has no two "
                f"sentences with different answers; give {_MIN_WORDS} or more sentences or "
                "subjects for each answer, with words of their own."
            )
        pairs = list(with_sources(proposal.task, pairs, rng))
    elif not pairs:
        raise InputError(
            f"No pair of the task {name!r} has both cue words in the {SPLIT_NAMES[split_id]} "
            "split; give more pairs, pair each word with one fixed partner, and let the two "
            "sentences differ in that word alone."
        )
    return dataclasses.replace(proposal.task, pairs=tuple(pairs))


def _describe_held_out(train: Task, test: Task, test_words: set[str] | None) -> str:
    """Names what the test split has and the training split lacks, by comparing the two.

    `test_words` are the test split's telling words, or None if those are unknown.
    """
    if train.drawn and test.drawn:
        subjects = [{s.subject for p in task.pairs for s in p.sentences} for task in (train, test)]
        return "subjects" if subjects[0].isdisjoint(subjects[1]) else "sentences"
    if test_words is None:
        return "sentences"
    words = "words" if test_words.isdisjoint(collect_words(train.pairs)) else "cue words"
    frames = [{hash_frame(p.base, task.carriers) for p in task.pairs} for task in (train, test)]
    has_new_frames = train.carriers and test.carriers and frames[0].isdisjoint(frames[1])
    return f"{words} and frames" if has_new_frames else words


def split_by_telling_words(
    task: Task, test_task: Task | None, max_count: int, seed: int, decode: Decode
) -> TaskSplits:
    """Splits a task into training, validation and test pairs that share no telling word.

    Half of the cue words train, a fifth validate and the rest test, unless there is a `test_task`
    to test on. Each task is first subsampled to `max_count` pairs.

    If neither task has given pairs, the telling words are unknown, and only sentences or subjects
    are held out.
    """
    if test_task and set(task.values) != set(test_task.values):
        values, others = (", ".join(each.values) or "(none)" for each in (task, test_task))
        raise InputError(
            f"The task has the values {values:.200} and the test task {others:.200}; they must "
            "match."
        )
    rng = np.random.default_rng(seed)
    pairs = _sample_pairs(task, max_count, rng)
    test_pairs = _sample_pairs(test_task, max_count, rng) if test_task else []
    test_proposal = (
        _Proposal(test_task, test_pairs, np.full(len(test_pairs), TEST)) if test_task else None
    )
    if _has_given_sources(task):
        proposals = _propose_by_cue(task, pairs, test_proposal, rng, decode)
        pair_count = len(pairs) + len(test_pairs)
    else:
        proposals = _propose_by_sentence(task, pairs, test_proposal, rng)
        pair_count = len(proposals[0].pairs) + len(test_pairs)
    proposals, test_words = _separate_splits(proposals, decode)
    used_count = sum((proposal.split_ids != LEFT_OUT).sum() for proposal in proposals)
    if lost_count := pair_count - used_count:
        notify(
            f"Left out {lost_count:,} of {pair_count:,} pairs of {task.name!r}, so that training, "
            "validation and test share no cue word, group or sentence."
        )
    train = _build_split(proposals[0], TRAIN, task.name, rng)
    validation = _build_split(proposals[0], VALIDATION, task.name, rng)
    test = _build_split(proposals[-1], TEST, task.name, rng)
    has_known_words = any(_has_given_sources(proposal.task) for proposal in proposals)
    holds_out = _describe_held_out(train, test, test_words if has_known_words else None)
    return TaskSplits(train, validation, test, holds_out)


def split_task(
    model: Model, task: Task, test_task: Task | None, selection: PairSelection
) -> TaskSplits:
    """Splits `task` by its telling words, and formats and filters the pairs for `model`."""
    splits = split_by_telling_words(
        task, test_task, selection.max_examples, selection.seed, model.tokenizer.decode
    )
    chat = selection.chat or any(pair.base.messages for each in splits[:3] for pair in each.pairs)
    tasks = [format_task(model, each, chat, selection.space) for each in splits[:3]]
    if selection.only_correct:
        named_tasks = zip(tasks, SPLIT_NAMES, strict=True)
        tasks = [
            filter_correct_pairs(model, each, name, selection.cache) for each, name in named_tasks
        ]
    return TaskSplits(tasks[0], tasks[1], tasks[2], splits.holds_out)


def drop_pairs_with_test_words(
    kept_splits: TaskSplits, splits: TaskSplits, decode: Decode
) -> TaskSplits:
    """Drops the training pairs of `kept_splits` that have a test word of `splits`.

    Those pairs shape the fit, so the word would no longer be new.
    """
    if "words" not in splits.holds_out:
        return kept_splits
    cues = _find_joint_cues([splits.test.pairs], decode)
    # Examples are paired at random, so they differ in many words that tell nothing.
    test_words = set(cues.texts.flat if splits.test.concept else cues.map_words_to_lexemes())
    train = kept_splits.train
    pairs = tuple(p for p in train.pairs if test_words.isdisjoint(collect_words([p])))
    if not pairs:
        raise InputError(
            f"Every training pair of {train.name!r} has a word that {splits.test.name!r} is "
            "tested on; give the task to keep some pairs with other words."
        )
    return kept_splits._replace(train=dataclasses.replace(train, pairs=pairs))
