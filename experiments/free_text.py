"""Steered free text: the share of concept words with the target value, and the cost in nats."""

import functools
from typing import Any

import numpy as np
from absl import flags
from matplotlib.figure import Figure

from geoprobe.cli.shell import Flags
from geoprobe.interventions.steering import MODES, count_concept_words, steer
from support.drawing import COLOURS, legend_below, panels
from support.experiment import Experiment
from support.launch import experiment_from, launch


def steer_each_way(experiment: Experiment, count: int, top_p: float) -> dict[str, Any]:
    """`count` new texts for each value and mode, and as many without intervention."""
    fitted = functools.cache(lambda: experiment.run_methods(["causal"]))

    def measure(value: str | None, mode: str) -> dict[str, Any]:
        options: dict[str, Any] = {"mode": mode, "top_p": top_p, "seed": experiment.options.seed}
        texts = steer(experiment.model, fitted(), value, [""] * count, **options)
        tallies = {
            v: count_concept_words(texts, experiment.concept, v)._asdict()
            for v in experiment.concept.values
        }
        first = [text.marked for text in texts[:8]]
        return {"value": value, "mode": value and mode, "tallies": tallies, "first_texts": first}

    grid = [
        (None, MODES[0]),
        *((value, mode) for mode in MODES for value in experiment.concept.values),
    ]
    return {
        "settings": experiment.describe() | {"count": count, "top_p": top_p},
        "points": [
            experiment.point(["free text", count, top_p, *cell], functools.partial(measure, *cell))
            for cell in grid
        ],
    }


def draw(results: dict[str, Any]) -> Figure:
    """Each condition's concept words by value, and its cost."""
    figure, ((shares, costs),) = panels(1, 2, (9, 3), sharey=True)
    points, values = results["points"], results["settings"]["values"]
    labels = [f"do({p['value']}), {p['mode']}" if p["value"] else "none" for p in points]
    start = np.zeros(len(points))
    for index, value in enumerate(values):
        tallies = [point["tallies"][value] for point in points]
        part = np.array([100 * row["hits"] / max(row["words"], 1) for row in tallies])
        shares.barh(labels, part, left=start, color=COLOURS[index % len(COLOURS)], label=value)
        start += part
    costs.barh(labels, [row["nats"] for row in tallies], color=COLOURS[-1])
    shares.set_xlabel("% of concept words")
    costs.set_xlabel("nats a token, unsteered model")
    shares.invert_yaxis()
    legend_below(figure, shares)
    return figure


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_integer("count", 200, "Texts for each value and mode.", 1, flag_values=values)
    flags.DEFINE_float("top-p", 1.0, "The nucleus; at 1 all-words is Eq. 23.", flag_values=values)


def run(options: Flags) -> dict[str, Any]:
    return steer_each_way(experiment_from(options), options.count, options.top_p)


if __name__ == "__main__":
    launch("free_text", __doc__, run, draw, define)
