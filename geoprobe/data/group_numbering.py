"""Decides whether equal group IDs in two sets of rows name the same groups.

Two files often number their groups from 0 independently. Group 3 of the one then has nothing to do
with group 3 of the other.
"""

import collections
import re
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from geoprobe.data.near_duplicates import split_words

_NUMBERED_ID = re.compile(r"\D*(\d{1,15})(?:\.0)?")
_MIN_GROUPS = 3
_MAX_COMPARED_GROUPS = 200
_MAX_MEAN_STEP = 50  # between the numbers that remain of a subsampled set
_MIN_MATCH_FRACTION = 1 / 3

GroupTexts = Mapping[str, Sequence[str]]
"""The texts of each group, by its ID."""


def _is_counter(group_ids: Collection[str]) -> bool:
    """Whether the IDs count from 0 or 1, as "0", "1", "2" and "doc1", "doc2", "doc3" do."""
    matches = [_NUMBERED_ID.fullmatch(group_id) for group_id in group_ids]
    numbers = [int(match[1]) for match in matches if match]
    if len(numbers) < max(len(matches), _MIN_GROUPS):
        return False
    mean_step = (max(numbers) - min(numbers)) / (len(numbers) - 1)
    # A subsampled set may lack its first numbers.
    return mean_step <= _MAX_MEAN_STEP and min(numbers) <= 1 + 4 * (mean_step - 1)


def _count_matching_groups(first: GroupTexts, second: GroupTexts, group_ids: Sequence[str]) -> int:
    """Counts the groups of `second` whose most similar group in `first` has the same ID.

    Similarity is the cosine of the groups' sets of words, weighted by inverse document frequency.
    """
    word_sets = [
        {word for text in texts[group_id] for word in split_words(text)}
        for texts in (first, second)
        for group_id in group_ids
    ]
    frequencies = collections.Counter(word for words in word_sets for word in words)
    weights = {word: np.log(len(word_sets) / count) ** 2 for word, count in frequencies.items()}
    first_sets, second_sets = word_sets[: len(group_ids)], word_sets[len(group_ids) :]
    norms = np.sqrt([sum(map(weights.__getitem__, words)) for words in first_sets]).clip(1e-9)
    match_count = 0
    for index, words in enumerate(second_sets):
        products = np.array([sum(map(weights.__getitem__, words & other)) for other in first_sets])
        similarities = products / norms
        match_count += bool(similarities[index] > np.delete(similarities, index).max() + 1e-9)
    return match_count


def are_numbered_independently(first: GroupTexts, second: GroupTexts) -> bool:
    """Whether both sets count their groups from the start, and equal IDs have unrelated texts.

    Unrelated groups match by chance about once, however many there are.
    """
    shared_ids = sorted(first.keys() & second.keys())[:_MAX_COMPARED_GROUPS]
    if len(shared_ids) < _MIN_GROUPS or not (_is_counter(first) and _is_counter(second)):
        return False
    threshold = max(_MIN_GROUPS, _MIN_MATCH_FRACTION * len(shared_ids))
    return _count_matching_groups(first, second, shared_ids) < threshold
