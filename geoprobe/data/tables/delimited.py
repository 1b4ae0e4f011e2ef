"""CSV and its relatives, as spreadsheets, programs and editors save them."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

from geoprobe.core.errors import InputError, notify
from geoprobe.data.tables.cells import decoded
from geoprobe.data.tables.text import NO_BREAK_SPACES, with_plain_spaces

HEAD_LINES = 100
MAX_TITLE_ROWS = 5
_DELIMITERS = "\t;,"
_DATE = re.compile(r"\d{4}|\d+([-/.])\d+\1\d+")
_NUMBER = re.compile(r"\s*(-?\d+(\.\d+)?)?\s*")
_ERROR_VALUE = re.compile(r"#(N/A|NAME\?|(DIV/0|NULL|NUM|REF|VALUE|SPILL|CALC)!)")


class Sheet(NamedTuple):
    """A delimited text file, or one worksheet of a workbook, as lines of text.

    Each call of `lines` starts again at the top. `unit` is what messages call a line: "line" or
    "row".
    """

    name: str
    lines: Callable[[], Iterable[str]]
    unit: str = "line"

    def head(self) -> list[str]:
        """The lines among which the header is sought."""
        return list(itertools.islice(self.lines(), HEAD_LINES))


def _names(line: str, delimiter: str) -> list[str]:
    """The non-empty cells of one line, in lower case. The line need not be a well-formed row."""
    line = " ".join(NO_BREAK_SPACES.sub(" ", line[: csv.field_size_limit()]).splitlines())
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip().lower() for cell in cells if cell.strip()]


def _is_data_row(rows: list[list[str]], index: int, known: Collection[str]) -> bool:
    """Whether `rows[index]` has `known` names only as values, such as the label "question".

    That is so below a row of at least its width, if those names recur in other rows, or if the row
    has a sentence or follows more such rows than a title block has.
    """
    row = rows[index]
    wide_row_count = sum(len(other) >= len(row) for other in rows[:index])
    if len(row) < 2 or not wide_row_count:
        return False
    known_names = {name for name in row if name in known}
    if known_names <= {name for other in rows if other != row for name in other}:
        return True
    has_sentence = any(" " in name and name.endswith((".", "!", "?")) for name in row)
    return len(known_names) == 1 and (has_sentence or wide_row_count > MAX_TITLE_ROWS)


def known_header(sheet: Sheet, known: Collection[str], least: int) -> tuple[int, str] | None:
    """Finds the header as the first line with the most `known` names, among those that are no data.

    Returns its index and its delimiter; None if it has fewer than `least` of the names.
    """
    head = sheet.head()
    rows = {mark: [_names(line, mark) for line in head] for mark in _DELIMITERS}
    counts = {
        (index, mark): count
        for index, mark in itertools.product(range(len(head)), _DELIMITERS)
        if (count := sum(name in known for name in set(rows[mark][index]))) >= least
        and not _is_data_row(rows[mark], index, known)
    }
    return max(counts, key=counts.__getitem__, default=None)


def _split_lines(lines: Iterable[str], mark: str) -> list[list[str]]:
    """Returns the non-blank rows of `lines`, up to the first that is not valid CSV."""
    rows: list[list[str]] = []
    with contextlib.suppress(csv.Error):
        rows.extend(csv.reader(lines, delimiter=mark, skipinitialspace=True))
    return [row for row in rows if "".join(row).strip()]


def has_several_columns(sheet: Sheet) -> bool:
    """Whether most rows have the same number of cells, and two or more.

    A comma before a space counts as punctuation, unless the first line is a list of identifiers or
    most lines start with a number or a date that is a cell of its own.
    """
    head = sheet.head()
    if sheet.unit == "row":
        return any(sum(map(bool, row)) > 1 for row in _split_lines(head, ","))
    keyed_line_count = sum(bool(re.match(r"\d[\d/.: T-]*+[,;]", line)) for line in head)
    has_identifiers = re.fullmatch(r"\w+([,;] \w+)+\s*", "".join(head[:1]))
    if not has_identifiers and 2 * keyed_line_count <= len(head):
        head = [re.sub("[,;] ", " ", line) for line in head]
    for mark in _DELIMITERS:
        widths = collections.Counter(map(len, _split_lines(head, mark)))
        if any(width > 1 and 2 * count > widths.total() for width, count in widths.items()):
            return True
    return False


def read_single_column(sheet: Sheet) -> Iterator[tuple[str, Any]]:
    """Yields the place and the cell of each row of a sheet that has one column, blank ones too."""
    for place, cells in read_rows(sheet, 0, "," if sheet.unit == "row" else "\t"):
        filled = [cell for cell in cells if cell]
        yield place, filled[0] if len(filled) == 1 else "\t".join(map(str, filled))


def _is_dated(names: list[str]) -> bool:
    """Whether some but not all cells are dates, as in a title and unlike in a header."""
    return 0 < sum(bool(_DATE.fullmatch(name)) for name in names) < len(names)


def likely_header(sheet: Sheet) -> tuple[int, str] | None:
    """Guesses the header as the first line that has two or more cells and is no title.

    Returns its index and its delimiter; None if there is no such line.
    """
    head = sheet.head()
    mark = max(_DELIMITERS, key=lambda mark: sum(len(_names(line, mark)) > 1 for line in head))
    rows = [_names(line, mark) for line in head]
    is_headerless = all(_is_dated(names) for names in rows if len(names) > 1)
    for index, (line, names) in enumerate(zip(head, rows, strict=True)):
        is_title = _is_dated(names) and not is_headerless
        if len(names) < 2 or is_title or any(re.search(r":\Z|\A#.*:", name) for name in names):
            continue
        below = [other for other in head[index + 1 :] if mark in other]
        unquoted = re.sub('"[^"]*"', "", line)
        prose = mark == "," and ", " in unquoted and any(" " in name for name in names)
        if prose and not any(", " in other for other in below):
            raise InputError(
                f"{sheet.name}, line {index + 1}: this may be the header or a title with a comma; "
                "delete the title, or the spaces after the header's commas."
            )
        return index, mark
    return None


def _quotes_cells(lines: Iterable[str], width: int) -> bool:
    """Whether tab-separated text quotes its cells as CSV does; False if its quotes are plain text.

    Scripts write such text without any quoting. Read as quoted, a context that opens a quotation
    then breaks the syntax, or swallows the cells after it. `width` is the number of columns.
    """

    def has_whole_rows(cell: str) -> bool:
        return cell.count("\t") == (width - 1) * len(re.findall("\n+", cell))

    try:
        return not any(
            "\t" in cell and (len(cells) != width or has_whole_rows(cell))
            for cells in csv.reader(lines, delimiter="\t", skipinitialspace=True, strict=True)
            for cell in cells
        )
    except csv.Error:
        return False


def _spaces_are_text(header: list[str], columns: list[tuple[str, ...]]) -> bool:
    """Whether unquoted leading spaces belong to the cells, as when pandas writes " Paris".

    They are mere padding if the header has them too, if every column after the first has them, or
    if only a cell here and there does.
    """
    spaced = [len(cells) > 1 and all(re.match(r" \S", c) for c in cells) for cells in columns]
    is_padded = any(name.startswith(" ") for name in header)
    return any(spaced) and not is_padded and (spaced[0] or not all(spaced[1:]))


def read_rows(sheet: Sheet, start: int, mark: str) -> Iterator[tuple[str, list[Any]]]:
    """Yields the place and the cells of each row, from the header (the line `start`) on.

    `mark` is the delimiter. What a program changed in writing the file is undone: a cell that
    spells a list or an object is parsed, and in a column of numbers pandas' 1861.0 becomes 1861.
    A spreadsheet's error value, such as #N/A, becomes an empty cell, with a notice.
    """
    sample: list[list[str]] = []
    with contextlib.suppress(csv.Error):  # the error recurs below, where its line is known
        sample.extend(csv.reader(sheet.head()[start:], delimiter=mark))
    header, *body = sample or [[]]
    columns = list(zip(*(cells for cells in body if len(cells) == len(header)), strict=True))
    numeric = {i for i, column in enumerate(columns) if all(map(_NUMBER.fullmatch, column))}
    keep_spaces = _spaces_are_text(header, columns)
    quoted = mark != "\t" or _quotes_cells(
        itertools.islice(sheet.lines(), start, None), len(header)
    )
    lines, again = itertools.tee(
        itertools.islice(with_plain_spaces(sheet.lines(), sheet.name), start, None)
    )
    reader = csv.reader(
        lines,
        delimiter=mark,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=not keep_spaces,
        strict=True,
    )

    def restored(index: int, cell: str, written: str) -> Any:
        if (
            cell != cell.strip()
            and not keep_spaces
            and cell.replace('"', '""') + '"' not in written
        ):
            cell = cell.strip()
        if index in numeric and _NUMBER.fullmatch(cell):
            return re.sub(r"\.0+\s*\Z", "", cell)
        return decoded(cell, numbers=False)

    done = error_count = 0
    try:
        for raw_cells in reader:
            cells = ["" if _ERROR_VALUE.fullmatch(cell.strip()) else cell for cell in raw_cells]
            error_count += cells.count("") - raw_cells.count("")
            written = "".join(itertools.islice(again, reader.line_num - done))
            place = f"{sheet.name}, {sheet.unit} {start + done + 1}"
            done = reader.line_num
            yield place, [restored(index, cell, written) for index, cell in enumerate(cells)]
    except csv.Error as error:
        raise InputError(
            f"{sheet.name}, {sheet.unit} {start + done + 1}: cannot split the row into cells "
            f"({error}); close each quoted cell right before its delimiter, and double the quotes "
            "inside it."
        ) from None
    if error_count:
        notify(f"{sheet.name}: read {error_count:,} cells with an error such as #N/A as empty.")
