"""A trace as text, as tables, as a page and in a comparison."""

__lazy_modules__ = ["geoprobe.studies.trace.figures"]  # it imports matplotlib

from collections.abc import Mapping, Sequence
from typing import Any

from geoprobe.results.comparison.entry import ComparisonEntry
from geoprobe.results.rendering import terminal
from geoprobe.results.rendering.columns import (
    Column,
    format_cell,
    get_column,
    to_interval_fields,
    truncate_text,
)
from geoprobe.results.rendering.report import Report
from geoprobe.results.rendering.tables import ReportTable, attach_legends, build_table
from geoprobe.results.rendering.templates import format_example_lines
from geoprobe.results.verdict import format_percent_interval
from geoprobe.scores.interchange import OVERSHOOT, is_clear
from geoprobe.scores.intervals import UNIT_INTERVAL, Estimate, as_columns, weighted_sum
from geoprobe.studies.trace.answer import format_answer
from geoprobe.studies.trace.figures import draw_depth_curves, draw_figures
from geoprobe.studies.trace.heatmaps import Heatmap, build_effect_maps, build_information_maps
from geoprobe.studies.trace.result import Trace
from geoprobe.studies.trace.sites import WHOLE, has_effect, index_by_site, is_reversed

_SCORE_FIELDS = ["interchange_accuracy", "top_token", "cause", "isolation", "kl", "subspace_info"]
_SCORE_FIELDS += ["erasure", "containment", "stability", "spillover"]
_RANK = Column("rank", "rank", "how many dimensions are swapped", "text")
_OVERSHOOTS = Column("overshoots", "overshoots", "at so many of those sites", "text")
_REVERSED = Column(
    "reversed", "reversed", "at so many of them the whole state works against the source", "text"
)
_WORD_WIDTH, _LINE_WIDTH, _MAP_SPACING = 12, 100, 6


def _render_map(heatmap: Heatmap) -> list[str]:
    grid = [["layer", *(f"{truncate_text(word, _WORD_WIDTH)} " for word in heatmap.words)]]
    for layer, cells in heatmap.rows.items():
        values = ["." if abs(c["log_odds"]) < 0.05 else f"{c['log_odds']:.1f}" for c in cells]
        marks = ["*" if cell["overshoots"] else " " for cell in cells]
        grid.append([str(layer), *map(str.__add__, values, marks)])
    return [heatmap.method, *terminal.align_columns(grid)]


def _render_maps(heatmaps: Sequence[Heatmap]) -> list[str]:
    """Returns paragraphs of maps side by side, as many as fit in a line."""
    maps = list(map(_render_map, heatmaps))
    width = max(map(len, maps[0])) + _MAP_SPACING
    maps_per_line = max(1, (_LINE_WIDTH + _MAP_SPACING) // width)
    return [
        "\n".join(
            "".join(line.ljust(width) for line in lines).rstrip()
            for lines in zip(*maps[start : start + maps_per_line], strict=True)
        )
        for start in range(0, len(maps), maps_per_line)
    ]


def _average_over_layers(trace: Trace, method: str, signs: Sequence[int] | None = None) -> Estimate:
    """Averages a method's log odds, times `signs`, over each layer's site of largest effect."""
    estimates = [trace.estimate_log_odds(site, method) for site in trace.sites.largest]
    weights = [sign / len(estimates) for sign in signs or [1] * len(estimates)]
    return weighted_sum(estimates, weights)


class TraceReport(Report[Trace]):
    """Presents a trace."""

    OVERSHOOT_MEANING = (
        f"overshoots: its log odds pass the whole state's by over {OVERSHOOT} nats, so it shows "
        "how to steer the model there, and not what the model keeps"
    )
    REVERSED_MEANING = (
        "Below 0 the effect is reversed: the swap moves the choice away from the source's answer."
    )

    def format_title(self) -> str:
        return f"{self.result.settings['task']['name']} in {self.result.settings['model']['name']}"

    def format_answer(self) -> str:
        return format_answer(self.result)

    def _describe_accuracy(self) -> str:
        accuracy, settings = self.result.accuracy, self.result.settings
        value = format_percent_interval(accuracy["value"], accuracy["low"], accuracy["high"])
        is_of_test_pairs = accuracy["pairs"] == settings["pairs"]["test"]
        pairs = "the test pairs" if is_of_test_pairs else "all these pairs"
        text = f"Unaided, the model picks the right answer in {value} of {pairs}"
        if settings["only_correct"]:
            text = "Only pairs that the model gets right were kept"
        if "top_token" in accuracy:
            text += f", and the answer is the top token of all in {accuracy['top_token']:.0%}"
        return f"{text}."

    def format_heading(self) -> str:
        settings = self.result.settings
        text = (
            f"The task “{settings['task']['name']}” in {settings['model']['name']}: "
            f"{settings['pairs']['train']:,} training and {settings['pairs']['test']:,} test "
            f"pairs. {self._describe_accuracy()}"
        )
        extent = []
        if settings["tokens"] == "all":
            extent.append("all tokens of its region")
        if settings["window"] > 1:
            extent.append(f"in {settings['window']} layers, from its own up")
        return f"{text} Each cell swaps {' '.join(extent)}." if extent else text

    def format_example(self) -> list[str]:
        """Returns a test pair's base and source, with bars between their regions."""
        return format_example_lines(self.result.example, self.result.task_region_count)

    def build_maps(self) -> tuple[list[Heatmap], list[Heatmap]]:
        """Returns the maps of log odds, and those of the information scores."""
        return build_effect_maps(self.result), build_information_maps(self.result)

    def _build_map_table(self) -> ReportTable:
        """Returns the main method's map of log odds, or else the whole state's."""
        trace = self.result
        method = trace.mapped_method or WHOLE
        heatmap = next(each for each in build_effect_maps(trace) if each.method == method)
        rows = []
        for layer, cells in heatmap.rows.items():
            texts = [f"{c['log_odds']:z.1f}{'*' if c['overshoots'] else ''}" for c in cells]
            rows.append((f"layer {layer}", [(text, "") for text in texts]))
        columns = [Column("", trace.regions[region], "") for region in trace.settings["regions"]]
        return ReportTable(heatmap.caption, columns, rows)

    def build_method_tables(self) -> list[ReportTable]:
        """Returns, for each of the best sites, a table of the methods."""
        trace = self.result
        rank = [_RANK] if trace.settings["rank"] is None else []
        fields: list[str | Column] = ["log_odds", *rank, *_SCORE_FIELDS]
        return [
            build_table(trace.format_site_title(site), fields, trace.label_cells(site))
            for site in trace.sites.best
        ]

    def build_rank_tables(self) -> list[ReportTable]:
        """Returns, for each site, a table of the share of the whole state's effect by rank."""
        tables = []
        for site, curves in self.result.group_rank_curves().items():
            ranks = sorted({point["rank"] for points in curves.values() for point in points})
            rows = []
            for label, points in curves.items():
                by_rank = {point["rank"]: point for point in points}
                cells = [format_cell(by_rank.get(rank, {}), "share", "share") for rank in ranks]
                rows.append((f"{label} ({points[0]['pairs']} pairs)", cells))
            title = f"{self.result.format_site_title(site)}: pattern's share of the effect, by rank"
            tables.append(ReportTable(title, [Column("", str(rank), "") for rank in ranks], rows))
        return tables

    def build_tables(self) -> list[ReportTable]:
        return [self._build_map_table(), *self.build_method_tables(), *self.build_rank_tables()]

    def draw_figures(self) -> dict[str, Any]:
        return draw_figures(self.result)

    def render_text_header(self) -> list[str]:
        """Returns the overview: the verdict and the maps. It needs no information scores."""
        base, source = self.format_example()
        heatmaps = build_effect_maps(self.result)
        paragraphs = [
            *super().render_text_header(),
            f"base:   {base}\nsource: {source}",
            "Log odds in nats when the base takes the source's state at a site, or a part of it:",
            *_render_maps(heatmaps),
        ]
        if any(heatmap.has_reversed for heatmap in heatmaps):
            paragraphs.append(self.REVERSED_MEANING)
        return paragraphs

    def render_text_body(self) -> list[str]:
        tables = self.build_method_tables()
        legend = terminal.format_legend(attach_legends(tables)[0][1]) if tables else []
        if any(cell["overshoots"] for cell in self.result.cells):
            legend.append(
                terminal.wrap_paragraph(f"  * {self.OVERSHOOT_MEANING}", subsequent_indent="    ")
            )
        return [
            *(terminal.render_table(table, 1) for table in tables),
            "\n".join(legend),
            *map(terminal.render_table, self.build_rank_tables()),
        ]

    def list_compared_methods(self) -> list[str]:
        methods = [name for name in self.result.settings["methods"] if name != WHOLE]
        return list(dict.fromkeys([self.result.mapped_method or WHOLE, *methods, WHOLE]))

    def _format_site_key(self, layer: int, region: int) -> str:
        is_last = self.result.is_last_word(region)
        return f"layer {layer}, {'the last word' if is_last else self.result.regions[region]}"

    def build_comparison_entry(self, method: str) -> ComparisonEntry:
        """Averages the log odds over sites that the whole state picks, so no method is favoured."""
        trace, sites = self.result, self.result.sites.largest
        cells, whole = index_by_site(trace.cells, method), index_by_site(trace.cells, WHOLE)
        signs = [-1 if is_reversed(whole[site]) else 1 for site in sites]
        estimates = {"overall_whole": _average_over_layers(trace, WHOLE)}
        if method != WHOLE:
            estimates["overall"] = _average_over_layers(trace, method)
            # With their signs removed, reversed effects do not cancel the others in the share.
            if is_clear(total := _average_over_layers(trace, WHOLE, signs)):
                part = _average_over_layers(trace, method, signs)
                estimates["overall_share"] = part.share_of(total)
        accuracy = trace.accuracy
        row = to_interval_fields("accuracy", [accuracy["value"], accuracy["low"], accuracy["high"]])
        row |= as_columns(estimates)
        row["overshoots"] = sum(cells[site]["overshoots"] for site in sites)
        row["reversed"] = signs.count(-1)
        paired_accuracy = trace.pairing.get_estimate("accuracy", row["accuracy"], UNIT_INTERVAL)
        if paired_accuracy and not paired_accuracy.influence.any():
            paired_accuracy = None  # all groups are right, which would give a difference no width
        columns = [_OVERSHOOTS, _REVERSED] if row["reversed"] else [_OVERSHOOTS]
        depth = trace.settings["model_layers"]
        fitted = {self._format_site_key(*k[:2]): k[:2] for k in trace.subspaces if k[2] == method}
        best_sites = sorted(trace.sites.best, key=lambda site: site != trace.sites.judged)
        return ComparisonEntry(
            row=row,
            columns=[*columns, *map(get_column, ["accuracy", *estimates])],
            estimates={"accuracy": paired_accuracy, **estimates},
            curve=[
                {**cells[site], "depth": (site[0] + 1) / depth, "whole": whole[site]["log_odds"]}
                for site in sites
            ],
            subspaces={key: trace.subspaces[*site, method] for key, site in fitted.items()},
            leading=[self._format_site_key(*site) for site in best_sites],
            effects={k: whole[s]["log_odds"] for k, s in fitted.items() if has_effect(whole[s])},
        )

    @classmethod
    def draw_comparison(
        cls, results: Mapping[str, Trace], entries: Mapping[str, ComparisonEntry]
    ) -> Any:
        curves = {name: entry.curve for name, entry in entries.items()}
        return draw_depth_curves(curves, next(iter(entries.values())).row["method"])
