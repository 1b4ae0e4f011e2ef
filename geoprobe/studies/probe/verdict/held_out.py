"""Holds lexemes out of a fit, to show whether a subspace has the concept or only its words.

Held-out words stay out of the spillover term too, which would train the fit not to move them.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core.arrays import MASKED
from geoprobe.core.errors import notify
from geoprobe.core.head import Head, logits, narrow
from geoprobe.core.links import linked
from geoprobe.data.concepts.concept import Concept
from geoprobe.models.text.vocabulary import Partition
from geoprobe.studies.common.text.weighted_contexts import WeightedContexts
from geoprobe.studies.probe.trainer import Trainer


class Lexemes(NamedTuple):
    """The concept's words, in groups that are held out or shuffled together.

    It has only the kind of word that the fit uses: those of one token, or those of several.
    """

    group_ids: dict[str, int]  # of each word, in lower case
    values: np.ndarray  # (groups,): an unpaired word's value; -1 for a lexeme
    mass: np.ndarray  # (groups,): each one's fraction of the training contexts

    def get_group_ids(self, contexts: WeightedContexts) -> np.ndarray:
        """Returns the group ID of each context's next word; -1 if that word is in no group."""
        return np.array([self.group_ids.get(e.fact.strip().lower(), -1) for e in contexts.examples])


def group_lexemes(trainer: Trainer, concept: Concept, partition: Partition) -> Lexemes:
    """Groups the concept's words, and finds each group's fraction of the training contexts.

    Lexemes that share a form are one group, as are words that differ in case or share a token.
    """
    words = set(partition.tokens)
    if trainer.uses_long_words:
        facts = {example.fact for example in trainer.train.take(trainer.train.is_long).examples}
        words = facts.intersection(concept.words) | partition.long
    rows = concept.lexemes or [(word,) for word in concept.words]
    keys = [[*map(str.lower, row), *(partition.tokens.get(w, w) for w in row)] for row in rows]
    kept = [(row, n) for row, n in zip(rows, linked(keys), strict=True) if set(row) & set(words)]
    ids = np.unique([id_ for _, id_ in kept], return_inverse=True)[1]
    groups = {w.lower(): int(n) for (row, _), n in zip(kept, ids, strict=True) for w in row}
    lexemes = Lexemes(groups, np.full(ids.max() + 1, -1), np.zeros(ids.max() + 1))
    train, head = trainer.train, trainer.head
    if trainer.uses_long_words:
        group_ids = lexemes.get_group_ids(train)
        np.add.at(lexemes.mass, group_ids[group_ids >= 0], train.weights[group_ids >= 0])
    else:
        train = train.take(~train.is_long)
        mass = train.weights @ np.asarray(jax.nn.softmax(logits(narrow(head), train.final)))
        group_of = {token: groups[word.lower()] for word, token in partition.tokens.items()}
        np.add.at(lexemes.mass, [group_of[token] for token in head.concept_tokens.tolist()], mass)
    if not concept.lexemes:
        lexemes.values[[groups[word.lower()] for word in words]] = [concept.words[w] for w in words]
    return lexemes._replace(mass=lexemes.mass / lexemes.mass.sum())


class HeldOut(NamedTuple):
    """A trainer that never sees the held-out `words`, and a head that scores only them."""

    trainer: Trainer  # sees neither the held-out words nor the contexts before them
    head: Head  # has no other concept words
    words: list[str]

    def reweight_test(self, test: WeightedContexts) -> WeightedContexts:
        """Returns `test` with weight 0 for those that cannot score the held-out words."""
        is_scored = ~test.is_long
        if self.trainer.uses_long_words:
            words = set(map(str.lower, self.words))
            is_scored = test.is_long & np.array([e.fact.lower() in words for e in test.examples])
        return dataclasses.replace(test, weights=test.weights * is_scored)


def _mask_tokens(head: Head, tokens: np.ndarray) -> Head:
    """Returns `head` with no probability for the tokens in the mask `tokens` (V,).

    Only their biases change. That keeps the shapes, so nothing is compiled again.
    """
    return dataclasses.replace(head, bias=jnp.where(tokens, MASKED, head.bias))


def hold_out_words(
    trainer: Trainer, partition: Partition, lexemes: Lexemes, test: WeightedContexts
) -> HeldOut | None:
    """Holds out every second lexeme, in order of probability on the training contexts.

    For unpaired words it is every second word of each value. None if there are too few.
    """
    train, head = trainer.train, trainer.head
    held_ids = list[int]()
    for value in np.unique(lexemes.values):
        ids = np.flatnonzero(lexemes.values == value)
        held_ids += ids[np.argsort(-lexemes.mass[ids], kind="stable")][1::2].tolist()
    words = [
        word for word in partition.spelled if lexemes.group_ids.get(word.lower()) in set(held_ids)
    ]
    is_held = np.zeros(len(partition.values), bool)
    is_held[[partition.tokens[word] for word in words if word in partition.tokens]] = True

    is_kept = ~np.isin(lexemes.get_group_ids(train), held_ids)
    reduced = dataclasses.replace(train, weights=train.weights * is_kept)
    trainer = dataclasses.replace(trainer, train=reduced, head=_mask_tokens(head, is_held))
    held_out = HeldOut(trainer, _mask_tokens(head, (partition.values >= 0) & ~is_held), words)
    values = set(range(len(head.token_counts)))
    if (
        set(train.values[is_kept & (train.is_long == trainer.uses_long_words)]) != values
        or not (trainer.uses_long_words or set(partition.values[is_held]) == values)
        or not held_out.reweight_test(test).weights.any()
    ):
        notify("There are too few lexemes to hold some out of the fit, so that check is skipped.")
        return None
    return held_out
