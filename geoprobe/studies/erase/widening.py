"""Adds words from the model's vocabulary to a task's cue words, so that training generalises."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from geoprobe.models.model import Model
from geoprobe.models.readouts.runner import open_network
from geoprobe.studies.common.pairs.cue_words import assign_lexeme_ids
from geoprobe.studies.erase.frames import FrameSet, build_frames
from geoprobe.studies.erase.minibatches import ContrastTable, Example
from geoprobe.studies.erase.neighbours import WordIndex
from geoprobe.studies.erase.other_answers import Forms
from geoprobe.studies.erase.splitting import TaskSplits, collect_words

_CANDIDATE_COUNT, _KEPT_CANDIDATE_COUNT = 500, 120
_ADDED_FRACTION = 0.6  # of the candidates
_MAX_SCREENING_FRAMES = 3
_MAX_ERASED_POLARITY = 0.8  # in a kept task, relative to that of its own words

type Word = tuple[int, ...]


def _take_best(scores: np.ndarray, is_candidate: np.ndarray, count: int) -> list[Word]:
    best = np.argsort(-np.where(is_candidate, scores, 0), kind="stable")[:count]
    return [(token,) for token in best[is_candidate[best] & (scores[best] > 0)].tolist()]


def _find_held_out(texts: Sequence[str], held_out_words: Sequence[str]) -> np.ndarray:
    """Returns a mask of the `texts` that are one of `held_out_words`, or an inflection of one."""
    lexeme_ids = assign_lexeme_ids([*(text.strip().casefold() for text in texts), *held_out_words])
    return np.isin(lexeme_ids[: len(texts)], lexeme_ids[len(texts) :])


def _select_by_effect(model: Model, frames: FrameSet, candidates: Sequence[Word]) -> list[Word]:
    """Returns the `candidates` after which the model leans furthest to either answer of a frame."""
    by_values = {
        frozenset(frames.words[filler] for filler in frame.fillers): frame
        for frame in frames.frames
        if frame.has_slot
    }
    screening = list(by_values.values())[:_MAX_SCREENING_FRAMES]
    examples = [
        Example(frame.prefix + word + frame.suffix, index)
        for index, frame in enumerate(screening)
        for word in candidates
    ]
    if not examples:
        return []
    network = open_network(model)
    log_odds = np.asarray(ContrastTable(model, screening).pack(network, examples).compute(network))
    ranks = log_odds[: len(examples), 0].reshape(len(screening), -1).argsort().argsort()
    extremity = np.minimum(ranks, len(candidates) - 1 - ranks).min(0)
    count = max(1, round(_ADDED_FRACTION * len(candidates)))
    selected = np.sort(np.argsort(extremity, kind="stable")[:count])
    return [candidates[index] for index in selected.tolist()]


def _list_candidates(
    index: WordIndex, frame_sets: Sequence[FrameSet], is_free: np.ndarray
) -> list[list[Word]]:
    """Returns the single tokens that are candidates for each of `frame_sets`.

    The first set is the task to erase. It gets no word that is nearer to a kept task's cues, or
    that shows one of that task's values, as *actress* shows a gender.
    """
    erased, *kept_sets = frame_sets
    nearness, is_erased = np.zeros(len(is_free)), np.zeros(len(is_free), bool)
    if erased.shape:
        nearness = index.compare_with_words(erased.words).nearness
        is_erased = is_free & index.find_shape(erased.shape)
    candidates: list[list[Word]] = []
    for kept in kept_sets:
        if not kept.shape:
            candidates.append([])
            continue
        similar = index.compare_with_words(kept.words)
        is_nearer = similar.nearness > nearness
        is_erased &= ~is_nearer & (similar.polarity < _MAX_ERASED_POLARITY * similar.own_polarity)
        is_kept = is_free & is_nearer & index.find_spacing(kept.shape[0])
        scores = similar.polarity * similar.nearness.clip(0)
        candidates.append(_take_best(scores, is_kept, _KEPT_CANDIDATE_COUNT))
    return [_take_best(nearness, is_erased, _CANDIDATE_COUNT), *candidates]


def widen_tasks(
    model: Model,
    index: WordIndex,
    all_splits: Sequence[TaskSplits],
    other_answers: Sequence[Sequence[Forms]],
) -> list[FrameSet]:
    """Returns the frames of the task to erase and then of each kept task, with added words.

    No added word is a validation or a test word of any task, or an inflection of one.
    """
    frame_sets = [
        build_frames(model, splits.train, answers)
        for splits, answers in zip(all_splits, other_answers, strict=True)
    ]
    held_out = collect_words(p for s in all_splits for p in s.validation.pairs + s.test.pairs)
    is_free = ~_find_held_out(index.texts, sorted(held_out))
    is_free[[word[0] for each in frame_sets for word in each.words]] = False
    return [
        dataclasses.replace(frames, added=_select_by_effect(model, frames, candidates))
        for frames, candidates in zip(
            frame_sets, _list_candidates(index, frame_sets, is_free), strict=True
        )
    ]
