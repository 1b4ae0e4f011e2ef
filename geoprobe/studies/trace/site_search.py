"""Chooses the sites that a trace reports on, by swaps of whole states in training pairs."""

import dataclasses
import functools
from typing import cast

import numpy as np

from geoprobe.core.progress import progress
from geoprobe.scores.interchange import for_these_words
from geoprobe.scores.intervals import as_columns
from geoprobe.storage.cache import Arrays
from geoprobe.studies.common.pairs.cue_words import subsample_by_cue
from geoprobe.studies.trace.grid import Grid
from geoprobe.studies.trace.rows import SiteEffect
from geoprobe.studies.trace.sites import Sites, choose_sites
from geoprobe.studies.trace.stages import Stages
from geoprobe.studies.trace.swaps import SwapRequest, Swaps

_SAMPLE_SIZE = 48  # finding a layer's strongest region takes fewer pairs than measuring its effect


def _sample_training_pairs(grid: Grid) -> Swaps:
    """Samples training pairs, spread over the cue words, so that each region has some."""
    pairs, words = grid.train_task.pairs, grid.train.contexts.draws.parts[:, :2]
    rows = subsample_by_cue(pairs, words, np.ones(len(words), bool), _SAMPLE_SIZE)
    for region in grid.regions:
        is_swappable = grid.train.get_swappable_mask(region)
        if not is_swappable[rows].any():
            rows = np.union1d(rows, subsample_by_cue(pairs, words, is_swappable, _SAMPLE_SIZE))
    return grid.train.take(rows)


def _measure_training_effects(stages: Stages) -> list[SiteEffect]:
    """Returns the whole state's effect at each site, on a sample of the training pairs.

    The choice is about this task's own words, so these intervals count its sentences alone.
    """
    swaps, regions = _sample_training_pairs(stages.grid), stages.grid.regions
    rows = []

    def measure_layer(layer: int) -> Arrays:
        return {"log_odds": swaps.measure_effects(layer, list(map(SwapRequest, regions)))}

    for layer in progress(stages.grid.layers, "Choosing sites"):
        key = ["choosing", layer, regions, swaps.contexts.pairs.bases.tolist()]
        arrays = stages.cached(key, functools.partial(measure_layer, layer))
        for region, effects in zip(regions, arrays["log_odds"], strict=True):
            columns = as_columns({"log_odds": for_these_words(swaps.average(effects, region))})
            rows.append(cast(SiteEffect, {"layer": layer, "region": region, **columns}))
    return rows


def search_sites(stages: Stages) -> Sites:
    """Chooses the sites of a trace.

    A given subspace is judged where it was found, if that layer is traced. If its region is not, it
    gets the layer's strongest region.
    """
    grid = stages.grid
    sites = choose_sites(_measure_training_effects(stages))
    origin = grid.fitter.given.origin if grid.fitter.given else None
    if not origin or origin.layer is None or origin.layer not in grid.layers:
        return sites
    matches = [region for region in grid.regions if grid.region_names[region] == origin.region]
    site = origin.layer, matches[0] if matches else dict(sites.largest)[origin.layer]
    return dataclasses.replace(sites, best=sorted({*sites.best, site}), judged=site)
