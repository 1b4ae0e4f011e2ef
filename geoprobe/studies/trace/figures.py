"""A trace's figures."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from geoprobe.results.rendering.columns import truncate_text
from geoprobe.results.rendering.plotting import (
    COLORS,
    EFFECT_COLORMAP,
    FONT_SIZE,
    create_figure,
    draw_by_depth,
    draw_dot_plot,
    draw_fraction_curves,
)
from geoprobe.studies.trace.heatmaps import Heatmap, build_effect_maps, build_information_maps
from geoprobe.studies.trace.result import Trace

_MAX_ANNOTATED_REGIONS = 9
_CELL_TEXT: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": FONT_SIZE - 1}
_ROTATED_LABELS: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}


def _draw_map(heatmap: Heatmap) -> Figure:
    """Draws a map in which overshooting cells have a frame and a star."""
    cells = list(heatmap.rows.values())
    values = np.array([[cell[heatmap.field] for cell in row] for row in cells])
    figure, axes = create_figure(heatmap.caption, 0.95 + 0.16 * len(values))
    mesh = axes.pcolormesh(
        values, cmap=EFFECT_COLORMAP, vmin=-heatmap.scale, vmax=heatmap.scale, lw=0
    )
    is_annotated = len(heatmap.words) <= _MAX_ANNOTATED_REGIONS
    for (row, column), value in np.ndenumerate(values):
        text = heatmap.format_value(value) if is_annotated else ""
        if cells[row][column]["overshoots"]:
            axes.add_patch(Rectangle((column, row), 1, 1, fill=False, color=COLORS[1]))
            text += "*"
        colour = "white" if heatmap.is_dark(value) else "black"
        axes.text(column + 0.5, row + 0.55, text, color=colour, in_layout=False, **_CELL_TEXT)
    if not is_annotated:
        figure.colorbar(mesh, aspect=30).ax.tick_params(labelsize=FONT_SIZE)
    words = [truncate_text(word, 14) for word in heatmap.words]
    label_style = _ROTATED_LABELS if max(map(len, words)) * len(words) > 44 else {}
    axes.set_xticks(np.arange(len(words)) + 0.5, words, parse_math=False, **label_style)
    axes.set_yticks(np.arange(len(values)) + 0.5, list(map(str, heatmap.rows)))
    axes.set(ylabel="layer", ylim=(len(values), 0))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.grid(False)
    return figure


def draw_figures(trace: Trace) -> dict[str, Figure]:
    """Returns the maps, and the methods and the ranks at each of the best sites, by name."""
    figures = {f"map-{each.method}": _draw_map(each) for each in build_effect_maps(trace)}
    figures |= {f"map-{each.field}": _draw_map(each) for each in build_information_maps(trace)}
    for site in trace.sites.best:
        figure = draw_dot_plot(
            trace.label_cells(site), f"{trace.format_site_title(site)}: nats", ["log_odds"]
        )
        figures[f"methods-layer{site[0]}-region{site[1]}"] = figure
    for site, curves in trace.group_rank_curves().items():
        title = f"{trace.format_site_title(site)}: pattern by rank"
        figure, _ = draw_fraction_curves(title, curves, "rank", "rank", "% of the whole state")
        figures[f"ranks-layer{site[0]}-region{site[1]}"] = figure
    return figures


def draw_depth_curves(curves: dict[str, list[dict[str, Any]]], method: str) -> Figure:
    """Draws each compared trace's log odds against depth, beside the whole state's."""
    title = f"{method}: log odds at the best site"
    return draw_by_depth(curves, title, "log_odds", ("whole", "the whole state", 1.0))
