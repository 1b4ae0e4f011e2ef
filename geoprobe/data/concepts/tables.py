"""Word lists as tables: reading them, with or without a header, and writing them."""

import csv
import dataclasses
import io
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from geoprobe.core.errors import InputError, notify
from geoprobe.core.sequences import count_common_prefix
from geoprobe.data.concepts.concept import Concept
from geoprobe.data.concepts.lists import Rows, from_labels, from_pairs
from geoprobe.data.tables.cells import same_labels
from geoprobe.data.tables.columns import Columns, find_roles, names_of, pick_columns
from geoprobe.data.tables.sources import Header, Source, read_table
from geoprobe.data.tables.table import Row, Table
from geoprobe.data.tables.unused import check_unused_columns

UNPAIRED = {"word": ["word"], "value": ["value"]}
_RULES = {"markers": "markers", "not after": "not_after"}
_RULE = re.compile(r'[\s",;]*#\s*(markers|not after)\s*:(.*)', re.IGNORECASE)
_ALTERNATIVES = re.compile(r"([^\W\d][^/]+)/[^\W\d].+")
_UNNAMED = ("first", "second", "third")
_LEAST_SORTED = 8  # the fewest rows whose alphabetical order is taken to be no accident

IsLexeme = Callable[[Sequence[str]], bool]


def _rules(lines: Sequence[str]) -> dict[str, Any]:
    """Parses the `# markers:` and `# not after:` lines above a header into `Concept` fields."""
    rules: dict[str, Any] = {}
    for rule in filter(None, map(_RULE.match, lines)):
        field = _RULES[rule[1].lower()]
        rules[field] = (*rules.get(field, ()), *re.findall(r'[^\s",;]+', rule[2]))
    return rules


def _change(forms: Sequence[str]) -> tuple[str, ...] | None:
    """How forms that share a stem differ: ("", "s") for *album* and *albums*.

    It is None if they share fewer than three letters at the start and at the end.
    """
    stem = count_common_prefix(forms)
    end = count_common_prefix([form[::-1] for form in forms])
    if max(stem, end) < 3:
        return None
    return tuple(form[stem:] if stem >= end else f"{form[:-end]}-" for form in forms)


def _looks_like_a_row(
    header: Sequence[str], rows: Sequence[Sequence[str]], known: IsLexeme
) -> bool:
    """Whether the supposed header is really one more row of words.

    That is so if it is a known lexeme, if its forms differ in the same way as some row's, or if it
    comes first in the rows' alphabetical order.
    """
    firsts = [row[0].casefold() for row in [header, *rows[:_LEAST_SORTED]]]
    return (
        known(header)
        or _change(header) in set(map(_change, rows)) - {None}
        or (len(rows) >= _LEAST_SORTED and firsts == sorted(firsts))
    )


def _words(table: Table, rows: Sequence[Row], columns: Sequence[str]) -> Rows:
    """Each row's place and its words under `columns`.

    Where a cell holds a list, or alternatives such as `aunt/auntie`, only the first form counts.
    """
    found, shortened = [], []
    for row in rows:
        words = []
        for column in columns:
            first, *others = row.texts(column, numbers=False)
            if first == row.cell(column) and (forms := _ALTERNATIVES.fullmatch(first.strip())):
                first, others = forms[1], [forms[0]]
            if others:
                shortened.append(row.cell(column))
            words.append(first.strip())
        found.append((row.place.removeprefix(f"{table.name}, "), tuple(words)))
    if shortened:
        notify(
            f"{table.name}: took the first form of {len(shortened):,} cells such as "
            f'{shortened[0]!r:.40}. To keep a slash, write the word as a list: ["km/h"].'
        )
    return found


def _labelled(name: str, table: Table, rows: Sequence[Row], word: str, value: str) -> Concept:
    labels = same_labels(row.text(value).lower() for row in rows)
    words = zip(_words(table, rows, [word]), rows, strict=True)
    cells = [(at, (text, labels[row.text(value).lower()])) for (at, (text,)), row in words]
    return from_labels(name, cells, table.name)


def _value_columns(
    table: Table, rows: Sequence[Row], values: Sequence[str], ignore: Collection[str]
) -> list[str]:
    if absent := set(ignore) - set(table.columns):
        raise InputError(f"{table.name}: there is no column {min(absent)!r} to leave out.")
    if values and table.has(map(str.lower, values)):
        return [value.lower() for value in values]
    names = [name for name in table.columns if name not in ignore]
    if len(names) < 2:
        raise table.lacks("two or more values, such as sg and pl, or the columns word and value")
    if len(names) <= max(len(values), 2):
        return names
    return pick_columns(
        table, rows, ignore, what="words", flag="--values", count=len(values) or 2, or_more=True
    )


def _without_repeats(table: Table, rows: list[Row], known: IsLexeme) -> list[Row]:
    """Drops the rows that repeat the header, with a notice.

    They stay if the header's names are themselves words of the list, as *he* and *she* can be.
    `known` says whether some words are the forms of one entry of a bundled list.
    """
    texts = [tuple(str(row.cell(name)).strip() for name in table.columns) for row in rows]
    again = {i for i, cells in enumerate(texts) if tuple(map(str.lower, cells)) == table.columns}
    others = [cells for index, cells in enumerate(texts) if index not in again]
    is_row = _looks_like_a_row(table.columns, others, known)
    if is_row and not again:
        notify(
            f"{table.header}: read {', '.join(table.columns)} as the names of the values, but they "
            "look like one more row; put a header above them, or name the values with --values."
        )
    if is_row or not again or 0 in again:
        return rows
    first = rows[min(again)].place.removeprefix(f"{table.name}, ")
    notify(f"{table.name}: skipped {len(again)} repeat(s) of the header, the first on {first}.")
    return [row for index, row in enumerate(rows) if index not in again]


def _paired(name: str, table: Table, words: Rows, values: Sequence[str]) -> Concept:
    sizes = [len(set(column)) for column in zip(*(cells for _, cells in words), strict=True)]
    if len(sizes) == 2 and 2 * min(sizes) <= max(sizes) > 3 and table.has(values):
        raise InputError(
            f"{table.header or table.name}: the column {values[sizes.index(min(sizes))]!r} repeats "
            "a few words, so it looks like labels; name the two columns word and value."
        )
    return from_pairs(name, tuple(values), words, table.name)


def read_list(
    source: Source,
    name: str,
    values: Sequence[str],
    ignore: Collection[str],
    columns: Columns,
    known: IsLexeme,
) -> Concept:
    """Reads a table of paired or unpaired words as a concept.

    `known` says whether some words are a lexeme of a bundled list, which helps to tell a header
    from a first row.
    """
    # Without `word`, a `value` in the mapping names a column of the examples, not of the list.
    columns = columns if "word" in columns else {}
    wanted = set(map(str.lower, values))
    labelled = names_of(UNPAIRED, columns)
    is_pairs = isinstance(source.content, list | tuple) and all(
        isinstance(row, list) or type(row) is tuple for row in source.content
    )

    def is_header(first: Sequence[str]) -> bool:
        if ignore or len(labelled.intersection(first)) > 1:
            return True
        return wanted <= set(first) if wanted else not is_pairs

    table = read_table(source, Header(labelled, 2, is_header, skip_repeats=False))
    rows = list(table.rows)
    roles = find_roles(table, columns, UNPAIRED)
    if roles["word"] and not roles["value"]:
        raise InputError(
            f"{table.header or table.name}: the column word needs a column named value beside it; "
            "name the one that holds the values with --columns word=word,value=NAME."
        )
    if roles["word"]:
        rows = [row for row in rows if row.text(roles["value"]).lower() != roles["value"]]
        check_unused_columns(table, rows, [*roles.values(), *ignore])
        concept = _labelled(name, table, rows, roles["word"], roles["value"])
        return dataclasses.replace(concept, **_rules(table.above))
    if table.header and not values and len(table.columns) > 1:
        rows = _without_repeats(table, rows, known)
    names = _value_columns(table, rows, values, ignore)
    check_unused_columns(table, rows, [*names, *ignore])
    if len(names) == 2 and wanted and {row.text(names[1]).lower() for row in rows} == wanted:
        concept = _labelled(name, table, rows, *names)
    elif values or names[0] != "column 1":
        concept = _paired(name, table, _words(table, rows, names), values or names)
    else:
        unnamed = _UNNAMED[: len(names)] if len(names) <= len(_UNNAMED) else None
        numbers = [str(number + 1) for number in range(len(names))]
        concept = _paired(name, table, _words(table, rows, names), unnamed or numbers)
        notify(f"{table.name} names no values, so they are {concept.describe()}; --values does.")
    return dataclasses.replace(concept, **_rules(table.above))


def concept_table(concept: Concept) -> str:
    """The tab-separated text that `load_concept` reads back as `concept`."""
    text = io.StringIO()
    for label, field in _RULES.items():
        if listed := getattr(concept, field):
            text.write(f"# {label}: {' '.join(listed)}\n")
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    if concept.lexemes:
        writer.writerows([concept.values, *concept.lexemes])
    else:
        words = sorted(concept.words.items(), key=lambda item: item[1])
        writer.writerows([("word", "value"), *((w, concept.values[value]) for w, value in words)])
    return text.getvalue()
