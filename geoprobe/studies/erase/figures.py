"""An erasure's figures: the trade-off, the words, the matrices, the probe and fine-tuning."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from geoprobe.results.rendering.columns import truncate_text
from geoprobe.results.rendering.plotting import COLORS, FONT_SIZE, add_legend, create_figure
from geoprobe.studies.erase.result import (
    KIND_NAMES,
    MIN_KEPT,
    PROBE_SITES,
    RESTORED_FRACTION,
    Erasure,
)
from geoprobe.studies.erase.rows import RelearningPoint

_GREY = COLORS[-1]
_MAX_WORD_COUNT = 40
_MIN_BITS = 1e-5  # where the logarithmic axis puts an edit that costs nothing


def draw_trade_off(
    title: str, curves: Mapping[str, Sequence[Mapping[str, Any]]]
) -> tuple[Figure, Axes]:
    """Plots the task's effect that an edit leaves against its side effect, for each edit tried.

    A hollow point is an edit that loses too much of a task that should be kept.
    """
    figure, axes = create_figure(title)
    handles: list[Any] = []
    labels = list(curves)
    has_hollow = False
    for index, points in enumerate(curves.values()):
        colour = COLORS[index % len(COLORS)]
        marker = "osD^v"[index % 5]
        style: Any = {"color": colour, "marker": marker, "markersize": 3.5, "linestyle": ""}
        for point in points:
            is_hollow = point.get("kept", 1) < MIN_KEPT
            has_hollow |= is_hollow
            position = max(point["side_effect"], _MIN_BITS), 100 * point["left"]
            axes.plot(*position, **style, markerfacecolor="none" if is_hollow else colour)
            if point["best"]:
                axes.plot(
                    *position, "o", color=colour, markersize=8, markerfacecolor="none", mew=0.6
                )
        handles.append(Line2D([], [], **style))
    ring: Any = {"color": _GREY, "marker": "o", "markerfacecolor": "none", "linestyle": ""}
    handles.append(Line2D([], [], markersize=8, markeredgewidth=0.6, **ring))
    labels.append("its best edit")
    if has_hollow:
        handles.append(Line2D([], [], markersize=3.5, **ring))
        labels.append(f"keeps under {MIN_KEPT:.0%}")
    axes.set(xscale="log", xlabel="side effect, bits a token", ylabel="left, %")
    axes.set_ylim(0, max(axes.get_ylim()[1], 105))
    add_legend(figure, handles, labels)
    return figure, axes


def _draw_words(erasure: Erasure, is_test: bool) -> Figure:
    """Plots the log odds before and after the edit, for the test (`is_test`) or training words."""
    words = sorted((w for w in erasure.words if w["new"] == is_test), key=lambda w: w["before"])
    title = f"{'Test' if is_test else 'Training'} words, before and after"
    if len(words) > _MAX_WORD_COUNT:
        title += f" ({_MAX_WORD_COUNT} of {len(words):,})"
        words = [words[row] for row in np.linspace(0, len(words) - 1, _MAX_WORD_COUNT, dtype=int)]
    figure, axes = create_figure(title, 0.9 + 0.125 * len(words))
    values = erasure.settings["task"]["values"]
    coloured = values if len(values) < len(COLORS) else []
    for height, word in enumerate(words):
        colour = COLORS[coloured.index(word["value"])] if word["value"] in coloured else _GREY
        ends = [word["before"], word["after"]]
        axes.plot(ends, [height] * 2, color=colour, linewidth=0.6)
        axes.plot(ends[0], height, "o", color=colour, markersize=3.5, markerfacecolor="white")
        axes.plot(ends[1], height, "o", color=colour, markersize=3.5)
    names = [truncate_text(word["word"] or "(no word)", 16) for word in words]
    axes.set_yticks(range(len(words)), names, parse_math=False, fontsize=FONT_SIZE - 1)
    axes.set_ylim(-0.7, len(words) - 0.3)
    towards = f"the “{truncate_text(values[1], 16)}”" if len(values) == 2 else "the word's own"
    centred = ",\nless the mean of the word's frames" if len(values) == 2 else ""
    axes.set_xlabel(f"log odds of {towards} answer{centred}", parse_math=False)
    dot: Any = {"marker": "o", "markersize": 3.5, "linestyle": "", "color": _GREY}
    handles: list[Any] = [Line2D([], [], markerfacecolor="white", **dot), Line2D([], [], **dot)]
    handles += [Patch(color=colour) for colour in COLORS[: len(coloured)]]
    add_legend(figure, handles, ["before", "after", *coloured])
    return figure


def _draw_matrices(erasure: Erasure) -> Figure:
    figure, axes = create_figure("The matrices: filled bars are edited", 1.9)
    handles = []
    for index, kind in enumerate(KIND_NAMES):
        rows = [matrix for matrix in erasure.matrices if matrix["kind"] == kind]
        colour = COLORS[index]
        positions = [row["layer"] + 0.4 * index - 0.2 for row in rows]
        fills = [colour if row["edited"] else "white" for row in rows]
        heights = [row["effect"] for row in rows]
        axes.bar(positions, heights, 0.36, color=fills, edgecolor=colour, linewidth=0.6)
        handles.append(Patch(color=colour))
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    axes.set(xlabel="layer", ylabel="predicted effect, nats")
    add_legend(figure, handles, list(KIND_NAMES.values()))
    return figure


def _draw_probe(erasure: Erasure) -> Figure:
    """Plots the probe's accuracy by layer at each site, before and after the chosen edit."""
    probe: Mapping[str, Any] = erasure.probe
    figure, axes = create_figure(f"A linear probe on {probe['word_count']:,} new cue words", 2)
    styles: dict[str, Any] = {
        "before": {"linestyle": "--", "markersize": 5, "markerfacecolor": "white"},
        "after": {"linestyle": "-", "markersize": 3},
    }
    handles: list[Any] = []
    labels = []
    for (site, site_name), colour, marker in zip(PROBE_SITES.items(), COLORS, "os", strict=False):
        for when, style in styles.items():
            layers = [row["layer"] for row in probe[when]]
            percentages = [100 * row[site] for row in probe[when]]
            handles += axes.plot(layers, percentages, color=colour, marker=marker, lw=1, **style)
            labels.append(f"at {site_name}, {when}")
    handles.append(axes.axhline(50, color=_GREY, linewidth=0.6, linestyle=":"))
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    axes.set(xlabel="layer", ylabel="accuracy, %", ylim=(min(axes.get_ylim()[0], 45), 104))
    add_legend(figure, handles, [*labels, "chance"])
    return figure


def _draw_relearning(curve: Sequence[RelearningPoint]) -> Figure:
    figure, axes = create_figure("Fine-tuning on the training pairs", 1.9)
    steps, percentages = [p["step"] for p in curve], [100 * p["signed"] for p in curve]
    axes.plot(steps, percentages, color=COLORS[0], marker="o", markersize=3, linewidth=1)
    axes.axhline(100 * RESTORED_FRACTION, color=_GREY, linewidth=0.6, linestyle=":")
    axes.xaxis.set_major_locator(MaxNLocator(8, integer=True))
    axes.set(xlabel="step", ylabel="test pairs' signed gap, %")
    axes.set_ylim(min(axes.get_ylim()[0], 0), max(axes.get_ylim()[1], 105))
    return figure


def draw_figures(erasure: Erasure) -> dict[str, Figure]:
    """Returns all figures by name."""
    curves = {method: erasure.get_trials(method) for method in erasure.settings["methods"]}
    figure, axes = draw_trade_off("Every edit that was tried, on validation", curves)
    budget = erasure.settings["budget"]
    axes.axvline(budget, color=_GREY, linewidth=0.6, linestyle=":")
    axes.text(
        budget,
        1,
        "budget",
        fontsize=FONT_SIZE - 1,
        ha="center",
        transform=axes.get_xaxis_transform(),
    )
    figures = {
        "trade-off": figure,
        "matrices": _draw_matrices(erasure),
        "words-test": _draw_words(erasure, True),
        "words-training": _draw_words(erasure, False),
    }
    if erasure.probe["after"]:
        figures["probe"] = _draw_probe(erasure)
    if erasure.relearning and erasure.relearning["steps"] != 0:
        figures["relearning"] = _draw_relearning(erasure.relearning["curve"])
    return figures
