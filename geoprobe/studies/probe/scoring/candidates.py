"""The words between which the model is forced to choose in each test context."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from geoprobe.core.errors import notify
from geoprobe.core.head import Head
from geoprobe.core.words import END, Words
from geoprobe.data.concepts.concept import Concept
from geoprobe.data.corpora.example import Example
from geoprobe.data.spacing import with_space
from geoprobe.models.model import Model
from geoprobe.models.readouts.forks import read_words
from geoprobe.studies.common.text.cached_states import get_cached_states
from geoprobe.studies.common.text.weighted_contexts import WeightedContexts


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ChoiceCandidates:
    """The words between which the model must choose, in each context of one test set.

    Attributes:
        contexts: The n test contexts.
        forms: For each context, one word for each value; None where the values' total
            probabilities compete.
        words: The `forms` as tokens.
        states: The contexts' states, and then the states inside words. `words.reads` indexes them.
        ends: (n, values): the log probability that each word then ends; 0 for single tokens.
        competes: (n, values): which values take part. A foil leaves any third one out.
        is_scored: (n,): whether the context takes part in forced choice.
        is_single: (n,): whether all its words are single tokens of the head's concept.
    """

    contexts: WeightedContexts
    forms: list[tuple[str, ...] | None]
    words: Words
    states: np.ndarray
    ends: np.ndarray
    competes: np.ndarray
    is_scored: np.ndarray
    is_single: np.ndarray


def tokenize_forms(
    model: Model, concept: Concept, examples: Sequence[Example]
) -> tuple[list[tuple[str, ...] | None], dict[int, list[list[int]]]]:
    """Returns each example's word forms, and by row the tokens of those that have forms.

    A value that does not compete gets the tokens of the example's actual word.
    """
    forms = [example.forms(concept) for example in examples]
    texts = {
        row: [with_space(word or group[example.value], example.space) for word in group]
        for row, (example, group) in enumerate(zip(examples, forms, strict=True))
        if group
    }
    distinct = sorted({text for spaced in texts.values() for text in spaced})
    ids_by_text = dict(zip(distinct, model.tokenizer.spell(distinct), strict=True))
    return forms, {row: [ids_by_text[text] for text in spaced] for row, spaced in texts.items()}


def tokenize_candidates(
    model: Model, concept: Concept, head: Head, contexts: WeightedContexts, cache: bool
) -> ChoiceCandidates:
    """Tokenizes the words that compete in each test context.

    Where any word has several tokens, all of that context's words are scored whole, with the
    probability that they then end.
    """
    tokenizer = model.tokenizer
    values = np.asarray(head.values)
    forms, token_ids = tokenize_forms(model, concept, contexts.examples)
    long = {r: s for r, s in token_ids.items() if not all(map(tokenizer.is_one_token, s))}

    is_scored = np.ones(len(contexts), bool)
    is_single = np.zeros(len(contexts), bool)
    competes = np.array([[bool(word) for word in row or concept.values] for row in forms])
    ambiguous = [r for r, s in token_ids.items() if len(set(map(tuple, s))) < competes[r].sum()]
    is_scored[ambiguous] = False
    if model.masked:
        is_scored[list(long)] = False
    if count := (~is_scored).sum():
        notify(
            f"Forced choice leaves out {count:,} of {len(contexts):,} test contexts, whose "
            f"words this model {'cannot put in one mask' if model.masked else 'cannot tell apart'}."
        )
    long = {row: words for row, words in long.items() if is_scored[row]}

    max_length = max((len(word) for words in long.values() for word in words), default=1)
    shape = len(contexts), len(concept.values), max_length
    reads = np.full(shape, -1, np.int32)
    tokens = np.zeros(shape, np.int32)
    reads[:, :, 0] = np.arange(len(contexts))[:, None]
    for row in filter(is_scored.__getitem__, token_ids):
        tokens[row, :, 0] = [word[0] for word in token_ids[row]]
        is_single[row] = row not in long and (values[tokens[row, :, 0]] >= 0).all()
    states = contexts.states
    ends = np.zeros(shape[:2], np.float32)
    if long and not contexts.site:  # a site has the words' later tokens already
        rows = list(long)
        get_states = functools.partial(get_cached_states, model, cache=cache)
        readout = read_words(
            model, [contexts.tokens[r] for r in rows], [*long.values()], get_states
        )
        is_end = readout.words.tokens == END
        inside = (readout.words.reads >= 0) & ~is_end
        used, indices = np.unique(readout.words.reads[inside], return_inverse=True)
        word_reads = np.full(inside.shape, -1)
        word_reads[inside] = len(states) + indices
        reads[rows] = word_reads[..., :-1]
        tokens[rows] = (readout.words.tokens * inside)[..., :-1]
        ends[rows] = (readout.log_probabilities * is_end).sum(2)
        states = np.concatenate([states, readout.states[used]])
    return ChoiceCandidates(
        contexts=contexts,
        forms=forms,
        words=Words(reads, tokens),
        states=states,
        ends=ends,
        competes=competes,
        is_scored=is_scored,
        is_single=is_single,
    )
