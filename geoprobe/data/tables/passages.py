"""Reads lists of texts, such as ordinary text and unrelated prompts: lines, or a table's column."""

import dataclasses
import itertools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from geoprobe.core.errors import InputError, notify
from geoprobe.data.messages import is_chat
from geoprobe.data.tables import delimited, jsonfiles, sources
from geoprobe.data.tables.cells import is_list
from geoprobe.data.tables.columns import (
    PROMPTS,
    Columns,
    find_roles,
    format_columns_flag,
    names_of,
    pick_columns,
)
from geoprobe.data.tables.table import Row, Table
from geoprobe.data.tables.text import format_suffix
from geoprobe.data.tables.unused import check_unused_columns

TEXT_NAMES = ("text", "sentence", "content", "messages", *PROMPTS)
_CHUNK_ROW_COUNT = 1000  # of a streamed file; the first chunk decides its text column
_IDENTIFIER = re.compile(r"[\w#-]{0,30}|\w+ (id|text)")
_SINGLE_COLUMN_HEADERS = re.compile(
    r"0|(\w+[ _])?(text|sentence|prompt|question|statement|review|tweet|comment|message|post|body"
    r"|utterance|feedback|response|answer|title|headline|description)s?"
)


def _is_delimited(sheet: delimited.Sheet) -> bool:
    return sheet.unit == "row" or format_suffix(Path(sheet.name)) in (".csv", ".tsv")


def _has_header_or_columns(sheet: delimited.Sheet, known: Collection[str]) -> bool:
    """Whether the sheet has several columns or a `known` header, and not one text a line."""
    if _is_delimited(sheet):
        header = delimited.known_header(sheet, known, 1)
        has_header = header is not None and header[0] <= delimited.MAX_TITLE_ROWS
        return has_header or delimited.has_several_columns(sheet)
    first = next((line for line in sheet.head() if line.strip()), "")
    cells = [cell.strip(' "\n').lower() for cell in re.split("[\t,;]", first)]
    return all(map(_IDENTIFIER.fullmatch, cells)) and any(cell in known for cell in cells)


def _read_single_column(sheet: delimited.Sheet) -> Iterator[Row]:
    """Yields each line or cell of a sheet without a known header, under the column `text`."""
    if not _is_delimited(sheet):
        for number, line in enumerate(sheet.lines(), 1):
            yield Row(f"{sheet.name}, line {number}", {"text": line.strip()})
        return
    for index, (place, cell) in enumerate(delimited.read_single_column(sheet)):
        if index == 0 and isinstance(cell, str) and _SINGLE_COLUMN_HEADERS.fullmatch(cell.lower()):
            notify(f"{place}: read {cell!r} as the header, and not as a text.")
            continue
        if index == 0 and isinstance(cell, str) and re.fullmatch(r"\w+( \w+)?", cell):
            flag = format_columns_flag({"text": cell})
            notify(f"{place}: read {cell!r} as a text; if it is the header, pass {flag}.")
        yield Row(place, {"text": cell})


def read_text_table(source: sources.Source, known: Collection[str]) -> tuple[Table, bool]:
    """Reads `source` as a table; bare lines, strings or chats become the column `text`.

    `known` holds the names that mark a header. The flag returned says whether the source is of a
    kind that cannot name columns, such as a list of strings.
    """
    items = sources.as_items(source.content, source.name)
    if items and isinstance(items[0], delimited.Sheet):
        filled = [sheet for sheet in items if any(line.strip('",\r\n') for line in sheet.head())]
        if len(filled) == 1 and not _has_header_or_columns(filled[0], known):
            table = Table(filled[0].name, ("text",), _read_single_column(filled[0]))
            return table, not _is_delimited(filled[0])
    are_bare = [isinstance(item, str) or (is_list(item) and is_chat(item)) for item in items]
    items = [{"text": item} if bare else item for item, bare in zip(items, are_bare, strict=True)]
    header = sources.Header(known, is_optional=True, keep_blank_rows=True)
    return sources.read_table(source._replace(content=items), header), any(are_bare)


def _find_column(table: Table, rows: Sequence[Row], role: str, columns: Columns) -> str:
    column = find_roles(table, columns, {role: TEXT_NAMES})[role]
    if rows and not column:
        flag = f"--columns {role}=NAME"
        (column,) = pick_columns(table, rows, (), what="the texts", flag=flag, count=1)

    def advise(unused: str) -> str:
        return (
            f"pass {format_columns_flag({role: unused})} to read it in place of {column!r}, or "
            f"{format_columns_flag({role: column})} to ignore it"
        )

    check_unused_columns(table, rows, [column], None if role in columns else advise)
    return column


def read_passages(source: Any, role: str, columns: Columns) -> tuple[list[Row], str]:
    """Reads a list of texts from a file or from memory; returns the rows and the texts' column.

    `role` is the key under which the user's `columns` may name that column.
    """
    known = names_of({role: TEXT_NAMES}, columns)
    table, is_bare = read_text_table(sources.open_source(source, role), known)
    rows = list(table.rows)
    return rows, _find_column(table, rows, role, {} if is_bare else columns)


def _open_chunks(source: Any, name: str) -> Iterator[sources.Source]:
    """Opens a JSON Lines file in chunks of rows. Any other source is one, maybe lazy, chunk."""
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if path is None or not jsonfiles.has_lines(path):
        yield sources.open_source(source, name)
        return
    for chunk in itertools.batched(jsonfiles.read_lines(path), _CHUNK_ROW_COUNT):
        yield sources.Source(str(path), [item for _, item in chunk], [place for place, _ in chunk])


def read_chunks(
    source: Any, name: str, known: Collection[str]
) -> Iterator[tuple[Table, Sequence[Row]]]:
    """Yields a list of texts in chunks of rows, each with the table that names its columns.

    Lines of text, CSV and JSON Lines are read lazily. The tables share `reported_columns`.
    """
    reported_columns: set[str] = set()
    for opened in _open_chunks(source, name):
        table, _ = read_text_table(opened, known)
        table = dataclasses.replace(table, reported_columns=reported_columns)
        for rows in itertools.batched(table.rows, _CHUNK_ROW_COUNT):
            yield table, rows


def read_text(source: Any, columns: Columns | None = None) -> list[str]:
    """The non-empty passages of a file or of rows in memory."""
    rows, column = read_passages(source, "text", columns or {})
    if wrong := [row for row in rows if not isinstance(row.cell(column), str)]:
        raise wrong[0].refusal(column, "one text")
    texts = (row.cell(column).strip() for row in rows)
    passages = [text for text in texts if text]
    if not passages:
        raise InputError(f"{source!s:.200} holds no text; give a file with one passage a line.")
    return passages
