"""From a file or from Python objects to a table."""

import dataclasses
import itertools
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from geoprobe.core.errors import InputError, notify
from geoprobe.data.messages import is_chat
from geoprobe.data.tables import delimited, jsonfiles, packed
from geoprobe.data.tables.cells import as_cell, check_distinct, is_list
from geoprobe.data.tables.class_labels import decode_class_labels, get_class_names
from geoprobe.data.tables.delimited import Sheet
from geoprobe.data.tables.first_row import is_header_row
from geoprobe.data.tables.table import Row, Table
from geoprobe.data.tables.text import format_suffix, read_lines
from geoprobe.data.tables.unused import check_unused_keys

_UNNAMED = re.compile(r"unnamed: \d+|__index_level_\d+__")  # what pandas calls its row numbers
_COMMENT = re.compile(r'[\s",;]*(#.*:|\Z)')


class Source(NamedTuple):
    """An opened file, or objects in memory. `places` locate a JSON list's items, for messages."""

    name: str
    content: Any  # Python objects, or else a list of `Sheet`s
    places: Sequence[str] = ()


def open_source(source: Any, name: str) -> Source:
    """Opens a file by its suffix. Objects in memory get the `name`."""
    if not isinstance(source, str | os.PathLike):
        return Source(name, source)
    path = Path(source).expanduser()
    if parquet_paths := packed.list_parquet_files(path):
        return Source(str(path), packed.read_parquet(str(path), parquet_paths))
    if format_suffix(path) in jsonfiles.SUFFIXES:
        return Source(str(path), *jsonfiles.read_json(path))
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        return Source(str(path), packed.read_workbook(path))
    next(read_lines(path), None)  # which checks the file's size
    return Source(str(path), [Sheet(str(path), lambda: read_lines(path, measure=False))])


def _column_name(cell: Any) -> str:
    name = str(as_cell(cell)).strip().lower()
    return "" if _UNNAMED.fullmatch(name) else name


def _are_rows(items: Any) -> bool:
    return isinstance(items, list) and bool(items) and all(isinstance(i, Mapping) for i in items)


def has_numbered_rows(content: Mapping[Any, Any]) -> bool:
    """Whether `content` maps row numbers to rows, as pandas writes with `orient="index"`."""
    return all(str(key).isdecimal() for key in content) and _are_rows(list(content.values()))


def as_items(content: Any, name: str) -> list[Any]:
    """The rows of a list, a data frame, a Hugging Face dataset or a mapping of columns.

    A mapping may also hold one list of rows beside other things, as `{"prompts": [...]}` does.
    """
    if hasattr(content, "to_pylist"):
        check_distinct(getattr(content, "column_names", ()), name)
        return decode_class_labels(content.to_pylist(), get_class_names(content))
    if hasattr(content, "columns") and hasattr(content, "to_dict"):
        if getattr(getattr(content, "index", None), "name", None) not in (None, *content.columns):
            content = content.reset_index()
        check_distinct(map(str, content.columns), name)
        return _rows_of({key: list(content[key]) for key in content.columns}, name)
    if is_list(content):
        return decode_class_labels(list(content), get_class_names(content))
    if not isinstance(content, Mapping):
        raise InputError(
            f"{name} must be a file, a list of dicts, a data frame or a Hugging Face dataset, "
            f"not {content!r:.40}."
        )
    if any(hasattr(part, "column_names") for part in content.values()):
        raise InputError(f"{name} have the splits {', '.join(content)}; pass one of them.")
    row_keys = [key for key, value in content.items() if _are_rows(value) and not is_chat(value)]
    if len(row_keys) == 1:
        advice = f"copy it into each row under {row_keys[0]!r}, or delete the key"
        check_unused_keys(name, content, row_keys, lambda key: advice)
        return content[row_keys[0]]
    if content.keys() - {"index"} == {"columns", "data"}:  # pandas' `orient="split"`
        return [content["columns"], *as_items(content["data"], name)]
    if has_numbered_rows(content):
        return list(content.values())
    parts = {key: p.values() if isinstance(p, Mapping) else p for key, p in content.items()}
    return _rows_of(parts, name) if all(map(is_list, parts.values())) else [content]


def _rows_of(columns: Mapping[Any, Iterable[Any]], name: str) -> list[Any]:
    """Turns a mapping of each column's name to its cells into a list of rows, as dicts."""
    try:
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    except ValueError:
        raise InputError(
            f"{name}: expected a list of rows, or columns of one length, under "
            f"{', '.join(map(str, columns)):.80}."
        ) from None


def _from_dicts(name: str, items: Iterable[tuple[str, Any]]) -> Table:
    rows = []
    unnamed_count = 0
    for place, item in items:
        item = vars(item) if dataclasses.is_dataclass(item) else item
        if not isinstance(item, Mapping):
            raise InputError(f"{place}: not a JSON object or a dict, but {item!r:.40}.")
        names = list(map(_column_name, item))
        cells = dict(zip(names, item.values(), strict=True))
        if len(cells) < len(names):
            check_distinct(names, place)
        unnamed_count += not re.fullmatch(r"\d*", str(as_cell(cells.pop("", ""))))
        rows.append(Row(place, cells))
    if unnamed_count:
        notify(f"{name}: ignored {unnamed_count:,} cells in a column that has no name.")
    return Table(name, tuple(dict.fromkeys(key for row in rows for key in row.cells)), rows)


def _is_blank(cell: Any) -> bool:
    return isinstance(cell, str) and not cell.strip()


@dataclasses.dataclass(frozen=True)
class Header:
    """How to find the header, in a source where it is only one more line.

    Attributes:
        known: The names that a reader looks for. A line with `least` of them is the header.
        is_header: Whether the first row's cells name the columns. If not, those are numbered.
        skip_repeats: Whether to skip a row that equals the header, as in joined files.
        is_optional: Whether to compare the first row with the next ones, and read it as data if it
            resembles them.
        keep_blank_rows: Whether to keep a row whose cells are all blank. Empty lines are skipped.
    """

    known: Collection[str]
    least: int = 1
    is_header: Callable[[Sequence[str]], bool] = lambda names: True
    skip_repeats: bool = True
    is_optional: bool = False
    keep_blank_rows: bool = False

    def _rows(
        self, name: str, names: list[str], lines: Iterable[tuple[str, list]]
    ) -> Iterator[Row]:
        unnamed = 0
        for place, cells in lines:
            if not all(map(_is_blank, cells[len(names) :])):
                raise InputError(
                    f"{place}: more cells than the header's {len(names)}; name every column, and "
                    "put quotes around a cell that holds the delimiter."
                )
            row = dict(zip(names, cells, strict=False))
            unnamed_cells = [cell for key, cell in zip(names, cells, strict=False) if not key]
            repeats = any(cells) and all(_column_name(cell) == key for key, cell in row.items())
            if not (repeats and self.skip_repeats):
                unnamed += sum(not _is_blank(cell) for cell in unnamed_cells)
                row.pop("", None)
                yield Row(place, row)
        if unnamed:
            notify(f"{name}: ignored {unnamed:,} cells in a column that has no name.")

    def table(self, name: str, lines: Iterable[tuple[str, list]]) -> Table:
        """Builds a table from lines of (place, cells). Only the first non-blank can be a header."""
        lines = itertools.dropwhile(lambda line: all(map(_is_blank, line[1])), lines)
        filled: Iterator[tuple[str, list]] = (
            (place, cells)
            for place, cells in lines
            if (cells and self.keep_blank_rows) or not all(map(_is_blank, cells))
        )
        place, cells = next(filled, ("", []))
        names = list(map(_column_name, cells))
        while names and not names[-1]:
            names.pop()
        is_data = bool(names) and not self.is_header(names)
        if names and self.is_optional:
            head = list(itertools.islice(filled, delimited.HEAD_LINES))
            filled = itertools.chain(head, filled)
            if is_data := not is_header_row(names, [row for _, row in head], self.known):
                names += [""] * (len(cells) - len(names))
        if is_data:
            filled = itertools.chain([(place, cells)], filled)
            names = [f"column {index + 1}" for index in range(len(names))]
            place = ""
        check_distinct(names, place)
        return Table(name, tuple(filter(None, names)), self._rows(name, names, filled), place)

    def read(self, name: str, sheets: Sequence[Sheet]) -> Table:
        """Reads the table from the only sheet with a header, and skips the lines above it."""
        found = {sheet: delimited.known_header(sheet, self.known, self.least) for sheet in sheets}
        if not any(found.values()):
            found = {sheet: delimited.likely_header(sheet) for sheet in sheets}
        candidates = [sheet for sheet in sheets if found[sheet]] or sheets[:1]
        if len(candidates) > 1:
            titles = " and".join(sheet.name.removeprefix(f"{name},") for sheet in candidates)
            raise InputError(f"{name} has tables in{titles}; hide or delete all but one.")
        sheet = candidates[0]
        start, mark = found[sheet] or (0, "," if sheet.unit == "row" else "\t")
        above = sheet.head()[:start]
        if skipped := sum(not _COMMENT.match(line) for line in above):
            notify(f"{name}: the header is line {start + 1}; skipped {skipped} line(s) above it.")
        table = self.table(sheet.name, delimited.read_rows(sheet, start, mark))
        return dataclasses.replace(table, above=above)


def read_table(source: Source, header: Header) -> Table:
    """Reads an opened source as a table. Rows that are lists of cells count as a file's lines."""
    items = as_items(source.content, source.name)
    if items and isinstance(items[0], Sheet):
        return header.read(source.name, items)
    numbered = (f"{source.name}, row {number}" for number in itertools.count())
    placed = zip(source.places or numbered, items, strict=False)
    if items and all(map(is_list, items)) and len(items[0]) > 1:
        return header.table(source.name, ((place, as_cell(list(row))) for place, row in placed))
    return _from_dicts(source.name, placed)
