"""The options of `contrast`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from geoprobe.core.errors import InputError
from geoprobe.data.contrasts.loading import BUNDLED, load_behaviour, load_unrelated
from geoprobe.data.tables.columns import Columns
from geoprobe.studies.common import option_types as types
from geoprobe.studies.common.options import FlagValues, NotRepeatableError, option
from geoprobe.studies.contrast.result import CONTROLS, METHODS, Contrast

_METHODS_TYPE = types.create_methods_type(METHODS)


def _check_budget(value: Any, name: str) -> float:
    budget = types.BUDGET.check(value, name)
    if not 1e-4 <= budget <= 20:  # below that, rounding error would determine the coefficient
        raise InputError(f"{name} must be 0.0001 to 20 bits a token, not {value!r:.40}.")
    return budget


def _check_methods(value: Any, name: str) -> list[str]:
    methods = _METHODS_TYPE.check(value, name)
    if set(methods) <= set(CONTROLS):
        raise InputError(f"{' and '.join(CONTROLS)} are controls; add a method that steers.")
    return sorted(methods, key=METHODS.index)


def _repeat_inputs(contrast: Contrast, name: str) -> FlagValues:
    behaviour, unrelated = contrast.settings["behaviour"], contrast.settings["unrelated"]
    if behaviour["source"] is None or unrelated["in_memory"]:
        raise NotRepeatableError
    return {
        "rows": behaviour["source"],
        "unrelated": unrelated["source"],
        "values": behaviour["columns"],
        "columns": behaviour["roles"],
    }


def _repeat_layers(contrast: Contrast, name: str) -> FlagValues:
    """Omits the default layers, since passing them explicitly would favour none."""
    is_default = contrast.settings["favoured_layer"] is not None
    return {} if is_default else {name: contrast.settings[name]}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ContrastOptions(types.StudyOptions):
    """The arguments of `contrast`."""

    rows: Any = option(
        dataclasses.MISSING,
        types.SOURCE,
        f"Prompts with a reply for each value: a table, or one of {', '.join(BUNDLED)}.",
        flag_default=BUNDLED[0],
        repeat=_repeat_inputs,
    )
    values: Sequence[str] | None = option(
        None, types.NAMES, "The columns that hold replies, if more than two could.", store=None
    )
    columns: Columns | None = option(
        None, types.COLUMNS, "The table's column for each role, such as prompt=query."
    )
    unrelated: Any = option(
        None, types.SOURCE, "The prompts for the side effect; by default bundled ones.", repeat=None
    )
    chat: bool | None = option(  # type: ignore[assignment]
        None, types.BOOLEAN, "Make each prompt a user's turn; by default, if there is a template."
    )
    layers: Sequence[int] | None = option(
        None,
        types.LAYERS,
        "The blocks to try, from 0; by default three around the middle, favouring the last.",
        repeat=_repeat_layers,
    )
    methods: Sequence[str] | None = option(
        None, _METHODS_TYPE, f"Some of {', '.join(METHODS)}; by default all.", check=_check_methods
    )
    budget: float = option(
        0.2, types.BUDGET, "The largest side effect: KL, in bits a token.", check=_check_budget
    )
    samples: int = option(6, types.NON_NEGATIVE_COUNT, "How many prompts to show replies to.")
    curve: bool = option(True, types.BOOLEAN, "Score each method below and above the budget too.")
    max_examples: int = option(1000, types.COUNT, "More contrasts are subsampled to this count.")
    cache: bool = option(True, types.CACHE, "Keep finished stages on disk, to resume from.")

    def check_inputs(self) -> None:
        load_behaviour(self.rows, self.values, self.columns)
        load_unrelated(self.unrelated, self.columns)
