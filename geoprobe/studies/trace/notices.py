"""What a user must know about a trace's data and its results."""

import collections
import math
from collections.abc import Sequence

from geoprobe.core.errors import notify
from geoprobe.scores.inner.estimates import SPILLOVER_CONTEXTS
from geoprobe.scores.inner.sweeps import DRAWS
from geoprobe.scores.interchange import FEWEST_GROUPS
from geoprobe.studies.trace.answer import describe_doubt
from geoprobe.studies.trace.grid import Grid
from geoprobe.studies.trace.result import Trace
from geoprobe.studies.trace.rows import Cell
from geoprobe.studies.trace.sites import WHOLE, SiteIndex, index_by_site
from geoprobe.studies.trace.stages import ScoredCell

_MAX_PREDICTION_ERROR = 0.1  # of the whole state's effect


def warn_of_accuracy(trace: Trace) -> None:
    """Warns if the model may not do the task."""
    if doubt := describe_doubt(trace.accuracy, trace.verdict):
        notify(f"Warning: {doubt}. The map says little about a task that the model cannot do.")


def warn_of_few_groups(grid: Grid) -> None:
    """Warns if the test pairs are too few for intervals."""
    groups = len(set(grid.test.contexts.groups))
    if groups < FEWEST_GROUPS:
        notify(
            f"Warning: the test pairs form only {groups} {'set' if groups == 1 else 'sets'} with "
            f"no sentence in common, and an interval needs {FEWEST_GROUPS}. So only the counted "
            "shares have one, and the map is of these few pairs alone; give more pairs."
        )


def warn_of_fits(grid: Grid, scored: Sequence[ScoredCell]) -> None:
    """Counts the fits that found nothing, did not converge, or have a rank of their own."""
    cells_by_cause = collections.defaultdict(list)
    for one in scored:
        if one.failure:
            cells_by_cause[one.failure].append(one.cell)
    for cause, cells in cells_by_cause.items():
        methods = ", ".join(dict.fromkeys(cell["method"] for cell in cells))
        sites = len({(cell["layer"], cell["region"]) for cell in cells})
        where = "1 site" if sites == 1 else f"{sites} sites"
        notify(f"No direction for {methods} at {where}. {cause}")
    if failed := [one.cell["method"] for one in scored if not one.cell["converged"]]:
        notify(
            f"Warning: {len(failed)} fits of {', '.join(dict.fromkeys(failed))} did not converge."
        )
    ranks = {(one.cell["method"], one.subspace.rank) for one in scored if one.subspace}
    for method, rank in sorted(ranks):
        if grid.fitter.rank and rank not in (0, grid.fitter.rank):
            notify(f"{method} has its own rank of {rank}, not {grid.fitter.rank}.")


def warn_of_information(grid: Grid, cells: Sequence[Cell], node_errors: Sequence[float]) -> None:
    """Warns where the information scores are missing, imprecise or capped.

    `node_errors` has the last change in bits of each cell whose scores had not converged.
    """
    test = grid.test.contexts
    scored = [cell for cell in cells if "total" in cell]
    contexts, values = len(test.values), len(set(test.values))
    if not test.has_concept:
        notify("Sets of answers show no single value, so there are no information scores.")
    elif not all(map(grid.test.extent.is_one_state, grid.regions)):
        notify(
            "A swap of several tokens or layers has no information scores; those are of one state."
        )
    if scored and grid.fitter.rank is None:
        notify("The information scores are at the best sites only; with --rank they are at all.")
    if node_errors:
        notify(
            f"Warning: the information scores of {len(node_errors)} cells had not settled at the "
            f"most nodes; they last moved by up to {max(node_errors):.3f} bits."
        )
    if contexts > DRAWS and any(cell["rank"] > 1 for cell in scored):
        capped = (
            f" So at most {math.log2(DRAWS):.1f} bits can be measured as held, of the "
            f"{math.log2(values):.1f} that {values} answers may have."
        )
        notify(
            f"Above rank 1, h∥ is drawn from {DRAWS} of {contexts:,} test contexts."
            + (capped if values > DRAWS else "")
        )
    if scored and contexts > SPILLOVER_CONTEXTS:
        notify(f"Spillover uses {SPILLOVER_CONTEXTS} of {contexts:,} test contexts.")


def warn_of_mispredictions(cells: Sequence[Cell], sites: Sequence[SiteIndex]) -> None:
    """Warns where `pattern`'s share of the whole state's effect is far from the predicted one.

    The prediction, a cell's `promised`, was made on validation pairs when its rank was chosen.
    """
    pattern, whole = index_by_site(cells, "pattern"), index_by_site(cells, WHOLE)
    for site in sites:
        cell = pattern.get(site)
        if not cell or "promised" not in cell:
            continue
        measured = cell["log_odds"] / whole[site]["log_odds"]
        if abs(measured - cell["promised"]) > _MAX_PREDICTION_ERROR:
            notify(
                f"Warning: at layer {site[0]}, {cell['region_name']!r}, rank {cell['rank']} "
                f"promised {cell['promised']:.0%} of the whole state's effect on validation pairs, "
                f"and real swaps of the test pairs give {measured:.0%}."
            )
