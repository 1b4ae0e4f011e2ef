"""Moves the contexts of `probe` to a site whose logits need the rest of the network."""

import dataclasses

import numpy as np

from geoprobe.core.arrays import MASKED
from geoprobe.core.head import Head
from geoprobe.core.place import FINAL, Place
from geoprobe.core.site import Site
from geoprobe.core.words import END
from geoprobe.data.concepts.concept import Concept
from geoprobe.models.model import Model
from geoprobe.models.readouts.remainder import Remainder
from geoprobe.scores.inner.estimates import SPILLOVER_CONTEXTS
from geoprobe.studies.common.text.cached_states import get_cached_states
from geoprobe.studies.common.text.weighted_contexts import ContextSplits, WeightedContexts
from geoprobe.studies.probe.contexts.long_words import build_long_word_site, tokenize_lexemes
from geoprobe.studies.probe.scoring.candidates import tokenize_forms

_MAX_TEST_CONTEXTS = 1000


def get_site(contexts: WeightedContexts, head: Head) -> Site | None:
    """Returns the site that scores `contexts`; None if the head alone can.

    Either all of the contexts' words are long (of several tokens), or none is. The site counts only
    the concept words that the head does not mask, and their totals.
    """
    site = contexts.site
    if contexts.is_long.all():
        return contexts.long
    if not site:
        return None
    form_count = site.concept.shape[1] - len(head.concept_tokens)
    is_unmasked = np.pad(np.asarray(head.bias[head.concept_tokens]) > MASKED / 2, (form_count, 0))
    return dataclasses.replace(site, concept=site.concept & is_unmasked)


def _tokenize_site_forms(
    model: Model, concept: Concept, contexts: WeightedContexts
) -> list[list[list[int]]]:
    """Returns the token ids of each context's word forms, one form for each value.

    If one of a context's forms has several tokens, all of them end with END. A context without
    forms gets token 0 for each value.
    """
    _, token_ids = tokenize_forms(model, concept, contexts.examples)
    forms = [token_ids.get(row, [[0]] * len(concept.values)) for row in range(len(contexts))]
    is_one_token = model.tokenizer.is_one_token
    return [
        [[*word, END] for word in words]
        if row in token_ids and not all(map(is_one_token, words))
        else words
        for row, words in enumerate(forms)
    ]


def _move_contexts(
    model: Model, contexts: WeightedContexts, head: Head, place: Place, forms: list | None = None
) -> WeightedContexts:
    """Returns the contexts with their states at `place`, and a site there.

    The site scores each context's `forms`, and then the concept's words in the head's order.
    """
    forms = forms or [[]] * len(contexts)
    tokens = np.asarray(head.concept_tokens)
    shared = [(token,) for token in tokens.tolist()]
    readout = Remainder(model, contexts.tokens, [[*words, *shared] for words in forms], [place])
    values = np.pad(np.asarray(head.values)[tokens], (len(forms[0]), 0), constant_values=-1)
    by_value = np.arange(len(head.token_counts))[:, None] == values[None]
    site = Site(
        readout=readout,
        place=place,
        contexts=np.arange(len(contexts)),
        positions=readout.last,
        concept=by_value,
    )
    states = contexts.states if place == FINAL else site.states  # a long word keeps its fork
    return dataclasses.replace(contexts, states=states, site=site)


def _move_long_words(
    model: Model, concept: Concept, contexts: WeightedContexts, place: Place
) -> WeightedContexts:
    """Moves the site that scores words of several tokens to `place`, if that is a layer.

    There, a swap at the context's last token reaches all tokens of the word after it.
    """
    if place == FINAL or not contexts.is_long.any():
        return contexts
    long = contexts.take(contexts.is_long)
    lexemes = tokenize_lexemes(model, concept, long.examples)
    words = [[[*word, END] for word in forms] for forms in lexemes]
    readout = Remainder(model, long.tokens, words, [place])
    site = build_long_word_site(readout, place, contexts.is_long, readout.last, len(concept.values))
    return dataclasses.replace(contexts, long=site)


def move_splits(
    model: Model,
    concept: Concept,
    head: Head,
    splits: ContextSplits,
    place: Place,
    seed: int,
    cache: bool,
) -> ContextSplits:
    """Moves the splits to `place`, at each context's last token.

    Each swap there runs the model, so fewer test contexts are kept.
    """
    test = splits.test.subsample_with_notice(
        _MAX_TEST_CONTEXTS, seed, "Through the network, the scores use"
    )
    anywhere = splits.everywhere.subsample_with_notice(
        SPILLOVER_CONTEXTS, seed, "Spillover anywhere uses"
    )
    train, test = (_move_long_words(model, concept, split, place) for split in (splits.train, test))
    pool = splits.pool
    if place != FINAL:
        positions = [[len(tokens) - 1] for tokens in pool.tokens]
        states = get_cached_states(model, pool.tokens, positions, cache, place)
        pool = dataclasses.replace(pool, states=states)
    return ContextSplits(
        train=_move_contexts(model, train, head, place),
        pool=pool,
        test=_move_contexts(model, test, head, place, _tokenize_site_forms(model, concept, test)),
        everywhere=_move_contexts(model, anywhere, head, place),
        source=splits.source,
    )
