"""Concepts from rows of words, wherever those came from."""

import collections
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from geoprobe.core.checks import check_characters
from geoprobe.core.errors import InputError, notify
from geoprobe.data.concepts.concept import Concept
from geoprobe.data.tables.cells import as_cell, listed
from geoprobe.data.tables.sources import check_distinct

Rows = Sequence[tuple[str, tuple[str, ...]]]
"""Each row's place, such as "line 3", and its cells."""

_ALWAYS_FINITE = ("is", "are", "was", "were")


def paired_concept(
    name: str, values: tuple[str, ...], lexemes: Iterable[tuple[str, ...]]
) -> Concept:
    """Builds a concept from `lexemes`, each a word's forms in the order of `values`.

    The caller must see to it that no word stands under two values.
    """
    distinct = tuple(dict.fromkeys(lexemes))
    words = {word: value for forms in distinct for value, word in enumerate(forms)}
    is_number = set(values) == {"sg", "pl"}
    unambiguous = tuple(word for word in _ALWAYS_FINITE if is_number and word in words)
    return Concept(name=name, values=values, words=words, lexemes=distinct, unambiguous=unambiguous)


def check_cells(rows: Rows, columns: Sequence[str], source: str, remedy: str) -> None:
    """Refuses an empty list of rows, and any row without exactly one word under each column.

    Errors name the list as `source`. `remedy` is their advice for an empty cell.
    """
    for place, cells in rows:
        if len(cells) != len(columns):
            raise InputError(f"{source}, {place}: {len(cells)} words for {len(columns)} values.")
        for column, cell in zip(columns, cells, strict=True):
            if not cell:
                raise InputError(f"{source}, {place}: nothing under {column!r}; {remedy}.")
            if "\n" in cell or "\t" in cell:
                raise InputError(
                    f"{source}, {place}: the cell under {column!r} holds a tab or a line break; "
                    "check its quotes, and put one word in a cell."
                )
    if not rows:
        raise InputError(f"{source} has no words; list some.")


def from_pairs(name: str, values: tuple[str, ...], rows: Rows, source: str) -> Concept:
    """Builds a paired concept from rows that hold one form of a word for each value.

    A row is set aside, with a notice, if two of its forms are equal or if an earlier row gave one
    of them another value.
    """
    check_cells(
        rows, values, source, "fill it, or list unpaired words under the header word, value"
    )
    value_of: dict[str, int] = {}
    kept, aside = [], []
    for place, forms in rows:
        if len(set(forms)) == len(forms) and all(
            value_of.get(w, v) == v for v, w in enumerate(forms)
        ):
            value_of |= {word: value for value, word in enumerate(forms)}
            kept.append(forms)
        else:
            shown = "/".join(forms)
            aside.append(f"{shown} on {place}" if place else shown)
    if aside:
        cause = "whose forms are equal, or have another value in an earlier row"
        listed = ", ".join(aside[:5]) + (", ..." if len(aside) > 5 else "")
        if not kept:
            raise InputError(f"{source} has only rows {cause} ({listed}); a word has one value.")
        notify(f"{source}: set aside {len(aside):,} of {len(rows):,} rows {cause}: {listed}.")
    return paired_concept(name, values, kept)


def from_labels(name: str, rows: Rows, source: str) -> Concept:
    """Builds a concept of unpaired words from rows that each hold a word and its value."""
    check_cells(rows, ("word", "value"), source, "fill it, or delete the row")
    first: dict[str, tuple[str, str]] = {}
    for place, (word, value) in rows:
        first_place, first_value = first.setdefault(word, (place, value))
        if first_value != value:
            raise InputError(
                f"{source}: {word!r} is under {first_value!r} on {first_place} and under "
                f"{value!r} on {place}; a word has one value, so remove one of them."
            )
    sizes = collections.Counter(value for _, value in first.values())
    values = tuple(sizes)
    if len(values) < 2:
        raise InputError(
            f"{source}: every word has the value {values[0]!r}; add words of a second value."
        )
    lone = [repr(value) for value in values if sizes[value] == 1]
    if len(values) > 2 and lone:
        notify(f"{source}: only one word has the value {', '.join(lone)}; is it misspelled?")
    index = {value: position for position, value in enumerate(values)}
    return Concept(name=name, values=values, words={w: index[v] for w, (_, v) in first.items()})


def as_words(items: Any, where: str) -> tuple[str, ...]:
    """Checks that `items` is a list of texts, or one text, and returns the texts stripped."""
    cells = as_cell(items if isinstance(items, Set) else listed(items))
    if not all(isinstance(cell, str) for cell in cells):
        raise InputError(f"{where}: expected a list of words, not {items!r:.40}.")
    return tuple(cell.strip() for cell in cells)


def as_values(values: Any, where: str) -> tuple[str, ...]:
    """Checks that `values` holds two or more distinct, non-empty names, and returns them."""
    names = as_words(values, where)
    check_characters(", ".join(names))
    check_distinct(names, where)
    if len(names) < 2 or not all(names):
        raise InputError(f"{where}: a concept needs two or more named values, not {values!r:.40}.")
    return names


def from_mapping(name: str, lists: Mapping[Any, Any], paired: bool | None, source: str) -> Concept:
    """Builds a concept from a mapping of each value to its words.

    Lists of equal length are paired by position, unless `paired` is False.
    """
    values = as_values(list(lists), source)
    columns = [as_words(words, f"{source}, {value!r}") for value, words in lists.items()]
    if not all(columns):
        raise InputError(f"{source}: the value {values[columns.index(())]!r} has no words.")
    has_sets = any(isinstance(words, Set) for words in lists.values())
    ordered = len(set(map(len, columns))) == 1 and not has_sets
    if paired and not ordered:
        raise InputError(f"{source}: only lists of one length can be paired.")
    if ordered and paired is not False:
        rows = [(f"row {row}", forms) for row, forms in enumerate(zip(*columns, strict=True))]
        return from_pairs(name, values, rows, source)
    labelled: list[tuple[str, tuple[str, ...]]] = []
    for value, words in zip(values, columns, strict=True):
        labelled += [(f"row {row}", (word, value)) for row, word in enumerate(words)]
    return from_labels(name, labelled, source)
