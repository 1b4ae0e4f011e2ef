"""R-LACE (Eq. 27; Ravfogel et al. 2022): a game between a classifier and a projection.

The iterate is a few eigenvectors, since the gradient has low rank. The eraser takes plain gradient
steps, because an elementwise optimiser would destroy that. Below rank classes − 1 the classifier's
weight decay does move the result, to the optimum of the penalised game.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from geoprobe.core.arrays import in_float32, matmul, orthonormalise
from geoprobe.core.checks import ArrayLike, as_count, as_key, as_rank
from geoprobe.finders import fantope
from geoprobe.finders.fit import Fit, orthogonal
from geoprobe.finders.labelled import Labelled, as_labelled

BLOCK = 50  # steps between two stopping tests
_BATCH = 128
_SPARE_COLUMNS = 3
_TOLERANCE = 2e-3

# On states of mean square 1 the loss has curvature at most 1/2, so these rates suit any data.
# The decay leaves the equilibrium in place (its classifier is 0) and damps the orbit around it.
_DECAY = 0.25
_CLASSIFIER = optax.chain(optax.add_decayed_weights(_DECAY), optax.sgd(1.0))
_ADVERSARY_RATE = 0.1


class Players(NamedTuple):
    """The state of the R-LACE game: the eraser, the classifier and the classifier's optimiser."""

    erased: fantope.Point  # the paper's I − P_k, relaxed
    classifier: Float[Array, "d classes"]
    optimiser: Any


@functools.partial(jax.jit, static_argnames=("rank", "dense"))
def init(key: Array, data: Labelled, rank: int, dense: bool) -> Players:
    """Starts from a random subspace and a classifier that predicts the class frequencies."""
    width = len(data.mean)
    columns = width if dense else min(rank + _SPARE_COLUMNS, width)
    # Drawn by column, so that the thin and the dense form start from the same subspace.
    draws = jax.vmap(lambda part: jax.random.normal(part, (width,)))(
        jax.vmap(functools.partial(jax.random.fold_in, key))(jnp.arange(columns))
    )
    start = fantope.Point(orthonormalise(draws.T), (jnp.arange(columns) < rank).astype(jnp.float32))
    classifier = jnp.zeros_like(data.signal)
    return Players(start, classifier, _CLASSIFIER.init(classifier))


def _step(data: Labelled, players: Players, rows: Array, rank: int, dense: bool) -> Players:
    """The classifier descends the cross-entropy on the erased states; the eraser ascends it."""
    erased, classifier, optimiser = players
    # States are centred and scaled by one number. Whitening would change the geometry.
    scale = jax.lax.rsqrt(data.variance)
    batch = scale * (data.states[rows] - data.mean[None])
    signal = scale * data.signal
    logits = matmul(batch, classifier - erased.times(classifier)) + jnp.log(data.prior)[None]
    # The gradient by the effective classifier. Its label term is known exactly, so only the rest
    # is sampled, and that noise dies away at the equilibrium.
    predicted = jax.nn.softmax(logits) - data.prior[None]
    # Class by class, because on a CPU a matrix product this thin costs most of the step.
    gradient = jax.lax.map(lambda row: matmul(row, batch), predicted.T).T / len(rows) - signal

    updates, optimiser = _CLASSIFIER.update(
        gradient - erased.times(gradient), optimiser, classifier
    )
    classifier = jnp.asarray(optax.apply_updates(classifier, updates))
    rate = _ADVERSARY_RATE / (signal**2).sum()
    move = fantope.dense_step if dense else fantope.thin_step
    return Players(move(erased, -rate * gradient, classifier, rank), classifier, optimiser)


@functools.partial(jax.jit, static_argnames=("rank", "dense", "steps"))
def play(
    key: Array, data: Labelled, players: Players, rank: int, dense: bool, steps: int
) -> Players:
    """Plays `steps` steps of the R-LACE game, each on a random batch of states."""
    batches = jax.random.choice(key, len(data.states), (steps, _BATCH), p=data.weights)
    return jax.lax.scan(
        lambda players, rows: (_step(data, players, rows, rank, dense), None), players, batches
    )[0]


@functools.partial(jax.jit, static_argnames="rank")
def _evaluate_eraser(vectors: Array, signal: Array, rank: int) -> tuple[Array, Array]:
    """Returns a basis of the first `rank` `vectors`, and the fraction of `signal` outside it."""
    basis = orthonormalise(vectors[:, :rank])
    residuals = signal - matmul(basis, matmul(basis.T, signal))
    return basis, jnp.linalg.norm(residuals) / jnp.linalg.norm(signal)


@in_float32
def fit_rlace(
    key: Array,
    states: ArrayLike,
    labels: ArrayLike,
    *,
    rank: int | None = None,
    steps: int = 10_000,
    weights: ArrayLike | None = None,
) -> Fit:
    """The orthogonal subspace whose erasure leaves a linear classifier worst off.

    With two classes at rank 1 the optimum is the difference of the class means. Above rank
    classes − 1 any subspace that holds those differences wins, so the result depends on `key`.

    `history` has, every 50 steps, the share of the class means' differences that erasure leaves.
    At 0 no classifier beats the class frequencies, so the fit stops and has converged when it is
    below 0.002. Below rank classes − 1 it cannot reach 0; there it must stop changing.

    Args:
        key: A JAX random key, for the start and the batches.
        states: (n, d).
        labels: (n,) integers, strings or booleans, or (n, classes) one-hot rows.
        rank: By default the number of classes minus one.
        steps: The most steps to take.
        weights: (n,), on any scale; uniform if None.

    >>> fit = fit_rlace(jax.random.key(0), [[1, 1], [-1, 1], [1, -1], [-1, -1]], [0, 0, 1, 1])
    >>> fit.converged, abs(fit.subspace.write).round().tolist()
    (True, [[0.0], [1.0]])
    """
    data = as_labelled(states, labels, weights)
    width, classes = data.signal.shape
    rank = as_rank(rank, classes, width)
    steps = as_count(steps, "steps")
    dense = rank + _SPARE_COLUMNS + 2 * classes >= width
    start_key, batch_key = jax.random.split(as_key(key))
    players = init(start_key, data, rank, dense)

    basis, fraction = _evaluate_eraser(players.erased.vectors, data.signal, rank)
    history = [float(fraction)]
    converged = False
    for done in range(0, steps, BLOCK):
        block_key = jax.random.fold_in(batch_key, done)
        players = play(block_key, data, players, rank, dense, min(BLOCK, steps - done))
        basis, fraction = _evaluate_eraser(players.erased.vectors, data.signal, rank)
        history.append(float(fraction))
        settled = rank < classes - 1 and len(history) > 4 and np.ptp(history[-4:]) < _TOLERANCE
        converged = bool(history[-1] < _TOLERANCE or settled)
        if converged:
            break
    subspace = data.orient(orthogonal(basis, data.mean))
    return Fit(subspace=subspace, converged=converged, history=np.array(history, np.float32))
