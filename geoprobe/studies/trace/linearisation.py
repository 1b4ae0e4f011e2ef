"""Predicts a swap's effect at one cell from the pairs' gradients, with no forward pass.

A pair with the gradient g and the difference of states Δ moves its log odds by about g · PΔ when
the subspace P is swapped, and by g · Δ for the whole state. See finders/balanced.py.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core.checks import ArrayLike
from geoprobe.studies.trace.fits import SiteFitter
from geoprobe.studies.trace.grid import Grid
from geoprobe.studies.trace.sites import SiteIndex


class Linearisation(NamedTuple):
    """The gradients and states of some pairs, at each state that one cell swaps.

    Attributes:
        rows: (pairs,): indices into the training pairs followed by the test pairs.
        sites: Each state's layer and region; several in a window or a joined region.
        gradients: (sites, pairs, d).
        states: (sites, pairs, 2, d): the base's and the source's.
    """

    rows: np.ndarray
    sites: Sequence[SiteIndex]
    gradients: jax.Array
    states: jax.Array

    @property
    def whole_effects(self) -> np.ndarray:
        """(pairs,): the effect of a swap of the whole state, summed over the sites."""
        return np.asarray(_compute_whole_effects(self.gradients, self.states), float)


@jax.jit
def _compute_whole_effects(gradients: jax.Array, states: jax.Array) -> jax.Array:
    return (gradients * (states[:, :, 1] - states[:, :, 0])).sum((0, 2))


class _SplitArrays(NamedTuple):
    """Each site's gradients (pairs, d) and states (n, d) in one split, and the rows to select."""

    gradients: list[ArrayLike]
    states: list[jax.Array]
    pair_indices: np.ndarray
    context_indices: np.ndarray


def _collect_arrays(
    fitter: SiteFitter, rows: np.ndarray, sites: Sequence[SiteIndex]
) -> _SplitArrays:
    return _SplitArrays(
        [fitter.get_gradients(*site) for site in sites],
        [fitter.train.site(*site).device_states for site in sites],
        rows,
        np.stack(fitter.train.pairs.take(rows)[:2], axis=1),
    )


@jax.jit
def _select_pairs(splits: list[_SplitArrays]) -> tuple[jax.Array, jax.Array]:
    gradients = [jnp.stack(split.gradients)[:, split.pair_indices] for split in splits]
    states = [jnp.stack(split.states)[:, split.context_indices] for split in splits]
    return jnp.concatenate(gradients, 1), jnp.concatenate(states, 1)


def linearise(grid: Grid, rows: np.ndarray, site: SiteIndex) -> Linearisation:
    """Collects the gradients and states at `site`, for the sorted `rows` of all pairs."""
    layers, members = grid.test.extent.list_layers(site[0]), grid.test.extent.members[site[1]]
    sites = list(itertools.product(layers, members))
    train_rows, test_rows = grid.split_rows(rows)
    splits = [_collect_arrays(grid.fitter, train_rows, sites)] if len(train_rows) else []
    if len(test_rows):  # the grid's fitter has the gradients of training pairs only
        fitter = dataclasses.replace(
            grid.fitter,
            train=grid.test.contexts.take(test_rows),
            layers=layers,
            regions=members,
            folds=np.zeros((len(test_rows), 2), int),
        )
        splits.append(_collect_arrays(fitter, np.arange(len(test_rows)), sites))
    return Linearisation(rows, sites, *_select_pairs(splits))
