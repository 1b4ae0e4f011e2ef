"""The function `erase`, its command and its entry in the registry."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from geoprobe.core.errors import InputError
from geoprobe.core.progress import print_message
from geoprobe.data.tasks.task import Task
from geoprobe.models.model import Model
from geoprobe.storage.files import resolved
from geoprobe.studies.common.command import reopen_model
from geoprobe.studies.common.option_types import BOOLEAN, STRING
from geoprobe.studies.common.options import Flags, flag
from geoprobe.studies.common.pairs.options import TASK_FLAGS
from geoprobe.studies.common.study import Study
from geoprobe.studies.erase.migrations import MIGRATIONS
from geoprobe.studies.erase.options import EraseOptions
from geoprobe.studies.erase.report import ErasureReport
from geoprobe.studies.erase.result import Erasure, check_export, load_erasure
from geoprobe.studies.erase.run import run_erase
from geoprobe.studies.trace.reuse import SavedTraceCommand


class EraseCommand(SavedTraceCommand):
    """Take a concept out of the weights; by default `occupations`, keeping `stated-gender`.

    Examples:
      geoprobe erase --out runs/erased --export models/erased
      geoprobe erase --task pairs.csv --keep number,stated-gender --budget 0.02
      geoprobe erase --saved runs/erased --export models/adapter --adapter
    """

    REUSES_SPLIT = False
    FLAGS = TASK_FLAGS | {
        "trace": flag(None, STRING, "Take the model and the task of a saved trace."),
        "export": flag(None, STRING, "Write the erased model into this directory."),
        "adapter": flag(False, BOOLEAN, "Export a PEFT LoRA, and not the whole model."),
        "saved": flag(None, STRING, "Export this saved erasure, and run no study."),
    }

    def __init__(self, flags: Flags) -> None:
        if flags.export == "" or (flags.export is None and (flags.adapter or flags.saved)):
            raise InputError("Name the output directory of the export with --export.")
        if flags.saved and (flags.out or "task" in flags.given or flags.trace or flags.keep):
            raise InputError("--saved only exports; leave out --out, --task, --trace and --keep.")
        super().__init__(flags)
        if not flags.given & {"task", "trace", "keep"}:
            self.flags.keep = ["stated-gender"]

    def load_saved(self) -> tuple[Erasure, Model] | None:
        if not self.flags.saved:
            return None
        erasure = load_erasure(self.flags.saved)
        return erasure, reopen_model(self.flags, erasure)

    def check(self, options: EraseOptions) -> None:
        if self.flags.export and self.flags.out:
            export, out = resolved(self.flags.export), resolved(self.flags.out)
            if out.is_relative_to(export) or export.is_relative_to(out / "figures"):
                raise InputError("--export and --out each need a directory of their own.")

    def run(self, execute: Callable[..., Erasure], model: Model, options: Any) -> Erasure:
        flags = self.flags
        if flags.export:  # this check needs the directory of the model's checkpoint
            check_export(flags.export, model.checkpoint, flags.adapter, flags.overwrite)
        return super().run(execute, model, options)

    def export(self, result: Erasure, model: Model) -> None:
        flags = self.flags
        if flags.export:
            result.export(flags.export, flags.adapter, overwrite=flags.overwrite, model=model)
            print_message(f"Exported the erased model to {flags.export}.")


STUDY = Study(
    name="erase",
    summary="take a concept out of the weights, and export the model",
    options_type=EraseOptions,
    run=run_erase,
    result_type=Erasure,
    report_type=ErasureReport,
    command_type=EraseCommand,
    migrations=MIGRATIONS,
)


@STUDY.document
def erase(
    model: Model,
    task: Task,
    *,
    test_task: Task | None = None,
    keep: Task | Sequence[Task] | None = None,
    budget: float = 0.05,
    ordinary_text: Any = None,
    related_text: Any = None,
    columns: Mapping[str, str] | None = None,
    methods: str | Sequence[str] | None = None,
    seed: int = 0,
    rank: int | None = None,
    steps: int = 128,
    tokens: int = 3456,
    max_examples: int = 1000,
    only_correct: bool = False,
    chat: bool = False,
    space: bool | None = None,
    cache: bool = True,
) -> Erasure:
    """Removes a task's concept from some of the model's matrices, and audits that edit.

    The model must be of a family that runs in Flax, and is not modified: `export` on the result
    writes the erased model. The task needs six cue words for each value, and better ten or more.
    Both texts are files or lists of strings; the side effect is the KL divergence from `model` on
    them. For a task with open answers, the training pairs decide the default `rank`.
    """
    return STUDY.call(**locals())
