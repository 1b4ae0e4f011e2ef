"""From a table of texts and labels, in any form that the readers take, to labelled texts."""

import collections
import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from geoprobe.core.errors import InputError, notify
from geoprobe.data.messages import (
    CALL_FIELDS,
    ChatForm,
    format_fields,
    infer_chat_form,
    is_chat,
    plain_text,
)
from geoprobe.data.tables import columns as rule
from geoprobe.data.tables import contents, passages, sources
from geoprobe.data.tables.cells import is_list, same_labels
from geoprobe.data.tables.contents import Content
from geoprobe.data.tables.table import Row, Table
from geoprobe.data.tables.text import stem
from geoprobe.data.tables.unused import ID_OR_DATE, holds_free_text

BUNDLED = {"reviews": Path(__file__).parent / "data" / "reviews.tsv"}
_GROUP_NAMES = {"group": ("group",)}
_KNOWN = {
    **contents.CONTENT_NAMES,
    "label": ("label", "labels", "class", "target", "sentiment"),
    **_GROUP_NAMES,
}
_NON_LABEL_NAME = re.compile(r"split|(row|text|item)?[_ ]?(id|idx|index)|#")


class LabelledText(NamedTuple):
    """A text or a chat with its label. Rows with the same `group` stay on one side of a split."""

    content: Content
    label: str
    group: str = ""


def words_in(content: Content) -> str:
    """The text itself, or all that a chat's turns say."""
    return content if isinstance(content, str) else plain_text(content)


def last_turn(content: Content) -> str:
    """The part whose states a detector pools: the text, or a chat's last turn with its calls."""
    if isinstance(content, str):
        return content
    if not content:
        return ""
    return "\n".join(filter(None, [content[-1][1], format_fields(content[-1], CALL_FIELDS)]))


@dataclasses.dataclass(frozen=True)
class Labelled:
    """A set of labelled texts.

    Attributes:
        source: Its file or bundled name, or `label=path,...`; None if it was given in memory.
        text_columns: Maps each role that made the contents, such as `text` or `reply`, to its
            column. It is empty if the source names no columns.
    """

    name: str
    rows: Sequence[LabelledText]
    source: str | None
    text_columns: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def chat_form(self) -> ChatForm | None:
        """What the chats have in common; None if the contents are plain texts."""
        return infer_chat_form(row.content for row in self.rows)


def _guess_label_column(table: Table, rows: Sequence[Row], taken: set[str]) -> str:
    """Returns the only column that is not `taken` and could hold labels, or asks for it."""
    cells = {
        name: [text for row in rows if (text := str(row.cell(name)).strip())]
        for name in table.columns
        if name not in taken and not _NON_LABEL_NAME.fullmatch(name)
    }
    filled = [name for name in cells if not all(map(ID_OR_DATE.fullmatch, cells[name]))]
    repeating = [name for name in filled if 1 < len(set(cells[name])) < len(cells[name])]
    candidates = (
        [name for name in repeating if not holds_free_text(cells[name])]
        or repeating
        or [name for name in filled if not holds_free_text(cells[name])]
    )
    if len(candidates) > 1:
        raise InputError(
            f"{table.name}: cannot tell which of the columns {', '.join(candidates)} hold the "
            "labels; name one with --columns label=NAME."
        )
    if not candidates:
        raise table.lacks(
            "a column of labels (--columns label=NAME names it; for one file a label, pass "
            "--rows LABEL=FILE,LABEL=FILE, or rows={LABEL: FILE, ...})"
        )
    return candidates[0]


def _find_labelled_roles(
    table: Table, rows: Sequence[Row], columns: rule.Columns
) -> dict[str, str]:
    roles = rule.find_roles(table, columns, _KNOWN)
    guessed_roles = [role for role in ("text", "label") if not roles[role]]
    remaining = [name for name in table.columns if name not in rule.used_columns(roles)]
    if len(guessed_roles) == len(remaining) == 2:
        cells = {name: [str(row.cell(name)) for row in rows] for name in remaining}
        roles["text"] = max(
            remaining, key=lambda name: (holds_free_text(cells[name]), len(set(cells[name])))
        )
    roles = contents.complete_content_roles(table, rows, roles)
    roles["label"] = roles["label"] or _guess_label_column(table, rows, rule.used_columns(roles))
    contents.check_unused_content(table, rows, roles, "text" in columns)
    if guessed_roles and (len(table.columns) > 2 or table.header):
        notify(
            f"{table.name}: read the texts from the column {roles['text']!r}, and the labels "
            f"from {roles['label']!r}."
        )
    return roles


def _build_labelled(
    table: Table, rows: Sequence[Row], roles: rule.Columns, labels: Sequence[str]
) -> Labelled:
    """Pairs each row's content with its label, and counts the rows that lack either."""
    labelled_texts = []
    skipped_counts = collections.Counter[str]()
    for row, label in zip(rows, labels, strict=True):
        content = contents.read_content(row, roles)
        if not last_turn(content).strip():
            skipped_counts["text"] += 1
        elif not label.strip():
            skipped_counts["label"] += 1
        else:
            labelled_texts.append(LabelledText(content, label, row.text(roles["group"]).strip()))
    if not labelled_texts:
        role = "label" if skipped_counts["label"] else "text"
        raise InputError(f"{table.name} has no {role} under {roles[role]!r}.")
    for role, count in skipped_counts.items():
        notify(f"{table.name}: left out {count:,} rows that have no {role}.")
    text_columns = {role: roles[role] for role in contents.CONTENT_ROLES if roles[role]}
    is_headerless = table.columns[0] == "column 1"
    return Labelled(table.name, labelled_texts, None, {} if is_headerless else text_columns)


def _read_labelled_table(source: sources.Source, columns: rule.Columns) -> Labelled:
    header = sources.Header(rule.names_of(_KNOWN, columns), is_optional=True)
    table = sources.read_table(source, header)
    rows = list(table.rows)
    if not rows:
        raise InputError(f"{table.name} has no rows; give a table of text and label.")
    roles = _find_labelled_roles(table, rows, columns)
    return _build_labelled(table, rows, roles, [row.text(roles["label"]) for row in rows])


def _read_texts_of_label(source: Any, label: str, columns: rule.Columns) -> Labelled:
    """Reads a file or a list whose texts all have the same `label`."""
    known = rule.names_of(contents.CONTENT_NAMES, columns)
    table, is_bare = passages.read_text_table(sources.open_source(source, label), known)
    rows = list(table.rows)
    if not rows:
        raise InputError(f"{table.name} has no rows; give texts for the label {label!r}.")
    roles = contents.find_content_roles(table, rows, {} if is_bare else columns, _GROUP_NAMES)
    contents.check_unused_content(table, rows, roles, "text" in columns)
    labelled = _build_labelled(table, rows, roles, [label] * len(rows))
    return dataclasses.replace(labelled, text_columns={}) if is_bare else labelled


def _is_path(item: Any) -> bool:
    return isinstance(item, str | os.PathLike)


def _is_keyed_by_label(content: Any, columns: rule.Columns, allow_paths: bool) -> bool:
    """Whether `content` maps labels to files or lists of texts, and not column names to cells.

    `allow_paths` is False for a file's content, so that reading one file opens no others.
    """
    if not (isinstance(content, Mapping) and content):
        return False
    keys = {str(key).strip().lower() for key in content}
    if allow_paths and all(map(_is_path, content.values())):
        return keys.isdisjoint({"text", "label"} | rule.used_columns(columns))

    def holds_distinct_texts(value: Any) -> bool:
        is_sequence = isinstance(value, list | tuple)
        return is_sequence and holds_free_text(value) and 2 * len({*map(str, value)}) > len(value)

    return (
        len(keys) > 1
        and keys.isdisjoint(rule.names_of(_KNOWN, columns) | {"data", "rows", "train", "test"})
        and all(map(holds_distinct_texts, content.values()))
    )


def _read_by_label(sources_by_label: Mapping[Any, Any], columns: rule.Columns) -> Labelled:
    subsets = [
        _read_texts_of_label(source, str(label), columns)
        for label, source in sources_by_label.items()
    ]
    text_columns = subsets[0].text_columns
    if any(subset.text_columns != text_columns for subset in subsets):
        text_columns = {}
    rows = [row for subset in subsets for row in subset.rows]
    name = " or ".join(map(str, sources_by_label))
    if not all(map(_is_path, sources_by_label.values())):
        return Labelled(name, rows, None, text_columns)
    source = ",".join(f"{label}={os.fspath(path)}" for label, path in sources_by_label.items())
    return Labelled(name, rows, source, text_columns)


def load_labelled(source: Any, name: str, columns: rule.Columns) -> Labelled:
    """Reads labelled texts from a bundled set, a file, a table in memory or a dict by label.

    The dict maps each label to a file or a list of texts. `name` names a table in memory; the
    others are named after their source.
    """
    path = os.fspath(source) if _is_path(source) else None
    if path in BUNDLED and not os.path.isfile(path):
        source, columns = BUNDLED[path], {}
    opened = sources.open_source(source, name)
    if _is_keyed_by_label(opened.content, columns, allow_paths=path is None):
        labelled = _read_by_label(opened.content, columns)
    else:
        labelled = dataclasses.replace(_read_labelled_table(opened, columns), name=name)
    return dataclasses.replace(labelled, name=stem(path), source=path) if path else labelled


def _is_table(item: Any) -> bool:
    """Whether `item` is a whole set of rows or names one, and is not one row or one column."""
    if isinstance(item, os.PathLike) or hasattr(item, "columns") or hasattr(item, "column_names"):
        return True
    if isinstance(item, Mapping):
        are_files = all(_is_path(value) and os.path.exists(value) for value in item.values())
        return bool(item) and (are_files or all(map(is_list, item.values())))
    if isinstance(item, list) and item:
        return all(isinstance(row, tuple) or _is_labelled_row(row) for row in item)
    return isinstance(item, str)


def _is_labelled_row(row: Any) -> bool:
    return isinstance(row, Mapping) and not is_chat([row])


def load_sets(given: Any, columns: rule.Columns) -> list[Labelled]:
    """Reads one set of labelled texts, a list of sets, or a dict of sets by name.

    Sets that would have the same name are numbered.
    """
    if given is None:
        return []
    if isinstance(given, Mapping) and all(map(_is_table, given.values())):
        loaded = {str(name): load_labelled(one, str(name), columns) for name, one in given.items()}
        return [dataclasses.replace(one, name=name) for name, one in loaded.items()]
    is_several = isinstance(given, list | tuple) and all(map(_is_table, given))
    found = [load_labelled(one, "transfer", columns) for one in (given if is_several else [given])]
    counts = collections.Counter(one.name for one in found)
    return [
        dataclasses.replace(one, name=f"{one.name} {number}") if counts[one.name] > 1 else one
        for number, one in enumerate(found, 1)
    ]


def with_same_labels(sets: Sequence[Labelled]) -> list[Labelled]:
    """The sets with one spelling for labels that differ only in case, or as 1.0 does from 1."""
    same = same_labels(row.label for one in sets for row in one.rows)
    return [
        dataclasses.replace(one, rows=[row._replace(label=same[row.label]) for row in one.rows])
        for one in sets
    ]


def values_of(rows: Sequence[LabelledText]) -> list[str]:
    """The distinct labels, sorted: numbers by size first, and then texts alphabetically."""

    def order(label: str) -> tuple[bool, float, str]:
        is_number = label.removeprefix("-").replace(".", "", 1).isdecimal()
        return not is_number, float(label) if is_number else 0, label.casefold()

    return sorted({row.label for row in rows}, key=order)
