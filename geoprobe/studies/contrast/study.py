"""The function `contrast`, its command and its entry in the registry."""

from collections.abc import Sequence
from typing import Any

from geoprobe.core.errors import InputError
from geoprobe.data.contrasts.loading import load_behaviour
from geoprobe.data.tables.columns import Columns
from geoprobe.models.model import Model
from geoprobe.results.pairing import INFLUENCES_FILE
from geoprobe.storage.destination import check_file
from geoprobe.storage.file_kinds import VECTOR
from geoprobe.storage.files import resolved
from geoprobe.studies.common.command import Command
from geoprobe.studies.common.option_types import STRING
from geoprobe.studies.common.options import flag
from geoprobe.studies.common.study import Study
from geoprobe.studies.contrast.migrations import MIGRATIONS
from geoprobe.studies.contrast.options import ContrastOptions
from geoprobe.studies.contrast.report import ContrastReport
from geoprobe.studies.contrast.result import ADDITIVE_METHODS, METHODS, Contrast, find_value
from geoprobe.studies.contrast.run import run_contrast


class ContrastCommand(Command):
    """Find a behaviour's direction from contrasting replies, and the layer and dose to steer by it.

    Examples:
      geoprobe contrast --out runs/tone
      geoprobe contrast --rows replies.csv --layers 12-18 --budget 0.1
      geoprobe contrast --rows refusal --export refuses.gguf --value refuses
    """

    DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
    FLAGS = {
        "export": flag(None, STRING, "Write the vector to this .gguf or .safetensors file."),
        "value": flag(None, STRING, "The value that the exported vector steers to."),
    }

    def check(self, options: ContrastOptions) -> None:
        """Refuses an export that would fail after the run, or would damage the saved contrast."""
        flags = self.flags
        if (flags.export is None) != (flags.value is None):
            raise InputError("--export names a file, and --value its vector's value; pass both.")
        if flags.export is None:
            return
        behaviour = load_behaviour(options.rows, options.values, options.columns)
        find_value(behaviour.values, flags.value)
        path = check_file(flags.export, VECTOR, flags.overwrite)
        if set(options.methods or METHODS).isdisjoint(ADDITIVE_METHODS):
            raise InputError("--export needs a method that adds a vector, such as gradient.")
        if path.suffix.lower() == ".gguf" and options.layers and not any(options.layers):
            raise InputError("llama.cpp cannot add a control vector at layer 0; pass a later one.")
        # The contrast's other files have suffixes that no export may have.
        names = (*Contrast.FORMAT.files, INFLUENCES_FILE, "figures") if flags.out else ()
        if any((resolved(flags.out) / name).is_relative_to(resolved(path)) for name in names):
            raise InputError(
                f"The contrast in {flags.out} needs the path {path}; pass another to --export."
            )

    def export(self, result: Contrast, model: Model) -> None:
        if self.flags.export:
            result.export(self.flags.export, self.flags.value, overwrite=self.flags.overwrite)


STUDY = Study(
    name="contrast",
    summary="find a behaviour's direction, and what steering by it costs",
    options_type=ContrastOptions,
    run=run_contrast,
    result_type=Contrast,
    report_type=ContrastReport,
    command_type=ContrastCommand,
    migrations=MIGRATIONS,
)


@STUDY.document
def contrast(
    model: Model,
    rows: Any,
    *,
    layers: Sequence[int] | None = None,
    chat: bool | None = None,
    budget: float = 0.2,
    seed: int = 0,
    unrelated: Any = None,
    values: Sequence[str] | None = None,
    columns: Columns | None = None,
    methods: Sequence[str] | None = None,
    samples: int = 6,
    curve: bool = True,
    max_examples: int = 1000,
    cache: bool = True,
) -> Contrast:
    """Finds a behaviour's direction, and the layer and coefficient (`dose`) at which to steer.

    Each method is fitted on training contrasts, and scaled to the same side effect. Validation
    contrasts choose each value's method, layer and coefficient; test contrasts give the scores.
    The model must be of a family that runs in Flax. docs/contrast.md has the layouts of `rows`.
    """
    return STUDY.call(**locals())
