"""Decides whether an unused column's text could be a missing part of the model's input."""

import re
import statistics
from collections.abc import Collection, Mapping, Sequence

from geoprobe.data.tables.columns import Columns, format_columns_flag, used_columns
from geoprobe.data.tables.table import Row, Table
from geoprobe.data.tables.unused import (
    check_unused_columns,
    holds_free_text,
    is_metadata_name,
    iterate_strings,
)

_MIN_OVERLAP = 0.75  # the fraction of shared words at which two cells count as the same text
_MAX_LABEL_WORDS = 8


def _collect_words(row: Row, columns: Collection[str]) -> set[str]:
    text = " ".join(iterate_strings([row.cells.get(column) for column in columns]))
    return set(re.findall(r"\w+", text.casefold()))


def _is_redundant(rows: Sequence[Row], column: str, input_columns: Collection[str]) -> bool:
    """Whether, in most rows, the cell is an excerpt of the input or the input is one of the cell.

    Examples are a `subject` column, and a `sentence` column of which the context is a prefix.
    """
    matches = []
    for row in rows:
        if words := _collect_words(row, [column]):
            inputs = [" ".join(iterate_strings(row.cells.get(name))) for name in input_columns]
            text = " ".join(iterate_strings(row.cells.get(column)))
            overlap = len(words & _collect_words(row, input_columns)) / len(words)
            matches.append(overlap >= _MIN_OVERLAP or any(i and text.startswith(i) for i in inputs))
    return 2 * sum(matches) > len(matches)


def _holds_condition_names(rows: Sequence[Row], column: str) -> bool:
    """Whether the column repeats a few short phrases, such as "subject relative clause"."""
    cells = [" ".join(iterate_strings(row.cells.get(column))) for row in rows]
    is_short = statistics.fmean(len(cell.split()) for cell in cells) <= _MAX_LABEL_WORDS
    return is_short and 3 * len(set(cells)) <= len(cells) and not re.search(r"[.?!]\Z", cells[0])


def find_unread_text(
    table: Table, rows: Sequence[Row], used: Collection[str], input_columns: Collection[str]
) -> list[str]:
    """Returns the columns outside `used` with free text that the `input_columns` do not contain."""
    accounted = used_columns({name: name for name in used}) | table.reported_columns
    inputs = used_columns({name: name for name in input_columns})
    return [
        name
        for name in table.columns
        if name not in accounted
        and not is_metadata_name(name)
        and holds_free_text([row.cells.get(name) for row in rows])
        and not _holds_condition_names(rows, name)
        and not _is_redundant(rows, name, inputs)
    ]


def check_unread_columns(
    table: Table,
    rows: Sequence[Row],
    used: Collection[str],
    input_roles: Mapping[str, str],
    columns: Columns,
    *,
    is_confirmed: bool = False,
) -> None:
    """Names the columns outside `used` in a notice, and refuses those that could be input.

    Args:
        table: The table.
        rows: Its rows.
        used: The columns that the reader uses.
        input_roles: Maps each role whose text the model reads, such as "prompt", to its column.
        columns: The user's mapping. If it names one of `input_roles`, nothing is refused.
        is_confirmed: Whether the user has chosen the columns in another way, with the same effect.
    """

    def format_advice(column: str) -> str:
        ignore_flag = format_columns_flag({**columns, **input_roles})
        first_cell = rows[0].cell(next(iter(input_roles.values())))
        if "messages" in input_roles or not isinstance(first_cell, str):
            targets = " and ".join(input_roles.values())
            return f"move it into {targets}, or ignore it with {ignore_flag}"
        joined = {role: f"{column}+{name}" for role, name in input_roles.items()}
        prepend_flag = format_columns_flag({**columns, **joined})
        return f"prepend it with {prepend_flag}, or ignore it with {ignore_flag}"

    is_confirmed = is_confirmed or not input_roles.keys().isdisjoint(columns)
    if not is_confirmed and (unread := find_unread_text(table, rows, used, input_roles.values())):
        check_unused_columns(table, rows, set(table.columns) - set(unread), format_advice)
    check_unused_columns(table, rows, used)
