"""The result of `contrast`. docs/formats.md describes its rows."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from geoprobe.core.checks import check_strength
from geoprobe.core.errors import InputError, notify
from geoprobe.core.patch import Edit
from geoprobe.finders import directions as finders
from geoprobe.finders.directions import Direction
from geoprobe.results.base import Result
from geoprobe.results.record import get_origin
from geoprobe.results.storage.arrays import read_arrays, write_arrays
from geoprobe.results.storage.directories import DirectoryPath
from geoprobe.results.storage.format import Fields, Format
from geoprobe.results.storage.rescue import save_copy_on_failure
from geoprobe.results.storage.vector_file import SteeringVector, save_vector
from geoprobe.storage.files import as_path

ADDITIVE_METHODS = (finders.GRADIENT, finders.MEAN_DIFFERENCE, finders.PCA)
"""The methods that steer by adding a vector, which is all that an export can hold."""
CONTROLS = (finders.ERASURE, finders.RANDOM)
"""The methods that steer towards no value, so they are measured and never chosen."""
METHODS = (*ADDITIVE_METHODS, finders.DO, *CONTROLS)
CHOSEN = "chosen"

_DIRECTIONS_FILE, _DIGEST_KEY = "directions.safetensors", "directions_sha256"
_ROW_KEYS = ("values", "example", "rows", "overall", "layers", "curve", "exports", "samples")


class SteeringRow(TypedDict):
    """Identifies a direction and its coefficient (`dose`)."""

    method: str
    layer: int
    value: str
    dose: float


class SteeringExportRow(SteeringRow):
    """A value's exported vector, with its KL on the prompts that set the coefficient."""

    side_effect: float


class ContrastScores(TypedDict):
    """Scores with the bounds of their intervals, which are None if there is no interval."""

    shift: float
    shift_low: float | None
    shift_high: float | None
    gain: float
    gain_low: float | None
    gain_high: float | None
    side_effect: float
    side_effect_low: float | None
    side_effect_high: float | None


class SteeringScoreRow(SteeringRow, ContrastScores):
    """The scores of one direction. `wrong_way` counts the `contrasts` with a negative shift."""

    wrong_way: int
    contrasts: int
    chosen: NotRequired[bool]


class ContrastExample(TypedDict):
    """A test prompt, with its reply for each value."""

    prompt: str
    replies: list[str]


class SteeringSample(TypedDict):
    """A held-out prompt, with the unsteered (`plain`) reply and one steered to each value."""

    prompt: str
    plain: str
    steered: list[str]
    unrelated: bool


type SteeringOverrides = dict[tuple[str | None, str], tuple[SteeringRow, str]]
"""By method (None for the default) and value: a row, and the notice to give with it, if any."""


def find_value(values: Sequence[str], value: Any) -> str:
    """Returns the item of `values` that equals `value`, ignoring case as column names do."""
    matches = [name for name in values if name.casefold() == str(value).casefold()]
    if value is None or not matches:
        raise InputError(f"There is no value {value!r:.40}; choose from {', '.join(values)}.")
    return value if value in matches else matches[0]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Contrast(Result):
    """The result of `contrast`. `steer` and `attach` take it, and `export` writes its vector.

    Attributes:
        values: The names of the behaviour's values.
        rows: The test scores of each method and value. The `chosen` rows come first.
        overall: Each method's test scores averaged over the values, and those of `CHOSEN`.
        layers: The validation scores of each method, layer and value, at the budget.
        curve: The validation scores of each method and value at several coefficients.
        exports: For each value, the vector that steers by default, and that an export holds.
        directions: The fitted directions, by method, layer and value.
        caveat: Text that follows the report's answer. Only migrations set it.
        steering_overrides: Rows that replace those of `row_of` in steering. Only migrations set it.
    """

    STUDY_NAME = "contrast"
    FORMAT = Format(
        name="contrast",
        version=2,
        file="contrast.json",
        keys=("settings", "notes", "verdict", *_ROW_KEYS, _DIGEST_KEY),
        files=(_DIRECTIONS_FILE,),
    )

    values: list[str]
    example: ContrastExample
    rows: list[SteeringScoreRow]
    overall: dict[str, ContrastScores]
    layers: list[SteeringScoreRow]
    curve: list[SteeringScoreRow]
    exports: list[SteeringExportRow]
    samples: list[SteeringSample]
    directions: dict[tuple[str, int, str], Direction]
    caveat: str = ""
    steering_overrides: SteeringOverrides = dataclasses.field(default_factory=dict)

    def encode(self, directory: Path) -> Fields:
        arrays = {}
        for (method, layer, value), direction in self.directions.items():
            arrays[f"{layer}/{method}/{self.values.index(value)}"] = direction.vector
            arrays[f"{layer}/center"] = direction.center
        return {_DIGEST_KEY: write_arrays(directory / _DIRECTIONS_FILE, arrays)}

    @classmethod
    def decode(cls, directory: Path, content: Fields) -> Fields:
        arrays = read_arrays(directory / _DIRECTIONS_FILE, content[_DIGEST_KEY], "contrast")
        directions = {}
        for name, vector in arrays.items():
            if not name.endswith("/center"):
                layer, method, value_index = name.split("/")
                key = method, int(layer), content["values"][int(value_index)]
                directions[key] = Direction(method, vector, arrays[f"{layer}/center"])
        return {"directions": directions}

    def to_rows(self) -> list[dict[str, Any]]:
        """Returns one flat row for each method and value, on the test contrasts."""
        return [dict(row) for row in self.rows]

    def row_of(self, value: str, method: str | None = None) -> SteeringScoreRow:
        """Returns the test scores of steering to `value` with `method`, by default the chosen one.

        The chosen method is at its chosen coefficient, and any other at the budget.
        """
        value = find_value(self.values, value)
        for row in self.rows:
            if row["value"] == value and method in (None, row["method"]):
                return row.copy()
        known_methods = ", ".join(self.settings["methods"])
        raise InputError(f"There is no method {method!r}; choose from {known_methods}.")

    def get_steering_row(self, value: str, method: str | None = None) -> SteeringRow:
        """Returns the direction and the coefficient with which `method` steers to `value`."""
        scored = self.row_of(value, method)
        row, notice = self.steering_overrides.get((method, scored["value"]), (scored, ""))
        if notice:
            notify(notice)
        return row.copy()

    def build_edit(
        self, value: str, strength: float = 1.0, method: str | None = None
    ) -> tuple[int, Edit]:
        """Returns the layer and the edit of `get_steering_row`, scaled by `strength`."""
        row = self.get_steering_row(value, method)
        direction = self.directions[row["method"], row["layer"], row["value"]]
        return row["layer"], direction.edit(check_strength(strength) * row["dose"])

    def export(
        self,
        path: str | os.PathLike[str],
        value: str,
        *,
        strength: float = 1.0,
        overwrite: bool = False,
    ) -> None:
        """Writes the vector that `steer` and `attach` add to steer to `value`.

        A `.gguf` file is a control vector for llama.cpp, and a `.safetensors` file is for other
        tools. Both hold the one tensor `direction.LAYER`, scaled by its coefficient. With
        `overwrite` it replaces an earlier vector, but never a file of another kind.
        """
        path = as_path(path, "path")
        value = find_value(self.values, value)
        if not self.exports:
            raise InputError("An export adds a vector; add a method such as gradient to `methods`.")
        layer, edit = self.build_edit(value, strength)
        vector = SteeringVector(edit.shift[0], get_origin(self.settings, layer=layer), value)
        with save_copy_on_failure(self):
            save_vector(path, vector, overwrite)


def load_contrast(folder: DirectoryPath) -> Contrast:
    """Opens what `Contrast.save` or `geoprobe contrast --out` wrote. It needs no model."""
    return Contrast.load(folder)
