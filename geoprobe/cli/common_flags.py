"""Defines absl flags from `Option` declarations, and handles `--out`."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
from absl import flags as absl_flags

from geoprobe.core.errors import InputError
from geoprobe.core.progress import print_message
from geoprobe.results.storage.directories import check_destination
from geoprobe.studies.common.command import create_model_flags
from geoprobe.studies.common.options import Flags, Option

_DEFINERS: dict[str | None, Callable[..., Any]] = {
    "string": absl_flags.DEFINE_string,
    "integer": absl_flags.DEFINE_integer,
    "float": absl_flags.DEFINE_float,
    "bool": absl_flags.DEFINE_bool,
    "list": absl_flags.DEFINE_list,
    "multi_string": absl_flags.DEFINE_multi_string,
}


def define_flags(values: absl_flags.FlagValues, declarations: Mapping[str, Option]) -> None:
    """Defines a flag for each declaration, with `-` for `_` in its name."""
    for name, declaration in declarations.items():
        default = declaration.flag_default or declaration.default
        if declaration.flag_type == "string" and default is not None:
            default = str(default)  # an option such as `exact` takes a number or a keyword
        define = _DEFINERS[declaration.flag_type]
        define(name.replace("_", "-"), default, declaration.help, flag_values=values)


def define_model_flags(
    values: absl_flags.FlagValues, default_model: str | None, help_text: str
) -> None:
    """Defines `--model`, with `default_model` and `help_text`, and the related flags."""
    define_flags(values, create_model_flags(default_model))
    values["model"].help = help_text


def check_output(flags: Flags, kind: str | None) -> None:
    """Refuses an `--out` at which a result of this `kind`, such as "trace", could not be saved."""
    if flags.out == "":
        raise InputError("--out is empty; name a directory, or leave the flag out.")
    if flags.out:
        check_destination(flags.out, kind, flags.overwrite)


def save_and_print(result: Any, flags: Flags, format_result: Callable[[Any], str] = str) -> None:
    """Saves `result` if `--out` is given, and prints it. In a cluster only the first host does."""
    if jax.process_index():
        return
    try:
        if flags.out:
            result.save(flags.out, overwrite=flags.overwrite)
    finally:  # saving comes first in case the pipe is closed, and a failed save still prints
        print(format_result(result))
    if flags.out:
        print_message("")
        print_message(f"Saved. Open {flags.out}/report.html")
