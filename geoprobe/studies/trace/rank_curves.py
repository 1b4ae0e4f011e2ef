"""The effect of `pattern` against its rank, by real swaps, on seen and on unseen answers."""

import functools
from collections.abc import Sequence
from typing import cast

import numpy as np

from geoprobe.core.errors import notify
from geoprobe.core.subspace import Subspace, truncate_subspace
from geoprobe.data.tasks.task import Task
from geoprobe.finders.balanced import RANKS
from geoprobe.scores.interchange import is_clear
from geoprobe.scores.intervals import as_columns
from geoprobe.studies.trace.grid import FEW_VALUES
from geoprobe.studies.trace.result import SEEN, UNSEEN
from geoprobe.studies.trace.rows import RankPoint
from geoprobe.studies.trace.sites import WHOLE, SiteIndex
from geoprobe.studies.trace.stages import Stages
from geoprobe.studies.trace.swaps import PairMask, SwapRequest

_MIN_PAIRS = 6
_CURVE_RANKS = [rank for rank in RANKS if rank.bit_count() == 1]


def hold_out_answers(train: Task, test: Task, seed: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Masks the training pairs with no held-out answer, and the test pairs with only those.

    Answers are taken from whole test pairs, in a random order, until a third of the test pairs
    have no others. Returns None if the task has few answers, or too few pairs remain.
    """
    if 0 < len(train.values) <= FEW_VALUES:
        return None
    train_answers = [{answer.strip() for answer in pair.answers} for pair in train.pairs]
    test_answers = [{answer.strip() for answer in pair.answers} for pair in test.pairs]
    held_out: set[str] = set()
    min_count = max(len(test_answers) / 3, _MIN_PAIRS)
    for row in np.random.default_rng(seed).permutation(len(test_answers)):
        if sum(answers <= held_out for answers in test_answers) >= min_count:
            break
        held_out |= test_answers[row]
    train_mask = np.array([held_out.isdisjoint(answers) for answers in train_answers])
    test_mask = np.array([answers <= held_out for answers in test_answers])
    if min(train_mask.sum(), test_mask.sum()) < _MIN_PAIRS:
        notify("The task has too few different answers to try the subspace on unseen ones.")
        return None
    return train_mask, test_mask


def _measure_curve(
    stages: Stages, site: SiteIndex, train_mask: PairMask = True, test_mask: PairMask = True
) -> list[RankPoint]:
    (layer, region), test = site, stages.grid.test
    pair_count = int((test.get_swappable_mask(region) & test_mask).sum())
    if not pair_count:
        return []
    look_up = stages.grid.fitter.create_lookup("pattern", train_mask, RANKS[-1])
    max_rank = max(look_up(layer, member).rank for member in test.extent.members[region])
    if not max_rank:
        return []

    def truncate(rank: int, layer: int, member: int) -> Subspace:
        return truncate_subspace(look_up(layer, member), rank)

    ranks = [*(rank for rank in _CURVE_RANKS if rank < max_rank), max_rank]
    requests = [SwapRequest(region, functools.partial(truncate, rank)) for rank in ranks]
    arrays = stages.cached(
        ["ranks", *site], lambda: {"": test.measure_effects(layer, requests)}, {"seen": train_mask}
    )
    whole = test.average(stages.effects[WHOLE][site], region, mask=test_mask)
    points = []
    for rank, effects in zip(ranks, arrays[""], strict=True):
        estimates = {"log_odds": test.average(effects, region, mask=test_mask)}
        if is_clear(whole):
            estimates["share"] = estimates["log_odds"].share_of(whole)
        answers = SEEN if train_mask is True else UNSEEN
        point = {"layer": layer, "region": region, "answers": answers, "rank": rank}
        points.append(cast(RankPoint, {**point, "pairs": pair_count, **as_columns(estimates)}))
    return points


def measure_rank_curves(stages: Stages, sites: Sequence[SiteIndex]) -> list[RankPoint]:
    """Returns the effect of `pattern` at each rank at `sites`."""
    grid = stages.grid
    masks = hold_out_answers(grid.train_task, grid.test_task, grid.options.seed) if sites else None
    points = []
    for site in sites:
        points += _measure_curve(stages, site)
        if masks:
            points += _measure_curve(stages, site, *masks)
    return points
