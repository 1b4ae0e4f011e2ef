"""The result of `probe`, and its stored format."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from geoprobe.core.errors import InputError
from geoprobe.core.subspace import Subspace
from geoprobe.data.concepts.concept import Concept
from geoprobe.finders.table import FINDERS, GIVEN
from geoprobe.results.base import Result
from geoprobe.results.rendering.columns import to_interval_fields
from geoprobe.results.storage.directories import DirectoryPath
from geoprobe.results.storage.format import Fields, Format
from geoprobe.results.storage.subspace_file import load_subspace, save_subspace
from geoprobe.results.verdict import MIN_TOTAL_BITS
from geoprobe.storage.tensors import read_tensors, write_tensors
from geoprobe.studies.probe.migrations import complete_origin

SHARES = ["subspace_info_share", "erasure_share", "held_out_subspace_info_share"]
"""The fractions of the concept's information that a report shows first."""

_METHOD_KEYS = (
    *("converged", "history", "scores", "control", "intervals", "held_out"),
    *("differences", "words", "cost", "conditions", "variation"),
)
_CONCEPT_KEYS = "name", "values", "words", "lexemes", "unambiguous", "markers", "not_after", "file"
_POOL_KEYS = "states", "values", "weights"
_TABLE_FILES = "examples.json", "examples.csv", "conditions.csv"
_POOL_FILE, _SUBSPACE_FILE = "pools.safetensors", "subspaces/{}.safetensors"

type Row = dict[str, Any]
"""A flat row, whose keys depend on the concept's values and on the methods."""


class ScoreSummary(TypedDict, total=False):
    """Scores and their 95% intervals by field; empty if they were not measured."""

    scores: dict[str, float]
    intervals: dict[str, list[Any]]  # [low, high]; both None if too few groups decide the score
    converged: bool  # only in `held_out`
    contexts: int  # only in `conditions`


class SeedVariation(TypedDict, total=False):
    """Each field's score for each seed, and the angles between the fits; empty for one seed."""

    seeds: list[int]
    scores: dict[str, list[float]]
    angles: list[list[float]]


class MovedWords(TypedDict):
    """The tokens whose logits change most as a state moves toward one concept value."""

    raises: list[str]
    lowers: list[str]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class MethodResult:
    """One method's subspace and its results on the test split. docs/formats.md lists the fields.

    Attributes:
        scores: Bits and their fractions, by field.
        control: Accuracies, by field.
        intervals: The 95% interval of every field of `scores` and `control`.
        held_out: The scores of a second fit, on lexemes that it never saw.
        differences: For each other method and field, this method's value minus the other's, as
            `[difference, low, high]` with a paired interval.
        cost: The cost of erasure after the opening of ordinary text.
        conditions: The scores within each condition of `by`.
    """

    subspace: Subspace
    converged: bool
    history: list[float]
    scores: dict[str, float]
    control: dict[str, float]
    intervals: dict[str, list[Any]]
    held_out: ScoreSummary
    differences: dict[str, dict[str, list[Any]]]
    words: dict[str, MovedWords]
    cost: ScoreSummary
    conditions: dict[str, ScoreSummary]
    variation: SeedVariation


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Pool:
    """The validation states from which an intervention draws h∥, each with its value and weight."""

    states: np.ndarray
    values: np.ndarray
    weights: np.ndarray

    def of(self, concept: Concept, value: str) -> np.ndarray:
        """Returns weights over all states, which sum to 1 and are 0 for any other `value`."""
        weights = self.weights * (self.values == concept.values.index(value))
        return weights / weights.sum()


def list_compared_fields(values: Collection[str]) -> list[str]:
    """Returns the fields by which runs are compared, for a concept with these `values`."""
    control_fields = [f"do_turned_{value}" for value in values]
    return ["accuracy", "total", *SHARES, *control_fields, "containment", "stability"]


def drop_undefined_shares(row: Mapping[str, Any]) -> Row:
    """Copies `row`, without its `_share` fields if `total` is near 0, as with a single value."""
    has_total = row.get("total", 0) >= MIN_TOTAL_BITS
    return {key: cell for key, cell in row.items() if has_total or "_share" not in key}


def _flatten_summary(summary: ScoreSummary, prefix: str = "") -> Row:
    row: Row = {}
    for field, value in summary.get("scores", {}).items():
        row |= to_interval_fields(prefix + field, [value, *summary["intervals"][field]])
    return row


def _convert_lists_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list) else value


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Run(Result):
    """The result of `probe`. It prints as its verdict and main table, also in a notebook.

    Attributes:
        concept: The word list.
        methods: Each method's `MethodResult`, by name.
        pool: The states that `steer` draws from.
        examples: One row for each test context.
        pairing: Holds the estimates under "METHOD/FIELD".
    """

    STUDY_NAME = "probe"
    FORMAT = Format(
        name="run",
        version=3,
        file="results.json",
        keys=("verdict", "settings", "notes", "methods", "concept"),
        apart=("examples",),
        files=(_POOL_FILE, *_TABLE_FILES, *map(_SUBSPACE_FILE.format, [*FINDERS, GIVEN])),
    )

    concept: Concept
    methods: dict[str, MethodResult]
    pool: Pool
    examples: list[Row]

    @property
    def main_method(self) -> str:
        """The method that the verdict judges, the report shows first and `steer` uses."""
        return self.settings["main_method"]

    @property
    def control_fields(self) -> list[str]:
        """For each value, the field with the success rate of setting the concept to it (do).

        That is the fraction of the model's correct choices that flip. A run that was not assessed
        did not measure it, and has the fraction of contexts in which the value wins.
        """
        prefix = "do_opposite_" if self.verdict.supported is None else "do_turned_"
        return [prefix + value for value in self.concept.values]

    def to_rows(self, *, by_condition: bool = False) -> list[Row]:
        """Returns a flat row for each method, for pandas. Intervals end in `_low` and `_high`.

        With `by_condition` there is one for each method and condition of `probe`'s `by`.
        """
        if by_condition:
            return [
                {"method": name, "condition": condition, "contexts": summary["contexts"]}
                | _flatten_summary(summary)
                for name, result in self.methods.items()
                for condition, summary in result.conditions.items()
            ]
        return [
            {"method": name, "rank": each.subspace.rank, "converged": each.converged}
            | _flatten_summary({"scores": each.scores | each.control, "intervals": each.intervals})
            | _flatten_summary(each.held_out, "held_out_")
            | _flatten_summary(each.cost)
            for name, each in self.methods.items()
        ]

    def get_condition_rows(self) -> list[Row]:
        """Returns the main method's row for each condition of `by`; none without that option."""
        rows = self.to_rows(by_condition=True)
        return [drop_undefined_shares(row) for row in rows if row["method"] == self.main_method]

    def details(self) -> str:
        """Returns the text that `print` shows, with all the other tables added."""
        report: Any = self.create_report()
        return report.render_text(details=True)

    def encode(self, directory: Path) -> Fields:
        methods = {}
        for name, result in self.methods.items():
            save_subspace(directory / _SUBSPACE_FILE.format(name), result.subspace)
            methods[name] = {key: getattr(result, key) for key in _METHOD_KEYS}
        write_tensors(directory / _POOL_FILE, {key: getattr(self.pool, key) for key in _POOL_KEYS})
        concept = {key: getattr(self.concept, key) for key in _CONCEPT_KEYS}
        return {"methods": methods, "concept": concept | {"words": dict(self.concept.words)}}

    @classmethod
    def decode(cls, directory: Path, content: Fields) -> Fields:
        pool, metadata = read_tensors(directory / _POOL_FILE)
        if "sha256" not in metadata:
            raise InputError(f"{directory / _POOL_FILE} is damaged; make the run again.")
        methods = {}
        for name, stored in content["methods"].items():
            subspace = load_subspace(directory / _SUBSPACE_FILE.format(name))
            methods[name] = MethodResult(
                subspace=complete_origin(subspace, content["settings"]),
                **{key: stored[key] for key in _METHOD_KEYS},
            )
        concept = {key: _convert_lists_to_tuples(item) for key, item in content["concept"].items()}
        return {
            "concept": Concept(**concept),
            "methods": methods,
            "pool": Pool(**{key: pool[key] for key in _POOL_KEYS}),
        }


def load_run(folder: DirectoryPath) -> Run:
    """Opens what `Run.save` or `geoprobe probe --out` wrote. It needs no model."""
    return Run.load(folder)
