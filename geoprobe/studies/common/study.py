"""What a study declares, and the steps that are the same for all."""

import csv
import dataclasses
import inspect
import io
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from geoprobe.core import compiled_code
from geoprobe.core.arrays import in_float32
from geoprobe.core.display import shell_command
from geoprobe.core.errors import collect_notices
from geoprobe.models.model import Model, as_model
from geoprobe.results.base import Result
from geoprobe.results.migrations import Migrations
from geoprobe.results.rendering.report import Report
from geoprobe.studies.common.command import Command, create_model_flags
from geoprobe.studies.common.options import NotRepeatableError, Option, Options


def _format_flag(name: str, value: Any, declaration: Option) -> Iterator[str]:
    """Yields the arguments that give the flag `name` this value; none for a switch left off."""
    if value is False and declaration.default is False:
        return
    if isinstance(value, Mapping):
        value = [f"{key}={item}" for key, item in value.items()]
    if declaration.flag_type == "list" and isinstance(value, list):
        line = io.StringIO()
        csv.writer(line, lineterminator="").writerow(value)  # absl parses a list flag as CSV
        value = line.getvalue()
    elif declaration.flag_type != "multi_string" and isinstance(value, list):
        value = ",".join(map(str, value))
    for item in value if declaration.flag_type == "multi_string" else [value]:
        yield f"--{name.replace('_', '-')}={item}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study[OptionsType: Options, ResultType: Result]:
    """One study. BUILD_NOTES.md says how to add one.

    Attributes:
        name: The subcommand, and the key in the registry.
        summary: Its line in `geoprobe --help`.
        run: Computes the result, except for its notes.
        migrations: For each earlier format, the function that converts it to the next.
    """

    name: str
    summary: str
    options_type: type[OptionsType]
    run: Callable[[Model, OptionsType], ResultType]
    result_type: type[ResultType]
    report_type: type[Report[Any]]
    command_type: type[Command]
    migrations: Migrations = dataclasses.field(default_factory=dict)

    @in_float32
    def execute(self, model: Model, options: OptionsType) -> ResultType:
        """Runs the study, and keeps its notices as the result's `notes`."""
        compiled_code.release_if_near_limit()
        with collect_notices() as notes:
            result = self.run(as_model(model), options)
        return dataclasses.replace(result, notes=notes)

    def call(self, model: Model, **arguments: Any) -> ResultType:
        """Runs the study on the arguments of its public function."""
        return self.execute(as_model(model), self.options_type(**arguments))

    def document[Function: Callable[..., Any]](self, function: Function) -> Function:
        """Appends the options' help texts to the docstring of the study's public function."""
        declarations = self.options_type.get_declarations()
        lines = [inspect.getdoc(function) or "", "", "Args:", "    model: From `load_model`."]
        for name in list(inspect.signature(function).parameters)[1:]:
            text = f"{name}: {declarations[name].help}"
            lines += textwrap.wrap(text, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
        function.__doc__ = "\n".join(lines)
        return function

    def get_flags(self) -> dict[str, Option]:
        """Returns the flags of the model, of the options and of the command, by name."""
        options = self.options_type.get_declarations()
        inputs = {name: each for name, each in options.items() if each.flag_default}
        return {
            **inputs,  # first in --help
            **create_model_flags(self.command_type.DEFAULT_MODEL),
            **self.command_type.FLAGS,
            **{name: each for name, each in options.items() if each.flag_type},
        }

    def format_command(self, result: ResultType) -> str | None:
        """Returns the shell command that repeats `result`; None if no flags can express it."""
        declarations = self.get_flags()
        values: dict[str, Any] = {"model": None}  # the first flag
        try:
            for name, declaration in declarations.items():
                flags = declaration.repeat(result, name) if declaration.repeat else {}
                values |= {key: value for key, value in flags.items() if value not in (None, {})}
        except NotRepeatableError:
            return None
        arguments = ["geoprobe", self.name]
        for name, value in values.items():
            arguments += _format_flag(name, value, declarations[name])
        return shell_command(arguments)
