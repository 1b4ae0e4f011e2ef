"""The links, labels and fractions by which labelled texts are split."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from geoprobe.core.errors import InputError
from geoprobe.core.links import linked
from geoprobe.data.labelled.loading import Labelled, LabelledText, words_in
from geoprobe.data.splits import (
    LEFT_OUT,
    TEST,
    TRAIN,
    VALIDATION,
    LinkGraph,
    RowLinks,
    assign_stratified_splits,
    find_unlinked_rows,
    split_rows,
    subsample_rows,
)

_FRACTIONS = 0.6, 0.2, 0.2  # training, validation and test
_MAX_FOLD_COUNT = 10
MIN_GROUPS = 10
"""The minimum number of independent texts, or groups of texts, that each value needs."""


def _build_links(rows: Sequence[LabelledText]) -> list[RowLinks]:
    return [RowLinks([words_in(row.content)], groups=[row.group]) for row in rows]


def _check_group_counts(
    labels: np.ndarray, group_ids: np.ndarray, values: Sequence[str], name: str
) -> None:
    """Raises `InputError` if there is one value only, or a value has under `MIN_GROUPS` groups."""
    if len(values) < 2:
        raise InputError(f"All rows of {name} have one label; a detector needs two or more values.")
    labelled_groups = set(zip(labels.tolist(), group_ids.tolist(), strict=True))
    counts = collections.Counter(values[label] for label, _ in labelled_groups)
    if rare := [value for value in values if counts[value] < MIN_GROUPS]:
        others = f", and {len(rare) - 1:,} more of {len(values):,} values" if len(rare) > 1 else ""
        raise InputError(
            f"In {name}, the value {rare[0]!r:.40} has only {counts[rare[0]]} different texts or "
            f"groups{others}; each needs {MIN_GROUPS}, and better 100. Add rows, join rare "
            "values, or name another column with --columns label=NAME."
        )


def _check_fitted_values(train: Sequence[LabelledText], values: Sequence[str], name: str) -> None:
    """Raises `InputError` if no training row of some value remains."""
    if absent := set(values) - {row.label for row in train}:
        raise InputError(
            f"In {name}, no text of the value {min(absent)!r:.40} remains for training, since the "
            "groups share near-duplicates; put each text and its near-duplicates in one group."
        )


def _drop_fitted_texts(
    rows: Sequence[LabelledText], fitted: Sequence[LabelledText], name: str
) -> list[LabelledText]:
    """Drops from the transfer set `name` the copies and near-duplicates of `fitted` texts."""
    links = [row._replace(groups=()) for row in _build_links(rows)]
    is_new = find_unlinked_rows(links, _build_links(fitted), f"texts in {name}", "the fitted rows")
    if not is_new.any():
        raise InputError(f"All texts of {name} are among those that are fitted on.")
    return list(itertools.compress(rows, is_new))


@dataclasses.dataclass(frozen=True, eq=False)
class LabelledSplits:
    """All rows of a detection study, and the row indices of each split.

    Attributes:
        labels: (n,): the index in `values` of each row's label.
        group_ids: (n,): equal for linked rows. IDs are comparable within the fitted rows (training
            and validation), within the test rows, and within one transfer set.
        transfer: The row indices of each set that is only scored, by its name.
    """

    rows: list[LabelledText]
    values: list[str]
    labels: np.ndarray
    group_ids: np.ndarray
    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    transfer: dict[str, np.ndarray]

    @property
    def fitted(self) -> np.ndarray:
        """The indices of the training and the validation rows, which the final fit uses."""
        return np.concatenate([self.train, self.validation])

    @property
    def value_fractions(self) -> np.ndarray:
        """(values,): each value's fraction of the `fitted` rows."""
        return np.bincount(self.labels[self.fitted], minlength=len(self.values)) / len(self.fitted)

    def assign_folds(self, seed: int) -> np.ndarray:
        """Returns the fold ID of each row of `fitted`. Linked rows get the same fold.

        There are no more folds than the rarest value has groups, so that each can hold every value.
        """
        labels, group_ids = self.labels[self.fitted], self.group_ids[self.fitted]
        counts = [len(np.unique(group_ids[labels == value])) for value in range(len(self.values))]
        fold_count = min(max(min(counts), 2), _MAX_FOLD_COUNT)
        rng = np.random.default_rng(seed)
        return assign_stratified_splits(labels, group_ids, [1] * fold_count, rng)


def split_labelled_sets(
    main: Labelled,
    test_set: Labelled | None,
    transfer_sets: Sequence[Labelled],
    values: Sequence[str],
    max_count: int,
    seed: int,
) -> LabelledSplits:
    """Splits `main` into training, validation and, unless `test_set` is given, test rows.

    Each set is first subsampled to `max_count` rows.
    """
    rng = np.random.default_rng(seed)
    fitted = subsample_rows(main.rows, max_count, rng)
    tested = subsample_rows(test_set.rows, max_count, rng) if test_set else []
    others = [subsample_rows(one.rows, max_count, rng) for one in transfer_sets]
    noun = f"texts in {main.name}"
    is_unlinked = find_unlinked_rows(_build_links(fitted), _build_links(tested), noun)
    rows = list(itertools.compress(fitted, is_unlinked))

    def assign_splits(graph: LinkGraph) -> np.ndarray:
        labels = np.array([values.index(row.label) for row in rows], int)
        sample = f"the {max_count:,} rows that --max-examples takes of {main.name}"
        name = sample if len(main.rows) > max_count else main.name
        _check_group_counts(labels, graph.group_ids, values, name)
        fractions = _FRACTIONS[:2] if test_set else _FRACTIONS
        return assign_stratified_splits(labels, graph.group_ids, fractions, rng)

    split_ids, group_ids = split_rows(_build_links(rows), assign_splits, noun)
    is_kept = split_ids != LEFT_OUT
    rows = list(itertools.compress(rows, is_kept))
    train, validation, test = (
        np.flatnonzero(split_ids[is_kept] == split_id) for split_id in (TRAIN, VALIDATION, TEST)
    )
    group_ids = group_ids[is_kept]
    fitted_indices = np.concatenate([train, validation])
    for indices in (fitted_indices, test):
        group_ids[indices] = linked(group_ids[indices, None].tolist())
    fitted = [rows[index] for index in fitted_indices]
    _check_fitted_values([rows[index] for index in train], values, main.name)

    def append_set(new_rows: Sequence[LabelledText]) -> np.ndarray:
        nonlocal group_ids
        group_ids = np.concatenate([group_ids, LinkGraph(_build_links(new_rows)).group_ids])
        rows.extend(new_rows)
        return np.arange(len(rows) - len(new_rows), len(rows))

    if test_set:
        test = append_set(tested)
    if len({rows[index].label for index in test}) < 2:
        raise InputError("The test rows have one value only; add texts of another.")
    transfer = {
        one.name: append_set(_drop_fitted_texts(transfer_rows, fitted, one.name))
        for one, transfer_rows in zip(transfer_sets, others, strict=True)
    }
    labels = np.array([values.index(row.label) for row in rows])
    return LabelledSplits(rows, list(values), labels, group_ids, train, validation, test, transfer)
