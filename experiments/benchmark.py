"""Speed and memory, each as a ratio to a baseline in the same run, with compile time apart.

Examples:
  python experiments/benchmark.py --examples subj_agr_filtered.text
  python experiments/benchmark.py --random-weights --only scores,fits
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
from absl import flags

from benchmarks import fits, hooks, jobs, layers, model, scores, timing, traces, workload
from geoprobe.cli.shell import Flags
from geoprobe.core.errors import InputError
from support.launch import experiment_from, launch

Part = Callable[[Any], Iterator[dict[str, Any]]]
PARTS: dict[str, Part] = {
    "scores": scores.run,
    "memory": scores.memory,
    "model": model.run,
    "fits": fits.run,
    "layers": layers.run,
}
JOBS: dict[str, Part] = {
    "job": jobs.default,
    "vocabulary": jobs.vocabulary,
    "swaps": traces.swaps,
    "trace": traces.compiling,
    "forward": hooks.run,
}
"""These need a real model and its tokenizer, and run only when named."""


def define(values: flags.FlagValues) -> None:
    to: dict[str, Any] = {"flag_values": values}
    flags.DEFINE_list("only", list(PARTS), f"The parts to run; also {', '.join(JOBS)}.", **to)
    flags.DEFINE_bool("random-weights", False, "gpt2-large's shape, with no download.", **to)
    flags.DEFINE_integer("contexts", 1024, "How many to encode.", 1, **to)


def _printed(rows: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for row in rows:
        print(timing.describe(row), flush=True)
        yield row


def run(options: Flags) -> dict[str, Any]:
    known = PARTS if options.random_weights else [*PARTS, *JOBS]
    if unknown := set(options.only) - set(known):
        raise InputError(f"There is no part {min(unknown)!r}; choose from {', '.join(known)}.")
    jax.config.update("jax_enable_compilation_cache", False)  # compile times are reported
    if options.random_weights:
        work = workload.random(options.contexts)
    else:
        experiment = experiment_from(options)
        work = workload.real(experiment, options.contexts)
    rows: list[dict[str, Any]] = []
    for part in options.only:
        rows += _printed(PARTS[part](work) if part in PARTS else JOBS[part](experiment))
    return {"settings": {"model": work.name, "machine": timing.describe_machine()}, "rows": rows}


if __name__ == "__main__":
    launch("benchmark", __doc__, run, timing.draw, define)
