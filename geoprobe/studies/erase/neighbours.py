"""Searches the model's vocabulary for words like a task's cues and answers, by their embeddings."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core import devices
from geoprobe.core.arrays import matmul
from geoprobe.models.flax_backend.packing import power_of_two
from geoprobe.models.model import Model

_NEAREST_COUNT = 5  # a token's similarity to a set is its mean cosine to this many of its words
_CANDIDATE_COUNT = 48  # neighbours of each answer, among which analogous pairs are sought
_MIN_COSINE = 0.25  # between the differences of two pairs of words that are analogous
_MIN_WORD_LENGTH = 2
_MIN_SET_SIZE = 64  # to which a set of words is padded, so that few shapes compile

type WordShape = tuple[bool, bool]
"""Whether a word follows a space, and whether it starts with a capital."""


def get_word_shape(text: str) -> WordShape:
    """Returns the shape of a word that is written as `text`, with any space before it."""
    return text.startswith(" "), text.lstrip()[:1].isupper()


def _normalize(vectors: jax.Array) -> jax.Array:
    return vectors / (jnp.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12)


def _center(embeddings: jax.Array) -> jax.Array:
    """Returns the centred embeddings as unit vectors."""
    return _normalize(embeddings - embeddings.mean(0, keepdims=True))


@functools.partial(jax.jit, static_argnames="count")
def _compare_with_words(
    embeddings: Any, tokens: Any, is_real: Any, contrasts: Any, count: int
) -> tuple[jax.Array, jax.Array]:
    """Returns the two arrays of `Similarities`. `contrasts` (values, tokens) weights `tokens`."""
    unit = _center(embeddings)
    cosines = jnp.where(is_real[None], matmul(unit, unit[tokens].T), -1)
    directions = _normalize(matmul(contrasts, unit[tokens]))
    nearness = jax.lax.top_k(cosines, count)[0].mean(1)
    return devices.gather((nearness, matmul(unit, directions.T).max(1)))


@jax.jit
def _solve_analogies(embeddings: Any, pair: Any, is_allowed: Any) -> tuple[jax.Array, jax.Array]:
    """Returns (candidates, 2) tokens that differ as `pair` does, and the cosine of each difference.

    Each neighbour of either token of `pair` gets the token nearest to itself plus their difference.
    """
    unit = _center(embeddings)

    def compute_cosines(vectors: jax.Array) -> jax.Array:
        return jnp.where(is_allowed[None], matmul(_normalize(vectors), unit.T), -2)

    neighbours = jax.lax.top_k(compute_cosines(unit[pair]), min(_CANDIDATE_COUNT, len(unit)))[1]
    difference = unit[pair[1]] - unit[pair[0]]
    targets = jnp.vstack(
        [unit[neighbours[0]] + difference[None], unit[neighbours[1]] - difference[None]]
    )
    cosines = compute_cosines(targets).at[jnp.arange(len(targets)), neighbours.ravel()].set(-2)
    partners = cosines.argmax(1).reshape(2, -1)
    tokens = jnp.stack([jnp.r_[neighbours[0], partners[1]], jnp.r_[partners[0], neighbours[1]]], 1)
    differences = _normalize(unit[tokens[:, 1]] - unit[tokens[:, 0]])
    return devices.gather((tokens, matmul(differences, _normalize(difference))))


class Similarities(NamedTuple):
    """How each token of the vocabulary compares with a task's cue words.

    Attributes:
        nearness: Its mean cosine to the nearest few of them.
        polarity: Its largest cosine to a value's direction, the value's mean less that of all.
        own_polarity: The median of that among the cue words themselves.
    """

    nearness: np.ndarray
    polarity: np.ndarray
    own_polarity: float


class WordIndex:
    """The tokens of a model's vocabulary that are words.

    Attributes:
        texts: Each token's text, with any leading space.
        is_word: (vocabulary,): whether the text is letters alone, after at most one space.
    """

    def __init__(self, model: Model) -> None:
        self._embeddings = model.network.output_layer[0]
        self.texts = model.tokenizer.token_texts
        words = [text.removeprefix(" ") for text in self.texts]
        self.is_word = np.array(
            [w.isalpha() and (len(w) >= _MIN_WORD_LENGTH or not w.isascii()) for w in words]
        )
        self._shapes = np.array(list(map(get_word_shape, self.texts)))

    def find_spacing(self, has_space: bool) -> np.ndarray:
        """(vocabulary,): returns a mask of the words that have a leading space, or that lack it."""
        return self.is_word & (self._shapes[:, 0] == has_space)

    def find_shape(self, shape: WordShape) -> np.ndarray:
        """(vocabulary,): returns a mask of the words that have `shape`."""
        return self.is_word & (self._shapes == shape).all(1)

    def compare_with_words(self, values_by_word: Mapping[tuple[int, ...], str]) -> Similarities:
        """Compares every token with some cue words.

        A word of several tokens counts by its first, and only if few words have a single token.
        """
        single = [word for word in values_by_word if len(word) == 1]
        words = single if len(single) >= _NEAREST_COUNT else list(values_by_word)
        size = power_of_two(max(len(words), _MIN_SET_SIZE))
        tokens, is_real = np.resize([word[0] for word in words], size), np.arange(size) < len(words)
        values = np.resize([values_by_word[word] for word in words], size)
        members = (np.unique(values)[:, None] == values) & is_real
        weights = (members / members.sum(1, keepdims=True)).astype(np.float32)
        count = min(_NEAREST_COUNT, len(words))
        nearness, polarity = jax.device_get(
            _compare_with_words(self._embeddings, tokens, is_real, weights - weights.mean(0), count)
        )
        return Similarities(nearness, polarity, float(np.median(polarity[tokens[is_real]])))

    def find_analogies(
        self, pair: tuple[int, int], is_allowed: np.ndarray
    ) -> list[tuple[int, int]]:
        """Returns pairs of words near the tokens `pair` that differ as those do, closest first.

        For *he* and *she* they include *his* and *her*. A token is in at most one pair.
        """
        outputs = _solve_analogies(self._embeddings, np.array(pair), is_allowed)
        candidates, cosines = jax.device_get(outputs)
        used, analogies = set(pair), []
        for index in np.argsort(-cosines, kind="stable"):
            first, second = tokens = candidates[index].tolist()
            is_analogous = cosines[index] > _MIN_COSINE and is_allowed[tokens].all()
            if is_analogous and used.isdisjoint(tokens):
                used.update(tokens)
                analogies.append((first, second))
        return analogies
