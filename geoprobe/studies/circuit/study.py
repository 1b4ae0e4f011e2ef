"""The function `circuit`, its command and its entry in the registry."""

import dataclasses
from collections.abc import Callable
from typing import Any

from geoprobe.core.errors import InputError
from geoprobe.data.tasks.task import Task
from geoprobe.models.model import Model
from geoprobe.studies.circuit.migrations import MIGRATIONS
from geoprobe.studies.circuit.options import CircuitOptions
from geoprobe.studies.circuit.report import CircuitReport
from geoprobe.studies.circuit.result import Circuit
from geoprobe.studies.circuit.run import run_circuit
from geoprobe.studies.common.given_subspace import SubspaceSource
from geoprobe.studies.common.option_types import STRING
from geoprobe.studies.common.options import flag, repeat_setting
from geoprobe.studies.common.pairs.options import TASK_FLAGS
from geoprobe.studies.common.study import Study
from geoprobe.studies.trace.reuse import SavedTraceCommand, select_subspace


class CircuitCommand(SavedTraceCommand):
    """Find the heads and MLPs that carry a task, and those that write and read a subspace.

    Examples:
      geoprobe circuit --out runs/heads
      geoprobe circuit --task ioi.csv --exact all --nocurve
      geoprobe circuit --trace runs/where
    """

    FLAGS = TASK_FLAGS | {
        "trace": flag(
            None,
            STRING,
            "Split a saved trace's subspace, on its model and task.",
            repeat=repeat_setting,
        )
    }

    def check(self, options: CircuitOptions) -> None:
        if self.trace and options.subspace:
            raise InputError("The subspace comes from either --trace or --subspace; pass only one.")
        self._subspace = (
            select_subspace(self.trace, options.site) if self.trace else options.subspace
        )

    def run(self, execute: Callable[..., Circuit], model: Model, options: Any) -> Circuit:
        result = super().run(execute, model, dataclasses.replace(options, subspace=self._subspace))
        return dataclasses.replace(result, settings=result.settings | {"trace": self.flags.trace})


STUDY = Study(
    name="circuit",
    summary="find the heads and MLPs that write and read a concept",
    options_type=CircuitOptions,
    run=run_circuit,
    result_type=Circuit,
    report_type=CircuitReport,
    command_type=CircuitCommand,
    migrations=MIGRATIONS,
)


@STUDY.document
def circuit(
    model: Model,
    task: Task,
    *,
    test_task: Task | None = None,
    subspace: SubspaceSource = None,
    exact: int | str = 24,
    curve: bool = True,
    seed: int = 0,
    cache: bool = True,
    site: tuple[int, int | str] | None = None,
    direction: str = "into-base",
    heads: int = 6,
    max_examples: int = 1000,
    only_correct: bool = False,
    chat: bool = False,
    space: bool | None = None,
) -> Circuit:
    """Finds the heads and MLPs that carry a task, and those that write and read a subspace.

    A component's effect is how far the log odds move when its output, at all tokens, is the
    source's. Gradients estimate all effects on training pairs, and the largest are patched on the
    test pairs. Every selection, such as a set's size, is made on training pairs. The model must be
    of a family that runs in Flax.
    """
    return STUDY.call(**locals())
