"""Minimises the counterfactual scores themselves: the problem that the paper leaves open."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from geoprobe.core.arrays import in_float32, matmul, orthonormalise
from geoprobe.core.checks import ArrayLike, as_count, as_key, as_rank, as_spillover_weight
from geoprobe.core.errors import InputError
from geoprobe.core.head import (
    Head,
    as_contexts,
    by_value,
    concept_columns,
    has_other_words,
    logits,
    narrow,
)
from geoprobe.core.subspace import Subspace
from geoprobe.finders.fit import Fit
from geoprobe.finders.linear import centred
from geoprobe.finders.minimise import BLOCK, cosine_adam, minimise
from geoprobe.finders.signs import orient_subspace
from geoprobe.finders.unembedding import fit_unembedding
from geoprobe.scores.affine.nodes import NODE_COUNTS
from geoprobe.scores.affine.sums import score_sums, spillover_sum
from geoprobe.scores.affine.tiles import row_tiles

SPILLOVER_WEIGHT = 0.5
"""The default weight of spillover in the causal loss.

It was chosen by two-fold cross-validation on the default job's training and validation strings.
A weight of 1 held less of the concept there, and fitting on every position was no better.
"""
_BATCH = 192
_OTHER_WORDS = 1500
_RATE = 0.1


class Problem(NamedTuple):
    """What stays fixed during a fit."""

    head: Head  # the concept's words, then the likeliest others
    start: Float[Array, "d rank"]
    step_sizes: Float[Array, "d 1"]
    oblique: Float[Array, ""]  # 0 or 1, so that both kinds share one compilation
    spillover_weight: Float[Array, ""]


def _subspace(problem: Problem, moves: Array) -> Subspace:
    """Builds the subspace from the optimiser's parameters, `moves`.

    Any `moves` give a projection, since `read` differs from `write` only at right angles to the
    span of `write`.
    """
    write = orthonormalise(problem.start + problem.step_sizes * moves[0])
    tilt = problem.oblique * problem.step_sizes * moves[1]
    read = write + tilt - matmul(write, matmul(write.T, tilt))
    return Subspace(read, write, jnp.zeros(len(write)))


def _loss(
    moves: Array,
    problem: Problem,
    states: Float[Array, "batch d"],
    known: Float[Array, "batch words"],
) -> Array:
    subspace = _subspace(problem, moves)
    weights = jnp.full(len(states), 1 / len(states))
    # A batch only estimates the gradient, so the fewest nodes do; `evaluate` keeps to its bound.
    nodes = NODE_COUNTS[0] if subspace.rank == 1 else None
    of_concept = concept_columns(problem.head, known)
    scores = score_sums(subspace, states, narrow(problem.head), weights, nodes, of_concept)
    loss = scores.erasure + scores.encapsulation + scores.containment + scores.stability
    if not has_other_words(problem.head):
        return loss
    spilled = spillover_sum(subspace, states, problem.head, weights, nodes, known)
    return loss + problem.spillover_weight * spilled


_loss_and_gradient = jax.jit(jax.value_and_grad(_loss))
_logits = jax.jit(logits)
_build_subspace = jax.jit(_subspace)


@jax.jit
def _gather_batch(states: Array, known: Array, rows: Array) -> tuple[Array, Array]:
    """Selects a batch apart from the loss, whose compilation then serves any number of states."""
    return states[rows], known[rows]


@jax.jit
def _value_probabilities(states: Float[Array, "n d"], words: Head) -> Float[Array, "n values"]:
    """Each concept value's probability, under `words`, a head of the concept's words alone."""
    parts = by_value(words, jax.nn.softmax(logits(words, states)))
    return jnp.stack([part.sum(1) for part in parts], axis=1)


def likeliest_words(states: ArrayLike, head: Head) -> Head:
    """Restricts the head to the concept's words and up to 1,500 others.

    The others are those with the highest mean probability after `states`.
    """
    others = min(_OTHER_WORDS, len(head.bias) - sum(head.token_counts))
    tiles = jnp.asarray(states)[row_tiles(len(states))]
    sums = jax.lax.map(lambda tile: jax.nn.softmax(logits(head, tile)).sum(0), tiles)
    likelihood = jnp.where(head.values < 0, sums.sum(0), -1)
    return narrow(head, jax.lax.top_k(likelihood, others)[1])


@functools.partial(jax.jit, static_argnames="rank")
def _init(key: Array, states: Array, head: Head, weights: Array, closed: Array, rank: int) -> Any:
    """Returns the head cut to `likeliest_words`, a starting basis, and each coordinate's step size.

    The basis is the columns of `closed`, the closed-form solution, with random ones added up to
    `rank`.
    """
    rows_key, padding_key = jax.random.split(key)
    head = likeliest_words(
        states[jax.random.choice(rows_key, len(states), (256,), p=weights)], head
    )

    # A few of GPT-2's coordinates vary a hundred times more than the rest; they get small steps.
    spread = jnp.sqrt(matmul(weights, centred(states, weights)[1] ** 2))
    typical = jnp.maximum(jnp.median(spread), 1e-3 * spread.max() + 1e-30)
    step_sizes = (typical / jnp.maximum(spread, typical) / np.sqrt(len(spread)))[:, None]
    padding = step_sizes * jax.random.normal(padding_key, (len(spread), rank))
    return head, orthonormalise(jnp.hstack([closed, padding])[:, :rank]), step_sizes


@in_float32
def fit_causal(
    key: Array,
    states: ArrayLike,
    head: Head,
    *,
    rank: int | None = None,
    oblique: bool = False,
    spillover_weight: float = SPILLOVER_WEIGHT,
    steps: int = 200,
    weights: ArrayLike | None = None,
) -> Fit:
    """Minimises erasure + encapsulation + containment + stability + a weight times spillover.

    It needs no labels. Adam runs on batches from the `fit_unembedding` closed form, which already
    holds most of the concept: what optimising buys is containment and stability. Spillover is
    taken over the 1,500 likeliest other words. The states that predict the last value are on the
    positive side of each coordinate.

    `history` has the loss in bits on one fixed batch, every 20 steps. The fit has converged if the
    last half of the steps changed it by under 0.005 bits, or under a tenth of the whole gain.

    Args:
        key: A JAX random key, for the batches.
        states: (n, d).
        head: The softmax layer and the concept's words.
        rank: By default the number of values minus one.
        oblique: Lets `read` differ from `write`, which the paper does not.
        spillover_weight: Larger values give up concept information to disturb other words less.
        steps: How many steps to take.
        weights: (n,), on any scale; uniform if None.
    """
    states, weights = as_contexts(states, head, weights)
    rank = as_rank(rank, len(head.token_counts), states.shape[1])
    steps = as_count(steps, "steps")
    spillover_weight = as_spillover_weight(spillover_weight)
    states = jnp.asarray(states)
    init_key, batch_key = jax.random.split(as_key(key))
    closed = fit_unembedding(states, head, weights=weights).subspace
    head, start, step_sizes = _init(init_key, states, head, weights, closed.write, rank)
    problem = Problem(head, start, step_sizes, jnp.float32(oblique), jnp.float32(spillover_weight))
    drawn = jax.random.choice(batch_key, len(states), (steps + 1, _BATCH), p=weights)
    watched, *batches = np.asarray(drawn)
    known = _logits(head, states)
    moves, history = minimise(
        lambda moves, rows: _loss_and_gradient(moves, problem, *_gather_batch(states, known, rows)),
        jnp.zeros((2, *problem.start.shape)),
        batches,
        cosine_adam(_RATE, steps),
        watched,
    )
    if not np.isfinite(history).all():
        raise InputError("The causal loss overflowed; check the scale of the states and the head.")
    late_change = abs(history[(len(history) - 1) // 2] - history[-1])
    fitted = _build_subspace(problem, moves)
    subspace = Subspace(fitted.read, fitted.write, closed.center)
    return Fit(
        subspace=orient_subspace(
            subspace, states, _value_probabilities(states, narrow(head)), weights
        ),
        converged=bool(
            steps >= 2 * BLOCK and late_change < max(5e-3, (history[0] - history[-1]) / 10)
        ),
        history=history,
    )
