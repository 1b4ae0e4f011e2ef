"""Words of any number of tokens, as a table of which state predicts which token.

To score *baron|ess* after a context, the model also reads *baron*. Such a word's proper prefixes
are the context's *branches*, and a context is *read* at its last token and at each branch.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Tokens = Sequence[int]
END = -1
"""As a word's last token, it stands for any token that ends the word."""
Branches = tuple[tuple[int, ...], ...]
"""A context's word prefixes, sorted so that each is followed by all that start with it."""


class Words(NamedTuple):
    """The tokens of the words to score after n contexts, and the states that predict those tokens.

    Each context has equally many words. Both arrays are (n, words, longest).

    Attributes:
        reads: The index of the state that predicts each token; -1 past the word's end. As `spell`
            numbers them, 0 is the context's last token, and the words' prefixes follow.
        tokens: The tokens; 0 past the word's end.
    """

    reads: Any
    tokens: Any

    def take(self, rows: Any) -> "Words":
        """The table for the contexts at `rows` alone."""
        return Words(self.reads[rows], self.tokens[rows])

    def counted_from(self, first_reads: np.ndarray) -> "Words":
        """Renumbers `reads` to index one list of all contexts' states.

        The states of context i start at `first_reads[i]` in that list.
        """
        reads = np.where(self.reads < 0, -1, self.reads + first_reads[:, None, None])
        return Words(reads.astype(np.int32), self.tokens)


def spell(words: Sequence[Sequence[Tokens]]) -> tuple[Words, list[Branches]]:
    """Builds the `Words` table from each context's tokenised words, and lists its branches.

    A context's branches are the proper prefixes of its words, which the model must also read.

    >>> table, branches = spell([[[7], [7, 8]]])
    >>> table.reads.tolist(), branches
    ([[[0, -1], [0, 1]]], [((7,),)])
    """
    rows = [tuple(map(tuple, word_list)) for word_list in words]
    distinct = {word_list: number for number, word_list in enumerate(dict.fromkeys(rows))}
    shape = (
        len(distinct),
        len(rows[0]),
        max(len(word) for word_list in distinct for word in word_list),
    )
    table = Words(np.full(shape, -1, np.int32), np.zeros(shape, np.int32))
    branches = []
    for row, word_list in enumerate(distinct):
        prefixes = sorted({word[:length] for word in word_list for length in range(len(word))})
        read_of = {prefix: read for read, prefix in enumerate(prefixes)}
        for column, word in enumerate(word_list):
            table.reads[row, column, : len(word)] = [read_of[word[:i]] for i in range(len(word))]
            table.tokens[row, column, : len(word)] = word
        branches.append(tuple(prefixes[1:]))
    numbers = [distinct[word_list] for word_list in rows]
    return table.take(numbers), [branches[number] for number in numbers]


def with_ends(words: Sequence[Tokens]) -> list[tuple[int, ...]]:
    """Appends `END` to each word that is a prefix of another.

    Otherwise the shorter word could never be less likely than the longer one.
    """
    starts = {tuple(word[:length]) for word in words for length in range(1, len(word))}
    return [(*word, END) if tuple(word) in starts else tuple(word) for word in words]
