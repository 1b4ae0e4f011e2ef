"""What a swap should leave unchanged: the answers of a second task (Huang et al. 2024)."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from geoprobe.core.errors import InputError, without_notices
from geoprobe.core.place import Place
from geoprobe.data.tasks.task import Task
from geoprobe.scores.intervals import as_columns, proportion
from geoprobe.storage.cache import Arrays, to_json
from geoprobe.studies.common.pairs.contexts import build_paired_contexts
from geoprobe.studies.trace.rows import Cell
from geoprobe.studies.trace.sites import WHOLE
from geoprobe.studies.trace.stages import Stages
from geoprobe.studies.trace.swaps import SwapRequest, Swaps


def match_regions(task: Task, keep: Task) -> dict[int, int]:
    """Maps the indices of the task's regions to those in `keep`.

    Regions match by name, and the two subjects and the two last regions match each other. Two tasks
    with equally many regions match in order, unless they share names that a user gave.
    """
    names = keep.regions
    matches = {index: names.index(name) for index, name in enumerate(task.regions) if name in names}
    shares_names = matches and task.named_regions and keep.named_regions
    if len(task.regions) == len(names) and not shares_names:
        return {region: region for region in range(len(names))}
    if len(task.carriers) == len(keep.carriers):
        matches |= dict(zip(task.carriers, keep.carriers, strict=True))
    return {len(task.regions) - 1: len(keep.regions) - 1} | matches


class IsolationScorer:
    """Swaps a trace's subspaces in the test pairs of the task `keep`."""

    def __init__(self, stages: Stages, keep: Task) -> None:
        grid, extent = stages.grid, stages.grid.test.extent
        with without_notices():  # they would be about its unused training pairs
            _, keep = dataclasses.replace(grid.options, only_correct=False).split(grid.model, keep)
        self._stages = stages
        self._matches = match_regions(grid.train_task, keep)
        shared = [r for r in grid.regions if self._matches.keys() >= set(extent.members[r])]
        members = tuple(tuple(self._matches[m] for m in extent.members[r]) for r in shared)
        contexts = build_paired_contexts(grid.model, keep, {}, list(map(Place, grid.fitter.layers)))
        self._swaps = Swaps(contexts, dataclasses.replace(extent, members=members))
        self._regions = {
            r: index
            for index, r in enumerate(shared)
            if self._swaps.get_swappable_mask(index).any()
        }
        if not self._regions:
            raise InputError(
                f"The kept task has none of the traced regions; it has {', '.join(keep.regions)}. "
                "Give the regions that they share the same names."
            )

    def _build_request(self, region: int, method: str) -> SwapRequest:
        """Returns the swap in `keep` that corresponds to the trace's swap in `region`."""
        if method == WHOLE:
            return SwapRequest(self._regions[region])
        grid = self._stages.grid
        look_up = grid.fitter.create_lookup(method)
        traced = {self._matches[member]: member for member in grid.test.extent.members[region]}
        return SwapRequest(self._regions[region], lambda layer, kept: look_up(layer, traced[kept]))

    def _measure_margins(self, layer: int, regions: Sequence[int], method: str) -> Arrays:
        after = self._swaps.measure_margins(
            layer, [self._build_request(r, method) for r in regions]
        )
        return {"before": self._swaps.baseline_margins, "after": after}

    def add_scores(self, cells: Sequence[Cell]) -> None:
        """Adds `cause` and `isolation` to the cells of one layer and method.

        `cause` is how often a swap flips the task's answer, and `isolation` how often it leaves the
        kept task's answer right. Both count only the pairs that the model gets right with no swap.
        """
        stages = self._stages
        cells = [cell for cell in cells if cell["region"] in self._regions]
        if not cells:
            return
        layer, method, regions = cells[0]["layer"], cells[0]["method"], [c["region"] for c in cells]
        kept = stages.cached(
            ["keep", layer, regions, method, list(self._matches.items())],
            functools.partial(self._measure_margins, layer, regions, method),
            {"keep": to_json(self._swaps.contexts.identity)},
        )
        baseline = stages.test_baseline["margins"]
        for cell, region, margins in zip(cells, regions, kept["after"], strict=True):
            is_flipped = baseline + stages.effects[method][layer, region] > 0
            scores = {
                "cause": (stages.grid.test, region, is_flipped, baseline < 0),
                "isolation": (self._swaps, self._regions[region], margins < 0, kept["before"] < 0),
            }
            for field, (swaps, index, outcomes, is_correct) in scores.items():
                if (swaps.get_swappable_mask(index) & is_correct).any():
                    estimate = swaps.average(outcomes, index, proportion, is_correct)
                    columns: Any = as_columns({field: estimate})
                    cell.update(columns)
