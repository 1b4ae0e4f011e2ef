"""Builds the training, validation and test contexts from the user's data."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from geoprobe.data import splits
from geoprobe.data.concepts.concept import Concept
from geoprobe.data.corpora.example import Example
from geoprobe.data.corpora.reading import Source, names_in, read_examples
from geoprobe.data.spacing import with_space
from geoprobe.data.splits import TEST, TRAIN, VALIDATION
from geoprobe.data.tables.passages import read_text
from geoprobe.models.model import Model
from geoprobe.models.text.vocabulary import Partition
from geoprobe.scores.inner.estimates import SPILLOVER_CONTEXTS
from geoprobe.studies.common.option_types import get_path
from geoprobe.studies.common.text import sequences
from geoprobe.studies.common.text.formatting import format_example
from geoprobe.studies.common.text.spelling import check_spelling
from geoprobe.studies.common.text.weighted_contexts import (
    ContextSplits,
    WeightedContexts,
    require_values,
)
from geoprobe.studies.probe.contexts.conditions import check_column
from geoprobe.studies.probe.contexts.datasets import encode_examples, encode_random_positions
from geoprobe.studies.probe.contexts.leaks import drop_leaking_lines
from geoprobe.studies.probe.contexts.long_words import filter_scorable, move_to_forks
from geoprobe.studies.probe.contexts.running_text import find_concept_contexts, group_strings
from geoprobe.studies.probe.options import ProbeOptions, Text

_POOL_SIZE_PER_VALUE = 512
_FRACTIONS = 0.5, 0.15, 0.35  # training, validation and test
_FRACTIONS_WITHOUT_TEST = 0.8, 0.2
_SPLIT_NAMES = {TRAIN: "training", VALIDATION: "validation", TEST: "test"}


def list_text_files(text: Text | None) -> list[str]:
    """Returns a list with the path of `text`, which is empty for data in memory."""
    return [path] if (path := get_path(text)) else []


def load_examples(
    model: Model, concept: Concept, source: Source | None, options: ProbeOptions
) -> list[Example]:
    """Reads up to `options.max_examples` of `source`, formatted as the model will see them."""
    if source is None:
        return []
    examples = read_examples(source, concept, columns=options.columns)
    rng = np.random.default_rng(options.seed)
    examples = splits.subsample_rows(examples, options.max_examples, rng)
    return [format_example(model, each, options.chat, options.space) for each in examples]


class Corpus:
    """A run's contexts and their final states, before they are split.

    Every file is read and checked before the model runs.

    Attributes:
        test_contexts: The contexts of `test_examples`, if that option is given.
        text: The running text that the contexts are from; None for examples.
        source: Where the contexts came from, for the run's settings.
    """

    def __init__(
        self,
        model: Model,
        concept: Concept,
        partition: Partition,
        options: ProbeOptions,
        example_sets: Sequence[list[Example]],
    ) -> None:
        self._model, self._concept, self._partition = model, concept, partition
        self._options = options
        self.text: sequences.TokenStrings | None = None
        self.source: dict[str, Any] = {}
        examples, test = (filter_scorable(model, each, concept, partition) for each in example_sets)
        self._test_examples = test
        if options.test_examples is not None:
            require_values(test, concept, _SPLIT_NAMES[TEST])
        if test or options.examples is None:
            check_column(options.by, test)
        self.contexts = self._load_text() if options.examples is None else self._load_rows(examples)
        if options.examples is not None or test:
            self.source["max_examples"] = options.max_examples
        if test:
            self.source["test_files"] = names_in(options.test_examples)
        self.test_contexts = self._encode(test) if test else None

    def _encode(self, examples: Sequence[Example]) -> WeightedContexts:
        model, partition, cache = self._model, self._partition, self._options.cache
        contexts = encode_examples(model, examples, cache)
        answers = [with_space(word, partition.space) for word in partition.spelled]
        check_spelling(model, contexts.states, answers)
        return move_to_forks(model, self._concept, partition, contexts, cache)

    def _load_rows(self, examples: Sequence[Example]) -> WeightedContexts:
        examples = list(itertools.compress(examples, self._find_unlinked(examples)))
        group_ids = splits.find_group_ids(examples)
        self._check_splits(examples, self._assign_groups(group_ids, self._options.seed)[group_ids])
        check_column(self._options.by, self._test_examples or examples)
        self.source = {"kind": "examples", "files": names_in(self._options.examples)}
        return self._encode(examples)

    def _load_text(self) -> WeightedContexts:
        model, options, test = self._model, self._options, self._test_examples
        tokens, seed, cache = options.tokens, options.seed, options.cache
        if options.text is None:  # samples are independent draws, so each is a group of its own
            self.text = sequences.sample_strings(model, tokens, options.top_p, seed, cache)
            self.source = {"kind": "sampled", "tokens": tokens, "top_p": options.top_p}
        else:
            lines = read_text(options.text, options.columns)
            lines = drop_leaking_lines(lines, test, self._concept) if test else lines
            strings = sequences.encode_lines(model, lines, tokens, seed, cache)
            self.text = group_strings(strings, model, self._partition)
            self.source = {"kind": "text", "files": list_text_files(options.text), "tokens": tokens}
        contexts, self.source["every_position"] = find_concept_contexts(
            model, self._concept, self._partition, self.text, seed, cache
        )
        return contexts.take(self._find_unlinked(contexts.examples)) if test else contexts

    def _find_unlinked(self, examples: Sequence[Example]) -> np.ndarray:
        """Returns a mask of the `examples` that have no link to a test example."""
        links = list(map(splits.build_links, examples))
        test_links = list(map(splits.build_links, self._test_examples))
        return splits.find_unlinked_rows(links, test_links, "contexts")

    def _assign_groups(self, group_ids: np.ndarray, seed: int) -> np.ndarray:
        """Returns the split index of each group ID up to the largest in `group_ids`."""
        fractions = _FRACTIONS_WITHOUT_TEST if self._test_examples else _FRACTIONS
        return splits.assign_random_splits(group_ids.max(initial=-1) + 1, fractions, seed)

    def _check_splits(self, examples: Sequence[Example], split_ids: np.ndarray) -> None:
        for split_id in (TRAIN, VALIDATION) if self._test_examples else (TRAIN, VALIDATION, TEST):
            selected = list(itertools.compress(examples, split_ids == split_id))
            require_values(selected, self._concept, _SPLIT_NAMES[split_id])

    def split(self, seed: int) -> ContextSplits:
        """Splits the contexts at random into training, pool and test. Groups stay together."""
        contexts, cache = self.contexts, self._options.cache
        positions = self.text.positions() if self.text else None
        split_of_group = self._assign_groups((positions or contexts).groups, seed)
        split_ids = split_of_group[contexts.groups]
        if not self.text:  # running text is grouped by whole strings, in `group_strings`
            links = list(map(splits.build_links, contexts.examples))
            split_ids = splits.split_rows(links, lambda _: split_ids, "contexts").split_ids
        self._check_splits(contexts.examples, split_ids)
        test = self.test_contexts or contexts.take(split_ids == TEST)
        everywhere = positions.take(split_of_group[positions.groups] == TEST) if positions else None
        return ContextSplits(
            train=contexts.take(split_ids == TRAIN),
            pool=contexts.take(split_ids == VALIDATION).subsample_by_value(
                _POOL_SIZE_PER_VALUE, seed
            ),
            test=test,
            everywhere=everywhere
            or encode_random_positions(self._model, test, SPILLOVER_CONTEXTS, seed, cache),
            source=self.source,
        )
