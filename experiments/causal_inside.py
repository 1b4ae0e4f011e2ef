"""`causal` against `pattern` at the best sites of CausalGym's tasks, by the paper's scores.

Example:
  python experiments/causal_inside.py --data causalgym/data/datasets --tasks agr_gender,cleft
"""

from typing import Any

from matplotlib.figure import Figure

import geoprobe as gp
from geoprobe.cli.shell import Flags
from geoprobe.studies.common.command import open_model
from support import gym
from support.drawing import COLOURS, legend_below, panels
from support.launch import launch

_METHODS = ("pattern", "causal")


def run(options: Flags) -> dict[str, Any]:
    model, sites = open_model(options, options.model), []
    for name in gym.task_names(options):
        train, test = gym.read_task(options, name)
        result = gp.trace(
            model, train, test_task=test, methods=[], compare=_METHODS, seed=options.seed
        )
        rows = [row | {"harm": row["containment"] + row["stability"]} for row in result.to_rows()]
        for pair in zip(rows[::2], rows[1::2], strict=True):
            sites.append({"task": name, **dict(zip(_METHODS, pair, strict=True))})
            numbers = (
                f"{r['subspace_info']:.3f} {r['harm']:.4f} {r['log_odds']:.2f} {r['overshoots']}"
                for r in pair
            )
            print(name, pair[0]["layer"], pair[0]["region_name"], *numbers, sep=" | ", flush=True)
    return {"settings": {"model": model.identity(), "split": options.split}, "sites": sites}


def draw(results: dict[str, Any]) -> Figure:
    """Both methods at each site."""
    sites = results["sites"]
    figure, (row,) = panels(1, 2, (9, 1.6 + 0.25 * len(sites)), sharey=True)
    labels = [f"{s['task']}, {s['pattern']['layer']}, {s['pattern']['region_name']}" for s in sites]
    titles = {"subspace_info": "held, bits", "harm": "extra + damage, bits"}
    for axes, (field, title) in zip(row, titles.items(), strict=True):
        for method, colour, mark in zip(_METHODS, COLOURS, "ox", strict=False):
            axes.plot(
                [site[method][field] for site in sites], labels, mark, color=colour, label=method
            )
        axes.set_xlabel(title)
    row[0].invert_yaxis()
    legend_below(figure, row[0])
    return figure


if __name__ == "__main__":
    launch("causal_inside", __doc__, run, draw, shared=gym.define_gym_flags)
