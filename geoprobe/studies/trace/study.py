"""The function `trace`, its command and its entry in the registry."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from geoprobe.data.tasks.task import Task
from geoprobe.models.model import Model
from geoprobe.studies.common.command import Command
from geoprobe.studies.common.given_subspace import SubspaceSource
from geoprobe.studies.common.option_types import STRING
from geoprobe.studies.common.options import flag
from geoprobe.studies.common.pairs.options import TASK_FLAGS
from geoprobe.studies.common.study import Study
from geoprobe.studies.trace.migrations import MIGRATIONS
from geoprobe.studies.trace.options import TraceOptions
from geoprobe.studies.trace.report import TraceReport
from geoprobe.studies.trace.result import Trace
from geoprobe.studies.trace.run import run_trace


class TraceCommand(Command):
    """Map a concept over a model's layers and a sentence's words.

    Examples:
      geoprobe trace --out runs/where
      geoprobe trace --model EleutherAI/pythia-70m --task syntaxgym.json --name agr_gender
      geoprobe trace --task pairs.csv --layers 2-8 --methods pattern,das --noinformation
    """

    FLAGS = TASK_FLAGS | {"keep_name": flag(None, STRING, "Selects a task of the --keep file.")}

    def _print_overview(self, overview: str) -> None:
        self._overview = overview
        if jax.process_index() == 0:
            with contextlib.suppress(BrokenPipeError):  # the result must still be saved
                print(overview, flush=True)

    def run(self, execute: Callable[..., Trace], model: Model, options: TraceOptions) -> Trace:
        return execute(model, dataclasses.replace(options, preview=self._print_overview))

    def format_result(self, result: Trace) -> str:
        return f"{result}\n".removeprefix(f"{self._overview}\n").rstrip()


STUDY = Study(
    name="trace",
    summary="map a concept over layers and words",
    options_type=TraceOptions,
    run=run_trace,
    result_type=Trace,
    report_type=TraceReport,
    command_type=TraceCommand,
    migrations=MIGRATIONS,
)


@STUDY.document
def trace(
    model: Model,
    task: Task,
    *,
    test_task: Task | None = None,
    layers: Sequence[int] | None = None,
    regions: Sequence[Any] | None = None,
    methods: Sequence[str] | None = None,
    information: bool = True,
    seed: int = 0,
    compare: Sequence[str] | None = None,
    subspace: SubspaceSource = None,
    rank: int | None = None,
    max_examples: int = 1000,
    cache: bool = True,
    chat: bool = False,
    space: bool | None = None,
    tokens: str = "last",
    window: int = 1,
    keep: Task | None = None,
    only_correct: bool = False,
    preview: Callable[[str], Any] | None = None,
) -> Trace:
    """Maps a concept over layers and regions: where a swap of the state changes the answer.

    It scores a fifth of `task`, or `test_task`; the accuracy and the verdict are then about that
    task alone. The model must be of a family that runs in Flax. A nested list in `regions` swaps
    its regions together. A searched `rank` is the smallest at which `pattern` carries 90% of a
    site's effect.
    """
    return STUDY.call(**locals())
