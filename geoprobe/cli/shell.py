"""What every command shares: flag parsing, short help and one-line errors."""

import inspect
import os
import sys
import textwrap
import types
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from absl import flags

from geoprobe.cli import compilations
from geoprobe.core.errors import InputError, Notice
from geoprobe.core.out_of_memory import ADVICE, is_out_of_memory
from geoprobe.core.progress import print_message

FlagDefiner = Callable[[flags.FlagValues], None]
Flags = types.SimpleNamespace
"""Parsed flags: `--top-p` is `options.top_p`, and `given` names those that were passed."""
MainFunction = Callable[[Flags], None]


def _format_help(description: str, values: flags.FlagValues) -> str:
    lines = [inspect.cleandoc(description), "", "Flags:"]
    for name in values:
        flag = values[name]
        has_default = flag.default is not False and flag.default not in (None, [])
        default = f" [{flag.default_unparsed}]" if has_default else ""
        label = f"  --{name}".ljust(22)
        lines += textwrap.wrap(
            flag.help.split(";\n")[0] + default,
            100,
            initial_indent=label,
            subsequent_indent=" " * 22,
        )
    return "\n".join(lines)


def _expand_repeated_flags(arguments: Sequence[str], values: flags.FlagValues) -> list[str]:
    """Turns `--examples a b`, as a shell's wildcard gives it, into `--examples a --examples b`."""
    expanded: list[str] = []
    multi_flag_name, expects_value = None, False
    for argument in arguments:
        if expects_value:
            expects_value = False
        elif argument.startswith("-"):
            name = argument.lstrip("-").partition("=")[0]
            flag = values[name] if name in values else None
            multi_flag_name = name if isinstance(flag, flags.MultiFlag) else None
            expects_value = flag is not None and not flag.boolean and "=" not in argument
        elif multi_flag_name:
            expanded.append(f"--{multi_flag_name}")
        expanded.append(argument)
    return expanded


def run_command(
    main: MainFunction,
    define: FlagDefiner,
    description: str | None,
    arguments: Sequence[str],
    accepts_directories: bool = False,
) -> None:
    """Parses the flags that `define` declares and runs `main` on them.

    With `accepts_directories`, positional arguments are allowed, and become `flags.directories`.
    """
    values = flags.FlagValues()
    define(values)
    if {"-h", "--help"} & set(arguments):
        print(_format_help(description or "", values))
        return
    try:
        _, *positionals = values(["", *_expand_repeated_flags(arguments, values)])
    except flags.Error as error:
        raise InputError(f"{str(error).rstrip('.')}; see --help.") from error
    if positionals and not accepts_directories:
        raise InputError(f"Unexpected argument {positionals[0]!r}; see --help.")
    parsed = {name.replace("-", "_"): values[name] for name in values}
    given = {name for name, flag in parsed.items() if flag.present}
    by_name = {name: flag.value for name, flag in parsed.items()}
    main(Flags(by_name, directories=positionals, given=given))


def _join_lines(message: str) -> str:
    """Joins a message into one line, since other libraries' messages may have several."""
    return " ".join(message.split())


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    if not compilations.remove_damaged_entries(str(message)):
        kind = "note" if issubclass(category, Notice) else category.__name__
        print_message(f"{kind}: {_join_lines(str(message))}")


def _exit_on_interrupt(unraisable: Any) -> None:
    """Exits on a Ctrl-C that Python would drop; meant for `sys.unraisablehook`.

    Python drops one that arrives inside a callback of the garbage collector, such as JAX's.
    """
    if issubclass(unraisable.exc_type, KeyboardInterrupt):
        os._exit(130)
    sys.__unraisablehook__(unraisable)


def run_with_error_handling(action: Callable[[], None]) -> int:
    """Runs `action`, and returns the exit status: 0, 2 after an error, or 130 after Ctrl-C.

    Bad input, an `OSError` or a lack of memory prints one line. Other exceptions pass through.
    """
    sys.unraisablehook = _exit_on_interrupt
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        warnings.simplefilter("default", Notice)
        try:
            action()
        except (InputError, OSError) as error:
            print_message(
                " ".join(["error:", _join_lines(str(error)), *getattr(error, "__notes__", [])])
            )
            return 2
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            print_message(f"error: {ADVICE} ({_join_lines(str(error)):.200})")
            return 2
        except KeyboardInterrupt:
            print("\nInterrupted. The next run picks up the finished stages.", file=sys.stderr)
            return 130
    return 0
