"""The record of a task."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from geoprobe.core.errors import InputError, notify
from geoprobe.data.concepts.concept import Concept
from geoprobe.data.messages import Messages
from geoprobe.data.tables.text import NO_BREAK_SPACES
from geoprobe.data.tasks.answers import members_of

OPENING = "<|endoftext|>"
"""Stands in CausalGym's files for the model's opening: what starts every context, such as BOS."""


class Sentence(NamedTuple):
    """A context, and what should follow it."""

    spans: tuple[str, ...]  # the text of each region
    value: str  # "" if the task has open answers
    answer: str  # with its own spacing: " are", "."; a set or a token id is an `answers.Listed`
    group: str = ""  # sentences of one group stay on one side of a split
    messages: Messages = ()  # a chat, which the model's template turns into the text
    subject: str = ""  # the subject of the sample that fills the template, such as a city
    order: tuple[int, ...] = ()  # the regions as they follow in the text, if that is not 0, 1, 2…

    @property
    def regions_in_text(self) -> tuple[int, ...]:
        """The regions' indices in their order in the text. Any that `order` lacks come last."""
        return (*self.order, *range(len(self.order), len(self.spans)))

    @property
    def written(self) -> tuple[str, ...]:
        """The regions' texts, in their order in the sentence."""
        return tuple(self.spans[region] for region in self.regions_in_text)

    @property
    def text(self) -> str:
        """The whole context."""
        return "".join(self.written)


class Pair(NamedTuple):
    """Two sentences for an interchange intervention, which puts a state of `source` into `base`.

    If `source` is None, a trace draws one.
    """

    base: Sentence
    source: Sentence | None
    forms: Mapping[str, str]  # the answers that compete after the base, by value

    @property
    def answers(self) -> tuple[str, str]:
        """The base's answer and the source's, each in the form that would follow the base.

        The pair must have a source.
        """
        base, source = self.sentences
        base_answer = self.forms.get(base.value, base.answer) if base.value else base.answer
        return base_answer, self.forms.get(source.value, source.answer)

    @property
    def sentences(self) -> tuple[Sentence, ...]:
        """The base, and the source if there is one."""
        return (self.base,) if self.source is None else (self.base, self.source)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Task:
    """Pairs of sentences, cut into regions, that call for different answers. Made by `load_task`.

    Attributes:
        name: The task's name in its file, or else the file's stem.
        values: The names of the concept's values; none if the answers are *open*, each pair's own.
        regions: The names of a sentence's spans.
        pairs: The sentences.
        words: The value of each answer, which has its own spacing.
        concept: The word list, if the task was made from examples.
        opens: Whether the model's opening belongs to the first region.
        templated: Whether a chat template made the sentences, so that they have their opening.
        named_regions: Whether the regions have names of their own, and not a sentence's words.
        carriers: The regions that a template's label fills; none if they are not known.
        drawn: Whether any subject may be any base's source, so that a split draws them anew.
        about: What the answers are, such as "the country", for a result's sentence; "" if unknown.
        flags: The flags of `geoprobe trace` that read it again; None if it was made in memory.
    """

    name: str
    values: tuple[str, ...]
    regions: tuple[str, ...]
    pairs: tuple[Pair, ...] = dataclasses.field(repr=False)
    words: Mapping[str, str] = dataclasses.field(repr=False)
    concept: Concept | None = dataclasses.field(default=None, repr=False)
    opens: bool = dataclasses.field(default=False, repr=False)
    templated: bool = dataclasses.field(default=False, repr=False)
    named_regions: bool = dataclasses.field(default=True, repr=False)
    carriers: tuple[int, ...] = dataclasses.field(default=(), repr=False)
    drawn: bool = dataclasses.field(default=False, repr=False)
    about: str = dataclasses.field(default="", repr=False)
    flags: Mapping[str, Any] | None = dataclasses.field(default=None, repr=False)

    @property
    def has_concept(self) -> bool:
        """Whether every answer is one word or token, not a set, and so can show a value."""
        answers = (sentence.answer for pair in self.pairs for sentence in pair.sentences)
        return all(len(members_of(answer)) == 1 for answer in answers)


def pair_of(base: Sentence, source: Sentence) -> Pair:
    """Pairs two sentences, with their own two answers as the words that compete after the base."""
    return Pair(base, source, {base.value: base.answer, source.value: source.answer})


def without_values(task: Task) -> Task:
    """Removes the task's values, so that each pair just has its own two answers.

    Every pair must already have a source.
    """
    pairs = []
    for pair in task.pairs:
        base, source = pair.sentences
        base_answer, rival = pair.answers
        base = base._replace(value="", answer=base_answer)
        source = source._replace(value="")
        pairs.append(Pair(base, source, {"": rival}))
    return dataclasses.replace(task, values=(), words={}, concept=None, pairs=tuple(pairs))


def value_by_answer(sentences: Iterable[Sentence], where: str) -> dict[str, str]:
    """Maps each answer to its value, skipping sentences without one. Refuses an answer with two."""
    words: dict[str, str] = {}
    for sentence in (sentence for sentence in sentences if sentence.value):
        if words.setdefault(sentence.answer, sentence.value) != sentence.value:
            raise InputError(
                f"{where}: the answer {sentence.answer!r} stands under both "
                f"{words[sentence.answer]!r} and {sentence.value!r}; an answer shows one value. "
                "If each pair has its own answers, leave the values out."
            )
    return words


def _distinct(names: Sequence[str]) -> tuple[str, ...]:
    """Makes the regions' names distinct, by adding its index to each name that recurs."""
    return tuple(
        name if names.index(name) == i else f"{name} ({i})" for i, name in enumerate(names)
    )


def _check_pair(where: str, base: Sentence, source: Sentence, valued: bool) -> None:
    for sentence in (base, source):
        if not (sentence.text.strip() and sentence.answer.strip(" ")) or (
            valued and not sentence.value
        ):
            raise InputError(f"{where}: a sentence, an answer or a value is empty; fill it.")
    same = {
        "value": valued and base.value == source.value,
        "text": base.text == source.text,
        "answer": not set(members_of(base.answer)).isdisjoint(members_of(source.answer)),
    }
    for part, is_same in same.items():
        if is_same:
            raise InputError(f"{where}: the base and the source have the same {part}; change one.")


def _first_words(sentences: Sequence[Sentence], region: int, otherwise: str) -> str:
    return next(filter(None, (s.spans[region].strip() for s in sentences)), otherwise)


def paired_task(
    name: str,
    rows: Sequence[tuple[str, Sentence, Sentence]],
    regions: Sequence[str] | None = None,
    opens: bool = False,
    carriers: Sequence[int] = (),
) -> Task:
    """Checks rows of (place in the file, base, source), and builds a task from them.

    Without `regions`, each region is named by the first words that stand in it.
    """
    if not rows:
        raise InputError(f"The task {name!r} has no pairs; add some.")
    sentences = [sentence for _, *pair in rows for sentence in pair]
    values = tuple(dict.fromkeys(sentence.value for sentence in sentences if sentence.value))
    count = len(sentences[0].spans)
    for where, base, source in rows:
        if {len(base.spans), len(source.spans)} != {count}:
            raise InputError(
                f"{where}: the base has {len(base.spans)} regions and the source "
                f"{len(source.spans)}, and the first base {count}; give all the same number. "
                "In a table, write \\| for a bar that marks no region."
            )
        _check_pair(where, base, source, bool(values))
    if odd := [s.text + s.answer for s in sentences if NO_BREAK_SPACES.search(s.text + s.answer)]:
        notify(
            f"Warning: {len(odd):,} sentences of the task {name!r} have no-break spaces, such as "
            f"{odd[0]!r:.80}. The model reads those as other tokens than a plain space."
        )
    unnamed = "opening" if opens else "-"
    return Task(
        name=name,
        values=values,
        regions=_distinct(regions or [_first_words(sentences, r, unnamed) for r in range(count)]),
        pairs=tuple(pair_of(base, source) for _, base, source in rows),
        words=value_by_answer(sentences, f"The task {name!r}"),
        opens=opens,
        named_regions=bool(regions),
        carriers=tuple(carriers),
    )
