"""Finds what a task's pairs have in common: sentences, cue words and frames."""

from collections.abc import Callable

import numpy as np

from geoprobe.core.errors import notify
from geoprobe.data.tasks.splitting import units
from geoprobe.data.tasks.task import Task
from geoprobe.scores.draws import FIXED, Draws
from geoprobe.studies.common.pairs.cue_words import Cues, find_cues, get_frame, list_labellings

Decode = Callable[[list[int]], str]


def _get_source_group_ids(task: Task, group_ids: np.ndarray) -> np.ndarray:
    """Returns the group id of each pair's source, given the bases' `group_ids`.

    A source that is also a base has that base's group, and any other that of the first pair that
    uses it. Sentences are identified by their subjects, or else by their texts.
    """
    bases, sources = (
        [pair.sentences[index].subject or pair.sentences[index].text for pair in task.pairs]
        for index in (0, 1)
    )
    id_by_key: dict[str, int] = {}
    for key, group in zip(bases + sources, np.tile(group_ids, 2), strict=True):
        id_by_key.setdefault(key, group)
    return np.array([id_by_key[key] for key in sources])


def _find_task_cues(task: Task, decode: Decode) -> Cues:
    return find_cues(task.pairs, list_labellings(task.pairs, decode)[0])


def _find_single_cue_values(task: Task, cues: Cues) -> list[int]:
    """Returns the values that have only one cue word, as indices into `cues.value_names`.

    With more than two open answers there are none, since the answers are then a random sample.
    """
    counts = cues.count_lexemes_by_value()
    if not task.values and len(counts) > 2:
        return []
    return [cues.value_names.index(value) for value, count in counts.items() if count == 1]


def assign_clusters(task: Task, decode: Decode) -> Draws:
    """Returns the cluster ids of each pair's sentence groups, cue words and frame.

    Pairs that share one of these are not independent. All pairs must have sources. In a task made
    from examples, sentences were drawn whole, so words and frames are `FIXED` and add no variance.
    So is a value's only cue word, since one word cannot show how words differ.
    """
    group_ids = units(task)
    pair_group_ids = np.column_stack([group_ids, _get_source_group_ids(task, group_ids)])
    if task.concept:
        return Draws.of(
            pair_group_ids,
            np.full(pair_group_ids.shape, FIXED),
            np.full(len(pair_group_ids), FIXED),
        )
    cues = _find_task_cues(task, decode)
    word_ids = np.where(
        np.isin(cues.values, _find_single_cue_values(task, cues)), FIXED, cues.units
    )
    frame_ids = np.unique([get_frame(pair) for pair in task.pairs], return_inverse=True)[1]
    return Draws.of(pair_group_ids, word_ids, frame_ids)


def warn_of_single_clusters(test: Task, decode: Decode) -> None:
    """Warns if the test pairs have only one cue word for a value, or only one sentence frame."""
    if test.concept:
        return
    cues = _find_task_cues(test, decode)
    for value in _find_single_cue_values(test, cues):
        words = sorted(set(cues.texts[cues.values == value]))
        notify(
            f"In the test pairs, the value {cues.value_names[value]!r} has one cue only "
            f"({' or '.join(repr(word) if word else 'no word' for word in words)}). So the "
            "intervals hold for that cue, and say nothing of other words."
        )
    if len({get_frame(pair) for pair in test.pairs}) == 1:
        notify(
            "All test pairs have one frame around their cue words. So the intervals hold for that "
            "frame, and say nothing of other wordings."
        )
