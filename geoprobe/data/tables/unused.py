"""Accounts for the columns and keys that a reader does not use.

Each one is either insignificant (empty, an id, a date or a constant word), or is named in a notice,
or, if it holds free text that could have filled a role, in an `InputError`.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from geoprobe.core.errors import InputError, notify
from geoprobe.data.tables.cells import as_cell, is_list
from geoprobe.data.tables.table import Row, Table

Advice = Callable[[str], str]
"""Takes an unused column's name, and returns the remedy that ends the error message."""

ID_OR_DATE = re.compile(
    r"(?=\S*\d)[\da-f-]{12,}|https?://\S+|\d+([-/.])\d+\1\d+([ T][\d:.+Z -]+(am|pm)?)?"
    r"|(\d\d?[ -][a-z]+|[a-z]+ \d\d?,?)[ -]\d{4}",
    re.IGNORECASE,
)
_ID_NAME = re.compile(r"(.*[_ -])?(ids?|idxs?|index|uuid|hash)|#")
_METADATA_NAME = re.compile(
    r"(.*[_ -])?(id|idx|index|uuid|hash|url|date|timestamp|note|remark|comment|flag)s?|.*_at|#"
    r"|author|annotator|source|category|topic|type|tag|split|label|group|count|frequency|lemma"
    r"|gloss"
)
# Two words, or a run of a script that is written without spaces (Thai, kana, Han).
_FREE_TEXT = re.compile(r"[^\W\d_]\S{0,40}\s+\S{0,40}[^\W\d_]|[\u0e00-\u0e7f\u3040-\u9fff]{6}")
_MAX_NAMES_SHOWN = 20
_MAX_NUMBERS_COMPARED = 4


def is_metadata_name(name: str) -> bool:
    """Whether a column's name says that it describes the row, as `id` and `author` do."""
    return bool(_METADATA_NAME.fullmatch(name))


def iterate_strings(value: Any) -> Iterator[str]:
    """Yields each non-blank scalar in `value`, at any depth, as a stripped string."""
    if isinstance(value, Mapping) or is_list(value):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from iterate_strings(item)
    elif text := str(as_cell(value)).strip():
        yield text


def _format_cell(value: Any) -> str:
    """Returns the strings in `value` as one text; of an array of numbers, only the first few."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list) and set(map(type, value)) <= {int, float}:
        value = value[:_MAX_NUMBERS_COMPARED]
    return "\n".join(iterate_strings(value))


def _get_filled_cells(values: Iterable[Any]) -> list[str]:
    return list(filter(None, map(_format_cell, values)))


def _is_insignificant(name: str, cells: Sequence[str], row_count: int) -> bool:
    """Whether the non-empty `cells` are all ids or dates, or the same word in every row."""
    if all(map(ID_OR_DATE.fullmatch, cells)):
        return True
    is_constant = len(cells) == row_count > 1 and len(set(cells)) == 1
    return (is_constant or bool(_ID_NAME.fullmatch(name))) and not any(
        map(_FREE_TEXT.search, cells)
    )


def holds_free_text(values: Sequence[Any]) -> bool:
    """Whether most of a column's filled `values` have several words, and are not a few labels."""
    cells = _get_filled_cells(values)
    texts = [cell for cell in cells if _FREE_TEXT.search(cell) and not ID_OR_DATE.fullmatch(cell)]
    is_categorical = 3 * len(set(cells)) <= len(cells) and all(len(c.split()) < 4 for c in texts)
    is_constant = len(cells) == len(values) > 1 and len(set(cells)) == 1
    return 2 * len(texts) > len(cells) and not (is_categorical or is_constant)


def _report_unused(
    source_name: str, noun: str, unused: Mapping[str, Sequence[Any]], advice: Advice | None
) -> None:
    names = [
        name
        for name, values in unused.items()
        if not _is_insignificant(name, _get_filled_cells(values), len(values))
    ]
    for name in names:
        if advice and not is_metadata_name(name) and holds_free_text(unused[name]):
            raise InputError(
                f"{source_name}: the {noun} {name!r} holds text that would not be read; "
                f"{advice(name)}."
            )
    if names:
        hidden_count = len(names) - _MAX_NAMES_SHOWN
        suffix = f" and {hidden_count:,} more" if hidden_count > 0 else ""
        shown = ", ".join(names[:_MAX_NAMES_SHOWN])
        notify(f"{source_name}: ignored the {noun}(s) {shown}{suffix}, which the model never sees.")


def check_unused_columns(
    table: Table, rows: Sequence[Row], used: Collection[str], advice: Advice | None = None
) -> None:
    """Names each significant column of `table` that is not in `used`, once per table.

    Args:
        table: The table, whose `reported_columns` this call extends.
        rows: Its rows.
        used: The columns that the reader uses. `a+b` counts as both `a` and `b`.
        advice: If given, an unused column of free text raises an `InputError` that ends with
            `advice(column)`. Pass None if the user has named the role that the text could fill.
    """
    accounted = {part for name in used for part in (name, *name.split("+"))}
    names = [name for name in table.columns if name not in accounted | table.reported_columns]
    unused = {name: [row.cells.get(name) for row in rows] for name in names}
    _report_unused(table.name, "column", unused, advice)
    table.reported_columns.update(names)


def check_unused_keys(
    source_name: str,
    content: Mapping[Any, Any],
    used: Collection[Any],
    advice: Advice | None = None,
) -> None:
    """Does what `check_unused_columns` does for the keys of one JSON object or dict, `content`.

    Only a list can raise the error, since a single string is a description or a title.
    """
    unused = {str(key): value for key, value in content.items() if key not in used}
    lists = {key: list(value) for key, value in unused.items() if is_list(value)}
    _report_unused(source_name, "key", lists, advice)
    _report_unused(source_name, "key", {k: [v] for k, v in unused.items() if k not in lists}, None)
