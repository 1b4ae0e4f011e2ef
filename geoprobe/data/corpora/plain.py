"""Rows with a `context` or `messages`, a `fact` and, optionally, `foil`, `suffix` and `group`."""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence

from geoprobe.core.errors import notify
from geoprobe.data.corpora.example import Occurrence
from geoprobe.data.messages import plain_text
from geoprobe.data.spacing import spaced
from geoprobe.data.tables.columns import PROMPTS, SYSTEM_PROMPTS, Columns, used_columns
from geoprobe.data.tables.table import Row, Table
from geoprobe.data.unread import check_unread_columns, find_unread_text

_PEEKED_ROW_COUNT = 1000


def peek_rows(table: Table) -> tuple[Table, list[Row]]:
    """Returns a table that still yields every row, and a list of its first rows."""
    rows = iter(table.rows)
    first_rows = list(itertools.islice(rows, _PEEKED_ROW_COUNT))
    return dataclasses.replace(table, rows=itertools.chain(first_rows, rows)), first_rows


def check_extra_columns(
    table: Table, rows: Sequence[Row], roles: Columns, input_roles: Sequence[str], columns: Columns
) -> None:
    """Names or refuses the columns without a role that look like part of the model's input.

    All other columns count as used, since `Example.extra` keeps them. `input_roles` are the roles
    whose text the model reads, and `columns` is the user's mapping.
    """
    inputs = {role: roles[role] for role in input_roles if roles[role]}
    unread = find_unread_text(table, rows, roles.values(), inputs.values())
    suspects = {*unread, *PROMPTS, *SYSTEM_PROMPTS, "messages"} - used_columns(roles)
    used = set(table.columns) - suspects
    check_unread_columns(table, rows, used, inputs, columns)


def other_columns(table: Table, roles: Columns) -> dict[str, str]:
    """Maps each key of an example's `extra` to the table's column that fills it.

    These are the value's column and the columns without a role. If such a column is named like a
    role that another column has, its key starts with `input_`.
    """
    used = used_columns(roles)
    names = {f"input_{c}" if roles.get(c) else c: c for c in table.columns if c not in used}
    return names | ({"value": roles["value"]} if roles["value"] else {})


def extra_of(row: Row, columns: Columns) -> dict[str, str]:
    """An example's `extra`: the row's cells as text, under the keys that `columns` gives them."""
    cells = {name: row.cell(column) for name, column in columns.items()}
    return {
        name: cell.strip() if isinstance(cell, str) else json.dumps(cell, default=str)
        for name, cell in cells.items()
    }


def read_plain(table: Table, roles: Columns) -> Iterator[Occurrence]:
    """Reads a table whose rows each hold a context and a fact.

    A context may be a chat, as in many datasets' `prompt`. If a row has several foils, the first
    counts.
    """
    others = other_columns(table, roles)
    several = 0
    for row in table.rows:
        prompt = row.prompt_or_chat(roles["context"], roles["messages"])
        fact, *more = row.texts(roles["fact"], numbers=False)
        if more:
            raise row.refusal(roles["fact"], "one word")
        foil, *more = row.texts(roles["foil"], numbers=False)
        if more:
            several += 1
        yield Occurrence(
            context=prompt if isinstance(prompt, str) else plain_text(prompt),
            fact=fact.strip(),
            foil=foil.strip(),
            suffix=spaced(row.text(roles["suffix"]).strip()),
            group=row.text(roles["group"]).strip(),
            extra=extra_of(row, others),
            messages=() if isinstance(prompt, str) else prompt,
        )
    if several:
        notify(f"{table.name}: {several:,} rows have several foils, of which the first is scored.")
