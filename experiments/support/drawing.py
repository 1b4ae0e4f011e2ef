"""Figure parts that several experiments use."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from geoprobe.results.rendering.plotting import COLORS as COLOURS
from geoprobe.results.rendering.plotting import style_axes


def panels(
    rows: int, columns: int, size: tuple[float, float], **options: Any
) -> tuple[Figure, Any]:
    """A figure and its (rows, columns) array of axes."""
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, **options)
    for axes in grid.flat:
        style_axes(axes)
    return figure, grid


def bars(axes: Axes, methods: Sequence[Mapping[str, Any]], fields: Mapping[str, str]) -> None:
    """A group of bars for each field, one a method, with intervals. `fields` gives the labels."""
    fields = {field: label for field, label in fields.items() if field in methods[0]}
    width = 0.8 / len(methods)
    for index, row in enumerate(methods):
        values, low, high = (
            np.array([row[f + end] for f in fields], float) for end in ("", "_low", "_high")
        )
        axes.bar(
            np.arange(len(fields)) + (index + 0.5) * width - 0.4,
            values,
            width,
            yerr=np.abs([values - low, high - values]),
            error_kw={"lw": 0.7},
            color=COLOURS[index % len(COLOURS)],
            label=row["method"],
        )
    axes.set_xticks(range(len(fields)), list(fields.values()), fontsize=9)
    axes.set_ylim(0, 1.02)
    axes.grid(False, axis="x")


def for_each_value(results: dict[str, Any], labels: dict[str, str]) -> dict[str, str]:
    """Each field once for each concept value, whose name goes into its label."""
    values = results["settings"]["values"]
    return {f"{field}_{v}": label.format(v) for field, label in labels.items() for v in values}


def legend_below(figure: Figure, *sources: Axes) -> None:
    """One legend for the whole figure, without repeats."""
    entries: dict[str, Any] = {}
    for axes in sources:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    figure.legend(
        [*entries.values()], [*entries], loc="outside lower center", ncols=5, frameon=False
    )
