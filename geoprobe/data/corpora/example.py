"""One row of a curated dataset: as a reader finds it, and with its value."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from geoprobe.data.concepts.concept import Concept


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Example:
    """A context and the concept word that follows it.

    Attributes:
        context: The text before the word.
        fact: The word that the text has there.
        value: The index of the fact's value among the concept's.
        foil: The same word with another value, if there is one.
        suffix: The text after the word, which only masked models read.
        group: Names the sentence. Examples of one group stay on one side of a split.
        extra: The input's other columns, which the per-example table keeps.
        messages: A chat in place of the context, which the model's template turns into one.
        space: Whether a space comes before the word; None if the context and the word decide.
        foil_from_list: Whether the foil is the word list's, and so changes with the list.
    """

    context: str = ""
    fact: str
    value: int
    foil: str | None = None
    suffix: str = ""
    group: str = ""
    extra: Mapping[str, str] = dataclasses.field(default_factory=dict, hash=False)
    messages: Sequence[Any] = dataclasses.field(default=(), hash=False)
    space: bool | None = None
    foil_from_list: bool = dataclasses.field(default=False, compare=False, repr=False)

    def forms(self, concept: Concept) -> tuple[str, ...] | None:
        """One word for each of the concept's values: the fact, and the words that compete with it.

        They are the fact and its foil, with "" for any third value, or else the fact's forms in
        the word list. None if there is neither a usable foil nor such forms.
        """
        fact = self.fact.strip()
        count = len(concept.values)
        foil = (self.foil or "").strip()
        other = 1 - self.value if count == 2 else concept.value_of(foil)
        if foil and other not in (None, self.value):
            return tuple({self.value: fact, other: foil}.get(value, "") for value in range(count))
        forms = concept.forms_of(fact)
        if forms is None:
            return None
        return tuple(concept.cased_like(fact, form) for form in forms)


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Occurrence(Example):
    """An example as a reader finds it, before the word list gives it a value.

    A field that the file does not give is left empty.

    Attributes:
        tag: The name of the value that the file's own annotation gives the word.
        flaw: Why the reader cannot use the row, as a phrase that follows a count.
    """

    value: int = -1
    foil: str = ""
    tag: str = ""
    flaw: str = ""
