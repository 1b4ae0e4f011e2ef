"""The paper's objective through the real network above an inner site.

A step takes a few pairs, and runs each of their contexts with the h∥ of each. The loss is that of
`fit_causal` on those swaps. Inside a model that alone would reward a direction which pushes harder
than any real state does, so the log odds are also tied to those of a swap of the whole state.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from geoprobe.core.arrays import MASKED, matmul
from geoprobe.core.errors import InputError
from geoprobe.core.place import FINAL
from geoprobe.core.progress import progress
from geoprobe.core.site import Odds, Outputs, Site, log_odds, run_swaps
from geoprobe.core.steps import Step
from geoprobe.core.subspace import Subspace, swap
from geoprobe.finders.fit import Fit
from geoprobe.finders.linear import compute_weighted_mean
from geoprobe.finders.minimise import cosine_adam, minimise
from geoprobe.finders.pattern import fit_own_pattern
from geoprobe.finders.training import Training
from geoprobe.scores.inner.sums import score_table
from geoprobe.scores.interchange import OVERSHOOT, Pairs, margins

_STEPS, _PAIRS, _RATE = 40, 3, 0.02
_TIE = 0.5  # bits for each squared nat above the whole state's log odds
_CHECKED_PAIRS = 64


class Problem(NamedTuple):
    """What stays fixed during a fit."""

    start: Subspace
    step_sizes: Float[Array, "2 d rank"]
    concept: Any


@jax.jit
def _subspace(problem: Problem, moves: Float[Array, "2 d rank"]) -> Subspace:
    read, write = jnp.stack([problem.start.read, problem.start.write]) + problem.step_sizes * moves
    return Subspace(
        matmul(read, jnp.linalg.inv(matmul(write.T, read))), write, problem.start.center
    )


@Step
def _all_swaps(fixed: tuple[Problem, Float[Array, "n d"]], moves: Array) -> Array:
    problem, states = fixed
    swapped = swap(_subspace(problem, moves), states[:, None], states[None])
    return swapped.reshape(-1, states.shape[1])


@jax.jit
@jax.value_and_grad
def _loss(outputs: Outputs, problem: Problem, odds: Odds, whole: Array) -> Array:
    count = 2 * len(whole)
    table = outputs.words.reshape(count, count, -1)
    identity = jnp.eye(count)
    rows = jnp.arange(count)
    scores = score_table(
        table, table[rows, rows], problem.concept, identity, identity, identity.mean(0)
    )
    swapped = table[rows[: len(whole)], rows[len(whole) :]]
    excess = (log_odds(swapped, odds) - whole).mean()
    loss = scores.erasure + scores.encapsulation + scores.containment + scores.stability
    return loss + _TIE * jax.nn.relu(excess) ** 2


def _margins_with(site: Site, pairs: Pairs, states: np.ndarray) -> np.ndarray:
    (outputs,) = run_swaps([(site.take(pairs.bases), states[:, None])])
    return margins(outputs.words[:, 0], pairs)


@jax.jit
def _compute_step_sizes(states: Array, weights: Array, start: Subspace) -> Float[Array, "2 d rank"]:
    """Step sizes for `read` and `write`, so that a step changes a swap alike at any state scale."""
    offsets = states - start.center[None]
    deviations = jnp.sqrt(compute_weighted_mean(offsets**2, weights))[:, None]
    deviations = jnp.maximum(deviations, jnp.median(deviations) + 1e-12)
    scales = (
        jnp.sqrt(compute_weighted_mean(matmul(offsets, start.read) ** 2, weights))[None] + 1e-12
    )
    return jnp.stack([scales / deviations / len(deviations) ** 0.5, deviations / scales])


_swap = jax.jit(swap)


def fit_inner_causal(training: Training) -> Fit:
    """Fits an oblique subspace at an inner site by the causal loss, starting from `pattern`.

    If its swap still moves the training pairs' log odds further than the whole state's does, it is
    drawn back toward the start.
    """
    site, pairs = training.interchanges()
    states = np.asarray(training.states)
    if not site.concept.any():
        raise InputError("Sets of answers have no information scores for causal to minimise.")
    start = fit_own_pattern(training).subspace
    problem = Problem(
        start, _compute_step_sizes(training.states, training.weights, start), site.concept
    )
    drawn = training.draw_pairs(_STEPS, _PAIRS)
    used = pairs.take(drawn.ravel())
    whole = _margins_with(site, used, states[used.sources])
    if site.place == FINAL:  # nothing lies above the final state that a direction could force
        whole = np.full_like(whole, -MASKED)
    rows = np.hstack([pairs.bases[drawn], pairs.sources[drawn]])
    swap_rows = rows.repeat(rows.shape[1], axis=1)
    reruns = site.readout.reruns(site.place, site.contexts[swap_rows], site.positions[swap_rows])

    def loss_and_gradient(moves: Array, batch: Any) -> tuple[Array, Array]:
        rerun, batch_states, odds, batch_whole = batch
        swapped, to_moves = _all_swaps.vjp((problem, batch_states), moves)
        outputs, to_states = rerun(swapped)
        loss, slopes = _loss(outputs, problem, odds, batch_whole)
        return loss, to_moves(to_states(slopes))[0]

    batches = zip(
        reruns, states[rows], map(pairs.odds.take, drawn), whole.reshape(drawn.shape), strict=True
    )
    moves, history = minimise(
        loss_and_gradient,
        jnp.zeros_like(problem.step_sizes),
        progress(batches, "Training causal", _STEPS),
        cosine_adam(_RATE, _STEPS),
    )
    checked = used.take(slice(_CHECKED_PAIRS))
    for share in (1, 0.5, 0.25):
        subspace = _subspace(problem, share * moves)
        swapped = np.asarray(_swap(subspace, states[checked.bases], states[checked.sources]))
        if (_margins_with(site, checked, swapped) - whole[:_CHECKED_PAIRS]).mean() < OVERSHOOT / 2:
            return Fit(subspace=subspace, history=history)
    return Fit(subspace=start, history=history)
