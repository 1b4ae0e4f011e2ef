"""From files, named datasets and Python objects to the examples of a concept."""

import dataclasses
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from geoprobe.core.errors import InputError, notify
from geoprobe.data.concepts.concept import Concept, as_concept
from geoprobe.data.concepts.loading import BUNDLED, load_concept
from geoprobe.data.corpora import agreement, downloads, gulordava, linzen, minimal_pairs, treebank
from geoprobe.data.corpora.example import Example, Occurrence
from geoprobe.data.corpora.labelling import Labeller, as_occurrence, relabel
from geoprobe.data.corpora.own_concept import NoValues, own_concept
from geoprobe.data.corpora.plain import check_extra_columns, peek_rows, read_plain
from geoprobe.data.spacing import words_of
from geoprobe.data.tables.columns import PROMPTS, Columns, as_columns, find_roles, names_of
from geoprobe.data.tables.sources import Header, as_items, open_source, read_table
from geoprobe.data.tables.text import format_suffix, stem

_Name = str | os.PathLike[str]
Source = Any
"""Files or dataset names; or `Example`s, dicts, a data frame or a Hugging Face dataset."""

_IN_MEMORY = "The examples"
KNOWN = {
    "context": PROMPTS,
    "messages": ["messages"],
    "fact": ["fact", "target", "answer"],
    "foil": ["foil", "distractor"],
    "good": ["good", "sentence_good", "good_sentence", "grammatical"],
    "bad": ["bad", "sentence_bad", "bad_sentence", "ungrammatical"],
} | {role: [role] for role in ("suffix", "group", "value")}
"""The names that each column of examples may have."""
_PUBLISHED = {*linzen.FULL_COLUMNS, *gulordava.COLUMNS, *minimal_pairs.BLIMP}


def as_source(source: Source) -> list[Any]:
    """Turns a source into a non-empty list of file names, of `Example`s or of dicts.

    An iterator is used up.
    """
    items = [source] if isinstance(source, str | os.PathLike) else as_items(source, _IN_MEMORY)
    if not items:
        raise InputError("There are no examples; name at least one file, or pass some rows.")
    for kind in (str | os.PathLike, Example):
        if 0 < sum(isinstance(item, kind) for item in items) < len(items):
            raise InputError(
                "The list mixes files, examples or rows; read each with read_examples."
            )
    return items


def names_in(source: Source | None) -> list[str]:
    """The names of a source's files; empty for data in memory."""
    items = source if isinstance(source, list | tuple) else [source]
    return [os.fspath(item) for item in items if isinstance(item, str | os.PathLike)]


def check_source(source: _Name) -> None:
    """Refuses a name that is neither a file's nor a dataset's, without reading anything."""
    if source not in downloads.DATASETS and not os.path.exists(Path(source).expanduser()):
        raise InputError(
            f"No file or dataset is named {str(source)!r:.200}; give the path of a file, or one of "
            f"{', '.join(downloads.DATASETS)}."
        )


def _files(source: _Name) -> list[Path]:
    check_source(source)
    path = Path(source).expanduser()
    named = source in downloads.DATASETS and not path.is_file()
    files = downloads.fetch_dataset(str(source)) if named else [path]
    return [linzen.sibling(f, ".text") if format_suffix(f) == ".gold" else f for f in files]


def _read(source: Source, concept: Concept | None, columns: Columns) -> Iterable[Occurrence]:
    """The rows of one file, or of objects in memory."""
    suffix = format_suffix(source) if isinstance(source, Path) else ""
    if suffix == ".text":
        return linzen.read_filtered(source)
    if suffix in treebank.SUFFIXES:
        if concept is None:
            raise NoValues(f"{source} is a treebank, which has no foils; give a word list.")
        return agreement.read_treebank(source, concept)
    opened = open_source(source, _IN_MEMORY)
    if isinstance(opened.content, Mapping) and {"items", "predictions"} <= opened.content.keys():
        return minimal_pairs.read_suite(opened.content, opened.name)
    columns = {k: v for k, v in columns.items() if k != "value" or "word" not in columns}
    table = read_table(opened, Header(names_of(KNOWN, columns) | _PUBLISHED))
    known = dict(KNOWN)
    if table.has(["context", "fact"]):  # beside our own names, `distractor` may be a noun
        known |= {"context": ["context"], "fact": ["fact"], "foil": ["foil"]}
    elif columns.keys().isdisjoint(KNOWN):
        if table.has(linzen.FULL_COLUMNS):
            return linzen.read_full(table)
        if table.has(gulordava.COLUMNS):
            return gulordava.read_generated(table)
        if table.has(minimal_pairs.BLIMP[:1]):
            return minimal_pairs.read_blimp(table)
    roles = find_roles(table, columns, known)
    table, first_rows = peek_rows(table)
    has_context = bool(roles["context"] or roles["messages"])
    has_pairs = bool(roles["good"] and roles["bad"])
    if has_context and has_pairs and not roles["fact"]:
        cells = [str(row.cell(roles[role])) for row in first_rows for role in ("good", "bad")]
        if all(len(words_of(cell)) <= 1 for cell in cells):
            roles |= {"fact": roles["good"], "foil": roles["bad"]}
    if has_context and roles["fact"]:
        roles |= {"good": "", "bad": ""}
        check_extra_columns(table, first_rows, roles, ["context", "messages"], columns)
        return read_plain(table, roles)
    if has_pairs:
        roles = {role: roles[role] for role in ("good", "bad", "group", "value")}
        check_extra_columns(table, first_rows, roles, ["good", "bad"], columns)
        return minimal_pairs.read_pairs(table, roles)
    raise table.lacks("the columns context and fact, nor with good and bad (--columns maps others)")


def _occurrences(
    items: Sequence[Any], concept: Concept | None, columns: Columns
) -> Iterator[tuple[str, Iterable[Occurrence]]]:
    """Yields each file's name and its unlabelled rows. Data in memory counts as one file."""
    if isinstance(items[0], Example):
        yield _IN_MEMORY, map(as_occurrence, items)
    elif not names_in(items):
        yield _IN_MEMORY, _read(items, concept, columns)
    else:
        distinct = {file.resolve(): file for name in items for file in _files(name)}
        for file in distinct.values():
            yield str(file), _read(file, concept, columns)


def _label(items: Sequence[Any]) -> str:
    names = names_in(items)
    return f"{len(names)} files" if len(names) > 2 else ", ".join(names) or _IN_MEMORY


def find_concept(source: Source, columns: Columns | None = None) -> Concept:
    """Infers the concept from the examples' own facts and foils, or raises `NoValues`."""
    items = as_source(source)
    found = [row for _, rows in _occurrences(items, None, as_columns(columns)) for row in rows]
    name = stem(next(iter(names_in(items)), "examples"))
    return own_concept(found, name, _label(items))


def concept_or_number(source: Source, columns: Columns | None) -> Concept:
    """Infers the concept from the examples, or else falls back on the list `verbal-number`.

    Raises `NoValues` if that list has none of the examples' facts either.
    """
    try:
        return find_concept(source, columns)
    except NoValues:
        default = load_concept(BUNDLED[0])
        parts = _occurrences(as_source(source), default, as_columns(columns))
        if any(default.value_of(row.fact) is not None for _, rows in parts for row in rows):
            return default
        raise


def read_examples(
    path: Source, concept: Concept | None = None, *, columns: Columns | None = None
) -> list[Example]:
    """Reads the examples of `concept`. One notice counts the rows left out, by reason.

    Args:
        path: One or more files or named datasets, whose formats docs/inputs.md lists; or a list
            of dicts, a pandas frame or a Hugging Face dataset.
        concept: The word list. It may be left out where the facts and foils tell the values.
        columns: The data's names for our columns, such as `{"context": "question"}`.

    >>> rows = [{"prompt": "The keys", "target": "are", "distractor": "is"}]
    >>> read_examples(rows, load_concept("verbal-number"))[0].value
    1
    """
    items = as_source(path)
    columns = as_columns(columns)
    concept = find_concept(items, columns) if concept is None else as_concept(concept)
    if isinstance(items[0], Example):
        return relabel(items, concept)
    labeller = Labeller(concept)
    empty = []
    for name, rows in _occurrences(items, concept, columns):
        before = len(labeller.examples)
        for found in rows:
            if (
                not (found.context.strip() or found.flaw)
                and concept.value_of(found.fact) is not None
            ):
                found = dataclasses.replace(found, flaw="with no text before the fact")
            labeller.add(found)
        if len(labeller.examples) == before:
            empty.append(name)
    if labeller.examples:
        for name in empty:
            notify(f"{name} gave no example of {concept.name}.")
    return labeller.finish(_label(items))
