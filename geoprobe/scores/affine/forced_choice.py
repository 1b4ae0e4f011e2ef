"""The probability of whole words when h∥ is drawn from a pool (section 6.2)."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from geoprobe.core.arrays import MASKED, log_matmul, matmul
from geoprobe.core.head import Head, by_value, logits, narrow
from geoprobe.core.subspace import Subspace, coordinates_from, swap
from geoprobe.core.words import Words
from geoprobe.scores.affine.streamed import log_normalisers
from geoprobe.scores.affine.tiles import logit_tiles, padded_rows


class Choices(NamedTuple):
    """What the model predicts after n contexts when their h∥ is drawn from a pool.

    Each array has one entry for each weighting of the pool, on a first axis before the shape shown.
    """

    words: Any  # (n, values): the log probability of each value's word
    values: Any  # (n, values): that of all of a value's single-token words together
    top_token: Any  # (n,): the likeliest of the concept's words


@jax.jit
def _choose(
    subspace: Subspace,
    states: Array,
    words: Words,
    head: Head,
    pool: Array,
    mixtures: Array,
    normalisers: Array,
) -> Choices:
    chex.assert_equal_shape(words)
    chex.assert_shape(normalisers, (len(states), mixtures.shape[1]))
    count, values, longest = words.reads.shape
    origin = pool.mean(0, keepdims=True)
    drawn = coordinates_from(subspace, pool, origin)
    rest = swap(subspace, states, origin)
    log_mixtures = jnp.where(mixtures > 0, jnp.log(mixtures), MASKED)

    def add_token(total: Array, column: Array) -> tuple[Array, None]:
        reads, tokens = column
        embeddings = head.embeddings[tokens]
        from_rest = (rest[reads] * embeddings).sum(-1) + head.bias[tokens]
        pooled = matmul(matmul(embeddings, subspace.write), drawn.T)
        log_probability = from_rest[:, None] + pooled - normalisers[reads]
        return total + jnp.where(reads[:, None] >= 0, log_probability, 0), None

    # One draw is held through a word's tokens; only then do we average over the draws.
    columns = jnp.stack(words).reshape(2, count * values, longest).transpose(2, 0, 1)
    by_draw, _ = jax.lax.scan(add_token, jnp.zeros((count * values, len(pool))), columns)
    whole = log_matmul(log_mixtures, by_draw).reshape(-1, count, values)

    concept = narrow(head)
    rest_logits = logits(concept, rest[:count])
    # A pool state can shift all logits alike, by hundreds on GPT-2. That cancels, so remove it.
    shifts = normalisers[:count].mean(0, keepdims=True)
    pool_logits = matmul(matmul(concept.embeddings, subspace.write), drawn.T) - shifts

    def among_concept_words(log_weights: Array) -> tuple[Array, Array]:
        # Both factors are masked, or pool states without weight would set the scale and underflow.
        inverses = jnp.where(log_weights[None] > MASKED, shifts - normalisers[:count], MASKED)
        table = rest_logits + log_matmul(inverses, pool_logits + log_weights[None])
        totals = [jax.nn.logsumexp(part, axis=-1) for part in by_value(concept, table)]
        return jnp.stack(totals, axis=-1), head.concept_tokens[table.argmax(-1)]

    return Choices(whole, *jax.lax.map(among_concept_words, log_mixtures))


def choose(
    subspace: Subspace,
    states: np.ndarray,
    words: Words,
    head: Head,
    pool: np.ndarray,
    mixtures: np.ndarray,
    known: Iterable[Any] | None = None,
) -> Choices:
    """The words' log probabilities when each context's h∥ is drawn from `pool` (Eq. 23).

    Each row of `mixtures` is a distribution over the pool's states, and gets its own result.
    `words` has one word for each value after each of n contexts, without END. Its `reads` index
    `states`, whose first n rows are the contexts' states. `known` is the states' `logit_tiles`, if
    those are at hand.
    """
    known = known or logit_tiles(jax.tree_util.Partial(logits, head), states)
    # Repeated rows, and pool states without weight, leave few shapes to compile.
    count = len(words.reads)
    drawn = padded_rows(len(pool))
    mixtures = np.pad(mixtures, ((0, 0), (0, len(drawn) - len(pool))))
    pool = pool[drawn]
    normalisers = log_normalisers(subspace, states, head, pool, known)
    words = words.take(padded_rows(count))
    rows = padded_rows(len(states))
    found = _choose(subspace, states[rows], words, head, pool, mixtures, normalisers[rows])
    return Choices(*(array[:, :count] for array in jax.device_get(found)))
