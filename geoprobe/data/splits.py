"""The splitter of all studies: no two linked rows end up in different splits.

Rows are linked by a group, by a key such as a subject or a cue word, or by texts that are copies or
near-duplicates. A study describes each row as `RowLinks`, and calls `split_rows` with a rule that
assigns the groups of linked rows to splits. Whatever the rule does, `split_rows` then checks every
link and leaves out the rows that would leak.
"""

import collections
import hashlib
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from geoprobe.core.errors import notify
from geoprobe.core.links import linked
from geoprobe.data.corpora.example import Example
from geoprobe.data.group_numbering import GroupTexts, are_numbered_independently
from geoprobe.data.messages import plain_text
from geoprobe.data.near_duplicates import canonicalize_text, cluster_near_duplicates
from geoprobe.data.tasks.task import Pair

TRAIN, VALIDATION, TEST = range(3)
LEFT_OUT = -1
"""The split index of a row that is in no split."""

_MAX_MERGED_FRACTION = 0.25  # of the rows; near-duplicates form no larger group
_MIN_MERGED_LIMIT = 8  # rows; the limit in a small set


def text_key(*parts: str) -> str:
    """Hashes a text, ignoring its case, spacing and punctuation, in which corpora differ.

    Symbols, brackets, a minus sign and whatever stands between two digits change the meaning, so
    they count.

    >>> text_key("Don't, Ann!") == text_key("do n’t ann"), text_key("2+3 =") == text_key("2-3 =")
    (True, False)
    """
    text = canonicalize_text("".join(parts))
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=8).hexdigest()


class RowLinks(NamedTuple):
    """What can link a row to another.

    Attributes:
        texts: Link the row to those with a copy or a near-duplicate.
        keys: Link it to those with an equal key, such as a subject or a cue word.
        groups: The user's group IDs; an empty one links nothing.
    """

    texts: Sequence[str]
    keys: Sequence[str] = ()
    groups: Sequence[str] = ()

    def list_exact_keys(self) -> list[str]:
        """Returns the keys of all links but those to near-duplicates."""
        group_keys = [f"group {group}" for group in self.groups if group]
        return [*map(text_key, self.texts), *self.keys, *group_keys]


def _list_context_texts(context: str, messages: Sequence[tuple[str, str]]) -> list[str]:
    """Returns the context and, for a chat, its turns' contents, which no template changes."""
    return [context, plain_text(messages)] if messages else [context]


def build_links(row: Example | Pair) -> RowLinks:
    """Returns the links of an example or a pair: its contexts, sentence, subjects and groups.

    Equal contexts give the model the same state whatever follows, so they link as sentences do.
    """
    if isinstance(row, Example):
        sentence_key = f"sentence {text_key(row.context, row.fact, row.suffix)}"
        return RowLinks(_list_context_texts(row.context, row.messages), [sentence_key], [row.group])
    return RowLinks(
        [text for one in row.sentences for text in _list_context_texts(one.text, one.messages)],
        [f"subject {text_key(one.subject)}" for one in row.sentences if one.subject],
        [one.group for one in row.sentences],
    )


def _list_cluster_keys(rows: Sequence[RowLinks]) -> list[list[str]]:
    """Returns for each row the keys of its texts' clusters of near-duplicates."""
    cluster_ids = iter(cluster_near_duplicates([text for row in rows for text in row.texts]))
    return [[f"cluster {next(cluster_ids)}" for _ in row.texts] for row in rows]


class LinkGraph:
    """The links among some rows, and the groups that they form.

    Near-duplicates do not merge groups into one that is too large to split, as they would if each
    of the user's groups had a near-duplicate in the next. `split_rows` then leaves those rows out.

    Attributes:
        keys: Each row's keys. Two rows that share one are linked.
        group_keys: Those of `keys` that form the groups.
        group_ids: (rows,): the connected component of each row, numbered by first appearance. These
            are the independent units of splits and of confidence intervals.
        near_duplicate_count: How many texts are near-duplicates of a text that nothing else links
            them to. One text of each cluster is not counted.
    """

    def __init__(self, rows: Sequence[RowLinks]) -> None:
        exact_keys = [row.list_exact_keys() for row in rows]
        cluster_keys = _list_cluster_keys(rows)
        exact_ids = linked(exact_keys)
        ids_by_cluster = collections.defaultdict(set)
        for keys, exact_id in zip(cluster_keys, exact_ids.tolist(), strict=True):
            for key in keys:
                ids_by_cluster[key].add(exact_id)
        self.keys = [a + b for a, b in zip(exact_keys, cluster_keys, strict=True)]
        merged_ids = linked(self.keys)
        max_size = max(_MAX_MERGED_FRACTION * len(rows), _MIN_MERGED_LIMIT)
        can_merge = np.bincount(merged_ids)[merged_ids] <= max_size
        self.group_keys = [
            exact + [key for key in clusters if is_allowed and len(ids_by_cluster[key]) > 1]
            for exact, clusters, is_allowed in zip(exact_keys, cluster_keys, can_merge, strict=True)
        ]
        self.group_ids = linked(self.group_keys)
        self.near_duplicate_count = sum(len(ids) - 1 for ids in ids_by_cluster.values())

    def notify_near_duplicates(self, noun: str) -> None:
        """Counts the near-duplicates in a notice, which calls the rows `noun`."""
        if self.near_duplicate_count:
            notify(
                f"Found {self.near_duplicate_count:,} near-duplicates among the "
                f"{len(self.keys):,} {noun}; none is in another split than its original."
            )


def find_group_ids(rows: Sequence[Example | Pair]) -> np.ndarray:
    """Returns a group ID for each example or pair, equal for those that links connect."""
    return LinkGraph([build_links(row) for row in rows]).group_ids


class RowSplits(NamedTuple):
    """Each row's split index, which may be `LEFT_OUT`, and its group ID."""

    split_ids: np.ndarray
    group_ids: np.ndarray


def split_rows(
    rows: Sequence[RowLinks], assign_splits: Callable[[LinkGraph], np.ndarray], noun: str
) -> RowSplits:
    """Splits `rows` so that no link crosses from one split to another.

    `assign_splits` proposes each row's split index. A row that is linked to one in a later split is
    left out, so the test split stays whole. Notices count such rows and the near-duplicates, and
    call the rows `noun`.
    """
    graph = LinkGraph(rows)
    graph.notify_near_duplicates(noun)
    proposed_ids = assign_splits(graph)
    split_ids = proposed_ids.copy()
    split_of_key: dict[str, int] = {}
    for row in np.argsort(-proposed_ids, kind="stable").tolist():
        split_id = proposed_ids[row]
        if all(split_of_key.get(key, split_id) == split_id for key in graph.keys[row]):
            split_of_key.update(dict.fromkeys(graph.keys[row], split_id))
        else:
            split_ids[row] = LEFT_OUT
    _notify_left_out(int((split_ids != proposed_ids).sum()), rows, noun, "a held-out row")
    return RowSplits(split_ids, graph.group_ids)


def _notify_left_out(count: int, rows: Sequence[RowLinks], noun: str, target: str) -> None:
    if not count:
        return
    links = ["a text", "a near-duplicate"]
    if any(key.startswith("subject") for row in rows for key in row.keys):
        links.append("a subject")
    if any(any(row.groups) for row in rows):
        links.append("a group")
    notify(
        f"Left out {count:,} of {len(rows):,} {noun}, which share {', '.join(links[:-1])} or "
        f"{links[-1]} with {target}."
    )


def _collect_group_texts(rows: Sequence[RowLinks]) -> GroupTexts:
    texts: dict[str, list[str]] = collections.defaultdict(list)
    for row in rows:
        for group in set(row.groups) - {""}:
            texts[group].extend(row.texts)
    return texts


def separate_numbered_groups(
    rows: Sequence[RowLinks], other_rows: Sequence[RowLinks], noun: str, target: str
) -> Sequence[RowLinks]:
    """Returns `other_rows`, with their groups renamed if they are numbered apart from `rows`.

    A notice then says so; it calls the rows `noun` and the other set `target`.
    """
    if not are_numbered_independently(_collect_group_texts(rows), _collect_group_texts(other_rows)):
        return other_rows
    notify(
        f"The {noun} and {target} each number their groups from the start, and equal numbers have "
        "unrelated texts, so they count as different groups."
    )
    return [
        row._replace(groups=[f"{group} of {target}" for group in row.groups if group])
        for row in other_rows
    ]


def find_unlinked_rows(
    rows: Sequence[RowLinks],
    other_rows: Sequence[RowLinks],
    noun: str,
    target: str = "the test set",
) -> np.ndarray:
    """Returns a mask of the `rows` that are linked to none of `other_rows`, a separate set.

    A notice counts the rest; it calls the rows `noun` and the other set `target`.
    """
    if not other_rows:
        return np.ones(len(rows), bool)
    other_rows = separate_numbered_groups(rows, other_rows, noun, target)
    keys = LinkGraph([*rows, *other_rows]).keys
    other_keys = set(itertools.chain.from_iterable(keys[len(rows) :]))
    is_unlinked = np.array([other_keys.isdisjoint(row) for row in keys[: len(rows)]], bool)
    _notify_left_out(int((~is_unlinked).sum()), rows, noun, target)
    return is_unlinked


def resolve_conflicts(
    keys: Sequence[Iterable[str]], split_ids: np.ndarray, fractions: Sequence[float]
) -> np.ndarray:
    """Returns `split_ids` with each key in one split; its rows in the others become `LEFT_OUT`.

    This serves where links connect all rows, so that every split must lose some. The most frequent
    keys go first. Each stays where it maximises the sum of the splits' log sizes, weighted by
    `fractions`, so no split is emptied while another choice exists.
    """
    rows_by_key = collections.defaultdict(list)
    for row, row_keys in enumerate(keys):
        for key in sorted(set(row_keys)):
            rows_by_key[key].append(row)
    split_ids = split_ids.copy()
    sizes = np.bincount(split_ids[split_ids != LEFT_OUT], minlength=len(fractions))
    for rows in map(np.array, sorted(rows_by_key.values(), key=len, reverse=True)):
        rows = rows[split_ids[rows] != LEFT_OUT]
        counts = np.bincount(split_ids[rows], minlength=len(fractions))
        losses = np.log(sizes + 1e-9) - np.log(sizes - counts + 1e-9)
        winner = np.argmax(losses * fractions)
        split_ids[rows[split_ids[rows] != winner]] = LEFT_OUT
        counts[winner] = 0
        sizes -= counts
    return split_ids


def assign_ordered_splits(ranks: np.ndarray, test_count: int, validation_count: int) -> np.ndarray:
    """Returns each row's split index from the rank of its group, counted from 0.

    The first `test_count` ranks are for testing, the next `validation_count` for validation.
    """
    return TEST - np.searchsorted([test_count, test_count + validation_count], ranks, side="right")


def assign_random_splits(count: int, fractions: Sequence[float], seed: int) -> np.ndarray:
    """Returns a random split index for each of `count` groups, in the given `fractions`."""
    quantiles = (np.random.default_rng(seed).permutation(count) + 0.5) / count
    return np.searchsorted(np.cumsum(fractions), quantiles)


def assign_cyclic_splits(
    strata: Sequence[Hashable], cycle: Sequence[int], rng: np.random.Generator
) -> np.ndarray:
    """Returns each group's split index: in random order, each stratum's groups follow `cycle`.

    Unlike fractions, a cycle fixes how many of a handful of groups each split gets.
    """
    cycles: dict[Hashable, itertools.cycle] = collections.defaultdict(
        lambda: itertools.cycle(cycle)
    )
    split_ids = np.empty(len(strata), int)
    for group in rng.permutation(len(strata)).tolist():
        split_ids[group] = next(cycles[strata[group]])
    return split_ids


def subsample_rows[Item](
    rows: Sequence[Item], max_count: int, rng: np.random.Generator
) -> list[Item]:
    """Returns a random sample of at most `max_count` rows in their order, with a notice."""
    if len(rows) <= max_count:
        return list(rows)
    notify(f"Using {max_count:,} of {len(rows):,} examples, at random; --max-examples sets that.")
    indices = np.sort(rng.choice(len(rows), max_count, replace=False)).tolist()
    return [rows[index] for index in indices]


def assign_stratified_splits(
    labels: np.ndarray, group_ids: np.ndarray, fractions: Sequence[float], rng: np.random.Generator
) -> np.ndarray:
    """Returns each row's split index, such that each split has about its fraction of each label.

    Rows with the same ID in `group_ids` get the same split. Equal `fractions` give the folds of a
    cross-validation. The method is greedy: the groups that hold the largest fraction of some label
    go first, each to the split that most lacks its labels.
    """
    distinct_ids, group_of_row = np.unique(group_ids, return_inverse=True)
    counts = np.zeros((len(distinct_ids), labels.max() + 1))
    np.add.at(counts, (group_of_row, labels), 1)
    counts /= counts.sum(0).clip(1)[None]
    filled = np.zeros((len(fractions), counts.shape[1]))
    split_ids = np.empty(len(distinct_ids), int)
    order = rng.permutation(len(distinct_ids))
    for group in order[np.argsort(-counts.max(1)[order], kind="stable")]:
        loads = (filled + counts[group][None] / 2) @ counts[group] / np.array(fractions)
        split_ids[group] = np.argmin(loads)
        filled[split_ids[group]] += counts[group]
    return split_ids[group_of_row]


def shuffle_labels(
    labels: np.ndarray, group_ids: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Permutes `labels` at random, in a way that respects the groups of linked rows.

    Groups of one size exchange their labels, which are then shuffled within each. So a label that
    is constant within a group stays so, and the shuffle is no easier to tell apart than the truth.
    """
    sizes = np.bincount(group_ids)[group_ids]
    sort_keys = rng.random(group_ids.max() + 1)[group_ids]
    result = np.empty_like(labels)
    result[np.lexsort((group_ids, sizes))] = labels[
        np.lexsort((rng.random(len(group_ids)), sort_keys, sizes))
    ]
    return result
