"""One method at one layer is a stage. It is cached, so that an interrupted trace resumes."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from geoprobe.core.subspace import Subspace
from geoprobe.scores.interchange import is_clear, overshoots
from geoprobe.scores.intervals import as_columns
from geoprobe.storage.cache import Arrays, Stage, from_json, to_json
from geoprobe.storage.tensors import digest
from geoprobe.studies.trace.grid import Grid
from geoprobe.studies.trace.rows import Cell
from geoprobe.studies.trace.scoring import SwapScorer, score_information
from geoprobe.studies.trace.sites import WHOLE, SiteIndex
from geoprobe.studies.trace.swaps import SwapRequest


class ScoredCell(NamedTuple):
    """A cell of a trace, with the subspace that it swapped."""

    cell: Cell
    subspace: Subspace | None = None  # None for the whole state, and in a joined region
    failure: str = ""  # why the subspace is empty


class Stages:
    """Runs and caches a trace's stages. In each layer, the whole state's must run first.

    Attributes:
        effects: How far a swap moves each test pair's log odds, by method and then by site.
        cached: Computes a named stage's arrays, or reads them from the cache.
    """

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self._scorer = SwapScorer(grid.test)
        self.effects: dict[str, dict[SiteIndex, np.ndarray]] = {}
        given = digest(grid.fitter.given.arrays()) if grid.fitter.given else None
        key = [grid.fitter.identity, grid.test.contexts.identity, repr(grid.test.extent), given]
        self.cached = Stage("traces", key, grid.options.cache)

    @functools.cached_property
    def test_baseline(self) -> Arrays:
        """The result of `SwapScorer.measure_baseline` for the test pairs."""
        return self.cached(["test baseline"], self._scorer.measure_baseline)

    @functools.cached_property
    def train_baseline(self) -> Arrays:
        """The result of `SwapScorer.measure_baseline` for the training pairs."""
        return self.cached(["train baseline"], SwapScorer(self.grid.train).measure_baseline)

    def _score_swaps(self, layer: int, regions: Sequence[int], method: str) -> Arrays:
        test = self.grid.test
        subspaces = None if method == WHOLE else self.grid.fitter.create_lookup(method)
        outputs = test.run(layer, [SwapRequest(region, subspaces) for region in regions])
        scores = list(map(as_columns, self._scorer.score_interchanges(regions, outputs)))
        margins = np.stack(list(map(test.compute_margins, outputs)))
        return {"cells": to_json(scores), "margins": margins}

    def _add_fit(self, cell: Cell, has_clear_effect: bool) -> ScoredCell:
        """Fills in the fields of the fits. A joined region has its members' highest rank."""
        fitter, extent = self.grid.fitter, self.grid.test.extent
        layer, region = cell["layer"], cell["region"]
        attempts = fitter.fit_memoised(layer, extent.members[region], cell["method"])
        failures = [attempt for attempt in attempts if isinstance(attempt, str)]
        subspaces = list(map(fitter.get_subspace, attempts))
        cell["converged"] = all(isinstance(each, str) or each.converged for each in attempts)
        cell["rank"] = max(subspace.rank for subspace in subspaces)
        # `promised` is a share of the whole state's effect, which is meaningless near 0.
        if cell["method"] == "pattern" and extent.is_one_state(region) and has_clear_effect:
            promised = fitter.select_rank(layer, region).promised
            if promised is not None:
                cell["promised"] = promised
        failure = failures[0] if len(failures) == len(attempts) else ""
        return ScoredCell(cell, subspaces[0] if len(subspaces) == 1 else None, failure)

    def run(self, layer: int, regions: Sequence[int], method: str) -> list[ScoredCell]:
        """Fits `method` in these regions of a layer, and scores its swaps on the test pairs."""
        grid = self.grid
        if method != WHOLE:  # in one call, since some methods fit a layer's sites together
            members = [member for region in regions for member in grid.test.extent.members[region]]
            grid.fitter.fit_memoised(layer, members, method)
        compute = functools.partial(self._score_swaps, layer, regions, method)
        arrays = self.cached([layer, list(regions), method], compute)
        effects, results = arrays["margins"] - self.test_baseline["margins"], []
        for region, scores, deltas in zip(
            regions, from_json(arrays["cells"]), effects, strict=True
        ):
            self.effects.setdefault(method, {})[layer, region] = deltas
            whole = grid.test.average(self.effects[WHOLE][layer, region], region)
            cell: Any = {
                "layer": layer,
                "region": region,
                "region_name": grid.region_names[region],
                "method": method,
                "overshoots": overshoots(grid.test.average(deltas, region), whole),
                "converged": True,
                "rank": grid.test.contexts.remainder.width,
            }
            scored = ScoredCell(cell) if method == WHOLE else self._add_fit(cell, is_clear(whole))
            scored.cell.update(scores)
            results.append(scored)
        return results

    def add_information(self, stage: Sequence[ScoredCell]) -> list[float]:
        """Adds the information scores to those cells of one stage that swap a single state.

        Returns the `node_error` of each cell whose scores did not converge.
        """
        scorable = [
            (cell, subspace)
            for cell, subspace, _ in stage
            if subspace and self.grid.test.extent.is_one_state(cell["region"])
        ]
        if not scorable:
            return []
        cells, subspaces = zip(*scorable, strict=True)
        layer, regions = cells[0]["layer"], [cell["region"] for cell in cells]
        arrays = self.cached(
            ["information", layer, regions, cells[0]["method"]],
            lambda: {"cells": to_json(score_information(self.grid, layer, regions, subspaces))},
        )
        for cell, scores in zip(cells, from_json(arrays["cells"]), strict=True):
            cell.update(scores)
        return [cell["node_error"] for cell in cells if not cell.pop("settled")]
