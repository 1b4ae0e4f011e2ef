"""Dispatches to a subcommand."""

__lazy_modules__ = ["geoprobe.cli.study"]

import functools
import importlib
import sys
from collections.abc import Sequence

import geoprobe.cli.study as study_driver
from geoprobe.cli import shell
from geoprobe.core.errors import InputError
from geoprobe.core.version import __version__
from geoprobe.studies import registry

_OTHER_COMMANDS = {
    "score": "read new texts with a saved detector",
    "steer": "continue a prompt under an intervention",
    "compare": "put saved results side by side",
    "report": "redraw a saved result's report, tables and figures",
    "lexicon": "build a word list from a corpus",
    "cache": "show or clear the cache",
}
COMMANDS_ON_DIRECTORIES = ("compare", "report")
_USAGE = """\
Find where a language model keeps a concept, and whether it uses it.

{commands}

Examples:
  geoprobe trace --out runs/where
  geoprobe probe --out runs/number
  geoprobe steer --run runs/number --value pl --prompt "The committee"

`geoprobe COMMAND --help` lists a command's flags."""


def list_commands() -> list[str]:
    """Returns the names of all subcommands."""
    return [*registry.STUDY_MODULES, *_OTHER_COMMANDS]


def load_command(name: str) -> tuple[shell.MainFunction, shell.FlagDefiner, str | None]:
    """Imports a subcommand, and returns its main function, its flags' definer and its help."""
    if name in _OTHER_COMMANDS:
        module = importlib.import_module(f"geoprobe.cli.{name}")
        return module.main, module.define_flags, module.__doc__
    study = registry.get_study(name)
    return (
        functools.partial(study_driver.main, study),
        functools.partial(study_driver.define_flags, study),
        study.command_type.__doc__,
    )


def _format_usage() -> str:
    summaries = {study.name: study.summary for study in registry.get_studies()} | _OTHER_COMMANDS
    lines = [f"  geoprobe {name:<9} {summary}" for name, summary in summaries.items()]
    return _USAGE.format(commands="\n".join(lines))


def _dispatch(arguments: Sequence[str]) -> None:
    name, *rest = arguments or ["help"]
    if name in ("-h", "--help", "help"):
        print(_format_usage())
    elif name == "--version":
        print(f"geoprobe {__version__}")
    elif name in list_commands():
        shell.run_command(*load_command(name), rest, name in COMMANDS_ON_DIRECTORIES)
    else:
        raise InputError(f"There is no command {name!r}; choose {', '.join(list_commands())}.")


def main(arguments: Sequence[str] | None = None) -> int:
    """The console script; returns its exit status."""
    return shell.run_with_error_handling(
        lambda: _dispatch(sys.argv[1:] if arguments is None else arguments)
    )
