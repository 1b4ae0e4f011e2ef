"""A contrast's figures. All show the validation contrasts, on which the choices were made."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator

from geoprobe.finders.directions import PCA
from geoprobe.results.rendering.columns import get_value_and_interval, truncate_text
from geoprobe.results.rendering.plotting import COLORS, add_legend, create_figure
from geoprobe.studies.contrast.result import METHODS, Contrast, SteeringScoreRow

type _Curves = Mapping[str, Sequence[Mapping[str, Any]]]
_GREY = COLORS[-1]


def draw_shifts(title: str, curves: _Curves, x_field: str) -> tuple[Figure, Axes]:
    """Plots each curve's shift and its interval against `x_field`, "layer" or "side_effect"."""
    figure, axes = create_figure(title)
    handles: list[Any] = []
    for index, (name, rows) in enumerate(curves.items()):
        if curves.keys() <= set(METHODS):  # a method has the same colour in every figure
            index = METHODS.index(name)
        rows = sorted(rows, key=lambda row: row[x_field])
        x_values = [row[x_field] for row in rows]
        shifts, low, high = np.array(
            [get_value_and_interval(row, "shift") for row in rows], float
        ).T
        style: Any = {"color": COLORS[index % len(COLORS)], "linewidth": 1, "markersize": 3}
        axes.vlines(x_values, low, high, color=style["color"], linewidth=0.6, alpha=0.6)
        if name == PCA:  # it often overlaps the mean difference, which must stay visible
            style |= {"linestyle": "--", "markerfacecolor": "none", "markersize": 5}
        handles += axes.plot(x_values, shifts, marker="osD^vx"[index % 6], **style)
    axes.axhline(0, color=_GREY, linewidth=0.6)
    axes.set(xlabel=x_field, ylabel="shift on validation, nats")
    if x_field == "side_effect":
        axes.set(xlabel="side effect, bits a token", xlim=(0, None))
    add_legend(figure, handles, list(curves))
    return figure, axes


def _group_by_method(rows: Sequence[SteeringScoreRow], value: str) -> _Curves:
    rows = [row for row in rows if row["value"] == value]
    methods = dict.fromkeys(row["method"] for row in rows)
    return {method: [row for row in rows if row["method"] == method] for method in methods}


def draw_figures(contrast: Contrast) -> dict[str, Figure]:
    """Returns two figures for each value: the shift against the side effect, and by layer."""
    figures = {}
    for index, value in enumerate(contrast.values):
        title = f"Towards “{truncate_text(value)}”: shift against side effect"
        curves = _group_by_method(contrast.curve, value)
        figures[f"doses-{index}"], axes = draw_shifts(title, curves, "side_effect")
        axes.axvline(contrast.settings["budget"], color=_GREY, linewidth=0.6, linestyle=":")
    for index, value in enumerate(contrast.values):
        title = f"Towards “{truncate_text(value)}”: at the budget"
        curves = _group_by_method(contrast.layers, value)
        figures[f"layers-{index}"], axes = draw_shifts(title, curves, "layer")
        axes.xaxis.set_major_locator(FixedLocator(contrast.settings["layers"], nbins=8))
    return figures
