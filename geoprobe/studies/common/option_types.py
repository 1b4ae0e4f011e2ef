"""The kinds of option that studies share, so that one name accepts the same values in all."""

import dataclasses
import numbers
import os
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from geoprobe.core.checks import as_count
from geoprobe.core.errors import InputError
from geoprobe.data.tables.cells import listed
from geoprobe.data.tables.columns import as_columns
from geoprobe.finders.table import check_methods
from geoprobe.studies.common.options import Flags, Option, Options, option

_MAX_BUDGET = 1e6


def get_path(source: Any) -> str | None:
    """Returns `source` as a string if it is a path or a name, and None for data in memory."""
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def _check_boolean(value: Any, name: str) -> bool:
    if not isinstance(value, int | np.bool_ | None):
        raise InputError(f"{name} must be True or False, not {value!r:.40}.")
    return bool(value)


def _check_budget(budget: Any, name: str) -> float:
    is_number = isinstance(budget, numbers.Real) and not isinstance(budget, bool)
    if not is_number or not 0 < budget < _MAX_BUDGET:
        raise InputError(f"{name} must be a positive number of bits a token, not {budget!r:.40}.")
    return float(budget)


def split_names(value: Any, name: str = "") -> list[Any]:
    """Returns the items of a list, of a string with commas, or a single item as a list."""
    return [item.strip() for item in value.split(",")] if isinstance(value, str) else listed(value)


def parse_layers(items: Sequence[str], flags: Flags | None = None) -> list[int]:
    """Expands the items of `--layers`, such as `0,4-7`."""
    layers: list[int] = []
    for item in items:
        span = re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", item)
        if not span or int(span[2] or span[1]) < int(span[1]):
            raise InputError(f"--layers takes numbers and ranges such as 0,4-7, not {item!r}.")
        layers += range(int(span[1]), int(span[2] or span[1]) + 1)
    return layers


def parse_columns(items: Sequence[str] | None, flags: Flags | None = None) -> dict[str, str]:
    """Parses the items of `--columns`, such as `fact=verb`, into a mapping of roles to columns."""
    if invalid := [item for item in items or () if item.count("=") != 1]:
        raise InputError(f"--columns takes pairs such as fact=verb, not {invalid[0]!r}.")
    return dict(item.split("=") for item in items or ())


def create_count_type(minimum: int) -> Option:
    """Returns the kind of option that takes an integer of at least `minimum`."""
    return Option("integer", check=lambda value, name: as_count(value, name, minimum))


def create_choice_type(choices: Sequence[str]) -> Option:
    """Returns the kind of option that takes one of the strings `choices`."""

    def check_choice(value: Any, name: str) -> str:
        if not isinstance(value, str) or value not in choices:
            raise InputError(f"{name} must be {' or '.join(choices)}, not {value!r:.40}.")
        return value

    return Option("string", check=check_choice)


def create_methods_type(known: Collection[str]) -> Option:
    """Returns the kind of option that takes some of the `known` methods, without repeats."""
    return Option("list", check=lambda value, name: check_methods(split_names(value), known))


STRING = Option("string")
NAMES = Option("list", check=split_names)
BOOLEAN = Option("bool", check=_check_boolean)
COUNT = create_count_type(1)
NON_NEGATIVE_COUNT = create_count_type(0)
BUDGET = Option("float", check=_check_budget)
LAYERS = Option("list", check=lambda value, name: listed(value), parse=parse_layers)
COLUMNS = Option(
    "list", check=lambda value, name: as_columns(value), parse=parse_columns, store=None
)
SOURCE = Option("string", store=None)
"""A file, a bundled name or data in memory, which the study describes in its settings itself."""
CACHE = dataclasses.replace(BOOLEAN, store=None, repeat=None)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyOptions(Options):
    """The options that every study has."""

    seed: int = option(0, NON_NEGATIVE_COUNT, "The seed of the split, and of every random choice.")
    chat: bool = option(False, BOOLEAN, "Make each plain text a user's turn in the chat template.")
