"""A seventh study, which measures the mean norm of some texts' final states."""

import dataclasses

import numpy as np

from geoprobe.results.base import Result
from geoprobe.results.comparison.entry import ComparisonEntry
from geoprobe.results.pairing import Pairing
from geoprobe.results.rendering import plotting
from geoprobe.results.rendering.columns import Column
from geoprobe.results.rendering.report import Report
from geoprobe.results.rendering.tables import build_table
from geoprobe.results.storage.format import Format
from geoprobe.results.verdict import Check, Verdict
from geoprobe.scores.intervals import as_columns, mean
from geoprobe.storage.tensors import read_tensors, write_tensors
from geoprobe.studies.common.checks import decide_threshold
from geoprobe.studies.common.command import Command
from geoprobe.studies.common.option_types import NAMES, NON_NEGATIVE_COUNT, StudyOptions
from geoprobe.studies.common.options import option
from geoprobe.studies.common.study import Study

NORM = Column("norm", "mean norm", "the length of a text's state")
ARRAYS = "norms.safetensors"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToyOptions(StudyOptions):
    texts: list[str] = option(None, NAMES, "The texts to encode.")
    shift: int = option(0, NON_NEGATIVE_COUNT, "Added to every norm.")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Toy(Result):
    STUDY_NAME = "toy"
    FORMAT = Format("toy", 1, "toy.json", ("verdict", "settings", "notes", "row"), (ARRAYS,))

    row: dict[str, float]
    norms: np.ndarray

    def encode(self, directory):
        write_tensors(directory / ARRAYS, {"norms": self.norms})
        return {}

    @classmethod
    def decode(cls, directory, content):
        return read_tensors(directory / ARRAYS)[0]

    def to_rows(self):
        return [self.row]


def run_toy(model, options):
    norms = np.linalg.norm(model.encode(options.texts), axis=1) + options.shift
    groups = np.arange(len(norms))
    estimate = mean(norms, np.ones(len(norms)), groups)
    return Toy(
        settings=options.to_settings(model),
        verdict=Verdict({"norm": Check(decide_threshold(estimate, 0), "The states are not 0.")}),
        pairing=Pairing.from_estimates(
            [[text] for text in options.texts], groups, {"norm": estimate}
        ),
        row=as_columns({"norm": estimate}),
        norms=norms,
    )


class ToyReport(Report[Toy]):
    def format_title(self):
        return "Norms"

    def format_answer(self):
        return f"The mean norm is {self.result.row['norm']:.2f}."

    def format_heading(self):
        return f"It is of {len(self.result.norms)} texts."

    def build_tables(self):
        return [build_table("Norms", [NORM], {"final state": self.result.row})]

    def draw_figures(self):
        return {"norm": plotting.draw_dot_plot({"final state": self.result.row}, "Norms", [NORM])}

    def list_compared_methods(self):
        return ["encoding"]

    def build_comparison_entry(self, method):
        row = self.result.row
        estimates = {"norm": self.result.pairing.get_estimate("norm", row["norm"])}
        return ComparisonEntry(row, [NORM], estimates, [], {}, [])

    @classmethod
    def draw_comparison(cls, results, entries):
        return plotting.draw_dot_plot(
            {name: each.row for name, each in entries.items()}, "Norms", [NORM]
        )


class ToyCommand(Command):
    """Measure the norms of states."""


STUDY = Study(
    name="toy",
    summary="measure the norms of states",
    options_type=ToyOptions,
    run=run_toy,
    result_type=Toy,
    report_type=ToyReport,
    command_type=ToyCommand,
)
