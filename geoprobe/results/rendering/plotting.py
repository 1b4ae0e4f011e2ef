"""What all figures share. They use no pyplot, so they leave a notebook's state alone."""

import base64
import io
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from geoprobe.core.display import visible
from geoprobe.results.rendering.columns import (
    Column,
    get_column,
    get_value_and_interval,
    truncate_text,
)

Row = Mapping[str, Any]

COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
"""Okabe and Ito's palette, whose colours colour-blind readers can tell apart."""

EFFECT_COLORMAP = LinearSegmentedColormap.from_list("effect", [COLORS[1], "white", COLORS[0]])
"""The colour map of an effect: orange if it is negative, and blue if it is positive."""

FIGURE_WIDTH, FONT_SIZE = 3.3, 8
"""A figure's width in inches, which is one column of a two-column paper, and its font size."""

_METADATA_BY_FORMAT: dict[str, dict[str, Any]] = {
    "svg": {"Date": None},
    "pdf": {"CreationDate": None},
}
# Publishers refuse Type 3 fonts. With a fixed salt, the same figure gives the same file.
_SAVE_PARAMS: Any = {"pdf.fonttype": 42, "svg.hashsalt": "geoprobe"}
_NO_LAYOUT_PARAMS: Any = {"figure.autolayout": False, "figure.constrained_layout.use": False}


class NotebookFigure(Figure):
    """A figure that a notebook shows without pyplot."""

    def _repr_svg_(self) -> str:
        return encode_figure(self, "svg").decode()


def style_axes(axes: Axes, title: str = "", points: float = 11) -> Axes:
    """Applies the shared style to `axes`. `title` may hold users' words, so `$` is literal."""
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e6e6", linewidth=0.6)
    axes.set_axisbelow(True)
    axes.set_title(visible(title), loc="left", fontsize=points, parse_math=False)
    return axes


def create_figure(title: str, height: float = 2.3) -> tuple[Figure, Axes]:
    """Makes a figure with one pair of axes, as wide as a paper's column."""
    figure = NotebookFigure(figsize=(FIGURE_WIDTH, height), layout="constrained")
    figure.suptitle(textwrap.fill(visible(title), 46), fontsize=FONT_SIZE + 1, parse_math=False)
    axes = style_axes(figure.subplots())
    axes.tick_params(labelsize=FONT_SIZE)
    axes.locator_params(nbins=6)  # or the layout could change the ticks that it has made room for
    for axis in (axes.xaxis, axes.yaxis):
        axis.label.set_fontsize(FONT_SIZE)
    return figure, axes


def add_legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Puts a legend below the axes, in as many columns as fit, and makes the figure taller."""
    labels = [truncate_text(label, 44) for label in labels]
    column_count = max(1, 56 // (max(map(len, labels), default=1) + 5))
    figure.set_figheight(figure.get_figheight() + 0.17 * -(-len(labels) // column_count))
    options = {"frameon": False, "fontsize": FONT_SIZE, "columnspacing": 1, "handletextpad": 0.4}
    box = figure.legend(handles, labels, loc="outside lower center", ncols=column_count, **options)
    for text in box.get_texts():
        text.set_parse_math(False)


def draw_dot_plot(rows: Mapping[str, Row], title: str, fields: Sequence[str | Column]) -> Figure:
    """Draws a dot plot with a line for each row, and a dot and an interval for each field."""
    figure, axes = create_figure(title, 0.7 + 0.23 * len(rows))
    handles, labels = [], []
    for index, field_column in enumerate(map(get_column, fields)):
        field, label = field_column.field, field_column.label
        row_indices = [row_index for row_index, row in enumerate(rows.values()) if field in row]
        if not row_indices:
            continue
        values, low, high = get_plot_values(
            [row for row in rows.values() if field in row], field_column
        )
        heights = np.array(row_indices) + 0.6 * ((index + 0.5) / len(fields) - 0.5)
        color = COLORS[index % len(COLORS)]
        axes.hlines(heights, low, high, color=color, linewidth=1)
        handles += axes.plot(values, heights, "osD^"[index % 4], color=color, markersize=3.2)
        labels.append(label)
    axes.set_yticks(range(len(rows)), list(map(truncate_text, rows)), parse_math=False)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    add_legend(figure, handles, labels)
    return figure


def _plot_curve(axes: Axes, index: int, x: Any, y: Any, style: str = "") -> list[Line2D]:
    """Plots a line in the color of curve `index`, and by default with that curve's marker."""
    color = COLORS[index % len(COLORS)]
    style = style or "osD^v"[index % 5] + "-"
    return axes.plot(x, y, style, color=color, linewidth=1, markersize=3)


def draw_fraction_curves(
    title: str, curves: Mapping[str, Sequence[Row]], count: str, across: str, up: str
) -> tuple[Figure, Axes]:
    """Plots each curve's `share` and interval against the field `count`, on a log scale.

    `across` and `up` are the labels of the x and the y axis.
    """
    figure, axes = create_figure(title, 2)
    handles: list[Any] = []
    for index, points in enumerate(curves.values()):
        counts = [point[count] for point in points]
        values, low, high = get_plot_values(points, Column("share", "", "", "share"))
        handles += _plot_curve(axes, index, counts, values)
        axes.fill_between(counts, low, high, color=handles[-1].get_color(), alpha=0.15, linewidth=0)
    if not any(curves.values()):
        axes.text(0.5, 0.5, "no curve was measured", ha="center", transform=axes.transAxes)
        axes.set_xlim(1, 2)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel=across, ylabel=up)
    axes.set_ylim(min(axes.get_ylim()[0], 0), max(axes.get_ylim()[1], 105))
    add_legend(figure, handles, list(curves))
    return figure, axes


def draw_by_depth(
    curves: Mapping[str, Sequence[Row]], title: str, field: str, beside: tuple[str, str, float]
) -> Figure:
    """Plots each curve's `field` against the relative depth in the model.

    Each curve also gets a dashed line. `beside` holds that line's field, its label, and a factor by
    which its values are multiplied.
    """
    figure, axes = create_figure(title)
    handles: list[Any] = []
    reference_field, label, factor = beside
    for index, curve in enumerate(curves.values()):
        points = sorted((point for point in curve if field in point), key=lambda p: p["depth"])
        depths = [point["depth"] for point in points]
        values, low, high = get_plot_values(points, get_column(field))
        axes.vlines(depths, low, high, color=COLORS[index % len(COLORS)], linewidth=0.8)
        handles += _plot_curve(axes, index, depths, values)
        _plot_curve(
            axes, index, depths, [factor * point[reference_field] for point in points], "_--"
        )
    axes.set(xlabel="relative depth", xlim=(0, 1.03))
    axes.set_ylim(bottom=min(axes.get_ylim()[0], 0))
    dashed = Line2D([], [], color=COLORS[-1], linestyle="--", linewidth=1)
    add_legend(figure, [*handles, dashed], [*curves, label])
    return figure


def get_plot_values(rows: Sequence[Row], field_column: Column) -> np.ndarray:
    """Returns a column's values, lower ends and upper ends, (3, rows). Fractions are in %."""
    table = (
        np.array([get_value_and_interval(row, field_column.field) for row in rows], float)
        .reshape(-1, 3)
        .T
    )
    return table * (100 if field_column.unit == "share" else 1)


def encode_figure(figure: Figure, file_format: str) -> bytes:
    """Returns `figure` as the bytes of an SVG or a PDF file."""
    buffer = io.BytesIO()
    with warnings.catch_warnings(), matplotlib.rc_context(_SAVE_PARAMS):
        warnings.filterwarnings("ignore", "Glyph")  # a script that the font lacks
        figure.savefig(buffer, format=file_format, metadata=_METADATA_BY_FORMAT[file_format])
    return buffer.getvalue()


def encode_figures(figures: Mapping[str, Figure]) -> dict[str, bytes]:
    """Returns each figure as SVG and as PDF, by the file's path in a saved result."""
    contents = {}
    for name, figure in figures.items():
        for file_format in _METADATA_BY_FORMAT:
            contents[f"figures/{name}.{file_format}"] = encode_figure(figure, file_format)
            # The layout is done. With any engine, even "none", `savefig` draws the figure twice.
            with matplotlib.rc_context(_NO_LAYOUT_PARAMS):
                figure.set_layout_engine(None)
    return contents


def create_data_urls(
    figures: Mapping[str, Figure], contents: Mapping[str, bytes]
) -> dict[str, tuple[str, str]]:
    """Returns each figure's title and its SVG as a `data:` URL, which can run no script."""
    encoded = {name: base64.b64encode(contents[f"figures/{name}.svg"]).decode() for name in figures}
    return {
        name: (figure.get_suptitle(), f"data:image/svg+xml;base64,{encoded[name]}")
        for name, figure in figures.items()
    }
