"""The log probabilities of words, from the final states at which their contexts are read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from geoprobe.core.words import END, Tokens, Words, spell
from geoprobe.models.network import unembed
from geoprobe.models.readouts.batches import padded_size


class Lookup(NamedTuple):
    """Where each token of each word is found, for one batch of runs."""

    words: Words  # each token as its index in `tokens`; END keeps its number
    tokens: np.ndarray
    first_reads: np.ndarray
    inside: np.ndarray | None  # the reads that are branches, padded out of range
    ends_word: np.ndarray | None  # (V,), if any word has END


class ScoredWords:
    """The tokens of the words to score after each context. All have equally many words."""

    def __init__(self, words: Sequence[Sequence[Tokens]], tokenizer: Any) -> None:
        (reads, tokens), self.branches = spell(words)
        self.word_count = tokens.shape[1]
        self._tokens = np.setdiff1d(tokens[reads >= 0], [END]).astype(np.int32)
        columns = np.where(tokens == END, END, np.searchsorted(self._tokens, tokens))
        self._words = Words(reads, columns.astype(np.int32))
        self._ends_word = tokenizer.ends_word if (tokens == END).any() else None

    def lookup(self, contexts: np.ndarray, first_reads: np.ndarray, reads: int) -> Lookup:
        """Locates the words' tokens for a batch of runs in `contexts`.

        The batch gives `reads` final states in all, and those of run k start at `first_reads[k]`.
        """
        words = self._words.take(contexts).counted_from(first_reads)
        inside = np.setdiff1d(words.reads[words.reads >= 0], first_reads)
        padded = np.pad(inside, (0, padded_size(len(inside)) - len(inside)), constant_values=reads)
        branches = padded if len(inside) else None
        return Lookup(words, self._tokens, first_reads, branches, self._ends_word)


def word_logits(
    output: Any, final: Float[Array, "reads d"], at: Lookup
) -> Float[Array, "runs words"]:
    """Each word's log probability, plus the log normaliser of its first token.

    That normaliser is the same for all of a context's words and takes the whole vocabulary, so it
    is left to those who need it. For a word of one token this is its logit.
    `output` is the network's output layer and its cap.
    """
    (embeddings, bias), cap = output
    table = jnp.pad(unembed((embeddings[at.tokens], bias[at.tokens]), cap, final), ((0, 0), (0, 1)))
    if at.inside is not None:
        logits = unembed((embeddings, bias), cap, final[at.inside])
        rows = table[at.inside]
        if at.ends_word is not None:
            rows = rows.at[:, END].set(jax.nn.logsumexp(logits, -1, where=at.ends_word[None]))
        rows -= jax.nn.logsumexp(logits, -1, keepdims=True)
        table = table.at[at.inside].set(rows, mode="drop")
    return jnp.where(at.words.reads >= 0, table[at.words.reads, at.words.tokens], 0).sum(-1)
