"""From a bundled name, a file or Python objects to a concept."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from geoprobe.core.errors import InputError
from geoprobe.data.concepts import lists, mappings, tables
from geoprobe.data.concepts.concept import Concept
from geoprobe.data.tables.columns import Columns, as_columns
from geoprobe.data.tables.sources import open_source
from geoprobe.data.tables.text import stem

BUNDLED = ("verbal-number", "grammatical-gender", "tense", "pronoun-gender", "sentiment")


@functools.cache
def load_bundled_concepts() -> tuple[Concept, ...]:
    """Returns all bundled word lists for look-ups. They are cached, so must not be modified."""
    return tuple(map(load_concept, BUNDLED))


def _is_bundled_lexeme(words: Sequence[str]) -> bool:
    lowered = [word.lower() for word in words]
    return any(
        set(lowered) <= set(concept.forms_of(lowered[0]) or ())
        for concept in load_bundled_concepts()
    )


def load_concept(
    name_or_path: Any,
    *,
    values: Sequence[str] | None = None,
    paired: bool | None = None,
    ignore: Sequence[str] = (),
    columns: Columns | None = None,
) -> Concept:
    """Reads a word list. docs/inputs.md describes the files.

    Args:
        name_or_path: A bundled name, a table or a JSON file; or a dict of each value's words, a
            list of pairs or a data frame.
        values: Picks the columns of the values, or names those of a list that has no header.
        paired: False unpairs the words. By default a dict's lists are paired if of one length.
        ignore: The names of columns to leave out.
        columns: The data's names for `word` and `value`, in a list of unpaired words.

    >>> load_concept("verbal-number").forms_of("has")
    ('has', 'have')
    >>> load_concept({"small": ["short", "tiny"], "large": ["tall", "huge"]}).forms_of("huge")
    ('tiny', 'huge')
    """
    values = () if values is None else lists.as_values(values, "values")
    ignore = [name.lower() for name in lists.as_words(ignore, "ignore")]
    columns = as_columns(columns)
    file = os.fspath(name_or_path) if isinstance(name_or_path, str | os.PathLike) else None
    bundled = file is not None and name_or_path in BUNDLED
    if bundled:
        name_or_path = Path(__file__).parent / "data" / f"{file}.tsv"
    elif file is not None and not os.path.exists(os.path.expanduser(file)):
        raise InputError(
            f"No concept or file is named {file!r:.200}; give the path of a word list, or one of "
            f"{', '.join(BUNDLED)}."
        )
    source = open_source(name_or_path, "The word list")
    name = stem(file or "")
    if words_by_value := mappings.select_word_lists(source, values, ignore):
        concept = lists.from_mapping(name, words_by_value, paired, source.name)
    elif bundled:
        concept = tables.read_list(source, name, (), ignore, {}, lambda words: False)
    else:
        concept = tables.read_list(source, name, values, ignore, columns, _is_bundled_lexeme)
    if values and set(map(str.lower, values)) != set(map(str.lower, concept.values)):
        raise InputError(
            f"{file or source.name} names its own values, {', '.join(concept.values)}; leave out "
            "--values."
        )
    if file is None:
        concept = dataclasses.replace(concept, name=" vs ".join(concept.values))
    else:
        flags = {"concept": file, "values": ",".join(values) or None}
        flags["ignore"] = ",".join(ignore) or None
        concept = dataclasses.replace(
            concept, file=None if bundled else file, flags=None if paired is False else flags
        )
    if paired and not concept.lexemes:
        raise InputError(f"The words of {concept.name} are listed one by one, so cannot be paired.")
    return dataclasses.replace(concept, lexemes=()) if paired is False else concept
