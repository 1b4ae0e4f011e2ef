"""Contexts of long words: those whose next word (the fact) has a form of several tokens.

A long lexeme competes with its own forms alone. Among all words, every context would need a pass
for every long word; by first tokens, *re|lies* would take the probability of every *re-*.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from geoprobe.core.errors import notify
from geoprobe.core.place import FINAL, Place
from geoprobe.core.site import Readout, Site
from geoprobe.data.concepts.concept import Concept
from geoprobe.data.corpora.example import Example
from geoprobe.data.spacing import with_space
from geoprobe.models.model import Model
from geoprobe.models.readouts.forks import Forks, read_words
from geoprobe.models.text.vocabulary import Partition
from geoprobe.studies.common.text.cached_states import get_cached_states
from geoprobe.studies.common.text.weighted_contexts import WeightedContexts


def _has_usual_spacing(example: Example, partition: Partition) -> bool:
    """Whether the example's word has the spacing that the partition's tokens have."""
    return with_space(example.fact, example.space) == with_space(example.fact, partition.space)


def _is_long(example: Example, concept: Concept, partition: Partition) -> bool:
    """Whether the example's word must be scored as a long one, among its lexeme's forms alone.

    That includes a word with unusual spacing, since it has other tokens.
    """
    fact = example.fact if example.fact in concept.words else example.fact.lower()
    is_paired = fact in partition.spelled and bool(concept.lexemes)
    return fact in partition.long or (is_paired and not _has_usual_spacing(example, partition))


def filter_scorable(
    model: Model, examples: list[Example], concept: Concept, partition: Partition
) -> list[Example]:
    """Returns the examples that the partition's tokens or their lexeme's forms can score.

    A notice counts the others.
    """
    kept = [
        example
        for example in examples
        if (partition.tokens and _has_usual_spacing(example, partition))
        or (not model.masked and _is_long(example, concept, partition))
    ]
    if count := len(examples) - len(kept):
        notify(
            f"Left out {count:,} of {len(examples):,} examples, whose words are set aside, or lack "
            "the spacing that most have; --space or --nospace gives all the same."
        )
    return kept


def tokenize_lexemes(
    model: Model, concept: Concept, examples: Sequence[Example]
) -> list[list[list[int]]]:
    """Returns, for each example, the token ids of its next word's form for each value."""
    lexemes = []
    for example in examples:
        forms = example.forms(concept) or ()
        token_ids = model.tokenizer.words(forms, example.space) if all(forms) else []
        if len(set(map(tuple, token_ids))) < len(forms):  # a form is missing, or two are alike
            forms = concept.forms_of(example.fact) or ()
        lexemes.append(model.tokenizer.words(forms, example.space))
    return lexemes


def build_long_word_site(
    readout: Readout, place: Place, is_long: np.ndarray, last: np.ndarray, value_count: int
) -> Site:
    """Builds `Contexts.long`, the site that scores words of several tokens.

    `readout` and the positions `last` cover only the contexts where `is_long` is true.
    """
    ids = np.where(is_long, is_long.cumsum() - 1, -1)
    masks = np.eye(value_count, dtype=bool)
    return Site(readout=readout, place=place, contexts=ids, positions=last[ids], concept=masks)


def move_to_forks(
    model: Model, concept: Concept, partition: Partition, contexts: WeightedContexts, cache: bool
) -> WeightedContexts:
    """Gives each context of a long word the final state at its fork.

    The fork is the position that predicts the first token in which the word's forms differ.
    """
    is_long = np.array([_is_long(example, concept, partition) for example in contexts.examples])
    if not is_long.any():
        return contexts
    long = contexts.take(is_long)
    lexemes = tokenize_lexemes(model, concept, long.examples)
    get_states = functools.partial(get_cached_states, model, cache=cache)
    forks = Forks.of(model, read_words(model, long.tokens, lexemes, get_states))
    if count := sum(len(set(row)) < len(row) for row in forks.tokens.tolist()):
        notify(
            f"In {count:,} contexts some forms part later than others. A swap of the final state "
            "at the first parting cannot tell those apart, so that counts as left; one at a layer "
            "can."
        )
    states = contexts.states.copy()
    states[is_long] = forks.fork_states
    site = build_long_word_site(
        forks, FINAL, is_long, np.zeros(len(long), int), len(concept.values)
    )
    return dataclasses.replace(contexts, states=states, long=site)


def has_mostly_long_words(train: WeightedContexts) -> bool:
    """Whether the contexts of words of several tokens have most of the weight.

    The methods that need logits fit only on the heavier kind of context.
    """
    return bool(np.average(train.is_long, weights=train.weights) > 0.5)
