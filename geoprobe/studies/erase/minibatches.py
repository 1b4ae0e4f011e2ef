"""Draws the sentences and the text of each training step, so that a step fills one batch."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from geoprobe.core.site import Odds
from geoprobe.core.words import Tokens, with_ends
from geoprobe.models.flax_backend.network import FlaxNetwork
from geoprobe.models.model import Model
from geoprobe.models.readouts.packed import PackedOdds
from geoprobe.models.readouts.word_scores import ScoredWords
from geoprobe.studies.common.pairs.contexts import tokenize_answers
from geoprobe.studies.erase.frames import Frame

STEP_TOKENS = 256
"""The tokens of one step, counted with shared prefixes once. Long sentences may exceed it."""


class Example(NamedTuple):
    """A sentence in training, and the index of its frame in a `ContrastTable`."""

    tokens: tuple[int, ...]
    frame_index: int


class ContrastTable:
    """The answers whose log odds count after each of `frames`.

    Attributes:
        weights: (frames, contrasts): each contrast's part of the loss. A pair's own answers have
            half of it if there are others, and padding has none.
    """

    def __init__(self, model: Model, frames: Sequence[Frame]) -> None:
        self.frames = frames
        answers = {answer for frame in frames for pair in frame.contrasts for answer in pair}
        tokenized = tokenize_answers(model, sorted(answers))
        word_lists, owners = [], []
        for frame in frames:
            pairs = [[tokenized[answer] for answer in pair] for pair in frame.contrasts]
            word_lists.append([word for a, b in pairs for word in with_ends(a + b)])
            owners.append([i for i, side in enumerate(itertools.chain(*pairs)) for _ in side])
        word_count = max(map(len, word_lists))
        padded = [words + words[:1] * (word_count - len(words)) for words in word_lists]
        self._words = ScoredWords(padded, model.tokenizer)
        sides = np.array([row + [-1] * (word_count - len(row)) for row in owners])[:, None]
        counts = np.array([[len(frame.contrasts)] for frame in frames])
        indices = np.arange(counts.max())[None]
        contrasts = (indices % counts)[:, :, None]
        self._odds = Odds(sides == 2 * contrasts, sides == 2 * contrasts + 1)
        weights = np.where(indices == 0, 1, (indices < counts) / np.maximum(counts - 1, 1))
        self.weights = (weights / weights.sum(1, keepdims=True)).astype(np.float32)

    def list_prefixes(self, example: Example) -> set[tuple[int, ...]]:
        """Returns the nodes of the prefix tree that scoring `example` needs."""
        tokens, branches = example.tokens, self._words.branches[example.frame_index]
        return {
            *(tokens[:end] for end in range(1, len(tokens) + 1)),
            *(tokens + b for b in branches),
        }

    def pack(
        self,
        network: FlaxNetwork,
        examples: Sequence[Example],
        texts: Sequence[tuple[Tokens, Sequence[int]]] = (),
        batch_tokens: int | None = None,
    ) -> PackedOdds:
        """Packs `examples` to compute the log odds of each base's answers against its source's."""
        sequences, indices = zip(*examples, strict=True)
        return PackedOdds(
            network, sequences, self._words, np.array(indices), self._odds, texts, batch_tokens
        )


def cycle_shuffled[Item](items: Iterable[Item], rng: np.random.Generator) -> Iterator[Item]:
    """Yields `items` without end, in a new order for each epoch; nothing if there are none."""
    items = list(items)
    while items:
        yield from (items[index] for index in rng.permutation(len(items)))


class ExampleSampler:
    """Draws groups of sentences. A group is a pair, and further `fillers` in its frame's slot."""

    def __init__(
        self,
        table: ContrastTable,
        frame_indices: Iterable[int],
        fillers: Sequence[tuple[int, ...]],
        group_size: int,
        rng: np.random.Generator,
    ) -> None:
        self._table, self._group_size = table, group_size
        self._frame_indices = cycle_shuffled(frame_indices, rng)
        self._fillers = cycle_shuffled(fillers, rng)

    def draw_groups(self, max_tokens: int) -> list[list[Example]]:
        """Returns groups with about `max_tokens` distinct prefixes, and at least one whole pair.

        A group starts with its pair's base and source.
        """
        groups, prefixes = list[list[Example]](), set[tuple[int, ...]]()
        for _ in range(max_tokens):
            index = next(self._frame_indices)
            frame, group = self._table.frames[index], list[Example]()
            added = itertools.islice(self._fillers, (self._group_size - 2) * frame.has_slot)
            for filler in itertools.chain(frame.fillers, added):
                example = Example(frame.prefix + filler + frame.suffix, index)
                prefixes |= self._table.list_prefixes(example)
                if len(prefixes) > max_tokens and (groups or len(group) >= 2):
                    return [*groups, group] if len(group) >= 2 else groups
                group.append(example)
            groups.append(group)
        return groups
