"""The do-operator (Eq. 23) and the conditioning baseline (Eq. 25)."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from geoprobe.core import devices
from geoprobe.core.arrays import MASKED
from geoprobe.core.checks import ArrayLike, as_count, as_tokens, is_traced
from geoprobe.core.errors import InputError
from geoprobe.core.head import Head, as_contexts, concept_columns, logits
from geoprobe.core.subspace import Subspace, as_subspace
from geoprobe.scores.affine import tiles
from geoprobe.scores.affine.nodes import with_enough_nodes


def _columns(words: Array, tokens: Array | None) -> Array:
    # Only traced ids can be out of range here; they get NaN, not a neighbour's probability.
    return words if tokens is None else jnp.take(words, tokens, axis=1, mode="fill")


@functools.partial(jax.jit, static_argnames="nodes")
def _intervene(
    subspace: Subspace,
    states: Float[Array, "n d"],
    head: Head,
    pool: Float[Array, "m d"],
    pool_weights: Float[Array, " m"],
    tokens: Array | None,
    nodes: int | None,
) -> Float[Array, "n columns"]:
    weights = jnp.ones(len(states))
    pairs = tiles.counterfactual(subspace, states, weights, pool, pool_weights, head, nodes)
    words, _, _ = tiles.sweep(pairs.rest, pairs.pool, head, lambda *tile: _columns(tile[3], tokens))
    # Interpolation can leave a probability a little below 0.
    return devices.gather(jnp.maximum(tiles.join(words, len(states)), 0))


def intervene(
    subspace: Subspace,
    states: ArrayLike,
    head: Head,
    pool: ArrayLike,
    *,
    pool_weights: ArrayLike | None = None,
    tokens: ArrayLike | None = None,
) -> Array:
    """The next-word distribution when each state's h∥ is drawn from a pool.

    With a pool of one concept value this is p(x | h⊥, do(C = c)) of Eq. 23; with a pool of all
    values it is q(x | h⊥) of Eq. 20. It works under `jit`, `vmap` and `grad`.

    Args:
        subspace: The concept subspace.
        states: (n, d).
        head: The softmax layer.
        pool: (m, d): whole states, whose h∥ are used.
        pool_weights: (m,), on any scale; uniform if None.
        tokens: The columns to return; all V if None. The softmax is over all V either way.

    >>> head = Head.from_arrays([[0.0, 9.0], [0.0, -9.0]], [0, 1])
    >>> intervene(Subspace.from_basis([0, 1]), [[0, 1]], head, pool=[[0, -1]]).round().tolist()
    [[0.0, 1.0]]
    """
    states, _ = as_contexts(states, head, None)
    pool, pool_weights = as_contexts(pool, head, pool_weights, "pool pool_weights")
    subspace = as_subspace(subspace, states.shape[1])
    tokens = None if tokens is None else as_tokens(tokens, len(head.bias))
    compute = functools.partial(_intervene, subspace, states, head, pool, pool_weights, tokens)
    return with_enough_nodes(compute, subspace, pool, head)


@jax.jit
def _condition(states: Array, head: Head, value: Array, tokens: Array | None) -> Array:
    def one_tile(tile: Array) -> Array:
        limited = jnp.where(head.values[None] == value, logits(head, tile), MASKED)
        known = (value >= 0) & (value < len(head.token_counts))
        return _columns(jnp.where(known, jax.nn.softmax(limited), jnp.nan), tokens)

    return tiles.map_states(one_tile, states, head)


def condition(
    states: ArrayLike, head: Head, value: int | Array, *, tokens: ArrayLike | None = None
) -> Array:
    """p(x | h, C = value): the softmax limited to one value's words, the baseline of section 4.4.

    Eq. 25 as printed changes nothing, since its factor does not depend on x. This is what Bayes'
    rule gives. The other arguments are those of `intervene`.
    """
    states, _ = as_contexts(states, head, None)
    if not is_traced(value) and as_count(value, "value", 0) >= len(head.token_counts):
        raise InputError(
            f"The head has no value {value}; choose 0 to {len(head.token_counts) - 1}."
        )
    tokens = None if tokens is None else as_tokens(tokens, len(head.bias))
    return _condition(states, head, value, tokens)


def within_concept(
    head: Head, plain: Float[Array, "n words"], changed: Float[Array, "n words"]
) -> Float[Array, "n words"]:
    """Combines two tables of logits, so that only the choice among the concept's words changes.

    Words outside the concept keep their `plain` probability. The concept's words share out the rest
    as the `changed` logits say.
    """
    before, after = (
        jax.nn.logsumexp(concept_columns(head, table), axis=-1, keepdims=True)
        for table in (plain, changed)
    )
    return jnp.where(head.values[None] >= 0, changed + before - after, plain)
