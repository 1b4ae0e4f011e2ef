"""The counterfactual scores and spillover, summed over all pairs of states."""

import functools
from typing import Any

import jax
from jaxtyping import Array

from geoprobe.core import devices
from geoprobe.core.arrays import entropy, matmul
from geoprobe.core.checks import ArrayLike
from geoprobe.core.errors import InputError
from geoprobe.core.head import Head, as_contexts, concept_columns, narrow, value_probabilities
from geoprobe.core.subspace import Subspace, as_subspace
from geoprobe.scores.affine import tiles
from geoprobe.scores.affine.nodes import with_enough_nodes
from geoprobe.scores.definitions import Scores, from_entropies, to_bits


def _add_tiles(summaries: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.sum(0), summaries)


def _mean_entropy(pairs: tiles.Counterfactual, weights: Array, by_tile: Array) -> Array:
    """The weighted mean, over the pool's states, of the entropy in nats at each state.

    `by_tile` holds the probabilities, cut into tiles. They are given at the pool's states, or at
    the nodes, from which they are interpolated first.
    """
    if pairs.to_pool is None:
        return matmul(weights, entropy(tiles.join(by_tile, len(weights))))
    at_nodes = tiles.join(by_tile, pairs.to_pool.shape[1])
    return matmul(weights, entropy(matmul(pairs.to_pool, at_nodes)))


@functools.partial(jax.jit, static_argnames="nodes")
def score_sums(
    subspace: Subspace,
    states: Array,
    head: Head,
    weights: Array,
    nodes: int | None,
    known: Array | None = None,
) -> Scores:
    """Computes the scores over all of `head`'s words, without checking the arrays.

    `nodes` is the number of interpolation nodes, or None for the exact sum. `known` may hold the
    states' logits.
    """
    pairs = tiles.counterfactual(subspace, states, weights, states, weights, head, nodes, known)

    def of_either(share: Array, logits: Array, words: Array) -> dict[str, Array]:
        return {
            "words": matmul(share, entropy(words)),
            "logit": matmul(share, (words * logits).sum(-1)),
        }

    def of_pool(_: Array, share: Array, logits: Array, words: Array) -> tuple[dict, Array]:
        summary = of_either(share, logits, words) | {"marginal": matmul(share, words)}
        return summary, value_probabilities(head, words)

    def of_rest(tile: Array, share: Array, logits: Array, words: Array) -> dict[str, Array]:
        real = value_probabilities(head, jax.nn.softmax(logits + pairs.own_logits(tile)))
        return of_either(share, logits, words) | {
            "values": matmul(share, entropy(value_probabilities(head, words))),
            "real": matmul(share, entropy(real)),
            "prior": matmul(share, real),
        }

    rest, (pool, values), scalars = tiles.sweep_both(pairs, head, of_rest, of_pool)
    rest, pool = _add_tiles((rest, pool))
    log_normaliser, value_entropy = scalars
    pool["values"] = _mean_entropy(pairs, weights, values)
    both = {"words": log_normaliser - rest["logit"] - pool["logit"], "values": value_entropy}
    neither = {
        "words": entropy(pool["marginal"]),
        "values": entropy(value_probabilities(head, pool["marginal"])),
    }

    total = entropy(rest["prior"]) - rest["real"]
    return devices.gather(from_entropies(total, neither, rest, pool, both))


def split_entropy(head: Head, words: Array) -> tuple[Array, Array]:
    """Returns Σ −p log p over the words outside the concept, and the concept words' total p."""
    concept = concept_columns(head, words)
    return entropy(words) - entropy(concept), concept.sum(-1, keepdims=True)


@functools.partial(jax.jit, static_argnames="nodes")
def spillover_sum(
    subspace: Subspace,
    states: Array,
    head: Head,
    weights: Array,
    nodes: int | None,
    known: Array | None = None,
) -> Array:
    """Computes `spillover` without checking the arrays. `known` may hold the states' logits."""

    def of_pool(_: Array, share: Array, __: Array, words: Array) -> tuple[Any, Array]:
        others, merged = split_entropy(head, words)
        return (matmul(share, words), matmul(share, others)), merged

    pairs = tiles.counterfactual(subspace, states, weights, states, weights, head, nodes, known)
    sums, merged = tiles.sweep(pairs.pool, pairs.rest, head, of_pool)[0]
    marginal, conditional = _add_tiles(sums)
    others, whole = split_entropy(head, marginal)
    nats = others + entropy(whole) - conditional - _mean_entropy(pairs, weights, merged)
    return devices.gather(to_bits(nats))


def scored_words(head: Head, na: str) -> Head:
    """The head for the softmax: the concept's words if `na` is "exclude", all words if "value"."""
    if na not in ("exclude", "value"):
        raise InputError(f"na must be 'exclude' or 'value', not {na!r}.")
    return _narrow(head) if na == "exclude" else head


_narrow = jax.jit(narrow)


def evaluate(
    subspace: Subspace,
    states: ArrayLike,
    head: Head,
    *,
    weights: ArrayLike | None = None,
    na: str = "exclude",
) -> Scores:
    """Scores a subspace by pairing every state's h⊥ with every state's h∥ (Eq. 17).

    The sum is over all n² pairs, to within 1e-3 bits. It takes time linear in n at rank 1 and
    quadratic above, and works under `jit`, `vmap` and `grad`.

    Args:
        subspace: The subspace to score.
        states: (n, d).
        head: The softmax layer and the concept's words.
        weights: (n,), on any scale; uniform if None.
        na: "exclude" runs each softmax over the concept's words alone, which is our reading of
            the paper. "value" runs it over all words, with n/a as one more value.

    >>> head = Head.from_arrays([[0.0, 9.0], [0.0, -9.0]], [0, 1])
    >>> scores = evaluate(Subspace.from_basis([0.0, 1.0]), [[1.0, 1.0], [-1.0, -1.0]], head)
    >>> round(float(scores.subspace_info), 3), round(float(scores.erasure), 3)
    (1.0, 0.0)
    """
    states, weights = as_contexts(states, head, weights)
    subspace, head = as_subspace(subspace, states.shape[1]), scored_words(head, na)
    compute = functools.partial(score_sums, subspace, states, head, weights)
    return with_enough_nodes(compute, subspace, states, head)


def spillover(
    subspace: Subspace, states: ArrayLike, head: Head, *, weights: ArrayLike | None = None
) -> Array:
    """What the subspace says about words outside the concept, in bits. Not in the paper.

    It is I_q(L; H∥), where L is the next token with all concept words merged into one outcome.
    The arguments are those of `evaluate`.
    """
    states, weights = as_contexts(states, head, weights)
    subspace = as_subspace(subspace, states.shape[1])
    compute = functools.partial(spillover_sum, subspace, states, head, weights)
    return with_enough_nodes(compute, subspace, states, head)
