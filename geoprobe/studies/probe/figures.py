"""The figures of a run, and of a comparison of runs."""

import collections
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from geoprobe.results.comparison.entry import ComparisonEntry
from geoprobe.results.rendering.columns import truncate_text
from geoprobe.results.rendering.plotting import (
    COLORS,
    add_legend,
    create_figure,
    draw_by_depth,
    draw_dot_plot,
)
from geoprobe.studies.probe.result import SHARES, Run

_INFORMATION_TITLE = "Concept information, % of total"
_HISTORY_LABELS = {"causal": "loss, bits", "rlace": "mean difference left"}


def _draw_methods(run: Run) -> dict[str, Figure]:
    rows = {row["method"]: row for row in run.to_rows()}
    panels = {
        "information": (_INFORMATION_TITLE, SHARES[:2]),
        "other": ("Other information touched, bits", ["containment", "stability", "spillover"]),
        "control": ("Control by do, %", run.control_fields),
        "erasure": ("Accuracy after erasure, %", ["erased_accuracy", "erased_probe_accuracy"]),
    }
    return {
        f"methods-{name}": draw_dot_plot(rows, *arguments) for name, arguments in panels.items()
    }


def _draw_conditions(run: Run, title: str, fields: list[str]) -> Figure:
    figure = draw_dot_plot(
        {row["condition"]: row for row in run.get_condition_rows()}, title, fields
    )
    figure.axes[0].set_ylabel(truncate_text(run.settings["by"]), parse_math=False)
    return figure


def _draw_coordinates(run: Run, method: str) -> Figure:
    """Draws the test contexts' coordinates by value: a histogram, or above rank 1 a scatter."""
    rank = run.methods[method].subspace.rank
    figure, axes = create_figure(
        f"{method}: {'coordinate' if rank == 1 else 'first two coordinates'}", 2
    )
    handles: list[Artist] = []
    values, weights = (np.array([row[key] for row in run.examples]) for key in ("value", "weight"))
    fields = [f"{method}_coordinate_{axis + 1}" for axis in range(min(rank, 2))]
    points = np.array([[row[field] for field in fields] for row in run.examples])
    for index, value in enumerate(run.concept.values):
        mask = values == value
        colour = COLORS[index % len(COLORS)]
        if rank > 1:
            x, y = points[mask][:400].T
            handles.append(axes.scatter(x, y, s=5, color=colour, alpha=0.5, lw=0))
        else:
            edges = np.histogram_bin_edges(points, 36)
            mass, _ = np.histogram(points[mask, 0], edges, weights=weights[mask])
            handles.append(axes.stairs(mass, edges, fill=True, color=colour, alpha=0.55))
            axes.set_ylabel("share of test contexts")
    add_legend(figure, handles, run.concept.values)
    return figure


def _draw_convergence(run: Run, method: str, label: str) -> Figure:
    result = run.methods[method]
    figure, axes = create_figure(
        f"{method}: {'converged' if result.converged else 'not converged'}", 1.8
    )
    axes.plot(result.history, ".-", color=COLORS[0], linewidth=1)
    axes.set(xlabel="block of steps", ylabel=label, ylim=(0, None))
    axes.locator_params("x", integer=True)
    return figure


def draw_run_figures(run: Run) -> dict[str, Figure]:
    """Returns all of a run's figures, by name."""
    figures = _draw_methods(run)
    if run.get_condition_rows():
        fields = ["accuracy", *run.control_fields]
        figures["conditions-information"] = _draw_conditions(run, _INFORMATION_TITLE, SHARES[:2])
        figures["conditions-control"] = _draw_conditions(run, "Accuracy and control, %", fields)
    baseline = next((name for name in ("leace", "rlace") if name in run.methods), run.main_method)
    for method in dict.fromkeys([run.main_method, baseline]):
        figures[f"coordinates-{method}"] = _draw_coordinates(run, method)
    for method in run.methods:
        if label := _HISTORY_LABELS.get(method.removesuffix("-oblique")):
            figures[f"convergence-{method}"] = _draw_convergence(run, method, label)
    return figures


def _get_line_label(name: str, runs: Mapping[str, Run]) -> str:
    """Returns the label of the run `name`. Runs that differ only in their layer share one."""
    settings = runs[name].settings

    def is_on_line(run: Run) -> bool:
        keys = "model", "concept", "source", "rank", "seed"
        is_same = all(run.settings[key] == settings[key] for key in keys)
        return run.settings is settings or (is_same and run.settings["layer"] != settings["layer"])

    names = [other for other, run in runs.items() if is_on_line(run)]
    if len(names) == 1:
        return name
    return f"{settings['concept']} in {Path(settings['model']['name']).name} ({names[0]}, …)"


def draw_run_comparison(runs: Mapping[str, Run], entries: Mapping[str, ComparisonEntry]) -> Figure:
    """Draws lines over depth if some runs differ only in layer, and else dots for each run."""
    curves = collections.defaultdict[str, list](list)
    for name, entry in entries.items():
        curves[_get_line_label(name, runs)] += entry.curve
    if len(curves) == len(runs):
        rows = {name: entry.row for name, entry in entries.items()}
        return draw_dot_plot(rows, _INFORMATION_TITLE, SHARES)
    second_curve = "erasure_share", "left", 100.0
    return draw_by_depth(curves, "Held, % of total", "subspace_info_share", second_curve)
