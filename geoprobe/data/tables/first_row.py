"""Decides whether the first row of a table is its header, where the header is optional."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any

from geoprobe.data.tables.unused import ID_OR_DATE

_NUMBER_OR_BOOLEAN = re.compile(r"[-+]?\d+([.,]\d+)?|true|false")
_SENTENCE = re.compile(r".{100,}|.*\s.*[.!]|[\[{].*", re.DOTALL)


def _is_typed(cell: str) -> bool:
    return bool(_NUMBER_OR_BOOLEAN.fullmatch(cell) or ID_OR_DATE.fullmatch(cell))


def _fits_column(first_cell: str, cells: Sequence[str]) -> bool | None:
    """Whether `first_cell` is a value like `cells`; None if the column gives no evidence.

    Only columns of numbers, dates or repeated labels give evidence.
    """
    if not (first_cell and cells):
        return None
    if all(map(_is_typed, cells)):
        return _is_typed(first_cell)
    if first_cell in cells:
        return True if 2 * len(set(cells)) <= len(cells) + 1 else None
    return False if 2 * len(set(cells)) <= len(cells) else None


def is_header_row(
    names: Sequence[str], next_rows: Sequence[Sequence[Any]], known: Collection[str]
) -> bool:
    """Whether the first row's lower-case cells, `names`, are a header and not data.

    `next_rows` are some rows after it, and `known` the column names that the reader looks for.
    """
    rows = [[str(cell).strip().lower() for cell in row] for row in next_rows]
    data_rows = [row for row in rows if row[: len(names)] != list(names)]  # less repeated headers
    columns = list(itertools.zip_longest(*data_rows, fillvalue=""))
    fits = [
        _fits_column(name, list(filter(None, columns[index])) if index < len(columns) else [])
        for index, name in enumerate(names)
    ]
    is_pandas_default = list(filter(None, names)) == list(map(str, range(sum(map(bool, names)))))
    if is_pandas_default or any(n in known and not fit for n, fit in zip(names, fits, strict=True)):
        return True
    if True in fits:
        return False
    return False in fits or not any(map(_SENTENCE.fullmatch, names))
