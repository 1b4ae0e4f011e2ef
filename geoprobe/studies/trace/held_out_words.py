"""A subspace's effect in pairs whose words its fit has not seen. Each word is held out in turn."""

import functools
import itertools
from collections.abc import Iterator

import jax
import numpy as np

from geoprobe.finders.balanced import (
    BalancedFactors,
    compute_balanced_factors,
    round_column_count,
    unpack_subspaces,
)
from geoprobe.finders.table import GIVEN
from geoprobe.scores.draws import Draws
from geoprobe.scores.intervals import Estimate
from geoprobe.studies.common.pairs.cue_words import Cues
from geoprobe.studies.trace.fits import SiteFitter
from geoprobe.studies.trace.grid import Grid
from geoprobe.studies.trace.linearisation import Linearisation
from geoprobe.studies.trace.sites import SiteIndex
from geoprobe.studies.trace.swaps import SubspaceLookup, SwapRequest

_FOLD_COUNT = 5
_HALVES = ((0, 2, 4), (1, 3))


def assign_word_folds(cues: Cues) -> np.ndarray:
    """Returns (pairs, 2): the fold of each sentence's cue word, stratified by value."""
    first_values = np.full(cues.units.max() + 1, cues.values.max())
    np.minimum.at(first_values, cues.units, cues.values)
    return np.argsort(np.argsort(first_values, kind="stable"))[cues.units] % _FOLD_COUNT


def _generate_held_out_sets(
    cues: Cues, rows: np.ndarray, train_count: int, method: str
) -> Iterator[np.ndarray]:
    """Yields the sets of cue words that are held out in turn, as ids in `cues.units`.

    `pattern` is a closed form, and is fitted without each two folds. Another method may be slow,
    and is fitted without each half. One set serves if no fit would have seen a word of `rows`.
    """
    ids = cues.units[rows]
    if method == GIVEN or not np.isin(ids, cues.units[:train_count]).any():
        yield ids
        return
    folds = assign_word_folds(cues.take(rows))
    for held in itertools.combinations(range(_FOLD_COUNT), 2) if method == "pattern" else _HALVES:
        yield ids[np.isin(folds, held)]


@functools.partial(jax.jit, static_argnames="max_rank")
def _compute_factors(
    gradients: jax.Array, states: jax.Array, mask: jax.Array, max_rank: int
) -> BalancedFactors:
    """Returns each site's factors from the arrays of a `Linearisation`, on the pairs in `mask`."""
    arrays = (
        array * mask[None, :, None] for array in (gradients, states[:, :, 1] - states[:, :, 0])
    )
    return jax.vmap(functools.partial(compute_balanced_factors, max_rank=max_rank))(*arrays)


def _fit_pattern(fitter: SiteFitter, data: Linearisation, mask: np.ndarray) -> SubspaceLookup:
    """Fits `pattern` on the pairs of `data` in `mask`."""
    ranks = [fitter.select_rank(*site).rank for site in data.sites]
    factors = _compute_factors(data.gradients, data.states, mask, round_column_count(max(ranks)))
    centers = np.zeros(factors.read.shape[:2], np.float32)
    fitted = unpack_subspaces(jax.device_get(factors), centers, ranks)
    subspaces = dict(zip(data.sites, fitted, strict=True))
    return lambda layer, region: subspaces[layer, region]


def measure_held_out_effects(
    grid: Grid, site: SiteIndex, rows: np.ndarray, training: Linearisation, cues: Cues, method: str
) -> np.ndarray:
    """Returns how far a swap moves the log odds in each of `rows`, by a fit without its cue words.

    A pair gets NaN if no fit lacks both of its words.

    Args:
        training: The pairs on which `pattern` is refitted, less those with held-out words.
        cues: The cue words of all pairs, of which the training pairs come first.
    """
    effects = np.full(len(rows), np.nan)
    train_count = len(grid.train_task.pairs)
    for held_out in _generate_held_out_sets(cues, rows, train_count, method):
        held_out_counts = np.isin(cues.units, held_out).sum(1)
        pattern_mask = held_out_counts[training.rows] == 0
        train_mask = held_out_counts[:train_count] == 0
        is_scored = (held_out_counts[rows] == 2) & np.isnan(effects)
        if method != GIVEN:
            fitted = (
                training.rows[pattern_mask] if method == "pattern" else np.flatnonzero(train_mask)
            )
            is_scored &= cues.find_novel_pairs(fitted)[rows]
        if not is_scored.any() or not (pattern_mask.any() or method == GIVEN):
            continue
        if method == "pattern":
            subspaces = _fit_pattern(grid.fitter, training, pattern_mask)
        else:
            subspaces = grid.fitter.create_lookup(method, train_mask)
        request = SwapRequest(site[1], subspaces)
        effects[is_scored] = grid.measure_effects(rows[is_scored], site[0], request)
    return effects


def estimate_held_out_share(
    effects: np.ndarray, whole: np.ndarray, draws: Draws
) -> Estimate | None:
    """Returns the `effects` that are not NaN as a share of the `whole` state's in those pairs.

    It is None if there are none, or if the whole state has no positive effect in them.
    """
    is_scored = ~np.isnan(effects)
    if not is_scored.any():
        return None
    draws = draws.take(is_scored)
    total = draws.average(whole[is_scored])
    return draws.average(effects[is_scored]).share_of(total) if total.value > 0 else None
