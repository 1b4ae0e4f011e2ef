"""A task's whole grid, fitted and scored by interchange, against pyvene's DAS in the same run.

pyvene runs one site in each layer, and its time is scaled to all sites at which the base and the
source differ. Its cost hardly depends on the region, since it runs both sentences whole.

Example:
  python -m venv pyvene && pyvene/bin/pip install pyvene
  python experiments/trace_speed.py --data causalgym/data/datasets --pyvene pyvene/bin/python
"""

import functools
import json
import subprocess
from pathlib import Path
from typing import Any

import jax
import numpy as np
from absl import flags

import geoprobe as gp
from benchmarks import timing
from geoprobe.cli.shell import Flags
from geoprobe.data.tasks.task import Task
from geoprobe.models.model import Model
from geoprobe.studies.common.command import open_model
from geoprobe.studies.common.pairs.contexts import build_paired_contexts
from support import gym
from support.launch import launch

_METHODS = ("linear-das", "das")


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("pyvene", None, "The Python that has pyvene.", flag_values=values)


def _pairs(model: Model, task: Task) -> list[dict[str, Any]]:
    """The pairs in tokens. pyvene's loss takes an answer's first token only."""
    side, pairs = build_paired_contexts(model, task, {}, []), []
    for pair, base, source in zip(task.pairs, side.pairs.bases, side.pairs.sources, strict=True):
        sequences, _ = model.tokenizer.contexts([sentence.text for sentence in pair.sentences])
        answers = model.tokenizer.answers([sentence.answer for sentence in pair.sentences])
        sites = {
            "base_sites": side.positions[base].tolist(),
            "source_sites": side.positions[source].tolist(),
        }
        pairs.append(
            {
                "base": sequences[0],
                "source": sequences[1],
                "answers": [a[0] for a in answers],
                **sites,
            }
        )
    return pairs


def run(options: Flags) -> dict[str, Any]:
    if not options.pyvene:
        raise gp.InputError("--pyvene must name a Python that has pyvene; see --help.")
    jax.config.update("jax_enable_compilation_cache", False)  # compile times are reported
    name = (options.tasks or ["agr_sv_num_pp"])[0]
    (train, test), model = gym.read_task(options, name), open_model(options, options.model)
    base, source = (sentence.spans for sentence in test.pairs[0].sentences)
    regions = [
        r for r in range(len(base)) if base[: r + 1] != source[: r + 1] and base[r] and source[r]
    ]
    sites = [
        (layer, regions[0] if 2 * layer < model.layers else regions[-1])
        for layer in range(model.layers)
    ]
    job: dict[str, Any] = {"folder": str(model.checkpoint.folder), "sites": sites}
    job |= {"train": _pairs(model, train), "test": _pairs(model, test)}
    script = Path(__file__).parent / "benchmarks" / "pyvene_das.py"
    printed = subprocess.check_output([options.pyvene, script], input=json.dumps(job), text=True)
    theirs = json.loads(printed.splitlines()[-1])
    seconds = np.mean([site["seconds"] for site in theirs]) * model.layers * len(regions)

    model.encode(train.pairs[0].base.text)  # reads the weights, as pyvene had before its clock ran
    rows, results = [], list[Any]()

    def work(method: str) -> None:
        options: dict[str, Any] = {"methods": [method], "information": False, "cache": False}
        results.append(gp.trace(model, train, test_task=test, **options))

    for method in _METHODS:
        ours = timing.measure(functools.partial(work, method), 1)
        rows.append(timing.compare(f"{method}, {name}", ours, "pyvene's DAS", float(seconds)))
        print(timing.describe(rows[-1]), flush=True)
        found = {(row["layer"], row["region"]): row["log_odds"] for row in results[-1].to_rows()}
        for site in theirs:
            site[f"our {method}"] = found[site["layer"], site["region"]]
    return {
        "settings": {"model": model.name, "sites": model.layers * len(regions)},
        "rows": rows,
        "pyvene": theirs,
    }


if __name__ == "__main__":
    launch("trace_speed", __doc__, run, timing.draw, define, gym.define_gym_flags)
