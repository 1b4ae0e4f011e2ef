"""Draws a source for each base, from among the other bases."""

from collections.abc import Sequence

import numpy as np

from geoprobe.data.tasks.answers import members_of, spaced_answer
from geoprobe.data.tasks.task import Pair, Sentence, pair_of


def with_other_values(pairs: Sequence[Pair], random: np.random.Generator) -> list[Pair]:
    """Gives each pair that lacks a source a random one: another pair's base, of another value."""
    bases = [pair.base for pair in pairs]
    others = {value: [b for b in bases if b.value != value] for value in {b.value for b in bases}}
    completed = []
    for base, source, forms in pairs:
        source = source or others[base.value][random.integers(len(others[base.value]))]
        completed.append(Pair(base, source, {**pair_of(base, source).forms, **forms}))
    return completed


def _about(base: Sentence, other: Sentence, carriers: Sequence[int]) -> Sentence:
    """Rewrites the sentence `base` to have the subject and the answer of `other`.

    `carriers` are the regions that hold the subject.
    """
    spans = tuple(
        span.removesuffix(base.subject) + other.subject
        if region in carriers and span.endswith(base.subject)
        else span
        for region, span in enumerate(base.spans)
    )
    spaced = str(members_of(base.answer)[0]).startswith(" ")
    return other._replace(spans=spans, order=base.order, answer=spaced_answer(other.answer, spaced))


def _words(sentence: Sentence) -> set[str]:
    return {str(member).strip() for member in members_of(sentence.answer)}


def with_other_subjects(
    bases: Sequence[Sentence], carriers: Sequence[int], random: np.random.Generator
) -> list[Pair]:
    """Pairs each base with the same sentence about a random subject that has another answer.

    `carriers` are the regions that hold the subject. A base that recurs meets another subject each
    time, for as long as there are any.
    """
    subjects = list({base.subject: base for base in bases}.values())
    answers = list(map(_words, subjects))
    met: set[tuple[str, int]] = set()
    pairs = []
    for base in bases:
        base_words = _words(base)
        for other in map(int, random.permutation(len(subjects))):
            if base_words.isdisjoint(answers[other]) and (base.text, other) not in met:
                met.add((base.text, other))
                pairs.append(pair_of(base, _about(base, subjects[other], carriers)))
                break
    return pairs
