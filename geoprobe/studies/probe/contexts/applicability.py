"""Where in running text a concept applies: the paper's ι, which depends on the context.

A list cannot tell the verb in *they walk* from *to walk* or *the dog walk*. The model can: only in
the first could *are* come instead. So it serves as the tagger, and nothing need be installed.
"""

import re

import numpy as np
import scipy.special

from geoprobe.core.errors import InputError, notify
from geoprobe.data.concepts.concept import Concept
from geoprobe.models.model import Model
from geoprobe.models.text.vocabulary import Partition
from geoprobe.studies.common.text.weighted_contexts import WeightedContexts

_MIN_MARKER_FRACTION = 0.05  # of the total probability of markers and concept words
_LAST_WORDS, _LAST_TOKENS = 2, 8


def _find_possible_values(
    model: Model, concept: Concept, partition: Partition, states: np.ndarray
) -> np.ndarray:
    """Returns (n, values): whether a word of each value could follow each state.

    It could if the model gives enough probability to the value's markers, such as *are* for a
    plural verb. A value without markers is judged by all of them.
    """
    marker_tokens = model.tokenizer.words(concept.markers)
    markers = {
        ids[0]: concept.value_of(word)
        for word, ids in zip(concept.markers, marker_tokens, strict=True)
    }
    listed = set(partition.tokens.values()) or {tokens[0] for tokens in partition.spelled.values()}
    tokens = [*markers, *sorted(listed - set(markers))]
    fractions = scipy.special.softmax(model.logits_of(tokens, states), 1)[:, : len(markers)]
    marks_value = np.array([*markers.values()])[:, None] == np.arange(len(concept.values))[None]
    return fractions @ (marks_value | ~marks_value.any(0)) >= _MIN_MARKER_FRACTION


def _follows_excluded_word(
    model: Model, concept: Concept, contexts: WeightedContexts
) -> np.ndarray:
    excluded = {word.casefold() for word in concept.not_after}
    texts = model.tokenizer.decode_after_word([t[-_LAST_TOKENS:] for t in contexts.tokens])
    last_words = (re.findall(r"\w+", text.casefold())[-_LAST_WORDS:] for text in texts)
    return np.array([not excluded.isdisjoint(words) for words in last_words])


def find_applicable(
    model: Model,
    concept: Concept,
    partition: Partition,
    positions: WeightedContexts,
    labels: np.ndarray,
) -> np.ndarray:
    """Returns (n, values): a mask of where the concept applies, for a next word of each value.

    `labels` (n,) is the value of the listed word that did follow, or −1. It is used only in a
    notice, which counts the words that are set aside.
    """
    mask = np.ones((len(positions), len(concept.values)), bool)
    reasons = []
    rows = np.flatnonzero(labels >= 0)
    if concept.markers:
        mask &= _find_possible_values(model, concept, partition, positions.states)
        count = (~mask[rows, labels[rows]]).sum()
        markers = ", ".join(concept.markers)
        reasons.append(f"{count:,} where no marker of their value ({markers}) fits")
    if concept.not_after:
        is_excluded = _follows_excluded_word(model, concept, positions)
        count = (mask[rows, labels[rows]] & is_excluded[rows]).sum()
        reasons.append(f"{count:,} after {', '.join(concept.not_after)}")
        mask[is_excluded] = False
    if not mask.any():
        raise InputError(
            f"{concept.name} applies nowhere in this text; check the lines 'markers' and "
            "'not after' of its word list."
        )
    if reasons and len(rows):
        notify(
            f"Set aside {(~mask[rows, labels[rows]]).sum():,} of the text's {len(rows):,} listed "
            f"words, where {concept.name} does not apply: {', and '.join(reasons)}."
        )
    return mask
