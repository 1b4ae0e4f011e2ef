"""Clusters replies by phrasing, so that a confidence interval can allow for repeats.

Sixty rows that repeat five phrasings are not sixty independent samples: another phrasing would
change twelve rows at once. So a phrasing counts as a cue word does in a trace; see scores/draws.py.
"""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from geoprobe.core.links import linked
from geoprobe.scores.draws import FIXED, Draws
from geoprobe.scores.intervals import Estimate


def _split_words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", text.casefold()))


def cluster_phrasings(prompts: Sequence[str], replies: Sequence[Sequence[str]]) -> np.ndarray:
    """Returns each reply's phrasing id, (contrasts, values), numbered by first use in its value.

    Two replies have one phrasing if they differ only in words of the prompts, such as their
    subjects, or if the same words distinguish each from its contrast's other replies.

    >>> prompts = ["The tea?", "The jam?", "The pie?"]
    >>> cluster_phrasings(prompts, [["Good tea."], ["Good jam!"], ["Fine pie."]]).tolist()
    [[0], [0], [1]]
    """
    prompt_words = {word for prompt in prompts for word in _split_words(prompt)}

    def build_keys(row: Sequence[str], value_index: int) -> list[tuple[str, ...] | str]:
        words = _split_words(row[value_index])
        common_words = set(words).intersection(*map(_split_words, row))
        keys = (tuple(w for w in words if w not in stop) for stop in (prompt_words, common_words))
        return [row[value_index], *filter(None, keys)]

    indices = range(len(replies[0]))
    return np.column_stack([linked([build_keys(row, i) for row in replies]) for i in indices])


def add_phrasing_influences(
    estimate: Estimate, group_ids: np.ndarray, phrasing_ids: np.ndarray
) -> Estimate:
    """Adds the influences of `phrasing_ids` to an `estimate` that has those of `group_ids`.

    Values whose replies cluster identically count once.
    """
    group_pairs, frame_ids = np.column_stack([group_ids, group_ids]), np.full(len(group_ids), FIXED)
    influences = [
        Draws.of(group_pairs, np.column_stack([ids, ids]), frame_ids).widened(estimate).shared
        for ids in np.unique(phrasing_ids.T, axis=0)
    ]
    return dataclasses.replace(estimate, shared=np.concatenate(influences))
