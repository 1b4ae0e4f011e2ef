"""How often a trace's verdict is right: on made-up tasks, on real ones, and when it is repeated.

The sets `made-up` and `written` played no part in the verdict's rules. The set `bundled` did, as
did the published files that the flags add. Each task is repeated with other seeds.

Examples:
  python experiments/trace_verdicts.py
  python experiments/trace_verdicts.py --sets bundled --templates syntaxgym.json
"""

import collections
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from absl import flags
from matplotlib.figure import Figure

import geoprobe as gp
from geoprobe.cli import common_flags
from geoprobe.cli.shell import Flags
from geoprobe.core.errors import without_notices
from geoprobe.data.tables.jsonfiles import read_json
from geoprobe.data.tasks.loading import BUNDLED
from geoprobe.data.tasks.task import Task
from geoprobe.models.model import Model
from geoprobe.results.verdict import NOT_ENOUGH_DATA, NOT_SUPPORTED, SUPPORTED
from geoprobe.studies.common.command import open_model
from geoprobe.studies.common.option_types import parse_layers
from geoprobe.studies.trace import run as job
from support import cities, real_tasks
from support.drawing import COLOURS, legend_below, panels
from support.experiment import point
from support.launch import launch
from support.made_up_tasks import KINDS, made_up

_OUTCOMES = (SUPPORTED, NOT_SUPPORTED, NOT_ENOUGH_DATA)
_SETS = ("made-up", "written", "bundled")
_FIRST_MADE_UP = 100  # those with lower numbers were in view when the rules were chosen


class Case(NamedTuple):
    """A task, which is loaded when its turn comes."""

    kind: str
    name: str
    load: Callable[[], Task]


def define(values: flags.FlagValues) -> None:
    to: dict[str, Any] = {"flag_values": values}
    common_flags.define_model_flags(values, "openai-community/gpt2", "A hub name or a folder.")
    flags.DEFINE_list("sets", "made-up,written", f"Some of {', '.join(_SETS)}.", **to)
    flags.DEFINE_string("templates", None, "A file of real tasks, such as CausalGym's.", **to)
    flags.DEFINE_string("ioi", None, "A file of pairs, such as that of Hanna et al. 2024.", **to)
    flags.DEFINE_string("ravel", None, "RAVEL's file of the cities' attributes.", **to)
    flags.DEFINE_list("layers", None, "By default one, a third of the way up.", **to)
    flags.DEFINE_integer("each", 4, "Made-up tasks of each kind.", 1, **to)
    flags.DEFINE_integer("pairs", 60, "Of each task, in both directions.", 10, **to)
    flags.DEFINE_integer("seeds", 5, "With 1, no task is repeated.", 1, **to)
    flags.DEFINE_list("cost", [], "Bundled tasks to trace at all layers, for the time.", **to)


def _cases(name: str, options: Flags) -> Iterator[Case]:
    load = functools.partial(gp.load_task, pairs=options.pairs)
    if name == "made-up":
        numbers = range(_FIRST_MADE_UP, _FIRST_MADE_UP + options.each)
        for kind, number in itertools.product(KINDS, numbers):
            make = functools.partial(made_up, kind, number, options.pairs)
            yield Case(kind, f"{kind} {number}", make)
    elif name == "written":
        for task in real_tasks.NAMES:
            yield Case(name, task, functools.partial(real_tasks.real, task, options.pairs))
    elif name == "bundled":
        yield from (Case(name, task, functools.partial(load, task)) for task in BUNDLED)


def _published(model: Model, options: Flags) -> Iterator[Case]:
    """The tasks in the files that the flags name."""
    load = functools.partial(gp.load_task, pairs=options.pairs)
    if options.templates:
        for name in read_json(Path(options.templates))[0]:
            yield Case("templates", name, functools.partial(load, options.templates, name))
    if options.ioi:
        names = gp.load_task(options.ioi)
        first_pairs = dataclasses.replace(names, pairs=names.pairs[: 2 * options.pairs])
        yield Case("knowledge", "IOI", lambda: first_pairs)
    if options.ravel:
        known = functools.partial(cities.tasks, model, Path(options.ravel), 4 * options.pairs)
        yield Case("knowledge", "cities", lambda: known()[0])


def _trace(model: Model, task: Task, **options: Any) -> Any:
    return gp.trace(model, task, information=False, compare=[], cache=False, **options)


def _judged(model: Model, case: Case, layers: list[int], seeds: int) -> dict[str, Any]:
    task = case.load()
    verdicts = [
        _trace(model, task, layers=layers, seed=seed).verdict.encode() for seed in range(seeds)
    ]
    outcomes = [verdict["outcome"] for verdict in verdicts]
    row = {"kind": case.kind, "name": case.name, "rows": len(task.pairs), "verdicts": verdicts}
    return row | {"outcome": outcomes[0], "changes": len(set(outcomes)) > 1}


def _cost(model: Model, task: Task) -> dict[str, float]:
    """The seconds of the verdict and of the rest, in a second trace, so that all is compiled."""
    judge, seconds = job.judge_trace, []

    def timed(work: Callable[..., Any], *arguments: Any) -> Any:
        start = time.perf_counter()
        found = work(*arguments)
        seconds.append(time.perf_counter() - start)
        return found

    with mock.patch.object(job, "judge_trace", functools.partial(timed, judge)):
        for _ in range(2):
            timed(_trace, model, task)
    return {"verdict": seconds[-2], "rest": seconds[-1] - seconds[-2]}


def _tally(rows: list[dict[str, Any]]) -> dict[str, dict[str, int]]:
    table: dict[str, collections.Counter] = collections.defaultdict(collections.Counter)
    for row in rows:
        table[row["kind"]].update(["tasks", row["outcome"]])
        if len(row["verdicts"]) > 1:
            table[row["kind"]]["stable"] += not row["changes"]
    return {kind: dict(counts) for kind, counts in table.items()}


def run(options: Flags) -> dict[str, Any]:
    if unknown := set(options.sets) - set(_SETS):
        raise gp.InputError(f"There is no set {min(unknown)!r}; choose from {', '.join(_SETS)}.")
    model, rows = open_model(options, options.model), []
    # A third of the way up, the cue's own state still matters.
    layers = (options.layers and parse_layers(options.layers)) or [model.layers // 3]
    files = [options.templates, options.ioi, options.ravel]
    with without_notices():
        cases = [case for name in options.sets for case in _cases(name, options)]
        for case in (*cases, *_published(model, options)):
            key = [model.identity(), case.name, layers, options.pairs, options.seeds]
            judge = functools.partial(_judged, model, case, layers, options.seeds)
            rows.append(point([*key, case.kind, *files], judge))
            first, mark = rows[-1]["verdicts"][0], " (unstable)" * rows[-1]["changes"]
            print(f"{case.name}: {first['outcome']}{mark}.", *first["reasons"], flush=True)
        costs = {name: _cost(model, gp.load_task(name)) for name in options.cost}
    table = _tally(rows)
    for name, numbers in (table | costs).items():
        print(name, numbers)
    settings = {name: getattr(options, name) for name in ("model", "pairs", "seeds")}
    settings["layers"] = layers
    return {"settings": settings, "table": table, "seconds": costs, "tasks": rows}


def draw(results: dict[str, Any]) -> Figure:
    """The outcomes of each kind of task."""
    figure, ((axes,),) = panels(1, 1, (7, 4))
    table, left = results["table"], np.zeros(len(results["table"]))
    for outcome, colour in zip(_OUTCOMES, COLOURS, strict=False):
        counts = np.array([by_outcome.get(outcome, 0) for by_outcome in table.values()])
        axes.barh(list(table), counts, left=left, color=colour, label=outcome)
        left = left + counts
    axes.set(xlabel="tasks")
    legend_below(figure, axes)
    return figure


if __name__ == "__main__":
    launch("trace_verdicts", __doc__, run, draw, shared=define)
