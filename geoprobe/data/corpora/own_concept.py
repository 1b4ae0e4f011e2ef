"""Infers the concept of examples that come without a word list, from their own words."""

import dataclasses
from collections.abc import Sequence

from geoprobe.core.errors import InputError, notify
from geoprobe.core.links import linked
from geoprobe.data.concepts.concept import Concept
from geoprobe.data.concepts.lists import from_pairs
from geoprobe.data.concepts.loading import BUNDLED, load_concept
from geoprobe.data.corpora.example import Occurrence
from geoprobe.data.tables.cells import same_labels

_NEARLY_ALL, _MOST = 0.9, 0.5


class NoValues(InputError):
    """Raised when examples without a word list do not show which words share a value."""


def _bundled(found: Sequence[Occurrence], least: float) -> Concept | None:
    """The bundled word list that covers the most facts; None if it covers a share below `least`.

    A list counts only if each of its values occurs among the facts.
    """

    def share(concept: Concept) -> float:
        looked_up = (concept.value_of(row.fact) for row in found)
        values = [value for value in looked_up if value is not None]
        has_all_values = len(set(values)) == len(concept.values)
        return len(values) / len(found) if has_all_values else 0.0

    best = max(map(load_concept, BUNDLED), key=share)
    return best if share(best) >= least else None


def _stated(found: Sequence[Occurrence], name: str) -> Concept | None:
    """Builds a concept from the examples' `value` column; None if that is missing or inconsistent.

    The words are paired if there are two values and every row has a foil, and otherwise unpaired.
    """
    stated = [str(row.extra.get("value", "")).lower() for row in found]
    labels = same_labels(stated)
    values = tuple(sorted(set(labels.values()), key=_order))
    if "" in values or len(values) < 2:
        return None
    numbers = [values.index(labels[value]) for value in stated]
    if len(values) == 2 and all(row.foil for row in found):
        rows = [
            (r.foil, r.fact) if n else (r.fact, r.foil) for r, n in zip(found, numbers, strict=True)
        ]
        return from_pairs(name, values, [("", forms) for forms in dict.fromkeys(rows)], name)
    words = {row.fact: number for row, number in zip(found, numbers, strict=True)}
    if any(words[row.fact] != number for row, number in zip(found, numbers, strict=True)):
        return None
    return Concept(name=name, values=values, words=words)


def _order(value: str) -> tuple[bool, str]:
    return value != "sg", value


def _opposed(found: Sequence[Occurrence], name: str) -> Concept | None:
    """Builds a concept with one value for each word, if every two words meet as fact and foil.

    The words are then the forms of a single lexeme. Returns None otherwise.
    """
    words = tuple(sorted({word for row in found for word in (row.fact, row.foil)}))
    met = {frozenset((row.fact, row.foil)) for row in found if row.fact != row.foil}
    values = tuple(map(str.lower, words))
    if "" in words or len(set(values)) < max(len(words), 2) or linked(list(met)).any():
        return None
    whole = len(met) == len(words) * (len(words) - 1) // 2
    return from_pairs(name, values, [("", words)], name) if whole else None


def own_concept(occurrences: Sequence[Occurrence], name: str, where: str) -> Concept:
    """Infers a concept from the examples' facts and foils, or raises `NoValues`.

    It tries in turn: a bundled list that has nearly all facts, a `value` column, words that all
    compete with each other, and a bundled list that has half of the facts. docs/inputs.md has the
    rules.
    """
    found = [row for row in occurrences if row.fact and not row.flaw]
    if not occurrences:
        raise NoValues(f"{where} has no rows; add some below the header.")
    concept = None
    if found:
        concept = (
            _bundled(found, _NEARLY_ALL)
            or _stated(found, name)
            or _opposed(found, name)
            or _bundled(found, _MOST)
        )
    if not concept:
        raise NoValues(
            f"{where}: cannot tell which of the {len({row.fact for row in found}):,} facts share a "
            "value; give a word list, or add the columns foil and value."
        )
    origin = f"the word list {concept.name}" if concept.flags else "their own words"
    notify(f"{where}: took the values from {origin}: {concept.describe()}.")
    return concept if concept.flags else dataclasses.replace(concept, flags={})
