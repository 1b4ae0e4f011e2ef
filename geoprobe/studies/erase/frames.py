"""A task's training pairs as frames with a slot for the cue."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from geoprobe.core.errors import without_notices
from geoprobe.core.sequences import count_common_prefix
from geoprobe.core.words import Tokens
from geoprobe.data.tasks.task import Task
from geoprobe.models.model import Model
from geoprobe.models.text.chat import Templated
from geoprobe.studies.common.pairs.cue_words import split_casefolded_words
from geoprobe.studies.erase.neighbours import WordShape, get_word_shape
from geoprobe.studies.erase.other_answers import Forms

_MAX_SLOT_WORDS = 2  # sentences that differ in a longer span have no slot
_ANSWER_ROOM = 8  # tokens that a sentence leaves free in the model's window


class Frame(NamedTuple):
    """One training pair, cut around the tokens in which its sentences differ.

    Attributes:
        fillers: Those tokens, in the base and in the source.
        contrasts: The base's answer and the source's, and then further such pairs.
        has_slot: Whether other cue words may stand in place of `fillers`.
    """

    prefix: tuple[int, ...]
    fillers: tuple[tuple[int, ...], ...]
    suffix: tuple[int, ...]
    contrasts: list[tuple[str, ...]]
    has_slot: bool


@dataclasses.dataclass(frozen=True)
class FrameSet:
    """A task's `frames`, the values of the cue `words` in their slots, and `added` words."""

    frames: list[Frame]
    words: dict[tuple[int, ...], str]
    shape: WordShape | None
    added: Sequence[tuple[int, ...]] = ()

    @property
    def fillers(self) -> list[tuple[int, ...]]:
        """All words that may fill a slot."""
        return [*self.words, *self.added]


def _cut_pair(base: Tokens, source: Tokens, starts_word: np.ndarray) -> tuple[int, int]:
    """Returns the lengths of the common prefix and suffix, which both end at word boundaries."""

    def is_boundary(index: int) -> bool:
        return all(index >= len(s) or starts_word[s[index]] for s in (base, source))

    common = count_common_prefix([base, source])
    prefix = next((i for i in range(common, 0, -1) if is_boundary(i)), min(common, 1))
    suffix = count_common_prefix([base[prefix:][::-1], source[prefix:][::-1]])
    while suffix and not starts_word[base[-suffix]]:
        suffix -= 1
    return prefix, suffix


def build_frames(model: Model, task: Task, other_answers: Sequence[Forms] = ()) -> FrameSet:
    """Cuts the pairs of `task`. Each also gets those of `other_answers` that have its values."""
    tokenizer = model.tokenizer
    texts = [s.text for pair in task.pairs for s in pair.sentences]
    with without_notices():  # scoring the task gives the same notices
        inputs = list(map(Templated, texts)) if task.templated else texts
        sequences = list(map(tuple, tokenizer.contexts(inputs, room=_ANSWER_ROOM)[0]))
    frames, shapes = [], list[WordShape | None]()
    for pair, (base, source) in zip(task.pairs, itertools.batched(sequences, 2), strict=True):
        prefix, suffix = _cut_pair(base, source, tokenizer.ends_word)
        fillers = tuple(tokens[prefix : len(tokens) - suffix] for tokens in (base, source))
        values = [sentence.value for sentence in pair.sentences]
        others = [tuple(map(f.__getitem__, values)) for f in other_answers if f.keys() == {*values}]
        contrasts = [pair.answers, *others]
        frames.append(Frame(base[:prefix], fillers, base[len(base) - suffix :], contrasts, False))
        spans = tokenizer.decode_after_word(fillers)
        is_short = all(0 < len(split_casefolded_words(span)) <= _MAX_SLOT_WORDS for span in spans)
        shapes.append(get_word_shape(spans[0]) if is_short and not task.concept else None)
    counts = collections.Counter(filter(None, shapes))
    shape = max(counts, key=counts.__getitem__, default=None)
    frames = [
        frame._replace(has_slot=shape is not None and own == shape)
        for frame, own in zip(frames, shapes, strict=True)
    ]
    words = {
        filler: sentence.value or sentence.answer
        for frame, pair in zip(frames, task.pairs, strict=True)
        for filler, sentence in zip(frame.fillers, pair.sentences, strict=True)
        if frame.has_slot
    }
    return FrameSet(frames, words, shape)
