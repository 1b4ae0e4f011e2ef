"""A run as text, tables and a page, and in a comparison."""

__lazy_modules__ = ["geoprobe.studies.probe.figures"]

import collections
from collections.abc import Mapping
from typing import Any

import numpy as np

from geoprobe.results.comparison.entry import ComparisonEntry
from geoprobe.results.rendering import spreadsheet, terminal
from geoprobe.results.rendering.columns import (
    Column,
    create_difference_column,
    format_cell,
    format_magnitude,
    get_column,
    get_value_and_interval,
    to_interval_fields,
)
from geoprobe.results.rendering.report import Report
from geoprobe.results.rendering.tables import ReportTable, build_table
from geoprobe.results.verdict import MIN_TOTAL_BITS, NOT_ENOUGH_DATA, format_percent_interval
from geoprobe.scores.definitions import get_score_bounds
from geoprobe.scores.intervals import NON_NEGATIVE, UNIT_INTERVAL, Bounds
from geoprobe.studies.common.text.intervals import NO_INTERVAL_NOTE, adjust_for_test_split
from geoprobe.studies.probe.figures import draw_run_comparison, draw_run_figures
from geoprobe.studies.probe.result import (
    SHARES,
    Row,
    Run,
    SeedVariation,
    drop_undefined_shares,
    list_compared_fields,
)

_EXAMPLES_PER_VALUE = 4
_INNER_LAYER_NOTE = (
    "Inside the model, what is left includes all that later layers fetch from other positions. "
    "`geoprobe trace` shows those, and whether a direction does more than the whole state."
)


def _lacks_interval(run: Run) -> bool:
    rows = run.to_rows() + run.to_rows(by_condition=True)
    lows = [cell for row in rows for field, cell in row.items() if field.endswith("_low")]
    for differences in run.methods[run.main_method].differences.values():
        lows += [low for _, low, _ in differences.values()]
    return None in lows


def _get_method_rows(run: Run) -> dict[str, Row]:
    return {row["method"] + ("" if row["converged"] else " (!)"): row for row in run.to_rows()}


def _build_condition_table(run: Run) -> ReportTable:
    rows = {
        f"{row['condition']} (n = {row['contexts']:,})": row for row in run.get_condition_rows()
    }
    fields = ["accuracy", "total", *SHARES[:2], *run.control_fields]
    return build_table(f"{run.main_method}, by {run.settings['by']}", fields, rows)


def _build_variation_table(run: Run) -> ReportTable:
    variations = {name: each.variation for name, each in run.methods.items() if each.variation}
    fields = SHARES[:2] + run.control_fields
    fields = [field for field in fields if all(field in v["scores"] for v in variations.values())]

    def format_cells(variation: SeedVariation) -> list[tuple[str, str]]:
        angles = np.array(variation["angles"])[np.triu_indices(len(variation["seeds"]), 1)]
        cells = [
            (f"{np.mean(scores):.1%}", f"±{100 * np.std(scores, ddof=1):.1f}")
            for scores in (variation["scores"][field] for field in fields)
        ]
        return [*cells, (f"{angles.mean():.0f}°", f"(≤ {angles.max():.0f}°)")]

    angle = Column("angles", "angle", "between two seeds' subspaces: the mean, and the largest")
    return ReportTable(
        f"Over {run.settings['seeds']} splits and fits: mean ± standard deviation",
        [*map(get_column, fields), angle],
        [(name, format_cells(variation)) for name, variation in variations.items()],
    )


def _build_difference_table(run: Run) -> ReportTable:
    rows = collections.defaultdict[str, Row](dict)
    for name, differences in run.methods[run.main_method].differences.items():
        for field, difference in differences.items():
            rows[name] |= to_interval_fields(f"{field}_difference", difference)
    columns = [create_difference_column(get_column(field)) for field in SHARES + run.control_fields]
    title = f"{run.main_method} less each method, in points, with paired intervals"
    return build_table(title, columns, rows)


def _build_detail_tables(run: Run) -> list[ReportTable]:
    rows = _get_method_rows(run)
    total = " ".join(format_cell(next(iter(rows.values())), "total"))
    shares = ["subspace_info_counterfactual_share", "erasure_counterfactual_share"]
    concept = ["subspace_info", "erasure", "encapsulation", "reconstructed"]
    other = ["word_info", "containment", "stability", "spillover", "spillover_anywhere"]
    erased = ["accuracy", "erased_accuracy", "probe_accuracy", "erased_probe_accuracy"]
    control = [f"do_{kind}_{v}" for kind in ("opposite", "unambiguous") for v in run.concept.values]
    cost_title = "The cost of erasure, on {tokens:,} tokens of {kind}"
    cost = ["perplexity", "erased_perplexity", "erased_kl"]
    fields_by_title = {
        f"Bits about the concept, of a total of {total}": [*concept, "counterfactual_total"],
        "Shares of the swapped total": shares,
        "Bits about everything else": other,
        "Accuracy before and after erasure": [*erased, "majority_accuracy"],
        "Forced choice under do": control,
        cost_title.format(**run.settings["ordinary_text"]): cost,
    }
    tables = [build_table(title, fields, rows) for title, fields in fields_by_title.items()]
    return [*tables, _build_difference_table(run)]


def _format_flip_rates(run: Run) -> str:
    """Returns a sentence on how often do flips the model's choice; "" if that is unmeasured."""
    control = run.methods[run.main_method].control
    rates = {value: control.get(f"do_turned_{value}") for value in run.concept.values}
    phrases = [f"to {value} in {rate:.0%}" for value, rate in rates.items() if rate is not None]
    if not phrases:
        return ""
    listed = " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))
    return f" Where the model rightly picks another value, setting it turns the choice {listed}."


def _get_bounds(run: Run, field: str) -> Bounds:
    """Returns the range of `field`, which is one of `list_compared_fields`."""
    if field in ("total", "containment", "stability"):
        return get_score_bounds(field, len(run.concept.values))
    return NON_NEGATIVE if field in SHARES else UNIT_INTERVAL


class RunReport(Report[Run]):
    """Presents a run."""

    def format_title(self) -> str:
        return f"{self.result.concept.name} in {self.result.settings['model']['name']}"

    def format_answer(self) -> str:
        """Returns the finding. It claims nothing that the verdict does not support."""
        run = self.result
        main = run.methods[run.main_method]
        total, rank = main.scores["total"], main.subspace.rank
        subject = f"{run.main_method} {'direction' if rank == 1 else f'subspace of rank {rank}'}"
        if run.verdict.outcome == NOT_ENOUGH_DATA:
            return f"This run cannot tell whether the {subject} keeps {run.concept.name}."
        if run.verdict.supported is False:
            return f"This run does not show that the {subject} keeps {run.concept.name}."
        if total < MIN_TOTAL_BITS:
            return (
                f"The model's states say almost nothing about {run.concept.name} in these contexts "
                f"({total:.3f} bits), so there is little for a subspace to hold."
            )
        held, left = (
            format_percent_interval(main.scores[f], *main.intervals[f]) for f in SHARES[:2]
        )
        return (
            f"The {subject} holds {held} of the {total:.2f} bits that the test states have "
            f"about {run.concept.name}, and erasing it leaves {left}.{_format_flip_rates(run)}"
        )

    def format_heading(self) -> str:
        run, settings = self.result, self.result.settings
        source, counts = settings["source"], settings["contexts"]
        kinds = {"sampled": "sampled text", "text": "your text", "examples": "examples"}
        site = "" if settings["layer"] is None else f", layer {settings['layer']}"
        heading = (
            f"The concept “{settings['concept']}” in {settings['model']['name']}{site}, with the "
            f"values {run.concept.describe()}: {counts['train']:,} training and {counts['pool']:,} "
            f"validation contexts from {kinds[source['kind']]}, {counts['test']:,} test contexts"
            f"{' from test examples' if 'test_files' in source else ''}."
        )
        if cost := run.methods[run.main_method].cost:
            perplexity = format_magnitude(cost["scores"]["perplexity"])
            heading += f" The perplexity before erasure is {perplexity}."
        return heading

    def get_notes(self) -> list[str]:
        notes = list(self.result.notes)
        if _lacks_interval(self.result):
            notes.append(NO_INTERVAL_NOTE)
        if self.result.settings["layer"] is not None:
            notes.append(_INNER_LAYER_NOTE)
        return notes

    def build_tables(self, details: bool = False) -> list[ReportTable]:
        """Returns the main table and those of `by` and `seeds`; with `details` all others too."""
        run = self.result
        fields = [*SHARES, *run.control_fields, "erased_perplexity"]
        main = build_table("Methods compared", fields, _get_method_rows(run))
        tables = [main, _build_condition_table(run), _build_variation_table(run)]
        if details:
            tables += _build_detail_tables(run)
        return [table for table in tables if table.rows and table.columns]

    def select_intervention_examples(self, value: str) -> list[Row]:
        """Returns the first example rows of another `value`, one per group, successful or not."""
        field = f"{self.result.main_method}_do_{value}"
        rows = [r for r in self.result.examples if r["value"] != value and r[field] is not None]
        first_by_group = {row["group"]: row for row in reversed(rows)}
        return list(reversed(first_by_group.values()))[:_EXAMPLES_PER_VALUE]

    def render_text(self, details: bool = False) -> str:
        notes = self.get_notes()
        paragraphs = [
            terminal.format_verdict(self.result.verdict, self.format_answer()),
            terminal.wrap_paragraph(f"{self.format_heading()} Intervals are 95%."),
            *terminal.render_tables(self.build_tables(details)),
            f"Notes\n{terminal.format_bullets(notes)}" if notes else "",
            "" if details else "--details, or run.details(), prints the other tables.",
        ]
        return "\n\n".join(filter(None, paragraphs))

    def render_extra_files(self) -> dict[str, str]:
        files = {"examples.csv": spreadsheet.render_rows(self.result.examples)}
        if rows := self.result.to_rows(by_condition=True):
            files["conditions.csv"] = spreadsheet.render_rows(rows)
        return files

    def draw_figures(self) -> dict[str, Any]:
        return draw_run_figures(self.result)

    def list_compared_methods(self) -> list[str]:
        return list(dict.fromkeys([self.result.main_method, *self.result.methods]))

    def build_comparison_entry(self, method: str) -> ComparisonEntry:
        run, layer = self.result, self.result.settings["layer"]
        (scores,) = (drop_undefined_shares(row) for row in run.to_rows() if row["method"] == method)
        fields = [field for field in list_compared_fields(run.concept.values) if field in scores]
        depth = 1.0 if layer is None else (layer + 1) / run.settings["model_layers"]
        row = {"layer": layer, "depth": depth}
        estimates = {}
        for field in fields:
            row |= to_interval_fields(field, get_value_and_interval(scores, field))
            bounds = _get_bounds(run, field)
            estimate = run.pairing.get_estimate(f"{method}/{field}", scores[field], bounds)
            estimates[field] = (
                adjust_for_test_split(estimate, run.settings["source"]) if estimate else None
            )
        columns = [
            get_column(field) for field in fields if field not in ("containment", "stability")
        ]
        return ComparisonEntry(
            row, columns, estimates, [row], {"": run.methods[method].subspace}, [""]
        )

    @classmethod
    def draw_comparison(
        cls, results: Mapping[str, Run], entries: Mapping[str, ComparisonEntry]
    ) -> Any:
        return draw_run_comparison(results, entries)
