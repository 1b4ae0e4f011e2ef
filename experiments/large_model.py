"""Times the six studies, `forward`, encoding and sampling in a model of 7.5 billion parameters.

The model is pythia-14m, widened so that it computes nearly the same function. Its verdicts should
therefore be the small model's, which --nowiden gives. It takes 15 GB of disk.

Examples:
  python experiments/large_model.py
  python experiments/large_model.py --factor 2 --layers 8 --only trace,transformers
"""

import concurrent.futures
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

from absl import flags
from matplotlib.figure import Figure

from benchmarks import large_jobs, timing
from benchmarks.widening import widen_checkpoint
from geoprobe.cli.shell import Flags
from geoprobe.core.errors import InputError
from geoprobe.models.checkpoint import find_checkpoint
from support.drawing import COLOURS, panels
from support.launch import launch

_PEERS = "transformers"
_JOBS = [*large_jobs.STUDIES, _PEERS]
_PHASES = ("loading", "compiling", "device", "host")


def define_flags(values: flags.FlagValues) -> None:
    to: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_string("model", "EleutherAI/pythia-14m", "The GPT-NeoX model to widen.", **to)
    flags.DEFINE_bool("widen", True, "With --nowiden, run the model as it is.", **to)
    flags.DEFINE_integer("factor", 32, "The factor by which the width grows.", 1, **to)
    flags.DEFINE_integer("layers", 32, "The widened model's layer count.", 1, **to)
    flags.DEFINE_integer("vocabulary", 128_256, "Its vocabulary size.", 1, **to)
    flags.DEFINE_enum("dtype", "bfloat16", ["bfloat16", "float32"], "The weights' type.", **to)
    flags.DEFINE_list("only", _JOBS, "The jobs to run.", **to)
    flags.DEFINE_bool("warm", True, "Repeat each study with its compiled code cached.", **to)
    flags.DEFINE_integer("sentences", 4096, "How many sentences to encode.", 1, **to)


def _call_in_new_process[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _format_study(row: dict[str, Any]) -> str:
    phases = ", ".join(f"{phase} {row[phase]:.1f}" for phase in _PHASES if row[phase] is not None)
    memory = f"{row['host_gib']:.1f} GiB on the host"
    if row["device_gib"]:
        memory += f", {row['device_gib']:.1f} on the device"
    heading = f"{row['study']}, {row['cache']}"
    return f"{heading}: {row['total']:.1f} s ({phases}); {memory}; {row['verdict']['outcome']}."


def _run_jobs(options: Flags, model_directory: str, scratch: Path) -> dict[str, Any]:
    results: dict[str, list[dict[str, Any]]] = {"studies": [], "rows": []}
    for job in options.only:
        arguments = model_directory, options.dtype
        with mock.patch.dict(os.environ, GEOPROBE_CACHE=str(scratch / f"cache-{job}")):
            if job == _PEERS:
                rows = _call_in_new_process(large_jobs.run_peers, *arguments, options.sentences)
                print(*map(timing.describe, rows), sep="\n", flush=True)
                results["rows"] += rows
                continue
            for cache in ["cold", "warm"] if options.warm else ["cold"]:
                row = _call_in_new_process(large_jobs.run_study, job, *arguments) | {"cache": cache}
                print(_format_study(row), flush=True)
                results["studies"].append(row)
    return results


def run(options: Flags) -> dict[str, Any]:
    if unknown := set(options.only) - set(_JOBS):
        raise InputError(f"There is no job {min(unknown)!r}; choose from {', '.join(_JOBS)}.")
    checkpoint = find_checkpoint(options.model, None)
    sizes = {name: getattr(options, name) for name in ("factor", "layers", "vocabulary")}
    with tempfile.TemporaryDirectory(prefix="geoprobe-") as scratch:
        model_directory = Path(scratch, "model") if options.widen else checkpoint.folder
        if options.widen:
            widen_checkpoint(checkpoint, model_directory, *sizes.values())
        results = _run_jobs(options, str(model_directory), Path(scratch))
    settings = {"model": options.model, "dtype": options.dtype, **(sizes if options.widen else {})}
    return {"settings": settings | {"machine": timing.describe_machine()}, **results}


def draw(results: dict[str, Any]) -> Figure:
    """Draws each study's seconds by phase, or the ratios to transformers if no study ran."""
    studies = results["studies"]
    if not studies:
        return timing.draw(results)
    figure, ((axes,),) = panels(1, 1, (8, 1.5 + 0.3 * len(studies)))
    labels = [f"{row['study']}, {row['cache']}" for row in studies]
    starts = [0.0] * len(studies)
    for phase, colour in zip(_PHASES, COLOURS, strict=False):
        seconds = [row[phase] or 0 for row in studies]
        axes.barh(labels, seconds, left=starts, color=colour, label=phase)
        starts = [start + length for start, length in zip(starts, seconds, strict=True)]
    axes.set_xlabel("seconds")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=len(_PHASES), frameon=False)
    return figure


if __name__ == "__main__":
    launch("large_model", __doc__, run, draw, shared=define_flags)
