"""The paper's partition of the vocabulary (section 5): which token has which concept value."""

import collections
import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from geoprobe.core.errors import InputError, notify
from geoprobe.core.links import linked
from geoprobe.core.sequences import count_common_prefix
from geoprobe.data.concepts.concept import Concept
from geoprobe.models.text.tokenizer import Tokenizer

Spelled = Mapping[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True)
class Partition:
    """A concept in one model's tokens.

    Attributes:
        tokens: The words that compete in one softmax, and the token that stands for each.
        long: The words of lexemes with a form of several tokens. These compete with their own
            lexeme's forms alone.
        spelled: All tokens of the words of both kinds.
        set_aside: The list's other words.
        values: (V,): each token's concept value, or −1. If all words are long, it marks the tokens
            at which their forms part.
        lexemes: (V,): an id that the tokens of one lexeme share, or −1.
        space: Whether the words have a space before them; None for as in running text.
    """

    tokens: dict[str, int]
    long: frozenset[str]
    spelled: Spelled
    set_aside: list[str]
    values: np.ndarray
    lexemes: np.ndarray
    space: bool | None

    @property
    def by_tokens(self) -> dict[tuple[int, ...], str]:
        """Maps each word's token ids to the word: the inverse of `spelled`."""
        return {tokens: word for word, tokens in self.spelled.items()}


def _unambiguous(tokens: Mapping[str, int], concept: Concept) -> dict[str, int]:
    """Keeps the words whose token is not shared with a word of another value.

    Words can share a token where, for example, a tokenizer drops accents.
    """
    values_of = collections.defaultdict(set)
    for word, token in tokens.items():
        values_of[token].add(concept.words[word])
    return {word: token for word, token in tokens.items() if len(values_of[token]) == 1}


def _mark_partings(
    values: np.ndarray, lexemes: Sequence[Sequence[Sequence[int]]], tokenizer: Tokenizer
) -> None:
    """Gives values, in place, to the tokens at which each lexeme's forms first differ.

    A form that the others start with has no such token. It parts from them by ending, so a value
    that is left without a token gets one that ends a word.
    """
    endings = iter(np.flatnonzero(tokenizer.ends_word))
    for value in range(len(lexemes[0])):
        for forms in lexemes:
            rest = forms[value][count_common_prefix(forms) :]
            if rest and values[rest[0]] < 0:
                values[rest[0]] = value
        if value not in values:
            values[next(token for token in endings if values[token] < 0)] = value


def partition(
    concept: Concept, tokenizer: Tokenizer, size: int, long_words: bool, space: bool | None
) -> Partition:
    """Assigns a concept's values to the tokens of a vocabulary of `size` entries.

    Without `long_words`, as in the paper, a lexeme is set aside if any form has several tokens.
    With `long_words`, such a lexeme is kept as `long`, and an unpaired word counts by its first
    token.
    """
    every = zip(concept.words, map(tuple, tokenizer.words(list(concept.words), space)), strict=True)
    spelled = {w: ids for w, ids in every if ids and all(tokenizer.is_one_token([t]) for t in ids)}
    tokens = _unambiguous({w: ids[0] for w, ids in spelled.items() if len(ids) == 1}, concept)
    values = np.full(size, -1)
    lexemes = np.full(size, -1)
    long = []
    if concept.lexemes:
        whole = [forms for forms in concept.lexemes if all(word in tokens for word in forms)]
        rows = [[tokens[word] for word in forms] for forms in whole]
        firsts: dict[int, int] = {}
        for row, number in zip(rows, linked(rows), strict=True):
            lexemes[row] = firsts.setdefault(number, row[0])
        tokens = {word: tokens[word] for forms in whole for word in forms}
        long = [
            forms
            for forms in concept.lexemes
            if long_words
            and len({spelled.get(word) for word in forms} - {None}) == len(forms)
            and any(len(spelled[word]) > 1 for word in forms)
        ]
    elif long_words:
        starts = {w: ids[0] for w, ids in spelled.items() if tokenizer.decode(ids[:1]).strip()}
        tokens = _unambiguous(starts, concept) | tokens
    for word, token in tokens.items():
        values[token] = concept.words[word]
    if long and not tokens:
        _mark_partings(values, [[spelled[word] for word in forms] for forms in long], tokenizer)

    kind = "told apart by" if long_words else "made of single tokens in"
    for index, name in enumerate(concept.values):
        if index not in values:
            missing = "row" if concept.lexemes else f"{name!r} word"
            raise InputError(
                f"No {missing} of the concept "
                f"{concept.name!r} is {kind} this model's vocabulary; "
                "add common words, or use a model of their language."
            )
    long_ones = frozenset(word for forms in long for word in forms if word not in tokens)
    spelled = {w: ids for w, ids in spelled.items() if w in tokens or w in long_ones}
    if set_aside := [word for word in concept.words if word not in spelled]:
        cause = (
            "the model's tokens do not tell them from a word of another value"
            if long_words
            else "they or a partner are not one token of their own"
        )
        notify(
            f"{len(set_aside):,} of {len(concept.words):,} words are set aside in the scores, "
            f"as {cause} (such as {', '.join(set_aside[:3])})."
        )
    return Partition(tokens, long_ones, spelled, set_aside, values, lexemes, space)
