"""Two of the field's studies: which name comes next (IOI), and a city's country (RAVEL).

The cities are those whose country the model knows, and no test city is a training city. At their
best site, `pattern` and `das` are also compared at one rank, and timed. The country is swapped
while the language should stay.

Example:
  python experiments/names_and_facts.py --ioi ioi/gpt2.csv --ravel ravel_city_entity_attributes.json
"""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags
from matplotlib.figure import Figure

import geoprobe as gp
from benchmarks import timing
from geoprobe.cli import common_flags
from geoprobe.cli.shell import Flags
from geoprobe.core.errors import without_notices
from geoprobe.data.tasks.task import Task
from geoprobe.models.model import Model
from geoprobe.results.rendering.columns import truncate_text
from geoprobe.studies.common.command import open_model
from geoprobe.studies.common.pairs.selection import PairSelection
from geoprobe.studies.trace.answer import format_answer
from geoprobe.studies.trace.grid import build_grid
from geoprobe.studies.trace.heatmaps import build_effect_maps
from geoprobe.studies.trace.options import TraceOptions
from geoprobe.studies.trace.swaps import SwapRequest
from support import cities
from support.drawing import COLOURS, panels
from support.launch import launch

_RANK = 16


def define(values: flags.FlagValues) -> None:
    to: dict[str, Any] = {"flag_values": values}
    common_flags.define_model_flags(values, "openai-community/gpt2", "A hub name or a folder.")
    flags.DEFINE_string("ioi", None, "A file of pairs, such as that of Hanna et al. 2024.", **to)
    flags.DEFINE_string("ravel", None, "RAVEL's file of the cities' attributes.", **to)
    flags.DEFINE_integer("max-examples", 300, "The most pairs of each study.", 1, **to)
    flags.DEFINE_integer("seed", 0, "For splitting and fitting.", 0, **to)


def _described(trace: Any) -> dict[str, Any]:
    print(trace, flush=True)
    maps = [
        {"title": effect_map.title, "words": effect_map.words}
        | {"log_odds": [[cell["log_odds"] for cell in row] for row in effect_map.rows.values()]}
        for effect_map in build_effect_maps(trace)
    ]
    curves = {
        f"layer {layer}, {trace.describe_region(region)}": kinds
        for (layer, region), kinds in trace.group_rank_curves().items()
    }
    parts = {
        "answer": format_answer(trace),
        "verdict": trace.verdict.headline,
        "notes": trace.notes,
    }
    return parts | {"maps": maps, "curves": curves, "rows": trace.to_rows()}


def against_das(model: Model, task: Task, site: tuple[int, int], selection: PairSelection) -> dict:
    """Each method's log odds at `_RANK`, and the time of a fit at this site alone.

    `pattern`'s time includes its backward pass, which would serve all other sites too.
    """
    (layer, region), found = site, dict[str, Any]()
    rank = min(_RANK, model.network.output_layer[0].shape[1])
    with without_notices():
        options = TraceOptions(
            task=task, layers=[layer], regions=[region], rank=rank, information=False, cache=False
        )
        grid = build_grid(model, *selection.split(model, task), options)
    _ = grid.train.baseline_margins  # the unpatched pass, which both methods need
    for method in ("whole", "pattern", "das"):
        subspaces = None if method == "whole" else grid.fitter.create_lookup(method)
        fit = functools.partial(subspaces, layer, region) if subspaces else lambda: None
        seconds = timing.measure(fit, 1).run
        effect = grid.test.average(
            grid.test.measure_effects(layer, [SwapRequest(region, subspaces)])[0], region
        )
        found[method] = {
            "log_odds": effect.value,
            "interval": effect.interval(),
            "seconds": seconds,
        }
        print(f"{method} at layer {layer}, rank {rank}: {effect.value:.2f} in {seconds:.1f} s")
    return found


def run(options: Flags) -> dict[str, Any]:
    if not options.ioi and not options.ravel:
        raise gp.InputError("Name a file with --ioi, with --ravel or with both; see --help.")
    model, studies = open_model(options, options.model), {}
    chosen = {"max_examples": options.max_examples, "seed": options.seed}
    arguments: dict[str, Any] = {"information": False, "compare": [], **chosen}
    if options.ioi:
        studies["IOI"] = _described(gp.trace(model, gp.load_task(options.ioi), **arguments))
    if options.ravel:
        country, language = cities.tasks(model, Path(options.ravel), options.max_examples)
        found = gp.trace(model, country, keep=language, **arguments)
        studies["cities"] = _described(found)
        for site in found.sites.best[:1]:
            studies["cities"]["rank 16"] = against_das(
                model, country, site, PairSelection(**chosen)
            )
    return {"settings": {"model": model.identity(), **chosen}, "studies": studies}


def draw(results: dict[str, Any]) -> Figure:
    """For each study, the maps of the whole state and of `pattern`, and the curves of ranks."""
    studies = results["studies"]
    figure, grid = panels(len(studies), 3, (11, 0.5 + 3.4 * len(studies)))
    for (name, study), row in zip(studies.items(), grid, strict=True):
        scale = max(np.abs(study["maps"][0]["log_odds"]).max(), 1)
        for axes, effect_map in zip(row, study["maps"], strict=False):
            axes.imshow(effect_map["log_odds"], cmap="RdBu", vmin=-scale, vmax=scale, aspect="auto")
            for (layer, region), value in np.ndenumerate(effect_map["log_odds"]):
                colour, text = (
                    "w" if abs(value) > 0.6 * scale else "k",
                    f"{value:.1f}" if abs(value) >= 0.05 else "",
                )
                axes.text(region, layer, text, ha="center", va="center", size=8, color=colour)
            axes.set_xticks(
                range(len(effect_map["words"])),
                [truncate_text(word, 13) for word in effect_map["words"]],
                size=8,
            )
            axes.set(title=f"{name}: {effect_map['title'].lower()}, log odds", ylabel="layer")
            axes.grid(False)
        for (site, kinds), colour in zip(study["curves"].items(), COLOURS, strict=False):
            for (kind, points), line in zip(kinds.items(), ("o-", "s--"), strict=False):
                ranks, shares = ([point[key] for point in points] for key in ("rank", "share"))
                row[2].plot(
                    ranks, 100 * np.array(shares), line, c=colour, ms=3, label=f"{site}, {kind}"
                )
        row[2].set_xscale("log", base=2)
        row[2].xaxis.set_major_formatter("{x:g}")
        row[2].set(title="pattern, % of the whole state", xlabel="rank", ylim=(0, 140))
        row[2].set_yticks(range(0, 101, 20))
        if study["curves"]:
            row[2].legend(fontsize=7, frameon=False, loc="upper left")
    return figure


if __name__ == "__main__":
    launch("names_and_facts", __doc__, run, draw, shared=define)
