"""The `pattern` method for pairs: it reads along gradients, and writes along state differences.

Pair i has a difference of states Δ_i = h_source − h_base, and a gradient g_i of its own log odds.
With those as the rows of D and G, and the SVD G Dᵀ = U S Vᵀ, the subspace of rank r has
read = Gᵀ U_r S_r^−½ and write = Dᵀ V_r S_r^−½. This is balanced truncation (Moore 1981): of all
projections P of that rank, it keeps the table of all effects g_i · P Δ_j best. It needs no values,
and each rank's subspace is the first columns of the next.

Balancing with gradients is that of Otto, Padovan and Rowley (2023).
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from geoprobe.core.arrays import matmul
from geoprobe.core.checks import ArrayLike
from geoprobe.core.subspace import Subspace
from geoprobe.finders.fit import Fit, FitAttempt
from geoprobe.finders.linear import compute_weighted_mean
from geoprobe.finders.signs import orient_factors
from geoprobe.finders.training import EQUAL_STATES, Training, have_equal_states

RANKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
"""The ranks among which `choose_rank` chooses."""
MIN_EFFECT_FRACTION = 0.9
"""The fraction of the whole state's effect that a chosen rank should carry."""
_MIN_EFFECT = 0.25  # nats; a fraction of less is noise
_MIN_SINGULAR_VALUE = 1e-4  # relative to the largest; a smaller one is rounding error
_ROW_MULTIPLE = 32  # a fold's pairs are padded to a multiple of this, so that sites share a shape


class BalancedFactors(NamedTuple):
    """The factors of a balanced subspace, strongest first. Columns from `rank` on are 0."""

    read: Float[Array, "*sites d columns"]
    write: Float[Array, "*sites d columns"]
    rank: Array


def _normalize(matrix: Array) -> Array:
    """Scales the largest entry to 1, so that products stay within the range of float32."""
    return matrix / jnp.maximum(jnp.abs(matrix).max(), 1e-30)


@functools.partial(jax.jit, static_argnames="max_rank")
def compute_balanced_factors(
    gradients: Float[Array, "pairs d"], deltas: Float[Array, "pairs d"], max_rank: int
) -> BalancedFactors:
    """Computes the balanced truncation, with min(pairs, d, `max_rank`) columns.

    `gradients` holds the gradient of each pair's log odds, and `deltas` its source's state less its
    base's. Rows of zeros have no effect, so they can mask or pad. No decomposed matrix has a side
    longer than min(pairs, d).
    """
    gradients, deltas = _normalize(gradients), _normalize(deltas)
    if len(gradients) > gradients.shape[1]:  # d rows with equal second moments give the same result
        gradients, deltas = jnp.linalg.qr(jnp.stack([gradients, deltas]), "r")
    effects = matmul(gradients, deltas.T)
    scaled = _normalize(effects)
    basis = jnp.linalg.eigh(matmul(scaled, scaled.T))[1][:, -max_rank:]
    # The eigenvalues are squares, which float32 resolves only down to 3e-4 of the largest singular
    # value. The SVD within their span restores the small ones, and costs far less than a full one.
    right, singular_values, rotation = jnp.linalg.svd(matmul(effects.T, basis), full_matrices=False)
    is_kept = singular_values > _MIN_SINGULAR_VALUE * singular_values[0]
    read = matmul(gradients.T, matmul(basis, rotation.T))
    write = matmul(deltas.T, right)
    lengths = jnp.linalg.norm(write, axis=0)
    return BalancedFactors(
        read * jnp.where(is_kept, lengths / singular_values, 0)[None],
        write * jnp.where(is_kept, 1 / lengths, 0)[None],
        is_kept.sum(),
    )


def round_column_count(max_rank: int) -> int:
    """Rounds a rank up to the column count to compute, so that chosen ranks share one shape."""
    return 1 if max_rank == 1 else max(max_rank, RANKS[-1])


def unpack_subspaces(
    factors: BalancedFactors, centers: ArrayLike, max_ranks: Sequence[int]
) -> list[Subspace]:
    """Returns each site's subspace without its padding, from host arrays with an axis of sites."""
    ranks = np.minimum(factors.rank, max_ranks)
    return jax.device_put(
        [
            Subspace(read[:, :rank], write[:, :rank], center)
            for read, write, center, rank in zip(*factors[:2], centers, ranks, strict=True)
        ]
    )


class _SiteArrays(NamedTuple):
    """One site's n contexts and its pairs, which may include masked ones."""

    states: Float[Array, "n d"]
    memberships: Float[Array, "n values"]
    weights: Float[Array, " n"]
    gradients: Float[Array, "pairs d"]
    bases: Array
    sources: Array
    pair_mask: Bool[Array, " pairs"]


def _collect_arrays(training: Training) -> _SiteArrays:
    assert training.pair_gradients and training.pairs, "a training with pairs has their gradients"
    arrays = training.states, training.memberships, training.weights, training.pair_gradients()
    return _SiteArrays(*arrays, *training.pairs[:2], training.get_pair_mask())  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnames="max_rank")
def _fit_sites(sites: list[_SiteArrays], max_rank: int) -> tuple[BalancedFactors, Array, Array]:
    """Returns each site's oriented factors, its mean state, and whether its pairs do not differ."""

    def fit_site(site: _SiteArrays) -> tuple[BalancedFactors, Array, Array]:
        bases, sources, mask = site.states[site.bases], site.states[site.sources], site.pair_mask
        gradients, deltas = (
            jnp.where(mask[:, None], a, 0) for a in (site.gradients, sources - bases)
        )
        read, write, rank = compute_balanced_factors(gradients, deltas, max_rank)
        read, write = orient_factors(read, write, site.states, site.memberships, site.weights)
        center = compute_weighted_mean(site.states, site.weights)
        return BalancedFactors(read, write, rank), center, have_equal_states(bases, sources, mask)

    return jax.vmap(fit_site)(jax.tree.map(lambda *arrays: jnp.stack(arrays), *sites))


def fit_balanced(trainings: Sequence[Training]) -> list[FitAttempt]:
    """Fits an oriented subspace of at most `rank` dimensions for each of `trainings`.

    They must have equal numbers of contexts and of pairs. All take one call and one transfer.
    """
    ranks = [training.rank for training in trainings]
    outputs = _fit_sites(list(map(_collect_arrays, trainings)), round_column_count(max(ranks)))
    factors, centers, equal_flags = jax.device_get(outputs)
    attempts = list[FitAttempt]()
    for subspace, is_equal in zip(
        unpack_subspaces(factors, centers, ranks), equal_flags, strict=True
    ):
        if is_equal:
            attempts.append(EQUAL_STATES)
        elif not subspace.rank:
            attempts.append("The log odds of the answers do not depend on these states.")
        else:
            attempts.append(Fit(subspace=subspace))
    return attempts


class ChosenRank(NamedTuple):
    """A rank, and the fraction of a whole-state swap's effect that it is predicted to carry.

    The fraction is None if the whole state has too little effect.
    """

    rank: int
    promised: float | None


@jax.jit
def _compute_pair_effects(gradients: Array, deltas: Array) -> Float[Array, " pairs"]:
    return (gradients * deltas).sum(1)


@jax.jit
def _predict_held_out_effects(
    gradients: Array, deltas: Array, train_rows: Array, test_masks: Bool[Array, "folds pairs"]
) -> Float[Array, " ranks"]:
    """Returns the effect of each of `RANKS` on the held-out pairs, summed over pairs and folds.

    `train_rows` (folds, size) has each fold's training pairs, padded with an index out of range.
    """

    def predict_fold(rows: Array, test_mask: Array) -> Array:
        train = (array.at[rows].get(mode="fill", fill_value=0) for array in (gradients, deltas))
        read, write, _ = compute_balanced_factors(*train, RANKS[-1])
        return matmul(test_mask.astype(read.dtype), matmul(gradients, write) * matmul(deltas, read))

    by_direction = jax.vmap(predict_fold)(train_rows, test_masks).sum(0)
    return by_direction.cumsum()[np.minimum(RANKS, len(by_direction)) - 1]


def choose_rank(
    gradients: ArrayLike, deltas: ArrayLike, folds: np.ndarray, pair_mask: np.ndarray | None = None
) -> ChosenRank:
    """Chooses the smallest of `RANKS` that carries `MIN_EFFECT_FRACTION` of the whole effect.

    If none does, it chooses the smallest that comes within 0.01 of the best. It takes no pass
    through the network: on pairs that a fit has not seen, Σ g · PΔ / Σ g · Δ predicts the fraction,
    where g is a pair's gradient, Δ its change of state, and P the projection.

    Args:
        folds: (pairs, 2): the fold of each base and each source. Every fold is left out in turn,
            since one held-out fifth of a table's subjects would have only 4% of its pairs.
        pair_mask: (pairs,): the pairs to use; all if None.
    """
    mask = np.ones(len(folds), bool) if pair_mask is None else pair_mask
    effects = np.asarray(_compute_pair_effects(gradients, deltas), float)
    is_in_fold = folds[None] == np.unique(folds)[:, None, None]
    train_masks = ~is_in_fold.any(2) & mask
    test_masks = is_in_fold.all(2) & mask & train_masks.any(1, keepdims=True)
    whole_effect = effects[test_masks.any(0)].sum()
    if effects[mask].mean() <= _MIN_EFFECT or whole_effect <= _MIN_EFFECT * test_masks.sum():
        return ChosenRank(1, None)
    size = -(-train_masks.sum(1).max() // _ROW_MULTIPLE) * _ROW_MULTIPLE
    train_rows = np.full((len(train_masks), size), len(folds), np.int32)
    for rows, train_mask in zip(train_rows, train_masks, strict=True):
        rows[: train_mask.sum()] = np.flatnonzero(train_mask)
    by_rank = _predict_held_out_effects(gradients, deltas, train_rows, test_masks)
    fractions = np.asarray(by_rank, float) / whole_effect
    best = fractions.max()
    threshold = MIN_EFFECT_FRACTION if best >= MIN_EFFECT_FRACTION else best - 0.01
    index = int(np.argmax(fractions >= threshold))
    return ChosenRank(RANKS[index], float(fractions[index]))
