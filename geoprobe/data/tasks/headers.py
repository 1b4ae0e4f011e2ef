"""The columns of a table of pairs: ours, and the names that the field's files give them."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

from geoprobe.core.errors import InputError, notify
from geoprobe.data.tables.columns import Columns, find_roles
from geoprobe.data.tables.table import Row, Table
from geoprobe.data.unread import check_unread_columns

ANSWERS = ("base_answer", "source_answer")
ID_COLUMN = re.compile(r"(.*[_ ])?(idx|ids?)")
_NUMBER = re.compile(r"\d+(\.\d*)?(e[-+]?\d+)?", re.IGNORECASE)
_YEAR_SPAN = re.compile(r"(\d\d)(\d\d)\D.{0,200}\1\Z")  # as in "from 1732 to 17"

# The first layout that a table has counts. After ours come CausalGym's, those of Hanna et al. 2024,
# auto-circuit's and feature-circuits'.
_SENTENCES = [
    ("base", "source"),
    ("base", "src"),
    ("clean", "corrupted_hard"),
    ("clean", "corrupted"),
    ("clean", "corrupt"),
    ("clean_prefix", "patch_prefix"),
]
_WORDS = [
    ANSWERS,
    ("base_label", "src_label"),
    ("clean_answer", "corrupted_answer"),
    ("answers", "corrupted_answers"),
    ("answers", "wrong_answers"),
    ("clean_answer", "patch_answer"),
]
_ANSWERS = [(a + end, b + end) for end in ("", "_idx", "_id", "_ids") for a, b in _WORDS]
_ANSWERS.append(("correct_idx", "incorrect_idx"))
_LAYOUTS = [{"base": base, "source": source} for base, source in _SENTENCES]
_LAYOUTS += [dict(zip(ANSWERS, names, strict=True)) for names in _ANSWERS]
_LAYOUTS.append({"source": "src", "base_value": "base_type", "source_value": "src_type"})
_NAMES = {role: [role] for role in ("base_value", "source_value", "group", "task")} | {
    role: [layout[role] for layout in _LAYOUTS if role in layout]
    for role in ("base", "source", *ANSWERS)
}
KNOWN = {role: [*names, *(n.replace("_", " ") for n in names)] for role, names in _NAMES.items()}
"""The names that each column of pairs may have."""


def pair_roles(table: Table, columns: Columns) -> dict[str, str]:
    """Maps each role in a table of pairs, such as `base`, to its column, or to "".

    The files of facts of Hanna et al. 2024 have their answers under `x` and `corrupted_x`.
    """
    twins = [
        dict(zip(ANSWERS, (name, f"corrupted_{name}"), strict=True))
        for name in table.columns
        if table.has([f"{name}_idx", f"corrupted_{name}_idx"])
    ]
    columns = {role.removesuffix("_idx"): name for role, name in columns.items()}
    return find_roles(table, columns, KNOWN, _LAYOUTS + twins)


def _compute_year_answers(row: Row, roles: Columns, column: str) -> tuple[list[str], ...] | None:
    """Returns the base's and the source's answers in the greater-than task of Hanna et al. 2024.

    After a start in 1732 and a `column` of 32, the base's are 33 to 99. The source's are the years
    that are right only after its own, earlier start. Returns None for a row of another task.
    """
    year, base, source = (row.cell(name) for name in (column, roles["base"], roles["source"]))
    if not all(isinstance(cell, str) for cell in (year, base, source)):
        return None
    matches = [_YEAR_SPAN.search(text.rstrip()) for text in (base, source)]
    base_year, source_year = (int(match[2]) if match else 100 for match in matches)
    is_start_year = _NUMBER.fullmatch(year.strip()) and float(year) == base_year
    if not (is_start_year and source_year < base_year < 100):
        return None
    years = [f"{number:02}" for number in range(100)]
    return years[base_year + 1 :], years[source_year + 1 : base_year + 1]


def _split_answer_list(row: Row, column: str) -> tuple[str, ...] | None:
    """Returns the two answers of a cell such as MIB's `[" Ann", " Tom"]`; None for other cells."""
    cell = row.cell(column)
    is_pair = isinstance(cell, list) and len(cell) == 2 and cell[0] != cell[1]
    return tuple(cell) if is_pair else None


def _derive_answers(
    table: Table, rows: Sequence[Row], roles: Columns
) -> tuple[str, list[Any]] | None:
    """Finds a column that implies both answers, and returns it with each row's pair of answers."""
    for column in table.columns:
        years = [_compute_year_answers(row, roles, column) for row in rows]
        if 2 * years.count(None) >= len(rows):
            continue
        if None in years:
            raise InputError(
                f"{rows[years.index(None)].place}: in this greater-than task, {column!r} must hold "
                "the last two digits of the base's start year, and the source must start earlier; "
                "correct or delete the row."
            )
        notify(f"{table.name}: read as greater-than, with the years after {column} as answers.")
        return column, years
    if rows and roles["base_answer"] == "answers":
        answers = [_split_answer_list(row, "answers") for row in rows]
        if all(answers):
            notify(
                f"{table.name}: took the first item of answers as the base's answer, and the "
                "second as the source's."
            )
            return "answers", answers
    return None


def complete_answers(table: Table, roles: dict[str, str]) -> tuple[Table, dict[str, str]] | None:
    """Returns the table and its roles with answers for the base and the source; None without any.

    If one column implies both answers, as in the greater-than task, they are added to the rows.
    """
    rows = list(table.rows)
    if not all(roles[role] for role in ANSWERS):
        if not (derived := _derive_answers(table, rows, roles)):
            return None
        column, answers = derived
        table.reported_columns.add(column)
        names = [f"{column} ({role})" for role in ANSWERS]
        rows = [
            Row(row.place, {**row.cells, **dict(zip(names, pair, strict=True))})
            for row, pair in zip(rows, answers, strict=True)
        ]
        roles = roles | dict(zip(ANSWERS, names, strict=True))
    return dataclasses.replace(table, rows=rows), roles


def build_missing_answers_error(table: Table, roles: Columns) -> InputError:
    """Returns, without raising it, the error for pairs that lack the base's or source's answer."""
    return InputError(
        f"{table.name} has pairs of sentences but no answers for "
        f"{'one side' if any(map(roles.get, ANSWERS)) else 'them'}. Add the columns base_answer "
        'and source_answer, each with a word or a list such as ["33", "34"], or name yours with '
        "--columns base_answer=...,source_answer=... (columns={...})."
    )


def check_pair_columns(table: Table, rows: Sequence[Row], roles: Columns, columns: Columns) -> None:
    """Accounts for the columns of a table of pairs that have no role; `columns` is the user's."""
    if roles["source"] == "corrupted_hard" and table.has(["corrupted"]):
        table.reported_columns.add("corrupted")
        notify(
            f"{table.name}: took the sources from corrupted_hard, which exchanges the two "
            "answers; --columns source=corrupted takes the others."
        )
    inputs = {role: roles[role] for role in ("base", "source")}
    check_unread_columns(table, rows, list(roles.values()), inputs, columns)
