"""Ridge regression on standardised states, with its cross-validation in closed form.

With Z the standardised states divided by √n, the coefficients are (ZᵀZ + λI)⁻¹ Zᵀy / √n. One
eigendecomposition, of the smaller of ZᵀZ (primal) and ZZᵀ (dual), serves every penalty λ, every
target and every fold. All functions can be traced by `jit` and `vmap`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from geoprobe.core.arrays import matmul

STRENGTHS = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
"""Penalties, relative to a standardised coordinate's variance of 1."""


class Decomposition(NamedTuple):
    """The standardisation of states (n, d), and the eigendecomposition of their Gram matrix.

    Attributes:
        center: (d,): the mean state.
        scale: (d,): the reciprocal of each coordinate's standard deviation.
        row_count: The number of rows that are fitted on.
        features: (n, d): Z, the standardised states divided by √row_count; 0 in masked rows.
        eigenvalues: (min(n, d),).
        eigenvectors: Those of ZZᵀ if `is_dual`, and otherwise those of ZᵀZ.
    """

    center: Array
    scale: Array
    row_count: Array
    features: Array
    eigenvalues: Array
    eigenvectors: Array

    @property
    def is_dual(self) -> bool:
        """Whether there are at most as many rows as coordinates."""
        return self.features.shape[0] <= self.features.shape[1]


class Folds(NamedTuple):
    """The folds of a cross-validation, padded to one size.

    Attributes:
        indices: (folds, size): each fold's row indices. Padding has the out-of-range index n.
        positions: (n,): each row's position in `indices.ravel()`.
    """

    indices: Array | np.ndarray
    positions: Array | np.ndarray

    def gather_rows(self, rows: Array) -> Array:
        """Arranges `rows` (n, k) as (folds, size, k), with zeros as padding."""
        return rows.at[self.indices].get(mode="fill", fill_value=0)

    def restore_rows(self, by_fold: Array) -> Array:
        """Inverts `gather_rows`."""
        return by_fold.reshape(-1, by_fold.shape[-1])[self.positions]


def make_folds(fold_ids: np.ndarray) -> Folds:
    """Builds `Folds` from each row's fold ID."""
    members = [np.flatnonzero(fold_ids == fold_id) for fold_id in np.unique(fold_ids)]
    indices = np.full((len(members), max(map(len, members))), len(fold_ids), np.int32)
    for fold, rows in zip(indices, members, strict=True):
        fold[: len(rows)] = rows
    return Folds(indices, np.argsort(indices.ravel())[: len(fold_ids)].astype(np.int32))


def _subtract_mean(rows: Array) -> Array:
    return rows - rows.mean(0, keepdims=True)


def decompose_states(states: Array, row_mask: Array | None = None) -> Decomposition:
    """Standardises `states` (n, d), and decomposes the smaller of their two Gram matrices.

    `row_mask` (n,) selects the rows to fit on, so that subsets share one compilation. It serves
    `solve_weights` only.
    """
    is_fitted = jnp.ones((len(states), 1), bool) if row_mask is None else row_mask[:, None]
    row_count = is_fitted.sum()
    # Summing differences from one row keeps a large common offset out of the float32 sum.
    reference = states[is_fitted.argmax()]
    differences = states - reference[None]
    offset = differences.mean(0, where=is_fitted)
    center = reference + offset
    centered = jnp.where(is_fitted, differences - offset[None], 0)
    deviation = jnp.sqrt((centered**2).sum(0) / row_count)
    # The floor keeps a coordinate that varies only by rounding error from being amplified.
    floor = 1e-4 * jnp.median(deviation) + 1e-6 * jnp.abs(center) + 1e-12
    scale = 1 / jnp.maximum(deviation, floor)
    features = centered * scale[None] / row_count**0.5
    is_dual = states.shape[0] <= states.shape[1]
    gram = matmul(features, features.T) if is_dual else matmul(features.T, features)
    eigenvalues, eigenvectors = jnp.linalg.eigh(gram)
    eigenvalues = jnp.maximum(eigenvalues, 0)
    return Decomposition(center, scale, row_count, features, eigenvalues, eigenvectors)


def solve_weights(decomposition: Decomposition, targets: Array, strengths: Array) -> Array:
    """Returns the coefficients (d, k) that map centred states to the centred `targets` (n, k).

    `strengths` (k,) has the penalty of each column of `targets`.
    """
    _, scale, row_count, features, eigenvalues, eigenvectors = decomposition
    targets = _subtract_mean(targets) / row_count**0.5

    def solve_gram(vectors: Array) -> Array:
        coordinates = matmul(eigenvectors.T, vectors)
        return matmul(eigenvectors, coordinates / (eigenvalues[:, None] + strengths[None]))

    if decomposition.is_dual:
        return scale[:, None] * matmul(features.T, solve_gram(targets))
    return scale[:, None] * solve_gram(matmul(features.T, targets))


def _make_dual_residuals(
    decomposition: Decomposition, targets: Array, folds: Folds
) -> Callable[[Array], Array]:
    """With U the centred eigenvectors, I − H = U diag(λ / (s + λ)) Uᵀ, free of cancellation."""
    basis = _subtract_mean(decomposition.eigenvectors)
    coordinates = matmul(basis.T, targets)
    fold_bases = folds.gather_rows(basis)
    is_padding = folds.indices == len(targets)

    def compute_residuals(strength: Array) -> Array:
        shrinkage = strength / (decomposition.eigenvalues + strength)
        scaled = fold_bases * shrinkage[None, None]
        blocks = matmul(scaled, fold_bases.mT) + jax.vmap(jnp.diag)(is_padding.astype(basis.dtype))
        return jnp.linalg.solve(blocks, matmul(scaled, coordinates))

    return compute_residuals


def _make_primal_residuals(
    decomposition: Decomposition, targets: Array, folds: Folds
) -> Callable[[Array], Array]:
    """With B the principal components and an intercept column, H = B diag(1 / (s + λ)) Bᵀ."""
    components = matmul(decomposition.features, decomposition.eigenvectors)
    basis = jnp.column_stack([components, jnp.full(len(targets), len(targets) ** -0.5)])
    coordinates = matmul(basis.T, targets)
    fold_bases, fold_targets = folds.gather_rows(basis), folds.gather_rows(targets)
    _, fold_size, rank = fold_bases.shape

    def compute_residuals(strength: Array) -> Array:
        diagonal = jnp.append(decomposition.eigenvalues + strength, 1)
        scaled = fold_bases / diagonal[None, None]
        residuals = fold_targets - matmul(scaled, coordinates)
        if fold_size <= rank:
            blocks = jnp.eye(fold_size)[None] - matmul(scaled, fold_bases.mT)
            return jnp.linalg.solve(blocks, residuals)
        # Woodbury's identity gives a system of size `rank` in place of `fold_size`.
        whitened = fold_bases * jax.lax.rsqrt(diagonal)[None, None]
        blocks = jnp.eye(rank)[None] - matmul(whitened.mT, whitened)
        corrections = jnp.linalg.solve(blocks, matmul(whitened.mT, residuals))
        return residuals + matmul(whitened, corrections)

    return compute_residuals


def make_held_out_predictor(
    decomposition: Decomposition, targets: Array, folds: Folds
) -> Callable[[Array], Array]:
    """Returns a function from a penalty to the cross-validated predictions of `targets` (n, k).

    Each fold's predictions are those of a regression, with an intercept, that is fitted on the
    other folds. No refit is needed: with H the hat matrix and r the residuals of the fit on all
    rows, fold F has the held-out residuals (I − H_FF)⁻¹ r_F. All folds share the standardisation,
    which uses no target, and the absolute penalty n·λ.
    """
    make_residuals = _make_dual_residuals if decomposition.is_dual else _make_primal_residuals
    compute_residuals = make_residuals(decomposition, targets, folds)
    return lambda strength: targets - folds.restore_rows(compute_residuals(strength))
