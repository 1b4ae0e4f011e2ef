"""The training or the test pairs of a task, in a model's tokens: their contexts and sites."""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from geoprobe.core.errors import InputError
from geoprobe.core.place import Place
from geoprobe.core.site import Odds, Site
from geoprobe.core.words import with_ends
from geoprobe.data.tasks.answers import members_of
from geoprobe.data.tasks.task import Sentence, Task
from geoprobe.models.model import Model
from geoprobe.models.readouts.remainder import Remainder
from geoprobe.models.text.chat import Templated
from geoprobe.scores.draws import Draws
from geoprobe.scores.interchange import Pairs
from geoprobe.scores.intervals import Estimate, mean
from geoprobe.studies.common.pairs.clusters import assign_clusters
from geoprobe.studies.common.pairs.region_tokens import locate_regions

Word = tuple[int, ...]
"""A word's tokens."""


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class PairedContexts:
    """The n distinct contexts of the training or of the test pairs.

    Attributes:
        positions: (n, regions): each region's last token; -1 where it is empty.
        starts: (n, regions): each region's first token; -1 where it is empty.
        values: (n,): each context's value. Open answers are indexed by their first tokens,
            separately for the training and the test pairs.
        weights: (n,): how many pairs each context is the base of, or else the source of.
        groups: (n,): contexts whose pairs have a sentence in common share an id.
        draws: What the pairs have in common, for their intervals.
        first_tokens: (pairs, k): the first token of each word of the source's answer, padded by
            repetition.
        concept: (values, words): which scored words the information scores count, by value.
        has_concept: False if answers are sets, which leave no words for the information scores.
        varies: (regions,): whether the contexts differ at all up to each region's end.
        identity: All that results on these contexts depend on, for the cache's key.
    """

    remainder: Remainder
    positions: np.ndarray
    starts: np.ndarray
    values: np.ndarray
    weights: np.ndarray
    groups: np.ndarray
    draws: Draws
    pairs: Pairs
    first_tokens: np.ndarray
    concept: np.ndarray
    has_concept: bool
    varies: np.ndarray
    identity: list

    def site(self, layer: int, region: int) -> Site:
        """Returns the site at `layer` and the last token of `region`, in every context."""
        return Site(
            readout=self.remainder,
            place=Place(layer),
            contexts=np.arange(len(self.values)),
            positions=self.positions[:, region],
            concept=self.concept,
        )

    def paired(self, region: int) -> np.ndarray:
        """(pairs,): a mask of the pairs in which neither sentence has this region empty."""
        has_site = self.positions[:, region] >= 0
        return has_site[self.pairs.bases] & has_site[self.pairs.sources]

    def average(self, values: np.ndarray, how: Any = mean, within: Any = True) -> Estimate:
        """Averages a number for each pair, over the pairs in the mask `within`.

        `how` is `mean` or `proportion`.
        """
        rows = np.ones(len(values), bool) & within
        draws = self.draws if rows.all() else self.draws.take(rows)
        return draws.average(values[rows], how)

    def take(self, rows: np.ndarray) -> "PairedContexts":
        """Keeps only the pairs at `rows`, and all of the contexts."""
        return dataclasses.replace(
            self,
            pairs=self.pairs.take(rows),
            draws=self.draws.take(rows),
            first_tokens=self.first_tokens[rows],
            identity=[self.identity, rows.tolist()],
        )

    def get_weights(self, region: int) -> np.ndarray:
        """Returns the weights, with 0 for a context that lacks `region`."""
        return self.weights * (self.positions[:, region] >= 0)


def tokenize_answers(model: Model, answers: Iterable[str]) -> dict[str, list[Word]]:
    """Returns the tokens of each answer's distinct words. Only a set answer has several."""
    members = {answer: members_of(answer) for answer in answers}
    texts = list({m: None for words in members.values() for m in words if isinstance(m, str)})
    tokens = dict(zip(texts, map(tuple, model.tokenizer.answers(texts)), strict=True))
    return {
        answer: list(dict.fromkeys(tokens[m] if isinstance(m, str) else (m,) for m in words))
        for answer, words in members.items()
    }


def _enumerate_open_answers(model: Model, task: Task) -> dict[str, tuple[Word, int]]:
    """Maps each answer of a task without values to its words' first token ids, and a value id.

    Answers that start alike share an id. Whole answers would make every context read all the
    answers' prefixes.
    """
    tokenized = tokenize_answers(model, (s.answer for pair in task.pairs for s in pair.sentences))
    first_tokens = {
        answer: tuple(sorted({word[0] for word in words})) for answer, words in tokenized.items()
    }
    value_ids = {
        tokens: value_id for value_id, tokens in enumerate(sorted(set(first_tokens.values())))
    }
    return {answer: (tokens, value_ids[tokens]) for answer, tokens in first_tokens.items()}


def get_concept_words(model: Model, task: Task) -> dict[Word, int]:
    """Maps the tokens of each word that the information scores count to its value's index.

    It is empty if answers are sets.
    """
    if not task.has_concept:
        return {}
    if not task.values:
        return dict(sorted(_enumerate_open_answers(model, task).values()))
    if task.concept:
        spaced_count = sum(pair.base.answer.startswith(" ") for pair in task.pairs)
        space = None if 2 * spaced_count >= len(task.pairs) else False
        partition = model.partition(task.concept, long_words=False, space=space)
        return {(token,): int(partition.values[token]) for token in partition.tokens.values()}
    values: dict[tuple[int, ...], int] = {}
    for answer, (tokens,) in tokenize_answers(model, task.words).items():
        value = task.values.index(task.words[answer])
        if values.setdefault(tokens, value) != value:
            raise InputError(
                f"To {model.name}, {answer!r} is the same as an answer of another value."
            )
    return dict(zip(with_ends(list(values)), values.values(), strict=True))


def _collect_contexts(
    task: Task,
) -> tuple[list[tuple[Sentence, tuple[str, str]]], np.ndarray, np.ndarray]:
    """Returns the task's distinct contexts, and the index of each pair's base and source.

    A context is a sentence with the two answers that compete after it.
    """
    indices: dict[tuple, int] = {}
    index_by_text: dict[tuple, int] = {}
    contexts: list[tuple[Sentence, tuple[str, str]]] = []

    def get_index(sentence: Sentence, answers: tuple[str, str], any_answers: bool) -> int:
        key = sentence.spans, sentence.order, sentence.value or sentence.answer
        if any_answers and key in index_by_text:
            return index_by_text[key]
        if (key, answers) not in indices:
            indices[key, answers] = len(contexts)
            index_by_text.setdefault(key, len(contexts))
            contexts.append((sentence, answers))
        return indices[key, answers]

    bases = [get_index(pair.base, pair.answers, False) for pair in task.pairs]
    sources = [get_index(pair.sentences[1], pair.answers[::-1], True) for pair in task.pairs]
    return contexts, np.array(bases), np.array(sources)


def _pad_rows(rows: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """Pads the rows to one length, each by repeating its first item."""
    width = max(map(len, rows))
    return [[*row, *[row[0]] * (width - len(row))] for row in rows]


def build_paired_contexts(
    model: Model, task: Task, words: Mapping[Word, int], places: Collection[Place]
) -> PairedContexts:
    """Tokenizes a task's pairs, and prepares the model to score their answers after swaps.

    All pairs must have sources. Swaps can be made at `places`. The concept's `words` are scored
    besides the answers; with open answers, any `words` are replaced by this task's
    `get_concept_words`.
    """
    contexts, bases, sources = _collect_contexts(task)
    sentences = [sentence for sentence, _ in contexts]
    base_counts, source_counts = (
        np.bincount(rows, minlength=len(sentences)) for rows in (bases, sources)
    )
    if task.values:
        values = np.array([task.values.index(sentence.value) for sentence in sentences])
    else:
        if words:
            words = get_concept_words(model, task)
        open_answers = _enumerate_open_answers(model, task)
        values = np.array([open_answers[sentence.answer][1] for sentence in sentences])

    # A context's scored words are its answer's, then the alternative's, then the concept's.
    tokenized = tokenize_answers(model, (each for _, answers in contexts for each in answers))
    answer_words = _pad_rows(
        [
            with_ends(tokenized[answer] + tokenized[alternative])
            for _, (answer, alternative) in contexts
        ]
    )
    sizes = np.array([[len(tokenized[answer]) for answer in pair.answers] for pair in task.pairs])
    columns = np.arange(len(answer_words[0]) + len(words))
    is_base_answer = columns < sizes[:, :1]
    is_source_answer = ~is_base_answer & (columns < sizes.sum(1, keepdims=True))
    word_values = np.array([*[-1] * len(answer_words[0]), *words.values()])
    first_tokens = [[word[0] for word in tokenized[pair.answers[1]]] for pair in task.pairs]

    max_length = max(map(len, [*words, *itertools.chain(*answer_words)]))
    texts = [Templated(s.text) if task.templated else s.text for s in sentences]
    sequences, _ = model.tokenizer.contexts(texts, room=max_length - 1)
    for base, source in zip(bases, sources, strict=True):
        is_truncated = len(sequences[base]) + max_length > model.tokenizer.window
        if is_truncated and sequences[base] == sequences[source]:
            raise InputError(
                f"The pair of {texts[base]!r:.60} differs only in its start, which does not fit "
                f"the window of {model.tokenizer.window} tokens of {model.name}; shorten it."
            )
    positions, starts = locate_regions(model, task, sentences, sequences)
    prefixes = [
        {
            tuple(s[: position + 1])
            for s, position in zip(sequences, column, strict=True)
            if position >= 0
        }
        for column in positions.T
    ]

    draws = assign_clusters(task, model.tokenizer.decode)
    group_ids = np.empty(len(sentences), int)
    group_ids[sources] = draws.groups[:, 0]
    group_ids[bases] = draws.groups[:, 0]
    return PairedContexts(
        remainder=Remainder(model, sequences, [[*row, *words] for row in answer_words], places),
        positions=positions,
        starts=starts,
        values=values,
        weights=np.where(base_counts, base_counts, source_counts).astype(np.float32),
        groups=group_ids,
        draws=draws,
        pairs=Pairs(bases, sources, Odds(is_source_answer, is_base_answer)),
        first_tokens=np.array(_pad_rows(first_tokens)),
        concept=np.arange(len(task.values) or values.max() + 1)[:, None] == word_values[None],
        has_concept=task.has_concept,
        varies=np.array([len(distinct) > 1 for distinct in prefixes]),
        identity=[
            sequences,
            answer_words,
            [*words.items()],
            *(a.tolist() for a in (positions, values, group_ids, bases, sources, sizes)),
            draws.groups.tolist(),
            draws.parts.tolist(),
        ],
    )
