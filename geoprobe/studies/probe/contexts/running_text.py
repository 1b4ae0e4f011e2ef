"""The contexts of a concept's words in running text."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import scipy.special

from geoprobe.core.arrays import MASKED
from geoprobe.core.errors import notify
from geoprobe.core.links import linked
from geoprobe.core.site import by_group
from geoprobe.data.concepts.concept import Concept
from geoprobe.data.corpora.example import Example
from geoprobe.data.splits import LinkGraph, RowLinks
from geoprobe.models.model import Model
from geoprobe.models.readouts.forks import Forks
from geoprobe.models.text.vocabulary import Partition
from geoprobe.scores.intervals import Estimate, proportion
from geoprobe.studies.common.text.sequences import TokenStrings
from geoprobe.studies.common.text.weighted_contexts import WeightedContexts, concatenate_contexts
from geoprobe.studies.probe.contexts.applicability import find_applicable
from geoprobe.studies.probe.contexts.long_words import move_to_forks

_MIN_WORDS, _MIN_WORDS_PER_VALUE = 500, 60  # concept words; with fewer, every position is used
_MAX_POSITIONS = 3000  # most have next to no weight, so a draw by weight loses little
_TRIM_FRACTION = 0.1
_LONG_DRAWS = 600  # each runs the model on a lexeme's forms


def _add_examples(
    model: Model,
    concept: Concept,
    partition: Partition,
    contexts: WeightedContexts,
    facts: Sequence[str],
    lexemes: Sequence[Sequence[str]] = (),
) -> WeightedContexts:
    """Gives each context an example whose next word is the matching one of `facts`.

    A word's other forms come from its entry in `lexemes`, or else from the concept's first lexeme
    that has the word.
    """
    opening = len(model.tokenizer.opening)
    examples = []
    for row, fact in enumerate(facts):
        value = concept.words[fact]
        forms = lexemes[row] if lexemes else concept.forms_of(fact)
        example = Example(
            context=model.tokenizer.decode(contexts.tokens[row][opening:]),
            fact=fact,
            value=value,
            foil=forms[1 - value] if forms and len(forms) == 2 else None,
            group=f"string {contexts.groups[row]}",
            space=partition.space,
        )
        examples.append(example)
    return dataclasses.replace(contexts, examples=examples)


def _sample_categories(log_probs: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    cumulative = scipy.special.softmax(log_probs.astype(float), 1).cumsum(1)
    return (cumulative > uniform[:, None] * cumulative[:, -1:]).argmax(1)


def _sample_all_positions(
    model: Model,
    concept: Concept,
    partition: Partition,
    positions: WeightedContexts,
    applicable: np.ndarray,
    normalisers: np.ndarray,
    seed: int,
    cache: bool,
) -> WeightedContexts:
    """Makes contexts of all positions, weighted by the probability of a concept word there.

    Each context's word is drawn from the model's distribution over the concept's words, of those
    values that are `applicable` there.

    A long word's probability takes a run of the model. So some positions and lexemes are drawn by
    the probability of their first tokens, and then weighted by that of the whole words.
    """
    rng = np.random.default_rng([seed, 1])
    # Each position has its own random number. So if rounding selects one more position, no other
    # position's word changes.
    uniforms = rng.random(len(positions))

    def get_log_probs(tokens: Sequence[int]) -> np.ndarray:
        return model.logits_of(tokens, positions.states) - normalisers[:, None]

    subsets = []
    words = {token: word for word, token in partition.tokens.items()}
    if words:
        values = [concept.words[word] for word in words.values()]
        log_probs = np.where(applicable[:, values], get_log_probs(list(words)), MASKED)
        weights = positions.weights * (np.exp(log_probs).sum(1) + 1e-20)
        weighted = dataclasses.replace(positions, weights=weights)
        rows, weights = weighted.sample_indices(_MAX_POSITIONS, seed)
        facts = np.array([*words.values()])[
            _sample_categories(log_probs[rows], uniforms[rows])
        ].tolist()
        single = dataclasses.replace(positions.take(rows), weights=weights)
        subsets.append(_add_examples(model, concept, partition, single, facts))
    lexemes = [forms for forms in concept.lexemes if partition.long.issuperset(forms)]
    if lexemes:
        first_tokens = [list({partition.spelled[word][0] for word in forms}) for forms in lexemes]
        probs = np.exp(get_log_probs(np.concatenate(first_tokens).tolist()).astype(float))
        prefix = (
            np.add.reduceat(probs, np.cumsum([0, *map(len, first_tokens[:-1])]), axis=1) + 1e-30
        )
        mass = (positions.weights[:, None] * prefix).ravel()
        total = mass.sum()
        count = int(np.ceil(_LONG_DRAWS * total / (total + sum(p.weights.sum() for p in subsets))))
        offsets = (np.arange(count) + rng.random()) * total / count
        rows, drawn = np.divmod(np.searchsorted(mass.cumsum()[:-1], offsets), len(lexemes))
        weights = (total / count / prefix[rows, drawn]).astype(np.float32)
        long = dataclasses.replace(positions.take(rows), weights=weights)
        chosen = [lexemes[index] for index in drawn]
        subsets.append(
            _add_examples(model, concept, partition, long, [f[0] for f in chosen], chosen)
        )
    contexts = move_to_forks(model, concept, partition, concatenate_contexts(subsets), cache)
    if not contexts.long:
        return contexts
    assert isinstance(contexts.long.readout, Forks)
    log_probs = np.where(applicable[rows], contexts.long.readout.log_probabilities, MASKED)
    first = len(contexts) - count
    weights = contexts.weights.copy()
    weights[first:] *= np.exp(scipy.special.logsumexp(log_probs, 1)) + 1e-20
    samples = zip(drawn, _sample_categories(log_probs, rng.random(count)), strict=True)
    facts = [lexemes[index][value] for index, value in samples]
    long = _add_examples(model, concept, partition, long, facts, chosen)
    examples = [*contexts.examples[:first], *long.examples]
    return dataclasses.replace(contexts, weights=weights, examples=examples)


def trim_heavy_strings(contexts: WeightedContexts) -> WeightedContexts:
    """Scales down the heaviest tenth of the strings, to weigh no more than the next heaviest.

    A string that repeats itself makes a concept word nearly certain many times over. One such can
    be most of a score's variance, which no interval from a sample that lacks it could show.
    """
    group_ids = np.unique(contexts.groups, return_inverse=True)[1]
    totals = np.bincount(group_ids, contexts.weights)
    factors = np.minimum(1, np.quantile(totals, 1 - _TRIM_FRACTION, method="higher") / totals)
    return dataclasses.replace(
        contexts, weights=(contexts.weights * factors[group_ids]).astype("f4")
    )


def _find_next_words(model: Model, partition: Partition, text: TokenStrings) -> list[str]:
    """Returns the concept word that follows each position of `text`, or "" if none does."""
    spellings = partition.by_tokens
    next_words = list[str]()
    for string, ended in zip(text.tokens, text.ended, strict=True):
        words = model.tokenizer.find_words(string, spellings, ended)
        next_words += [words.get(index, "") for index in range(text.skipped, len(string))]
    return next_words


def group_strings(text: TokenStrings, model: Model, partition: Partition) -> TokenStrings:
    """Groups strings that are near-duplicates, or have the same context before a concept word."""
    spellings = partition.by_tokens
    links = []
    for string, ended in zip(text.tokens, text.ended, strict=True):
        starts = model.tokenizer.find_words(string, spellings, ended)
        keys = [f"tokens {list(map(int, string[:end]))}" for end in (len(string), *starts)]
        links.append(RowLinks([model.tokenizer.decode(string)], keys))
    graph = LinkGraph(links)
    graph.notify_near_duplicates("passages")
    return dataclasses.replace(text, groups=linked(graph.keys))


def measure_text_accuracy(
    model: Model, concept: Concept, partition: Partition, text: TokenStrings
) -> tuple[Estimate, float] | None:
    """Returns the model's accuracy on the values of the text's words, and the chance level.

    Only words of one token count; None if they have fewer than two values. The study's contexts
    cannot give this accuracy, since their words were chosen, or drawn, by the model.
    """
    positions = text.positions()
    words = _find_next_words(model, partition, text)
    applicable = find_applicable(model, concept, partition, positions, np.full(len(words), -1)).max(
        1
    )
    rows = np.flatnonzero(applicable & [word in partition.tokens for word in words])
    facts = np.array([partition.tokens[words[row]] for row in rows], int)
    values = partition.values[facts]
    if len(set(values)) < 2:
        return None
    tokens = sorted(set(partition.tokens.values()))
    same_lexeme = partition.lexemes[facts][:, None] == partition.lexemes[tokens][None]
    logits = np.where(same_lexeme, model.logits_of(tokens, positions.states[rows]), MASKED)
    totals = by_group(logits, np.arange(len(concept.values))[:, None] == partition.values[tokens])
    is_correct = np.argmax(totals, 1) == values
    weights = 1 / np.bincount(values)[values]
    return proportion(np.asarray(is_correct), weights, positions.groups[rows]), 1 / len(
        concept.values
    )


def find_concept_contexts(
    model: Model, concept: Concept, partition: Partition, text: TokenStrings, seed: int, cache: bool
) -> tuple[WeightedContexts, bool]:
    """Returns the contexts in `text` where the concept applies and one of its words comes next.

    If those are too few, contexts are drawn from all positions where it applies, with words drawn
    from the model. The second result is True in that case.
    """
    positions = text.positions()
    next_words = _find_next_words(model, partition, text)
    labels = np.array([concept.words.get(word, -1) for word in next_words])
    is_applicable = find_applicable(model, concept, partition, positions, labels)
    has_word = (labels >= 0) & is_applicable[np.arange(len(labels)), labels]
    mask = is_applicable.max(1)
    facts = [next_words[row] for row in np.flatnonzero(has_word)]
    counts = np.bincount([concept.words[fact] for fact in facts], minlength=len(concept.values))
    if counts.sum() >= _MIN_WORDS and counts.min() >= _MIN_WORDS_PER_VALUE:
        contexts = _add_examples(model, concept, partition, positions.take(has_word), facts)
        return move_to_forks(model, concept, partition, contexts, cache), False
    notify(
        f"The text has too few concept words ({counts.sum():,}; {counts.min()} of the rarest "
        f"value), so up to {min(_MAX_POSITIONS, len(mask)):,} of its {len(mask):,} positions are "
        "drawn, by the model's probability of such a word there, and their words are drawn from "
        "the model. The heaviest tenth of the strings weigh no more than the next one."
    )
    applicable = positions.take(mask)
    normalisers = text.compute_log_normalisers(model)[mask]
    contexts = _sample_all_positions(
        model, concept, partition, applicable, is_applicable[mask], normalisers, seed, cache
    )
    return trim_heavy_strings(contexts), True
