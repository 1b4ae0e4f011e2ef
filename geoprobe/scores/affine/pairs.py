"""The counterfactual distribution (Eq. 17) on one tile of pairs, as three matrix products.

The pair (i, j) has logits a_i + b_j, so its softmax is A_i * B_j / Z_ij with A = exp(a),
B = exp(b) and Z = A @ B.T. Z underflows where a_i and b_j peak on very different words. Only
those pairs, which are rare on real states, get a softmax of their own.

Summing the whole tile of such a pair in log space would cost far more.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from geoprobe.core.arrays import SMALLEST_SUM, entropy, fold_marked, matmul
from geoprobe.core.head import Head, by_value, has_other_words, value_probabilities, with_na


class PairSums(NamedTuple):
    """Weighted sums of word probabilities, log normalisers and value entropies over pairs (i, j).

    The sums cover one tile, which is a block of rows i by rows j, and add up across tiles.
    """

    first: Float[Array, "n words"]  # Σ_j w_j p(x | i, j)
    second: Float[Array, "m words"]  # Σ_i w_i p(x | i, j)
    log_normaliser: Float[Array, ""]  # Σ_ij w_i w_j log Z_ij
    value_entropy: Float[Array, ""]  # Σ_ij w_i w_j H(C | i, j)


def pair_sums(
    first: Float[Array, "n words"],
    first_weights: Float[Array, " n"],
    second: Float[Array, "m words"],
    second_weights: Float[Array, " m"],
    head: Head,
) -> PairSums:
    """Sums over all pairs (i, j), whose logits are `first[i] + second[j]`.

    Each row of `first` and of `second` must have a maximum of 0.
    """
    exp_first, exp_second = jnp.exp(first), jnp.exp(second)
    masses = [
        matmul(left, right.T)
        for left, right in zip(by_value(head, exp_first), by_value(head, exp_second), strict=True)
    ]
    normaliser = (
        matmul(exp_first, exp_second.T) if has_other_words(head) else sum(masses[1:], masses[0])
    )
    lost = normaliser < SMALLEST_SUM
    log_normaliser = jnp.log(jnp.where(lost, 1, normaliser))
    # Not 1 / Z, whose gradient has Z² and so underflows sooner.
    inverse = jnp.where(lost, 0, jnp.exp(-log_normaliser))
    values = entropy(with_na(head, [mass * inverse for mass in masses]))
    sums = PairSums(
        exp_first * matmul(inverse * second_weights[None], exp_second),
        exp_second * matmul(inverse.T * first_weights[None], exp_first),
        *(matmul(first_weights, matmul(part, second_weights)) for part in (log_normaliser, values)),
    )
    return _add_lost(sums, (first, first_weights, second, second_weights), head, lost)


# A pair is "lost" if its normaliser Z underflows, and is then summed again in log space.
# The number of lost pairs is known only at run time. JAX cannot reverse a loop of unknown length,
# so the gradient is a second such loop.


def _one_by_one(*sides: Array, head: Head) -> PairSums:
    """The terms of `PairSums` for the pairs (k, k) alone, each with a softmax of its own.

    `sides` are the first four arguments of `pair_sums`, with equally many rows.
    """
    first, first_weights, second, second_weights = sides
    log_normaliser = jax.nn.logsumexp(first + second, axis=-1)
    words = jnp.exp(first + second - log_normaliser[:, None])
    weights = first_weights * second_weights
    return PairSums(
        second_weights[:, None] * words,
        first_weights[:, None] * words,
        matmul(weights, log_normaliser),
        matmul(weights, entropy(value_probabilities(head, words))),
    )


def _take(arrays: Sequence[Array], rows: Sequence[Array]) -> list[Array]:
    """Indexes each array by its own entry of `rows`. An index out of range, as padding, reads 0."""
    pairs = zip(arrays, rows, strict=True)
    return [array.at[index].get(mode="fill", fill_value=0) for array, index in pairs]


def _add(arrays: Sequence[Array], rows: Sequence[Array], terms: Sequence[Array]) -> list[Array]:
    triples = zip(arrays, rows, terms, strict=True)
    return [array.at[index].add(term, mode="drop") for array, index, term in triples]


@jax.custom_vjp
def _add_lost(sums: PairSums, sides: tuple[Array, ...], head: Head, lost: Array) -> PairSums:
    def add(sums: PairSums, i: Array, j: Array) -> PairSums:
        terms = _one_by_one(*_take(sides, (i, i, j, j)), head=head)
        first, second = _add(sums[:2], (i, j), terms[:2])
        return PairSums(first, second, sums[2] + terms[2], sums[3] + terms[3])

    return fold_marked(add, sums, lost)


def _add_lost_forward(sums: PairSums, *rest: Any) -> tuple[PairSums, Any]:
    return _add_lost(sums, *rest), rest


def _add_lost_backward(saved: Any, slopes: PairSums) -> tuple[Any, ...]:
    sides, head, lost = saved

    def add(gradients: list[Array], i: Array, j: Array) -> list[Array]:
        rows = i, i, j, j
        _, pull_back = jax.vjp(functools.partial(_one_by_one, head=head), *_take(sides, rows))
        first, second = _take(slopes[:2], (i, j))
        return _add(gradients, rows, pull_back(slopes._replace(first=first, second=second)))

    return slopes, tuple(fold_marked(add, list(map(jnp.zeros_like, sides)), lost)), None, None


_add_lost.defvjp(_add_lost_forward, _add_lost_backward)
