"""Writes tables as CSV, with cells that a spreadsheet would run as a formula escaped."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

_SIGNED_NUMBER = re.compile(r"\s*+[+-](\d++(\.\d*+)?|\.\d++)([eE][+-]?\d++)?")
_FORMULA_START = re.compile(r"\s*+[=+\-@]")


def _escape_formula(cell: Any) -> Any:
    """Prefixes a formula with `'`. Every other cell, such as "007" or "-1", is unchanged."""
    if isinstance(cell, str) and _FORMULA_START.match(cell) and not _SIGNED_NUMBER.fullmatch(cell):
        return f"'{cell}"
    return cell


def write_rows(file: TextIO, rows: Iterable[Mapping[str, Any]]) -> None:
    """Writes `rows` to `file` as CSV, with the first row's keys as the header."""
    rows = iter(rows)
    writer = csv.writer(file)
    first_rows = list(itertools.islice(rows, 1))
    columns = [column for row in first_rows for column in row]
    writer.writerow(map(_escape_formula, columns))
    for row in itertools.chain(first_rows, rows):
        writer.writerow(_escape_formula(row.get(key)) for key in columns)


def render_rows(rows: Sequence[Mapping[str, Any]]) -> str:
    """Returns `rows` as CSV text after a byte-order mark, with every column that any row has."""
    empty = {key: None for row in rows for key in row}
    text = io.StringIO()
    write_rows(text, ({**empty, **row} for row in rows))
    return "\ufeff" + text.getvalue()  # without the mark, Excel does not take the file for UTF-8
