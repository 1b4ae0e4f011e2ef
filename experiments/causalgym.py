"""CausalGym (Arora et al. 2024) by its own protocol: overall log odds and selectivity.

A method's overall figure takes the best region in each layer, and the mean over layers. Selectivity
does the same with each site's log odds less those of a control task, whose answers are " dog" and
" give". DAS is slow, so it runs on --das-tasks only and has no control.

Example:
  python experiments/causalgym.py --data causalgym/data/datasets --das-tasks agr_gender,cleft
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from absl import flags
from matplotlib.figure import Figure

from geoprobe.cli.shell import Flags
from geoprobe.core.errors import without_notices
from geoprobe.core.progress import progress
from geoprobe.data.tasks.splitting import split
from geoprobe.data.tasks.task import Task, pair_of
from geoprobe.finders.table import check_methods
from geoprobe.models.model import Model
from geoprobe.scores.interchange import overshoots
from geoprobe.scores.intervals import Estimate
from geoprobe.studies.common.command import open_model
from geoprobe.studies.trace.grid import Grid, build_grid
from geoprobe.studies.trace.options import METHODS, TraceOptions
from geoprobe.studies.trace.sites import WHOLE
from geoprobe.studies.trace.swaps import SwapRequest
from support import gym
from support.drawing import COLOURS, legend_below, panels
from support.experiment import point
from support.launch import launch

_METHODS = ["mean-difference", "probe", "pattern", "linear-das"]
_CONTROL = (" dog", " give")


def _grids(model: Model, train: Task, test: Task, seed: int) -> tuple[Grid, Grid]:
    """The task and its control, in which each value has an arbitrary answer."""
    answers = dict(zip(train.values, _CONTROL, strict=True))

    def with_control(task: Task) -> Task:
        pairs = [
            pair_of(
                *(sentence._replace(answer=answers[sentence.value]) for sentence in pair.sentences)
            )
            for pair in task.pairs
        ]
        words = {answer: value for value, answer in answers.items()}
        return dataclasses.replace(task, pairs=tuple(pairs), words=words)

    options = TraceOptions(task=train, information=False, seed=seed, cache=False)
    with without_notices():
        control = build_grid(model, with_control(train), with_control(test), options)
        return build_grid(model, train, test, options), control


def measure(model: Model, train: Task, test: Task, methods: Sequence[str], seed: int) -> dict:
    """For each method, tables (layers, regions) of log odds, the control's, and overshooting."""
    real, control = _grids(model, train, test, seed)
    found: dict[str, Any] = {m: {"log_odds": [], "control": [], "overshoots": []} for m in methods}

    def log_odds(grid: Grid, layer: int, method: str) -> list[Estimate]:
        if method != WHOLE:
            grid.fitter.fit_memoised(layer, grid.regions, method)
        subspaces = None if method == WHOLE else grid.fitter.create_lookup(method)
        effects = grid.test.measure_effects(
            layer, [SwapRequest(r, subspaces) for r in grid.regions]
        )
        return list(map(grid.test.average, effects, grid.regions))

    for layer in range(model.layers):
        for method, tables in found.items():
            estimates = log_odds(real, layer, method)
            if method == WHOLE:
                whole = estimates
            tables["log_odds"].append([estimate.value for estimate in estimates])
            tables["overshoots"].append(list(map(overshoots, estimates, whole)))
            if method != "das":
                tables["control"].append([e.value for e in log_odds(control, layer, method)])
    return {"accuracy": float(np.mean(real.test.baseline_margins < 0)), "methods": found}


def summarise(tasks: Sequence[dict[str, Any]], method: str) -> dict[str, float]:
    """A method's figures, as means over the tasks; the share of overshoots is of all sites."""
    by_task = [task["methods"][method] for task in tasks]
    summary = {
        "overall": np.mean([np.max(tables["log_odds"], 1).mean() for tables in by_task]),
        "overshooting": np.mean(
            np.concatenate([np.ravel(tables["overshoots"]) for tables in by_task])
        ),
    }
    if by_task[0]["control"]:
        gaps = [np.subtract(tables["log_odds"], tables["control"]) for tables in by_task]
        summary["selectivity"] = np.mean([gap.max(1).mean() for gap in gaps])
    return {field: float(number) for field, number in summary.items()}


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_list("methods", _METHODS, "Besides the whole state.", flag_values=values)
    flags.DEFINE_list("das-tasks", [], "The tasks on which DAS runs too.", flag_values=values)


def run(options: Flags) -> dict[str, Any]:
    methods = list(dict.fromkeys([WHOLE, *check_methods(options.methods, METHODS)]))
    names, model, tasks = gym.task_names(options), open_model(options, options.model), {}
    for name in progress(names, "Tasks"):
        train, test = split(*gym.read_task(options, name), 10**6, options.seed)
        task_methods = methods + ["das"] * (name in options.das_tasks)
        key = [model.identity(), repr((train.pairs, test.pairs)), task_methods, options.seed]
        tasks[name] = point(
            key, functools.partial(measure, model, train, test, task_methods, options.seed)
        )
        tasks[name]["summary"] = {
            method: summarise([tasks[name]], method) for method in task_methods
        }
        print(
            name,
            *(f"{m} {row['overall']:.2f}" for m, row in tasks[name]["summary"].items()),
            flush=True,
        )
    with_das = [task for task in tasks.values() if "das" in task["methods"]]
    return {
        "settings": {"model": model.identity(), "split": options.split, "seed": options.seed},
        "all tasks": {method: summarise(list(tasks.values()), method) for method in methods},
        "das tasks": {
            method: summarise(with_das, method) for method in [*methods, "das"] if with_das
        },
        "tasks": tasks,
    }


def draw(results: dict[str, Any]) -> Figure:
    """Each task's overall log odds, with the whole state's as a bar."""
    tasks = results["tasks"]
    figure, ((axes,),) = panels(1, 1, (8, 1.6 + 0.24 * len(tasks)))
    methods = dict.fromkeys(method for task in tasks.values() for method in task["summary"])
    for index, method in enumerate(methods):
        overall = {
            n: t["summary"][method]["overall"] for n, t in tasks.items() if method in t["summary"]
        }
        if method == WHOLE:
            axes.barh(list(overall), list(overall.values()), color="#dddddd", label="whole state")
        else:
            look = {"color": COLOURS[(index - 1) % len(COLOURS)], "markersize": 5, "label": method}
            axes.plot(list(overall.values()), list(overall), "osD^v"[(index - 1) % 5], **look)
    axes.set(xlabel="overall log odds, nats", ylim=(len(tasks) - 0.4, -0.6))
    axes.tick_params("y", labelsize=8)
    axes.set_title(results["settings"]["model"]["name"], loc="left", fontsize=11)
    legend_below(figure, axes)
    return figure


if __name__ == "__main__":
    launch("causalgym", __doc__, run, draw, define, gym.define_gym_flags)
