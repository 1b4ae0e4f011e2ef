"""Presents a detector as text, tables and a page, alone and in a comparison."""

__lazy_modules__ = ["geoprobe.studies.detect.figures"]  # it imports matplotlib

from collections.abc import Mapping
from typing import Any

from geoprobe.results.comparison.entry import ComparisonEntry
from geoprobe.results.rendering import terminal
from geoprobe.results.rendering.columns import Column, format_cell, get_value_and_interval
from geoprobe.results.rendering.report import Report
from geoprobe.results.rendering.tables import ReportTable, build_table
from geoprobe.results.verdict import format_percent_interval
from geoprobe.studies.detect.figures import draw_by_depth, draw_by_layer, draw_histogram
from geoprobe.studies.detect.pooling import LAST, MEAN
from geoprobe.studies.detect.result import ACCURACY, Detector
from geoprobe.studies.detect.scoring import render_token_scores

_AUROC = Column(
    "auroc", "AUROC", "how often a text of a value outscores one of another; chance is 50%", "share"
)
_RECALL = Column(
    "recall", "recall at 1%", "texts of a value found, when 1% of the others are too", "share"
)
_CALIBRATION = Column(
    "calibration_error",
    "calibration error",
    "the mean gap between the top probability and how often it is right",
    "text",
)
_POOLING_PHRASES = {MEAN: "the mean over a text's tokens", LAST: "a text's last token"}
_PRINTED_MISTAKE_COUNT = 3


def _get_cells(row: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a row for a table, without the metrics for which its set had too few texts."""
    cells = {key: value for key, value in row.items() if value is not None}
    if "calibration_error" in cells:
        cells["calibration_error"] = f"{cells['calibration_error']:.3f}"
    return cells


class DetectorReport(Report[Detector]):
    """Presents a detector."""

    def format_title(self) -> str:
        return f"Detecting {self._format_subject()}"

    def _format_subject(self) -> str:
        return f"{self.result.settings['rows']['name']} in {self.result.settings['model']['name']}"

    def format_answer(self) -> str:
        row, values, use = self.result.chosen, self.result.values, self.result.use
        is_binary = len(values) == 2
        classes = (
            f"“{values[0]}” from “{values[1]}”" if is_binary else f"{len(values)} values apart"
        )
        text = (
            f"At layer {row['layer']}, the {row['method'].replace('-', ' ')} on "
            f"{_POOLING_PHRASES[row['pooling']]} tells {classes} with a balanced accuracy of "
            f"{format_percent_interval(*get_value_and_interval(row, 'accuracy'))}."
        )
        if use is None:
            return f"{text} This is about reading the concept, not about whether the model uses it."
        turned = format_percent_interval(*get_value_and_interval(use, "turned"))
        return f"{text} Moving along it turns {turned} of the model's own answer."

    def format_heading(self) -> str:
        counts, fold_count = self.result.settings["texts"], self.result.settings["fold_count"]
        if fold_count is None:  # selected on the validation split alone
            return (
                f"{self._format_subject()}: fitted on {counts['training']:,} texts, chosen on "
                f"{counts['validation']:,} and measured on {counts['test']:,}. The choice and the "
                "controls were fitted again on the first two parts."
            )
        fitted_count = counts["training"] + counts["validation"]
        return (
            f"{self._format_subject()}: chosen by {fold_count}-fold cross-validation and fitted on "
            f"{fitted_count:,} texts, and measured on {counts['test']:,}."
        )

    def build_tables(self) -> list[ReportTable]:
        tables = []
        for set_row in self.result.sets:
            name = set_row["set"]
            rows = {"detector": _get_cells(set_row)}
            rows |= {c["control"]: _get_cells(c) for c in self.result.controls if c["set"] == name}
            title = f"{name[0].upper()}{name[1:]} ({set_row['texts']:,} texts)"
            tables.append(build_table(title, [ACCURACY, _AUROC, _RECALL, _CALIBRATION], rows))
        return tables

    def build_layer_table(self) -> ReportTable:
        """Returns the test accuracy of every layer, pooling and method."""
        rows: dict[str, list[tuple[str, str]]] = {}
        for row in self.result.rows:
            value, interval = format_cell(row, "accuracy", "share")
            marker = "*" if row["chosen"] else ""
            rows.setdefault(f"layer {row['layer']}", []).append((marker + value, interval))
        labels = dict.fromkeys(f"{row['method']}, {row['pooling']}" for row in self.result.rows)
        columns = [Column("", label, "") for label in labels]
        return ReportTable("Test accuracy by layer; * marks the choice", columns, [*rows.items()])

    def render_mistakes(self) -> str:
        """Returns the misclassified texts as HTML, with each token coloured by its score."""
        return render_token_scores(self.result.mistakes, whole_page=False)

    def render_text_body(self) -> list[str]:
        mistakes = [
            f"  {terminal.flatten_text(row['label'])}, "
            f"read as {terminal.flatten_text(row['value'])} "
            f"({row['probabilities'][row['value']]:.0%}): {terminal.flatten_text(row['text'])}"[
                :110
            ]
            for row in self.result.mistakes[:_PRINTED_MISTAKE_COUNT]
        ]
        return [
            *super().render_text_body(),
            terminal.render_table(self.build_layer_table(), max_intervals=1),
            "\n".join(["The surest mistakes", *mistakes]) if mistakes else "",
        ]

    def draw_figures(self) -> dict[str, Any]:
        return {"layers": draw_by_layer(self.result), "scores": draw_histogram(self.result)}

    def list_compared_methods(self) -> list[str]:
        return ["chosen"]

    def build_comparison_entry(self, method: str) -> ComparisonEntry:
        detector, row = self.result, dict[str, Any](self.result.chosen)
        layer_count = detector.settings["model"]["layers"] or len(detector.settings["layers"])
        columns = [
            ACCURACY,
            _AUROC,
            *(Column(key, key, "", "text") for key in ("layer", "pooling")),
        ]
        estimates = {
            key: detector.pairing.get_estimate(key, row[key]) for key in ("accuracy", "auroc")
        }
        curve = [
            {**point, "depth": (point["layer"] + 1) / layer_count}
            for point in detector.get_curve(row["method"], row["pooling"])
        ]
        return ComparisonEntry(row, columns, estimates, curve, {"": detector.subspace}, [""])

    @classmethod
    def draw_comparison(
        cls, results: Mapping[str, Detector], entries: Mapping[str, ComparisonEntry]
    ) -> Any:
        return draw_by_depth({name: entry.curve for name, entry in entries.items()})
