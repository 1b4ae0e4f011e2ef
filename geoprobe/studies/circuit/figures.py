"""A circuit's figures."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle

from geoprobe.results.rendering import plotting
from geoprobe.results.rendering.columns import get_column, truncate_text
from geoprobe.results.rendering.plotting import COLORS, EFFECT_COLORMAP, FONT_SIZE
from geoprobe.studies.circuit.result import TARGET_SHARE, Circuit, ComponentRow, SubspaceSite

_MAX_DIAGRAM_ROWS = 6  # on each side
# A colour bar's `extend`, by whether effects exceed its lower and its upper limit.
_EXTEND = {
    (False, False): "neither",
    (True, False): "min",
    (False, True): "max",
    (True, True): "both",
}
_GREY = COLORS[-1]


def _draw_heat_map(circuit: Circuit) -> Figure:
    """Draws each measured effect as a coloured cell, and each estimate as a ring of that area."""
    labels, rows, scale = circuit.build_heat_map()
    effects = np.array([[cell and cell["log_odds"] for cell in row] for row in rows], float)
    estimates = np.array([[cell and cell["estimate"] for cell in row] for row in rows], float)
    height, width = effects.shape
    cell_inches = min(0.19, 2.3 / width)
    title = "Heads and MLPs: log odds, nats"
    figure, axes = plotting.create_figure(title, 1.0 + max(cell_inches, 0.1) * height)
    mesh = axes.pcolormesh(effects, vmin=-scale, vmax=scale, cmap=EFFECT_COLORMAP, linewidth=0)
    for y, x in np.argwhere(np.isfinite(effects)).tolist():
        axes.add_patch(Rectangle((x, y), 1, 1, fill=False, color=_GREY, linewidth=0.4))
    ys, xs = np.nonzero(np.isnan(effects) & np.isfinite(estimates))
    areas = (64 * cell_inches) ** 2 * np.minimum(np.abs(estimates[ys, xs]) / scale, 1)
    colours = [COLORS[int(estimate < 0)] for estimate in estimates[ys, xs]]
    axes.scatter(xs + 0.5, ys + 0.5, areas, facecolors="none", edgecolors=colours, linewidths=0.5)
    extend = _EXTEND[bool((effects < -scale).any()), bool((effects > scale).any())]
    figure.colorbar(mesh, aspect=30, extend=extend).ax.tick_params(labelsize=FONT_SIZE)
    x_ticks = [*range(0, width - 1 - width // 6, 1 + width // 8), width - 1]
    axes.set_xticks(np.array(x_ticks) + 0.5, [labels[tick] for tick in x_ticks])
    y_ticks = range(0, height, 1 + height // 20)
    axes.set_yticks(np.array(y_ticks) + 0.5, list(map(str, y_ticks)))
    axes.set(xlabel="head", ylabel="layer", xlim=(0, width), ylim=(height, 0))
    axes.tick_params(length=0)
    axes.grid(False)
    square = Line2D([], [], marker="s", color=COLORS[0], lw=0)
    ring = Line2D([], [], marker="o", mfc="none", color=COLORS[0], lw=0)
    plotting.add_legend(figure, [square, ring], ["measured", "only estimated"])
    return figure


def draw_curves(title: str, curves: Mapping[str, Sequence[Mapping[str, Any]]]) -> Figure:
    """Plots the share of the full effect against the size of a set."""
    axis_labels = "components in the set", "% of the full effect"
    figure, axes = plotting.draw_fraction_curves(title, curves, "size", *axis_labels)
    axes.axhline(100 * TARGET_SHARE, color=_GREY, linewidth=0.6, linestyle=":")
    return figure


def _draw_estimates(rows: Sequence[ComponentRow]) -> Figure:
    figure, axes = plotting.create_figure("Estimates against measurements, nats")
    estimates = np.array([row["estimate"] for row in rows])
    effects, lows, highs = plotting.get_plot_values(rows, get_column("log_odds"))
    axes.axline((0, 0), slope=1, color=_GREY, linewidth=0.6)
    axes.vlines(estimates, lows, highs, color=COLORS[0], linewidth=0.8)
    axes.plot(estimates, effects, "o", color=COLORS[0], markersize=2.5)
    axes.set(xlabel="estimated on the training pairs", ylabel="measured on the test pairs")
    return figure


def _draw_flow(circuit: Circuit, site: SubspaceSite) -> Figure:
    """Draws the subspace's writers (left) and readers (right), each in the model's order."""
    figure, axes = plotting.create_figure("Writers → subspace → readers", 2.2)
    style: Any = {"va": "center", "fontsize": FONT_SIZE - 1, "parse_math": False}
    steps = np.linspace(0, 1, 30)
    for field in ("writes", "reads"):
        sign, alignment = (-1, "right") if field == "writes" else (1, "left")
        rows = sorted(circuit.list_largest(field)[:_MAX_DIAGRAM_ROWS], key=circuit.components.index)
        for index, row in enumerate(rows):
            share, y = row[field] or 0, (len(rows) - 1) / 2 - index
            path = sign * (0.1 + 0.38 * steps), y * (0.5 - np.cos(np.pi * steps) / 2)
            colour, width = COLORS[int(share < 0)], 0.3 + 10 * min(abs(share), 1)
            axes.plot(*path, color=colour, linewidth=width, alpha=0.7, solid_capstyle="butt")
            axes.text(sign * 0.5, y, f"{row['component']}: {share:z.0%}", ha=alignment, **style)
    region = truncate_text(circuit.regions[site["region"]], 10)
    label = f"layer {site['layer']}\n{region}\nrank {site['rank']}"
    box = {"boxstyle": "round", "fc": "white", "ec": _GREY}
    axes.text(0, 0, label, ha="center", bbox=box, **style)
    axes.set(xlim=(-1.15, 1.15), ylim=(-_MAX_DIAGRAM_ROWS / 2, _MAX_DIAGRAM_ROWS / 2))
    axes.set_axis_off()
    return figure


def draw_circuit(circuit: Circuit) -> dict[str, Figure]:
    """Returns all figures for which `circuit` has data, by name."""
    figures = {"map": _draw_heat_map(circuit)}
    if circuit.site:
        figures["flow"] = _draw_flow(circuit, circuit.site)
    if curves := circuit.get_curves():
        figures["curve"] = draw_curves("Sets patched alone", curves)
    if curves := circuit.get_curves(kept=True):
        figures["kept-curve"] = draw_curves("Sets kept alone, the rest corrupted", curves)
    if rows := circuit.list_largest():
        figures["estimates"] = _draw_estimates(rows)
    return figures
