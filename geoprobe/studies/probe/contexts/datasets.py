"""Contexts from curated examples."""

import dataclasses
import re
from collections.abc import Sequence

import numpy as np

from geoprobe.data.corpora.example import Example
from geoprobe.data.spacing import with_space
from geoprobe.data.splits import find_group_ids
from geoprobe.models.model import Model
from geoprobe.studies.common.text.cached_states import get_cached_states
from geoprobe.studies.common.text.weighted_contexts import WeightedContexts


def encode_examples(model: Model, examples: Sequence[Example], cache: bool) -> WeightedContexts:
    """Runs the model on `examples`, and returns their final states as contexts of equal weight."""
    sequences, positions = model.tokenizer.contexts(
        [example.context for example in examples], [example.suffix for example in examples]
    )
    return WeightedContexts(
        states=get_cached_states(model, sequences, [[position] for position in positions], cache),
        weights=np.ones(len(examples), np.float32),
        groups=find_group_ids(examples),
        examples=examples,
        tokens=sequences,
    )


def encode_random_positions(
    model: Model, test: WeightedContexts, count: int, seed: int, cache: bool
) -> WeightedContexts:
    """Returns contexts that end before a random word, in each of `count` drawn test sentences.

    That word becomes the example's `fact`.
    """
    rng = np.random.default_rng(seed)
    examples = []
    for row in rng.integers(len(test), size=count).tolist():
        example = test.examples[row]
        text = example.context + with_space(example.fact, example.space) + example.suffix
        words = list(re.finditer(r"\S+", text))
        word = words[rng.integers(min(1, len(words) - 1), len(words))]
        context = type(example.context)(text[: word.start()])  # a `Templated` text keeps its type
        space = None if context.endswith(" ") else False
        examples.append(
            dataclasses.replace(
                example, context=context, fact=word[0], suffix=text[word.end() :], space=space
            )
        )
    return encode_examples(model, examples, cache)
