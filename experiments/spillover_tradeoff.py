"""Information held against spillover as the causal finder's weight varies, beside LEACE."""

import dataclasses
import functools
from typing import Any

from matplotlib.figure import Figure

from geoprobe.core.progress import progress
from geoprobe.scores.inner.estimates import SPILLOVER_CONTEXTS
from geoprobe.studies.probe.scoring import measures
from geoprobe.studies.probe.scoring.assessment import summarize_estimates
from support.drawing import COLOURS, legend_below, panels
from support.experiment import Experiment
from support.launch import experiment_from, launch

_WEIGHTS = (0.0, 0.5, 1.0, 2.0, 4.0, 8.0)


def sweep(experiment: Experiment) -> dict[str, Any]:
    """Each point is on the test split, and has its paired difference from LEACE."""
    test = experiment.splits.test
    spilled = test.subsample(SPILLOVER_CONTEXTS, experiment.options.seed)

    @functools.cache
    def estimates(method: str, weight: float) -> dict[str, Any]:
        subspace = (
            dataclasses.replace(experiment.trainer, spillover_weight=weight).fit(method).subspace
        )
        return {
            "held": measures.estimate_information(subspace, test, experiment.head)[
                "subspace_info_share"
            ],
            "spillover": measures.measure_spillover(subspace, spilled, experiment.head),
        }

    def measure(method: str, weight: float) -> dict[str, Any]:
        ours, leace = estimates(method, weight), estimates("leace", 0.0)
        summary = summarize_estimates(ours)
        differences = summarize_estimates({field: ours[field] - leace[field] for field in ours})
        intervals = {"intervals": summary["intervals"], "less_leace": differences["intervals"]}
        return {"method": method, "weight": weight, **summary["scores"], **intervals}

    grid = [("leace", 0.0), ("unembedding", 0.0)]
    grid += [(method, weight) for method in ("causal", "causal-oblique") for weight in _WEIGHTS]
    return {
        "settings": experiment.describe(),
        "points": [
            experiment.point(["tradeoff", *cell], functools.partial(measure, *cell))
            for cell in progress(grid, "Sweeping weights")
        ],
    }


def draw(results: dict[str, Any]) -> Figure:
    """Better is up and to the left. The numbers are the weights."""
    figure, ((axes,),) = panels(1, 1, (6.5, 4.2))
    methods = dict.fromkeys(point["method"] for point in results["points"])
    for method, colour in zip(methods, COLOURS, strict=False):
        points = [point for point in results["points"] if point["method"] == method]
        places = [(point["spillover"], 100 * point["held"]) for point in points]
        axes.plot(*zip(*places, strict=True), "o-", color=colour, label=method)
        for point, place in zip(points, places, strict=True):
            axes.hlines(place[1], *point["intervals"]["spillover"], color=colour, lw=0.7)
            if len(points) > 1:
                axes.annotate(f"{point['weight']:g}", place, (-10, 6), textcoords="offset points")
    axes.set(xlabel="spillover, bits", ylabel="information held, % of total")
    axes.set_title(f"{results['settings']['model']}, by spillover weight", loc="left", fontsize=11)
    legend_below(figure, axes)
    return figure


if __name__ == "__main__":
    launch(
        "spillover_tradeoff",
        __doc__,
        lambda options: sweep(experiment_from(options)),
        draw,
    )
