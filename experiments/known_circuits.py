"""`circuit` on GPT-2 beside two published circuits: IOI and greater-than.

The heads of IOI are those of Wang et al. 2023 (arXiv 2211.00593), and the heads and MLPs of
greater-than those of Hanna et al. 2023 (arXiv 2305.00586). A component counts as found if it is
measured by default, its interval excludes 0, and it has 1% of the full effect. Both papers
name their last components by what they write to the output, so each also gets its share in writing
the subspace of the answer, at the last layer and word.

Example:
  python experiments/known_circuits.py --ioi ioi/gpt2.csv --greater-than greater-than/gpt2.csv
"""

from typing import Any

from absl import flags
from matplotlib.figure import Figure

import geoprobe as gp
from geoprobe.cli import common_flags
from geoprobe.cli.shell import Flags
from geoprobe.data.tasks.task import Task
from geoprobe.studies.circuit.report import CircuitReport
from geoprobe.studies.circuit.result import Component
from geoprobe.studies.common.command import open_model
from support.drawing import COLOURS, legend_below, panels
from support.launch import launch

PUBLISHED: dict[str, dict[str, list[tuple[int, int | None]]]] = {
    "IOI": {
        "name movers": [(9, 6), (9, 9), (10, 0)],
        "negative name movers": [(10, 7), (11, 10)],
        "S-inhibition": [(7, 3), (7, 9), (8, 6), (8, 10)],
        "induction": [(5, 5), (5, 8), (5, 9), (6, 9)],
        "duplicate token": [(0, 1), (0, 10), (3, 0)],
        "previous token": [(2, 2), (4, 11)],
        "backup": [(9, 0), (9, 7), (10, 1), (10, 2), (10, 6), (10, 10), (11, 2), (11, 9)],
    },
    "greater-than": {
        "heads": [(5, 1), (5, 5), (6, 9), (7, 10), (8, 8), (8, 11), (9, 1)],
        "MLPs": [(8, None), (9, None), (10, None), (11, None)],
    },
}
_LEAST_SHARE, _LARGEST = 0.01, 10


def define(values: flags.FlagValues) -> None:
    to: dict[str, Any] = {"flag_values": values}
    common_flags.define_model_flags(values, "openai-community/gpt2", "A hub name or a folder.")
    flags.DEFINE_string("ioi", None, "IOI's pairs, as Hanna et al. 2024 publish them.", **to)
    flags.DEFINE_string("greater-than", None, "Their file of years.", **to)
    flags.DEFINE_bool("exhaustive", False, "Also patch every component, to check the screen.", **to)
    flags.DEFINE_integer("max-examples", 300, "The most pairs of each task.", 1, **to)


def _format_row(row: Any) -> str:
    writes = f", writes {row['writes']:.0%}" if row.get("writes") else ""
    effect = CircuitReport.format_map_cell(row)
    return f"{row['component']} {effect}{'' if row['found'] else ' (no)'}{writes}"


def beside(found: Any, published: dict[str, list[tuple[int, int | None]]]) -> dict[str, Any]:
    """Each published component's row, and the found ones that the paper does not list."""
    rows, least = {}, _LEAST_SHARE * found.overall["full"]
    for row in found.to_rows():
        is_clear = (
            row["log_odds_low"] is not None and row["log_odds_low"] * row["log_odds_high"] > 0
        )
        rows[row["component"]] = row | {"found": is_clear and abs(row["log_odds"]) >= least}
    classes = {
        kind: [rows.pop(Component(*component).name) for component in each]
        for kind, each in published.items()
    }
    classes["not listed"] = [row for row in rows.values() if row["found"]]
    for kind, members in classes.items():
        print(f"{kind}: {'; '.join(map(_format_row, members))}", flush=True)
    report = found.create_report()
    return {
        "answer": report.format_answer(),
        "heading": report.format_heading(),
        "classes": classes,
    }


def run(options: Flags) -> dict[str, Any]:
    tasks: dict[str, Task] = {}
    if options.ioi:
        tasks["IOI"] = gp.load_task(options.ioi)
    if options.greater_than:
        tasks["greater-than"] = gp.load_task(options.greater_than)
    if not tasks:
        raise gp.InputError("Name a file with --ioi, with --greater-than or with both; see --help.")
    model, results = open_model(options, options.model), {}
    for name, task in tasks.items():
        chosen = {"max_examples": options.max_examples}
        layer, region = model.layers - 1, len(task.regions) - 1
        site: dict[str, Any] = {"layers": [layer], "regions": [region], "information": False}
        answer = gp.trace(model, task, methods=["pattern"], **site, **chosen)
        subspace = answer.subspace(layer, region, "pattern")
        print(found := gp.circuit(model, task, subspace=subspace, **chosen))
        results[name] = beside(found, PUBLISHED[name])
        if options.exhaustive:
            every = gp.circuit(model, task, exact="all", curve=False, heads=0, **chosen)
            heads = [row for row in every.list_largest() if row["head"] is not None]
            heads.sort(key=lambda row: -abs(row["log_odds"] or 0))
            measured = {row["component"] for row in found.list_largest()}
            left_out = [
                (rank, row) for rank, row in enumerate(heads, 1) if row["component"] not in measured
            ]
            results[name]["left out"] = [
                [n, r["component"], r["log_odds"]] for n, r in left_out[:_LARGEST]
            ]
            print("The largest heads that the screen left out:", results[name]["left out"])
    return {"settings": {"model": model.identity()}, "tasks": results}


def draw(results: dict[str, Any]) -> Figure:
    """The effect of each published component."""
    tasks = results["tasks"]
    figure, (row,) = panels(1, len(tasks), (5 * len(tasks), 7))
    for axes, (name, task) in zip(row, tasks.items(), strict=True):
        listed = [(kind, member) for kind, each in task["classes"].items() for member in each]
        for height, (_, member) in enumerate(listed):
            if member["exact"]:
                axes.hlines(
                    height, member["log_odds_low"], member["log_odds_high"], COLOURS[0], lw=1
                )
                axes.plot(member["log_odds"], height, "o", c=COLOURS[0], ms=4, label="measured")
            else:
                axes.plot(
                    member["estimate"],
                    height,
                    "o",
                    c=COLOURS[-1],
                    mfc="none",
                    ms=4,
                    label="only estimated",
                )
        axes.set_yticks(
            range(len(listed)),
            [f"{kind}: {member['component']}" for kind, member in listed],
            size=8,
        )
        axes.set(title=name, xlabel="log odds, nats", ylim=(len(listed) - 0.5, -0.5))
    legend_below(figure, *row)
    return figure


if __name__ == "__main__":
    launch("known_circuits", __doc__, run, draw, shared=define)
