"""A detector's figures: accuracy by layer beside the controls, and the scores' distributions."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from geoprobe.results.rendering.columns import truncate_text
from geoprobe.results.rendering.plotting import COLORS, add_legend, create_figure, get_plot_values
from geoprobe.studies.detect.fitting import METHODS
from geoprobe.studies.detect.pooling import POOLINGS
from geoprobe.studies.detect.result import ACCURACY, Detector

type Curves = Mapping[str, Sequence[Mapping[str, Any]]]
_GREY = COLORS[-1]


def _plot_accuracies(axes: Axes, curves: Curves, x_field: str) -> list[Any]:
    """Plots each curve's accuracy and interval against `x_field`, and returns legend handles."""
    handles: list[Any] = []
    for index, rows in enumerate(curves.values()):
        x_values = [row[x_field] for row in rows]
        colour = COLORS[index % len(COLORS)]
        accuracies, low, high = get_plot_values(rows, ACCURACY)
        axes.fill_between(x_values, low, high, color=colour, alpha=0.08, linewidth=0)
        style = "osD^v"[index % 5] + "-"
        handles += axes.plot(x_values, accuracies, style, color=colour, linewidth=1, markersize=3)
        for row, x, accuracy in zip(rows, x_values, accuracies, strict=True):
            if row["chosen"]:
                axes.plot(x, accuracy, "o", color="black", markersize=8, markerfacecolor="none")
    axes.set(xlabel=x_field, ylabel="balanced accuracy, %")
    return handles


def draw_by_layer(detector: Detector) -> Figure:
    """Draws the test accuracy of each method and pooling by layer, and that of the controls."""
    figure, axes = create_figure("On the test texts; the ring is the choice")
    curves = {
        f"{method}, {pooling}": detector.get_curve(method, pooling)
        for method, pooling in itertools.product(METHODS, POOLINGS)
    }
    handles = _plot_accuracies(axes, curves, "layer")
    controls = [row for row in detector.controls if row["set"] == "test"]
    for row, style in zip(controls, ("--", "-.", ":"), strict=True):
        handles.append(axes.axhline(100 * row["accuracy"], color=_GREY, lw=0.8, linestyle=style))
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    add_legend(figure, handles, [*curves, *(row["control"] for row in controls)])
    return figure


def draw_by_depth(curves: Curves) -> Figure:
    """Draws the test accuracies of several detectors against the relative depth."""
    figure, axes = create_figure("Each one's chosen kind of classifier")
    add_legend(figure, _plot_accuracies(axes, curves, "depth"), list(curves))
    return figure


def draw_histogram(detector: Detector) -> Figure:
    """Draws the distribution of the test texts' scores for each label."""
    figure, axes = create_figure("The test texts' scores, by their label", 2)
    edges, is_binary = detector.histogram["edges"], len(detector.values) == 2
    handles: list[Any] = []
    for index, counts in enumerate(detector.histogram["counts"]):
        percentages = 100 * np.array(counts) / max(sum(counts), 1)
        colour = COLORS[1 - index if is_binary else index % len(COLORS)]
        handles.append(axes.stairs(percentages, edges, color=colour, linewidth=1))
    axes.axvline(0, color=_GREY, linewidth=0.6, linestyle=":")
    scored_value = f"“{truncate_text(detector.values[1])}”" if is_binary else "the text's own value"
    axes.set_xlabel(f"log odds of {scored_value}", parse_math=False)
    axes.set_ylabel("% of the label's texts")
    add_legend(figure, handles, detector.values)
    return figure
