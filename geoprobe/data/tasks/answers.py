"""Answers that are more than a word: sets of words, and token ids."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from geoprobe.core.errors import InputError
from geoprobe.data.spacing import with_space
from geoprobe.data.tables.table import Row

Member = str | int
"""A word with its own spacing, or a token's id."""

_ID = re.compile(r"[0-9]{1,9}(\.0)?")  # pandas writes 673 as 673.0 in a column with gaps
_SHOWN = 3  # how many members the text of a set shows


class Listed(str):
    """An answer that is a set of words or token ids, any of which counts as right.

    The string itself is only for display; `members` holds the set.

    >>> Listed([" 33", " 34", " 35", " 36"]), Listed([673])
    ('{33, 34, …, 36}', 'token 673')
    """

    members: tuple[Member, ...]

    def __new__(cls, members: Iterable[Member], text: str | None = None) -> "Listed":
        """Makes the set. It is displayed as `text`, or else as its first members and its last."""
        members = tuple(dict.fromkeys(members))
        shown = [m.strip() if isinstance(m, str) else f"token {m}" for m in members]
        if len(shown) > _SHOWN:
            shown[_SHOWN - 1 : -1] = ["…"]
        default_text = shown[0] if len(shown) == 1 else "{" + ", ".join(shown) + "}"
        answer = super().__new__(cls, text or default_text)
        answer.members = members
        return answer

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.members, str(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Listed) and set(self.members) == set(other.members)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(frozenset(self.members))


def members_of(answer: str) -> tuple[Member, ...]:
    """The words or token ids that count as this answer."""
    return answer.members if isinstance(answer, Listed) else (answer,)


def spaced_answer(answer: str, space: bool | None) -> str:
    """Sets the leading space of each word of the answer by `with_space`. Token ids stay as is."""
    if not isinstance(answer, Listed):
        return with_space(answer, space)
    if all(isinstance(member, int) for member in answer.members):
        return answer
    return Listed(with_space(str(member), space) for member in answer.members)


def read_answer(row: Row, column: str, ids: bool = False) -> str:
    """Reads a cell as an answer: a word, a set of words or, with `ids`, token ids.

    The words have no leading space yet.
    """
    words = list(dict.fromkeys(word.strip() for word in row.texts(column)))
    if not all(words):
        raise InputError(f"{row.place}: nothing under {column!r}; fill it, or delete the row.")
    if not ids:
        return as_answer(words)
    if not all(map(_ID.fullmatch, words)):
        raise InputError(
            f"{row.place}: the cell under {column!r} is {row.cell(column)!r:.40} and no token id; "
            "if the column holds words, rename it."
        )
    return Listed(int(float(word)) for word in words)


def as_answer(words: Sequence[str]) -> str:
    """The answer made of these words: the word itself if there is one, and else a `Listed` set."""
    return words[0] if len(words) == 1 else Listed(words)
