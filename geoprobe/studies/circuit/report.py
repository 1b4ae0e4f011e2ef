"""A circuit as text, as tables and as a page."""

__lazy_modules__ = ["geoprobe.studies.circuit.figures"]  # it imports matplotlib

from collections.abc import Mapping
from typing import Any

import numpy as np

from geoprobe.results.comparison.entry import ComparisonEntry
from geoprobe.results.rendering import terminal
from geoprobe.results.rendering.columns import (
    Column,
    format_cell,
    get_column,
    get_value_and_interval,
    to_interval_fields,
)
from geoprobe.results.rendering.report import Report
from geoprobe.results.rendering.tables import ReportTable, build_table
from geoprobe.results.rendering.templates import format_example_lines
from geoprobe.results.verdict import format_percent_interval
from geoprobe.scores.intervals import UNBOUNDED, UNIT_INTERVAL
from geoprobe.studies.circuit.figures import draw_circuit, draw_curves
from geoprobe.studies.circuit.result import (
    HEAD_INPUTS,
    RANDOM_COMPONENTS,
    TARGET_SHARE,
    TOP_COMPONENTS,
    TOP_HEADS,
    Circuit,
    Component,
    ComponentRow,
    RankedField,
    SubspaceSite,
)

_MAX_TABLE_EFFECTS, _MAX_TABLE_SHARES = 15, 8
_MAX_ANSWER_EFFECTS, _MAX_ANSWER_SHARES = 3, 2
_MIN_SHOWN_ESTIMATE = 0.05  # nats
_HEADS_PER_LINE = 16  # of the heat map, in a terminal

_EFFECT_COLUMNS = [
    Column("log_odds", "measured", "log odds in nats, by patching the test pairs"),
    Column("estimate", "estimated", "the same, from gradients on the training pairs", "text"),
]
_HEAD_COLUMNS = [
    Column("region", "acts at", "the region at which its output matters most", "text"),
    Column("log_odds", "there", "that effect, in nats"),
    *(
        Column(name, name, "the effect when only this input of the head is swapped")
        for name in HEAD_INPUTS
    ),
    Column("attention", "attends to", "in the base, from that region's last token", "text"),
]
_SHARE_LEGENDS = {
    "writes": "its share of the subspace's change from base to source",
    "reads": "the share of the subspace's effect that enters through its input",
}
_SIZE_LEGEND = f"so many were picked to carry {TARGET_SHARE:.0%} when patched alone"
_KEPT_LEGEND = "the share that those components keep with the rest corrupted"
_COMPARISON_COLUMNS = [
    Column("largest", "largest heads", "as the circuit ranks them", "text"),
    Column("components", "components", _SIZE_LEGEND, "text"),
    Column("heads", "heads", "the same without the MLPs", "text"),
    Column("kept", "kept alone", _KEPT_LEGEND, "share"),
    get_column("accuracy"),
    Column("full", "full effect", "log odds when all components are patched, in nats"),
]


def _format_percent(row: Mapping[str, Any], field: str) -> str:
    value, low, high = get_value_and_interval(row, field)
    return format_percent_interval(value, low, high)


class CircuitReport(Report[Circuit]):
    """Presents a circuit. Every estimate that is no measurement is marked by "~"."""

    HAS_VERDICT = False
    MAP_LEGEND = (
        "Log odds in nats when one component's output is swapped. A plain number is measured on "
        "the test pairs; one after ~ is only estimated, from gradients on the training pairs."
    )

    def format_title(self) -> str:
        settings = self.result.settings
        return f"Heads and MLPs for {settings['task']['name']} in {settings['model']['name']}"

    def _format_site(self, site: SubspaceSite) -> str:
        return f"layer {site['layer']}, “{self.result.regions[site['region']]}”"

    def _format_set(self, kind: str, candidates: str, complement: str) -> str | None:
        """Returns a sentence with the selected set's two shares; None if no set was selected."""
        patched = self.result.get_selected_point(kind)
        if not patched:
            return None
        verb = "carries" if patched["size"] == 1 else "carry"
        text = f"{patched['size']} of {candidates} {verb} {_format_percent(patched, 'share')}"
        text += " of the full effect when patched alone"
        if kept := self.result.get_selected_point(kind, kept=True):
            share = _format_percent(kept, "share")
            return f"{text}, and {share} when kept alone with {complement} corrupted."
        return f"{text}; the set was not measured kept alone."

    def _format_top_sets(self) -> str:
        head_count = sum(row["head"] is not None for row in self.result.components)
        component_count = self.result.settings["model_layers"] + head_count
        components = self._format_set(TOP_COMPONENTS, f"{component_count} components", "the rest")
        if not components:
            return (
                f"No set that was patched alone carries {TARGET_SHARE:.0%} of the full effect on "
                f"the {self.result.picks['on']} pairs."
            )
        heads = self._format_set(TOP_HEADS, f"{head_count} heads", "the other heads")
        return f"{components} Among heads only, {heads}" if heads else components

    def _format_single_effects(self) -> str:
        rows = self.result.list_largest()[:_MAX_ANSWER_EFFECTS]
        if not rows:
            return "No component was measured alone; all are estimates."
        clauses = ["{component} moves the log odds by {log_odds:z.2f} nats".format_map(rows[0])]
        clauses += ["{component} by {log_odds:z.2f}".format_map(row) for row in rows[1:]]
        return f"Patched alone, {', '.join(clauses)}."

    def _format_largest_shares(self, field: RankedField) -> str:
        rows = self.result.list_largest(field)[:_MAX_ANSWER_SHARES]
        return " and ".join(f"{r['component']} {field} {_format_percent(r, field)}" for r in rows)

    def format_answer(self) -> str:
        result = self.result
        sentences = [self._format_top_sets()] if result.curve else []
        sentences.append(self._format_single_effects())
        if result.site:
            writers = self._format_largest_shares("writes")
            sentences.append(f"Of the subspace at {self._format_site(result.site)}, {writers}.")
            if result.site["layer"] == result.settings["model_layers"] - 1:
                sentences.append("No head or MLP comes after that layer to read it.")
            elif readers := self._format_largest_shares("reads"):
                sentences.append(f"Of its effect, {readers}.")
        if result.picks["on"] == "test":
            sentences.append("These were picked on the test pairs, which flatters their numbers.")
        elif result.curve or result.site or result.list_largest():
            sentences.append("These were picked on training pairs, and measured on test pairs.")
        return " ".join(sentences)

    def format_heading(self) -> str:
        settings, overall = self.result.settings, self.result.overall
        is_reversed = settings["direction"] == "into-source"
        reversal = " Bases and sources have changed places." if is_reversed else ""
        heading = (
            f"On the task “{settings['task']['name']}” in {settings['model']['name']}, effects are "
            f"estimated on {settings['pairs']['train']:,} training pairs and measured on "
            f"{settings['pairs']['test']:,} test pairs.{reversal} Unaided, the model picks the "
            f"right answer in {_format_percent(overall, 'accuracy')} of those. The full effect is "
            f"{' '.join(format_cell(overall, 'full'))} nats."
        )
        rows = self.result.list_largest()
        estimates = np.array([row["estimate"] for row in rows])
        effects = np.array([row["log_odds"] for row in rows])
        if len(rows) < 3 or not (estimates.std() and effects.std()):  # no useful correlation
            return heading
        return (
            f"{heading} Over the {len(rows)} measured components, the estimates have a correlation "
            f"of {np.corrcoef(estimates, effects)[0, 1]:.2f} with the measurements, and are off by "
            f"at most {np.abs(estimates - effects).max():.2f} nats."
        )

    def format_example(self) -> list[str]:
        """Returns a test pair's base and source."""
        return format_example_lines(self.result.example)

    @staticmethod
    def format_map_cell(row: ComponentRow | None) -> str:
        """Returns a measurement, an estimate after "~", or a dot for a negligible estimate."""
        if row is None:
            return ""
        if row["exact"]:
            return f"{row['log_odds']:z.2f}"
        estimate = row["estimate"] or 0
        return f"~{estimate:.1f}" if abs(estimate) >= _MIN_SHOWN_ESTIMATE else "·"

    def render_text_body(self) -> list[str]:
        example = "base:   {}\nsource: {}".format(*self.format_example())
        paragraphs = [example, terminal.wrap_paragraph(self.MAP_LEGEND)]
        columns, rows, _ = self.result.build_heat_map()
        starts = range(0, len(columns) - 1, _HEADS_PER_LINE)
        for start, stop in zip(starts, [*starts[1:], None], strict=True):  # the last has the MLP
            grid = [["layer", *columns[start:stop]]]
            for layer, cells in enumerate(rows):
                grid.append([str(layer), *map(self.format_map_cell, cells[start:stop])])
            paragraphs.append("\n".join(terminal.align_columns(grid)))
        return paragraphs + super().render_text_body()

    def _build_effects_table(self) -> ReportTable:
        rows = {
            row["component"]: {**row, "estimate": f"~{row['estimate']:z.2f}"}
            for row in self.result.list_largest()[:_MAX_TABLE_EFFECTS]
        }
        title = f"The largest components on the {self.result.picks['on']} pairs"
        return build_table(title, _EFFECT_COLUMNS, rows)

    def _build_heads_table(self) -> ReportTable:
        regions, rows = [*self.result.regions, "the opening"], {}
        for head, attended in zip(self.result.heads, self.result.picks["attended"], strict=True):
            (effect,) = (each for each in head["regions"] if each["region"] == head["region"])
            weight = [*head["attention"], 1 - sum(head["attention"])][attended]
            attention = f"{regions[attended]} {weight:z.0%}" if head["attention"] else "(recurrent)"
            labels = {"region": regions[head["region"]], "attention": attention}
            rows[Component(head["layer"], head["head"]).name] = {**head, **effect, **labels}
        return build_table("How the largest heads work", _HEAD_COLUMNS, rows)

    def _build_curve_table(self, title: str, kept: bool = False) -> ReportTable:
        sizes = {point["size"] for point in self.result.get_curves().get(RANDOM_COMPONENTS, [])}
        sizes.update(filter(None, self.result.picks["sizes"].values()))
        table = ReportTable(title, [Column("", str(size), "") for size in sorted(sizes)], [])
        for kind, points in self.result.get_curves(kept).items():
            cells = {point["size"]: format_cell(point, "share", "share") for point in points}
            table.rows.append((kind, [cells.get(size, ("-", "")) for size in sorted(sizes)]))
        return table

    def _build_shares_table(self, title: str, field: RankedField) -> ReportTable:
        ranked = self.result.list_largest(field)
        rows = {row["component"]: row for row in ranked[:_MAX_TABLE_SHARES]}
        table = build_table(title, [Column(field, field, _SHARE_LEGENDS[field], "share")], rows)
        if others := [row[field] or 0 for row in ranked[_MAX_TABLE_SHARES:]]:
            table.rows.append((f"{len(others)} others", [(f"{sum(others):z.1%}", "")]))
        return table

    def build_tables(self) -> list[ReportTable]:
        tables = [
            self._build_effects_table(),
            self._build_heads_table(),
            self._build_curve_table("Patched alone: the share of the full effect, by set size"),
            self._build_curve_table(
                "Kept alone, the rest corrupted: the share that remains", kept=True
            ),
        ]
        if site := self.result.site:
            location, effect = self._format_site(site), " ".join(format_cell(site, "log_odds"))
            tables += [
                self._build_shares_table(f"Who writes the subspace at {location}", "writes"),
                self._build_shares_table(f"Who reads it; its swap gives {effect} nats", "reads"),
            ]
        return [table for table in tables if table.rows]

    def draw_figures(self) -> dict[str, Any]:
        return draw_circuit(self.result)

    def list_compared_methods(self) -> list[str]:
        return ["patching"]

    def build_comparison_entry(self, method: str) -> ComparisonEntry:
        result = self.result
        heads = [
            f"{r['layer']}.{r['head']}" for r in result.list_largest() if r["head"] is not None
        ]
        row: dict[str, Any] = {"largest": ", ".join(heads[:_MAX_ANSWER_EFFECTS])}
        for field, kind in (("components", TOP_COMPONENTS), ("heads", TOP_HEADS)):
            if point := result.get_selected_point(kind):
                row[field] = point["size"]
        estimates = {
            field: result.pairing.get_estimate(field, result.overall[field], bounds)
            for field, bounds in (("accuracy", UNIT_INTERVAL), ("full", UNBOUNDED))
        }
        if kept := result.get_selected_point(TOP_COMPONENTS, kept=True):
            row |= to_interval_fields("kept", get_value_and_interval(kept, "share"))
            estimates["kept"] = None
        curve = [dict(point) for point in result.get_curves().get(TOP_HEADS, [])]
        return ComparisonEntry(row | result.overall, _COMPARISON_COLUMNS, estimates, curve, {}, [])

    @classmethod
    def draw_comparison(
        cls, results: Mapping[str, Circuit], entries: Mapping[str, ComparisonEntry]
    ) -> Any:
        curves = {name: entry.curve for name, entry in entries.items()}
        return draw_curves("The top heads, patched alone", curves)
