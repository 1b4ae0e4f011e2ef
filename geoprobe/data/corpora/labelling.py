"""Gives each example its value and its foil from the word list."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from geoprobe.core.errors import InputError, notify
from geoprobe.data.concepts.concept import Concept
from geoprobe.data.corpora.example import Example, Occurrence
from geoprobe.data.messages import as_messages, plain_text
from geoprobe.data.splits import text_key
from geoprobe.data.tables.cells import as_cell

_UNLISTED = "whose fact is not in the word list"


def _example(found: Occurrence, value: int, foil: str | None) -> Example:
    return Example(
        context=found.context,
        fact=found.fact,
        value=value,
        foil=foil,
        suffix=found.suffix,
        group=found.group or text_key(found.context, found.fact, found.suffix),
        extra=found.extra,
        messages=found.messages,
        space=found.space,
        foil_from_list=bool(foil) and foil != found.foil,
    )


def _storable(cell: Any) -> Any:
    """Converts a cell to what a run's JSON can hold: NumPy's numbers and NaN become text."""
    plain = isinstance(cell, str | int | None) or isinstance(cell, float) and math.isfinite(cell)
    found = cell if plain else as_cell(cell)
    if isinstance(found, list):
        return list(map(_storable, found))
    return found if plain else str(found)


def as_occurrence(example: Example) -> Occurrence:
    """Turns an `Example` back into an `Occurrence`, which has no value yet.

    The fields are checked, since users make examples too.
    """
    texts = [example.context, example.fact, example.foil or "", example.suffix]
    if not all(isinstance(text, str) for text in texts) or not isinstance(example.extra, Mapping):
        raise InputError(f"An Example's words and context must be text, unlike {example!r:.80}.")
    messages = as_messages(example.messages, "An Example")
    return Occurrence(
        context=example.context or plain_text(messages),
        fact=example.fact.strip(),
        foil=texts[2].strip(),
        suffix=example.suffix,
        group=_storable(example.group),
        extra={str(key): _storable(cell) for key, cell in example.extra.items()},
        messages=messages,
        space=example.space,
    )


class Labeller:
    """Makes examples of one concept, and counts what it leaves out or changes."""

    def __init__(self, concept: Concept) -> None:
        self._concept = concept
        self.examples: list[Example] = []
        self._left_out: collections.Counter[str] = collections.Counter()
        self._foils: collections.Counter[str] = collections.Counter()

    def _flaw(self, found: Occurrence, value: int) -> str:
        concept = self._concept
        if found.tag in concept.values and found.tag != concept.values[value]:
            return "whose tag contradicts the word list"
        if found.foil and concept.value_of(found.foil) == value:
            return "whose foil has the fact's own value"
        return ""

    def _foil(self, found: Occurrence, value: int) -> str | None:
        concept = self._concept
        if found.foil and concept.value_of(found.foil) is not None:
            return found.foil
        if found.foil:
            self._foils[found.foil] += 1
        forms = concept.forms_of(found.fact)
        if forms is None or len(forms) != 2:
            return None
        return concept.cased_like(found.fact, forms[1 - value])

    def add(self, found: Occurrence) -> None:
        """Labels `found` and keeps it as an example, or else counts why it is left out."""
        value = self._concept.value_of(found.fact)
        if found.flaw or value is None:
            self._left_out[found.flaw or _UNLISTED] += 1
        elif flaw := self._flaw(found, value):
            self._left_out[flaw] += 1
        else:
            self.examples.append(_example(found, value, self._foil(found, value)))

    def finish(self, source: str) -> list[Example]:
        """Returns the examples, with notices of the rows left out and of unlisted foils."""
        left_out, foils = self._left_out, self._foils
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in left_out.most_common())
        if not self.examples:
            raise InputError(
                f"{source}: no example of {self._concept.name} "
                f"({reasons or 'no row or word qualifies'}); "
                "check that the concept and the data belong together."
            )
        if total := left_out.total():
            notify(
                f"{source}: left out {total:,} of {total + len(self.examples):,} rows: {reasons}."
            )
        if foils:
            named = ", ".join(repr(foil) for foil, _ in foils.most_common(5))
            notify(
                f"{source}: {foils.total():,} foils are not in the word list ({named}"
                f"{', ...' if len(foils) > 5 else ''}), so the list's own words compete there; "
                "add a foil to the list to score it."
            )
        return self.examples


def relabel(examples: Sequence[Example], concept: Concept) -> list[Example]:
    """Labels examples by `concept`, which may not be the word list that they were read with.

    A fact that the list lacks keeps its stated value. But if the value of any listed fact changes,
    the stated values are another list's, and the unlisted facts are left out.
    """
    occurrences = list(map(as_occurrence, examples))
    listed = [concept.value_of(example.fact.strip()) for example in examples]
    changed = sum(value not in (None, e.value) for e, value in zip(examples, listed, strict=True))
    if changed:
        notify(
            f"{changed:,} examples had the values of another word list, and now have this one's."
        )
    labeller = Labeller(concept)
    unlisted = 0
    for example, found, value in zip(examples, occurrences, listed, strict=True):
        if value is None and not changed and example.value in range(len(concept.values)):
            unlisted += 1
            labeller.examples.append(_example(found, example.value, found.foil or None))
        else:
            stale = example.foil_from_list and len(concept.values) > 2
            labeller.add(dataclasses.replace(found, foil="") if stale else found)
    if unlisted:
        notify(f"{unlisted:,} facts are not in the word list, and keep their stated value.")
    return labeller.finish("The examples")
