"""Converts nested JSON layouts of contrasts to flat tables.

The layouts are personas beside questions, replies as objects, and choices with scores.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from geoprobe.core.errors import InputError, notify
from geoprobe.data.contrasts.replies import PERSONA, REPLY_KEYS
from geoprobe.data.messages import is_chat
from geoprobe.data.tables.cells import as_cell, is_list, listed
from geoprobe.data.tables.columns import (
    PROMPTS,
    SYSTEM_PROMPTS,
    Columns,
    format_columns_flag,
    pick_columns,
)
from geoprobe.data.tables.sources import Header, Source, read_table
from geoprobe.data.tables.table import Row, Table
from geoprobe.data.tables.unused import check_unused_columns, check_unused_keys, is_metadata_name

SCORED_VALUES = ("correct", "incorrect")

_PERSONA_KEYS = ("instruction", "persona", *SYSTEM_PROMPTS)
_SCORED_COLUMNS = ("mc1_targets", "mc2_targets", "target_scores", "targets", "choices", "options")


def _find_key(candidates: Sequence[str], known: Sequence[str], mapped: str | None) -> str | None:
    """Returns the candidate that `--columns` names, or the only known one, singular or plural."""
    names = [mapped] if mapped else [*known, *(f"{name}s" for name in known)]
    matches = [key for key in candidates if key.lower() in names]
    return matches[0] if len(matches) == 1 else None


def cross_personas_with_prompts(
    source: Source, value_columns: Sequence[str], columns: Columns
) -> Table | None:
    """Builds one row for each prompt under each set of personas; None for any other layout.

    The source is an object such as `{"instruction": [{"pos": ..., "neg": ...}], "questions":
    [...]}`. `value_columns` picks the keys of the personas. The table has the columns `prompt` and
    `system_VALUE`.
    """
    if not isinstance(source.content, Mapping):
        return None
    content = {str(key): value for key, value in source.content.items()}

    def list_keys(item_type: type) -> list[str]:
        return [
            key
            for key, value in content.items()
            if isinstance(value, list | tuple)
            and value
            and all(isinstance(item, item_type) for item in value)
        ]

    object_keys = [key for key in list_keys(Mapping) if not is_chat(content[key])]
    object_keys += [key for key, value in content.items() if isinstance(value, Mapping)]
    persona_key = _find_key(object_keys, _PERSONA_KEYS, columns.get("system"))
    text_keys = list_keys(str)
    if not (persona_key and text_keys):
        return None
    prompt_key = _find_key(text_keys, PROMPTS, columns.get("prompt"))
    if not prompt_key:
        raise InputError(
            f"{source.name} has personas under {persona_key!r}, and any of {', '.join(text_keys)} "
            f"could hold the prompts; choose with {format_columns_flag({'prompt': text_keys[0]})}."
        )

    def format_advice(key: str) -> str:
        flag = format_columns_flag({"prompt": prompt_key})
        return f"move it to {prompt_key!r}, or ignore it with {flag}"

    advice = None if "prompt" in columns else format_advice
    check_unused_keys(source.name, content, [persona_key, prompt_key], advice)
    name = f"{source.name}, {persona_key!r}"
    personas = read_table(Source(name, listed(content[persona_key])), Header(()))
    persona_rows = list(personas.rows)
    if not personas.has(value_columns):
        raise personas.lacks(f"the personas {', '.join(value_columns)} that --values names")
    if not value_columns and len(personas.columns) == 2:
        value_columns = personas.columns
    values = value_columns or pick_columns(
        personas, persona_rows, (), what="personas", flag="--values", count=2
    )
    check_unused_columns(personas, persona_rows, values)
    rows = [
        Row(row.place, {"prompt": prompt} | {PERSONA + value: row.cell(value) for value in values})
        for row in persona_rows
        for prompt in content[prompt_key]
    ]
    return Table(source.name, tuple(rows[0].cells), rows)


def _flatten_row(row: Row) -> tuple[Row, list[str]]:
    cells = dict(row.cells)
    reply_columns = []
    for column, cell in row.cells.items():
        if not isinstance(cell, Mapping) or is_chat(cell):
            continue
        fields = {str(key).strip().lower(): value for key, value in cell.items()}
        prompt_key = next((key for key in ("prompt", *PROMPTS) if key in fields), None)
        reply_key = next((key for key in REPLY_KEYS if key in fields), None)
        if not reply_key or is_metadata_name(column):
            continue
        cells[column] = fields.pop(reply_key)
        reply_columns.append(column)
        if prompt_key:
            prompt = fields.pop(prompt_key)
            other_prompt = str(as_cell(cells.get("prompt"))).strip()
            if other_prompt not in ("", str(as_cell(prompt)).strip()):
                raise InputError(
                    f"{row.place}: the prompt under {column!r} differs from the row's other "
                    "prompt; a contrast has one prompt, so give every reply the same."
                )
            cells["prompt"] = cells["prompt"] if other_prompt else prompt
        cells |= {f"{column}.{key}": value for key, value in fields.items()}
    return Row(row.place, cells), reply_columns


def flatten_reply_objects(table: Table) -> tuple[Table, list[str]]:
    """Replaces each cell such as `{"prompt": ..., "response": ...}` by its reply.

    The object's prompt moves to the column `prompt`, and each other key to a column `COLUMN.KEY`.
    Returns the table, and the columns that held such objects.
    """
    flattened = list(map(_flatten_row, table.rows))
    rows = [row for row, _ in flattened]
    names = dict.fromkeys([*table.columns, *(name for row in rows for name in row.cells)])
    reply_columns = dict.fromkeys(name for _, row_columns in flattened for name in row_columns)
    return dataclasses.replace(table, columns=tuple(names), rows=rows), list(reply_columns)


def _read_scores(cell: Any) -> dict[str, float] | None:
    """Reads `{choice: score}` or `{"choices": [...], "labels": [...]}`; None for other cells."""
    if not isinstance(cell, Mapping):
        return None
    pairs = list(cell.items())
    if cell.keys() == {"choices", "labels"} and all(map(is_list, cell.values())):
        if len(cell["choices"]) != len(cell["labels"]):
            return None
        pairs = list(zip(cell["choices"], cell["labels"], strict=True))
    # Parquet stores the union of all rows' keys, with nulls for the other rows' choices.
    try:
        return {str(choice): float(score) for choice, score in pairs if as_cell(score) != ""}
    except (TypeError, ValueError):
        return None


def find_scored_column(table: Table, rows: Sequence[Row], roles: Columns) -> str | None:
    """Returns the column that maps each choice to its score; None if the replies are elsewhere.

    A column with an unknown name counts only if no two other columns could hold the replies.
    """
    scored = []
    for name in table.columns:
        cells = [cell for row in rows if (cell := row.cell(name)) != ""]
        if 2 * sum(len(_read_scores(cell) or ()) > 1 for cell in cells) > len(cells):
            scored.append(name)
    if roles["choices"] in scored:
        return roles["choices"]
    candidates = [name for name in scored if name in _SCORED_COLUMNS]
    others = set(table.columns) - {*scored, *roles.values()}
    if not candidates and sum(not is_metadata_name(name) for name in others) < 2:
        candidates = [name for name in scored if not is_metadata_name(name)]
    if set(candidates) == {"mc1_targets", "mc2_targets"}:
        notify(
            f"{table.name}: took the replies from mc1_targets, which has one correct choice; "
            "--columns choices=mc2_targets takes the others."
        )
        table.reported_columns.add("mc2_targets")
        return "mc1_targets"
    if len(candidates) > 1:
        raise InputError(
            f"{table.name}: both {candidates[0]} and {candidates[1]} hold scored choices; choose "
            f"with {format_columns_flag({'choices': candidates[0]})}."
        )
    return candidates[0] if candidates else None


def split_scored_choices(rows: Sequence[Row], column: str) -> list[Row]:
    """Adds the cells `COLUMN.correct` and `COLUMN.incorrect` to each row.

    The first lists the choices with the top score, and the second the others by ascending score.
    """
    split_rows = []
    for row in rows:
        scores = _read_scores(row.cell(column) or {})
        if scores is None:
            raise InputError(
                f"{row.place}: the cell under {column!r} is {row.cell(column)!r:.60}; give each "
                "choice a number as its score."
            )
        max_score = max(scores.values(), default=0)
        correct = [choice for choice, score in scores.items() if score == max_score]
        incorrect = sorted((c for c in scores if c not in correct), key=scores.__getitem__)
        new_cells = {f"{column}.correct": correct, f"{column}.incorrect": incorrect}
        split_rows.append(Row(row.place, {**row.cells, **new_cells}))
    return split_rows
