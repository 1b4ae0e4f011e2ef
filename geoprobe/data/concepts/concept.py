"""A concept: its values, and the words that express each."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from geoprobe.core.errors import InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Concept:
    """The paper's concept set C and its map from words to values (section 5).

    Attributes:
        name: The bundled name, or the file's stem.
        values: The names of the values, such as `("sg", "pl")`.
        words: Each word's index into `values`.
        lexemes: Each word's forms in the order of `values`, such as `("has", "have")`; empty for
            unpaired words. A word may stand in several rows, always under the same value.
        unambiguous: Words that have their value in every context, such as *is* and *are*.
        markers: In running text, the concept applies only where these words could come next.
        not_after: The concept does not apply where one of these is among the last two words.
        file: Where the list was read from; None for a bundled one.
        flags: The command-line flags that read this list again; None if it was made in memory.
    """

    name: str
    values: tuple[str, ...]
    words: Mapping[str, int] = dataclasses.field(repr=False)
    lexemes: tuple[tuple[str, ...], ...] = dataclasses.field(default=(), repr=False)
    unambiguous: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()
    not_after: tuple[str, ...] = ()
    file: str | None = dataclasses.field(default=None, compare=False)
    flags: Mapping[str, Any] | None = dataclasses.field(default=None, compare=False, repr=False)

    def describe(self) -> str:
        """Lists the values for a message, each with one of its words: "sg (is), pl (are)"."""
        first = {value: word for word, value in reversed([*self.words.items()])}
        return ", ".join(f"{name} ({first[value]})" for value, name in enumerate(self.values))

    def value_of(self, word: str) -> int | None:
        """The index of `word`'s value, looked up as written and then in lower case; or None."""
        return self.words.get(word, self.words.get(word.lower()))

    def forms_of(self, word: str) -> tuple[str, ...] | None:
        """A word's form for each value (its first lexeme); None if unpaired or not listed."""
        return next(iter(self.lexemes_of(word)), None)

    def lexemes_of(self, word: str) -> tuple[tuple[str, ...], ...]:
        """Every lexeme (a tuple with one form for each value) that holds `word`.

        French *heureux* is in two: one of singular forms and one of plural forms.
        """
        return self._lexemes_by_word.get(word if word in self.words else word.lower(), ())

    def cased_like(self, word: str, form: str) -> str:
        """Gives `form` the capitals of `word`, unless `word` is in the list exactly as written."""
        if word in self.words:
            return form
        return form.upper() if word.isupper() and len(word) > 1 else form[:1].upper() + form[1:]

    @functools.cached_property
    def _lexemes_by_word(self) -> dict[str, tuple[tuple[str, ...], ...]]:
        index: dict[str, list[tuple[str, ...]]] = {}
        for forms in self.lexemes:
            for word in forms:
                index.setdefault(word, []).append(forms)
        return {word: tuple(lexemes) for word, lexemes in index.items()}


def as_concept(concept: object) -> Concept:
    """Returns the argument if it is a `Concept`, and refuses anything else, such as its name."""
    if not isinstance(concept, Concept):
        raise InputError(f"Expected a concept, not {concept!r:.40}; use load_concept.")
    return concept
