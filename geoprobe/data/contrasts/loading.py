"""Reads contrasts and unrelated prompts, from a bundled name, a file or rows in memory."""

import collections
import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from geoprobe.core.errors import InputError, notify
from geoprobe.data.contrasts import nested, statements
from geoprobe.data.contrasts.behaviour import Asked, Behaviour, ContrastRow, words_in
from geoprobe.data.contrasts.replies import EMPTY, PERSONA, has_letter_replies, read_replies
from geoprobe.data.messages import is_chat
from geoprobe.data.splits import text_key
from geoprobe.data.tables import columns as rule
from geoprobe.data.tables.cells import decoded, is_list, same_labels
from geoprobe.data.tables.columns import Columns
from geoprobe.data.tables.passages import read_passages
from geoprobe.data.tables.sources import Header, Source, open_source, read_table
from geoprobe.data.tables.table import Row, Table
from geoprobe.data.tables.text import stem
from geoprobe.data.tables.unused import check_unused_columns, is_metadata_name
from geoprobe.data.unread import check_unread_columns, find_unread_text

BUNDLED = ("sentiment", "refusal")
LEAST_UNRELATED = 4

_DATA = Path(__file__).parent / "data"
_KNOWN = {
    "prompt": rule.PROMPTS,
    "messages": ["messages"],
    "system": rule.SYSTEM_PROMPTS,
    "choices": ["choices", "options"],
    "group": ["group"],
}
_OF_STATEMENTS = {"statement": ["statement", "text", "sentence"], "label": ["label"]}
_CAA = {"answer_matching_behavior": "matching", "answer_not_matching_behavior": "not_matching"}
_REPENG = ["positive", "negative"]
_NEEDED = "`prompt` or `messages` and a reply for each value, or `statement` and `label`"
_SAME = "whose replies do not differ"

Found = list[ContrastRow | str]
"""The contrasts, and for each row that has none the reason."""


def _open_contrasts(source: Any) -> Source:
    if isinstance(source, str) and source in BUNDLED and not Path(source).is_file():
        source = _DATA / f"{source}.tsv"
    if isinstance(source, str | os.PathLike) and not Path(source).expanduser().exists():
        raise InputError(
            f"No file or bundled behaviour is named {str(source)!r:.200}; give the path of a file, "
            f"or one of {', '.join(BUNDLED)}."
        )
    return open_source(source, "The rows")


def _find_value_columns(table: Table, rows: Sequence[Row], roles: Columns) -> Sequence[str]:
    """Returns the columns that hold a reply or a persona for each value, if `--values` is unset."""
    if table.has(_CAA):
        return list(_CAA)
    taken = rule.used_columns(roles)
    rest = [name for name in table.columns if name not in taken and not is_metadata_name(name)]
    personas = [name for name in rest if name.startswith(PERSONA)]
    if len(personas) > 1 and len(set(rest) - {*personas, "text"}) < 2:
        return personas
    if not (roles["prompt"] or roles["messages"]):
        if table.has(_REPENG) and len(rest) == 2:
            return _REPENG
        if len(rest) > 2:
            raise table.lacks(f"{_NEEDED} (--columns names the prompt, and --values the replies)")
        taken = {roles["group"]} - {""}
    try:
        return rule.pick_columns(table, rows, taken, what="replies", flag="--values", count=2)
    except InputError as error:
        if len(rest) <= 2 or not roles["prompt"]:
            raise
        raise InputError(
            f"{error} If one is part of the prompt, prepend it with --columns "
            f"prompt=NAME+{roles['prompt']}."
        ) from None


def _statements(table: Table, rows: Sequence[Row], roles: Columns) -> tuple[Sequence[str], Found]:
    labels = same_labels(row.text(roles["label"]) for row in rows)
    cells = [[row.text(roles[role]) for role in ("statement", "label", "group")] for row in rows]
    whole = [
        statements.Statement(text.strip(), labels[label], group.strip())
        for text, label, group in cells
        if text.strip() and labels[label]
    ]
    values = statements.labels_of(whole, table.name)
    paired = statements.paired_statements(whole, values)
    kept = [row for row in paired if len(set(row.replies)) == len(values)]
    reasons = [_SAME] * (len(paired) - len(kept)) * len(values)
    reasons += [EMPTY] * (len(rows) - len(whole))
    reasons += ["with no partner of another label"] * (len(whole) - len(values) * len(paired))
    return values, [*kept, *reasons]


def _texts(table: Table, rows: Sequence[Row], roles: Columns, columns: Sequence[str]) -> Found:
    """Reads rows that have a text for each value and no prompt.

    The texts are statements. In repeng's columns `positive` and `negative`, they are two personas
    over shared text if every pair ends alike.
    """
    found: Found = []
    for row in rows:
        texts = tuple(map(row.text, columns))
        group = row.text(roles["group"]).strip()
        found.append(ContrastRow("", texts, group=group) if all(map(str.strip, texts)) else EMPTY)
    whole = [row for row in found if not isinstance(row, str) and len(set(row.replies)) > 1]
    cued = {row: statements.with_personas(row.replies) for row in whole}
    if sorted(columns) != sorted(_REPENG):
        notify(f"{table.name} has no prompts, so {' and '.join(columns)} are read as statements.")
        return found
    if not (cued and all(cued.values())):
        return found
    notify(f"{table.name}: each pair ends alike, so it is read as two personas over shared text.")
    return [cued[row]._replace(group=row.group) if row in cued else row for row in found]  # type: ignore


def _read_unprompted(
    table: Table, rows: Sequence[Row], roles: Columns, value_columns: Sequence[str]
) -> Found:
    """Reads a table without a prompt column, and accounts for its unused columns."""
    used = [*value_columns, roles["group"]]
    if unread := find_unread_text(table, rows, used, value_columns):
        flag = rule.format_columns_flag({"prompt": unread[0]})
        raise InputError(
            f"{table.name} has no prompts, and the column {unread[0]!r} holds text that would not "
            f"be read; name it with {flag}, or delete it."
        )
    check_unused_columns(table, rows, used)
    return _texts(table, rows, roles, value_columns)


def _read_prompted(
    table: Table,
    rows: Sequence[Row],
    roles: Columns,
    value_columns: Sequence[str],
    columns: Columns,
    *,
    has_values_flag: bool,
) -> Found:
    """Reads a table of prompts or chats, and accounts for its unused columns.

    `columns` is the user's mapping. With `has_values_flag`, unused text gets a notice and no error.
    """
    contrasts = read_replies(table.name, rows, roles, value_columns)
    used = [*value_columns, *(name for role, name in roles.items() if role != "choices")]
    if all(column.startswith(PERSONA) for column in value_columns):
        used.append("text")
    elif has_letter_replies(rows, value_columns):
        used.append(roles["choices"])
    role = "prompt" if roles["prompt"] else "messages"
    if roles[role]:
        inputs = {role: roles[role]}
        check_unread_columns(table, rows, used, inputs, columns, is_confirmed=has_values_flag)
    else:
        check_unused_columns(table, rows, used)
    return contrasts


def _read_table(
    table: Table, requested: Sequence[str], columns: Columns
) -> tuple[Sequence[str], Found]:
    """Reads a table in any supported layout, and returns the values' names and the contrasts.

    `requested` holds the columns that `--values` names, if any. Among the contrasts, a string gives
    the reason why a row was left out.
    """
    table, object_columns = nested.flatten_reply_objects(table)
    rows = list(table.rows)
    known = {role: [n for n in names if n not in requested] for role, names in _KNOWN.items()}
    roles = rule.find_roles(table, columns, known)
    has_prompt = bool(roles["prompt"] or roles["messages"])
    may_be_scored = set(requested) <= set(nested.SCORED_VALUES) and not table.has(requested or _CAA)
    if has_prompt and may_be_scored and (scored := nested.find_scored_column(table, rows, roles)):
        values = requested or nested.SCORED_VALUES
        rows = nested.split_scored_choices(rows, scored)
        names = [f"{scored}.{value}" for value in values]
        table.reported_columns.add(scored)
        roles["choices"] = ""
        return values, _read_prompted(
            table, rows, roles, names, columns, has_values_flag=bool(requested)
        )
    if not table.has(requested):
        raise table.lacks(f"the replies {', '.join(requested)} that --values names")
    if not requested and ("statement" in columns or not has_prompt):
        stated = rule.find_roles(table, columns, _OF_STATEMENTS | {"group": ["group"]})
        if stated["statement"] and stated["label"]:
            inputs = {"statement": stated["statement"]}
            check_unread_columns(table, rows, stated.values(), inputs, columns)
            return _statements(table, rows, stated)
    default_columns = object_columns if len(object_columns) == 2 else ()
    value_columns = requested or default_columns or _find_value_columns(table, rows, roles)
    values = requested or [_CAA.get(name, name.removeprefix(PERSONA)) for name in value_columns]
    cells = (row.cell(value_columns[0]) for row in rows)
    if has_prompt or any(isinstance(cell, Mapping) or is_chat(decoded(cell)) for cell in cells):
        return values, _read_prompted(
            table, rows, roles, value_columns, columns, has_values_flag=bool(requested)
        )
    return values, _read_unprompted(table, rows, roles, value_columns)


def load_behaviour(
    source: Any, values: Sequence[str] | None = None, columns: Columns | None = None
) -> Behaviour:
    """Reads contrasts from a bundled name, a file or rows in memory.

    `values` picks the columns of replies. docs/contrast.md describes the layouts.
    """
    if values is not None and not (is_list(values) and all(isinstance(v, str) for v in values)):
        raise InputError(f"values must be a list of columns' names, not {values!r:.40}.")
    asked = list(dict.fromkeys(value.strip().lower() for value in values or ()))
    if len(asked) == 1:
        raise InputError(f"--values must name two or more columns of replies, not only {asked[0]}.")
    columns = rule.as_columns(columns)
    columns = {"prompt" if role == "context" else role: name for role, name in columns.items()}
    opened = _open_contrasts(source)
    if table := nested.cross_personas_with_prompts(opened, asked, columns):
        asked, columns = [], {}
    else:
        known = rule.names_of(_KNOWN | _OF_STATEMENTS, columns).union(_REPENG)
        table = read_table(opened, Header(known))
    rows = list(table.rows)
    if not rows:
        raise InputError(f"{table.name} has no rows; give rows with {_NEEDED}.")
    names, found = _read_table(dataclasses.replace(table, rows=rows), asked, columns)
    kept = []
    reasons = collections.Counter[str]()
    for row in found:
        if isinstance(row, str) or len(set(row.replies or row.cued)) < len(names):
            reasons[row if isinstance(row, str) else _SAME] += 1
        else:
            kept.append(row)
    counts = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items())
    if not kept:
        raise InputError(f"{table.name} has no usable row: {counts}.")
    if reasons:
        notify(f"{table.name}: left out {reasons.total():,} of {len(rows):,} rows: {counts}.")
    if not isinstance(source, str | os.PathLike):
        return Behaviour(" or ".join(names), tuple(names), kept)
    return Behaviour(stem(os.fspath(source)), tuple(names), kept, str(source))


def load_unrelated(source: Any = None, columns: Columns | None = None) -> list[Asked]:
    """Reads the distinct prompts on which the side effect of steering is measured.

    `source` is a file or rows in memory; by default the bundled prompts are read.
    """
    source = _DATA / "unrelated.txt" if source is None else source
    rows, column = read_passages(source, "unrelated", rule.as_columns(columns))
    prompts = [row.prompt(column) for row in rows]
    prompts = [prompt for prompt in prompts if words_in(prompt).strip()]
    distinct = list({text_key(words_in(prompt)): prompt for prompt in prompts}.values())
    if len(distinct) < LEAST_UNRELATED:
        raise InputError(
            f"There are {len(distinct)} different unrelated prompts; give at least "
            f"{LEAST_UNRELATED}, and better 30."
        )
    if len(distinct) < len(prompts):
        notify(f"Left out {len(prompts) - len(distinct):,} unrelated prompts that repeat others.")
    return distinct
