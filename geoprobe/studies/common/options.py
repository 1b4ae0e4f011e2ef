"""Declares an option once, with its check, its flag, its stored setting and its repeat flags."""

import dataclasses
import importlib.metadata
import platform
import types
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import jax

from geoprobe.core.version import __version__
from geoprobe.models.model import Model

Flags = types.SimpleNamespace
"""A parsed command line: `--top-p` is `flags.top_p`, and `flags.given` names the flags passed."""
type FlagValues = Mapping[str, Any]
type FlagType = Literal["string", "integer", "float", "bool", "list", "multi_string"]


class NotRepeatableError(Exception):
    """No flags can express an option's value, such as an input that was passed in memory."""


def repeat_setting(result: Any, name: str) -> FlagValues:
    """Returns the flag `name` with the value of the result's setting of that name, if any."""
    return {name: result.settings.get(name)}


@dataclasses.dataclass(frozen=True)
class Option:
    """How one option is checked, parsed, stored and repeated.

    `option_types.py` has the common kinds, which lack only a default and a help text.

    Attributes:
        flag_type: The type of its absl flag; None if it has no flag.
        check: Validates and normalises a value, given the option's name. It is skipped for None if
            that is the default.
        parse: Converts a flag's value, unless it is None, given all flags.
        store: Converts a checked value, unless it is None, to JSON data. With `store=None` the
            option has no setting under its own name.
        repeat: Given a result and the option's name, returns the flags that set the option again.
        flag_default: The flag's default, where it differs from the Python argument's.
    """

    flag_type: FlagType | None
    check: Callable[[Any, str], Any] = lambda value, name: value
    parse: Callable[[Any, Flags], Any] = lambda value, flags: value
    store: Callable[[Any], Any] | None = lambda value: value
    repeat: Callable[[Any, str], FlagValues] | None = repeat_setting
    default: Any = None
    flag_default: Any = None
    help: str = ""

    def parse_flag(self, name: str, flags: Flags) -> Any:
        """Returns the Python value of the flag `name`."""
        value = getattr(flags, name)
        return None if value is None else self.parse(value, flags)


def option(default: Any, kind: Option, help: str, **overrides: Any) -> Any:
    """Declares a field of a study's options. `overrides` replace attributes of `kind`."""
    declaration = dataclasses.replace(kind, default=default, help=help, **overrides)
    return dataclasses.field(default=default, metadata={"option": declaration})


def flag(default: Any, kind: Option, help: str, **overrides: Any) -> Option:
    """Declares a flag that only the command has, for `Command.FLAGS`."""
    overrides.setdefault("repeat", None)
    return dataclasses.replace(kind, default=default, help=help, **overrides)


def _get_versions() -> dict[str, str]:
    packages = ("jax", "flax", "optax", "transformers", "numpy")
    return {
        "geoprobe": __version__,
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in packages},
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
    }


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The base class of a study's options. Each field is an `option`, checked on construction."""

    def __post_init__(self) -> None:
        for name, declaration in self.get_declarations().items():
            value = getattr(self, name)
            if value is not None or declaration.default is not None:
                object.__setattr__(self, name, declaration.check(value, name))

    @classmethod
    def get_declarations(cls) -> dict[str, Option]:
        """Returns each field's `Option`, by name."""
        return {field.name: field.metadata["option"] for field in dataclasses.fields(cls)}

    @classmethod
    def from_flags(cls, flags: Flags) -> Self:
        """Builds the options from a command line."""
        declarations = cls.get_declarations().items()
        return cls(**{n: each.parse_flag(n, flags) for n, each in declarations if each.flag_type})

    def check_inputs(self) -> None:
        """Refuses unusable input files. The command calls this before it loads the model."""

    def to_settings(self, model: Model, **resolved: Any) -> dict[str, Any]:
        """Returns a result's `settings`: the model, the stored options and the versions.

        `resolved` holds what only the run knows, such as the layers that a default stood for.
        """
        stored = {}
        for name, declaration in self.get_declarations().items():
            if declaration.store:
                value = getattr(self, name)
                stored[name] = None if value is None else declaration.store(value)
        return {"model": model.identity(), **stored, **resolved, "versions": _get_versions()}
