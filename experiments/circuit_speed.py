"""`circuit`, warm, against patching every head of GPT-2 in TransformerLens and in torch.

Each head costs those two the same, so they run the largest few, and their time is scaled to all.
Their log odds also check ours.

Example:
  python -m venv lens && lens/bin/pip install transformer-lens
  python experiments/circuit_speed.py --lens lens/bin/python
"""

import functools
import json
import subprocess
from pathlib import Path
from typing import Any

from absl import flags

import geoprobe as gp
from benchmarks import timing
from geoprobe.cli import common_flags
from geoprobe.cli.shell import Flags
from geoprobe.scores.interchange import margins
from geoprobe.studies.common.command import open_model
from geoprobe.studies.common.pairs.contexts import build_paired_contexts
from geoprobe.studies.common.pairs.selection import PairSelection
from support.launch import launch

_HEADS = 4


def define(values: flags.FlagValues) -> None:
    common_flags.define_model_flags(values, "openai-community/gpt2", "A model of GPT-2's family.")
    flags.DEFINE_string("lens", None, "The Python that has TransformerLens.", flag_values=values)


def run(options: Flags) -> dict[str, Any]:
    if not options.lens:
        raise gp.InputError("--lens must name a Python that has TransformerLens; see --help.")
    model, task = open_model(options, options.model), gp.load_task("names")
    circuit = functools.partial(gp.circuit, model, task, curve=False, cache=False)
    found, (_, test) = circuit(), PairSelection().split(model, task)
    default, every = (
        timing.measure(work, 1) for work in (circuit, lambda: circuit(exact="all", heads=0))
    )

    heads = [row for row in found.list_largest() if row["head"] is not None][:_HEADS]
    pairs = []
    for pair in test.pairs:
        (base, source), _ = model.tokenizer.contexts([sentence.text for sentence in pair.sentences])
        answers = [tokens[0] for tokens in model.tokenizer.answers(pair.answers)]
        pairs.append({"base": base, "source": source, "answers": answers})
    job: dict[str, Any] = {
        "name": model.name,
        "folder": str(model.checkpoint.folder),
        "pairs": pairs,
    }
    job["heads"] = [[row["layer"], row["head"]] for row in heads]
    script = Path(__file__).parent / "benchmarks" / "patch_heads.py"
    printed = subprocess.check_output(
        [options.lens, "-P", script], input=json.dumps(job), text=True
    )
    theirs, side = json.loads(printed.splitlines()[-1]), build_paired_contexts(model, test, {}, [])

    before = margins(side.remainder.unchanged.words[side.pairs.bases], side.pairs).mean()
    rows, errors, count = [], {}, model.layers * found.settings["model_heads"]
    for key, name in (
        ("lens", "TransformerLens"),
        ("torch", "a torch loop"),
    ):
        seconds = count * theirs[key]["seconds"]
        rows.append(timing.compare("by default, without the curve", default, name, seconds))
        rows.append(timing.compare("with every head and MLP measured", every, name, seconds))
        effects = zip(theirs[key]["margins"], heads, strict=True)
        errors[name] = max(float(abs(after - before - row["log_odds"])) for after, row in effects)
    print(*map(timing.describe, rows), f"The largest differences in log odds: {errors}", sep="\n")
    return {
        "settings": {"model": model.name, "lens": theirs["version"]},
        "rows": rows,
        "errors": errors,
    }


if __name__ == "__main__":
    launch("circuit_speed", __doc__, run, timing.draw, shared=define)
