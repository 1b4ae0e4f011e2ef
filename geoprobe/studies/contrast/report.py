"""Presents a contrast as text, as a page and in a comparison."""

__lazy_modules__ = ["geoprobe.studies.contrast.figures"]

from collections.abc import Mapping
from typing import Any

import geoprobe.studies.contrast.figures as figures
from geoprobe.core.display import visible
from geoprobe.core.subspace import Subspace
from geoprobe.results.comparison.entry import ComparisonEntry
from geoprobe.results.rendering import terminal
from geoprobe.results.rendering.columns import Column
from geoprobe.results.rendering.report import Report
from geoprobe.results.rendering.tables import ReportTable, build_table
from geoprobe.studies.contrast.result import CHOSEN, CONTROLS, Contrast, SteeringScoreRow

SHIFT = Column("shift", "shift", "the change in log p(wanted reply) − log p(other reply), in nats")
GAIN = Column(
    "gain", "gain", "that in log p(wanted reply) alone; without it a shift only suppresses"
)
_SIDE_EFFECT = Column(
    "side_effect", "side effect", "KL from the plain model on unrelated prompts, in bits a token"
)
_SCORES = [SHIFT, GAIN, _SIDE_EFFECT]
_LAYER = Column("layer", "layer", "", "text")
_WRONG_WAY = Column("wrong_way", "wrong way", "test contrasts whose shift is below 0", "text")
_COEFFICIENT = Column(
    "dose",
    "dose",
    "in lengths of the mean difference; for do and erasure, 1 is all the way",
    "text",
)
_PRINTED_SAMPLE_COUNT = 3


def _format_score(row: Mapping[str, Any], field: str, digits: int, unit: str) -> str:
    value, low, high = row[field], row[f"{field}_low"], row[f"{field}_high"]
    interval = "no interval" if low is None else f"{low:z.{digits}f} to {high:z.{digits}f}"
    return f"{value:z.{digits}f} {unit} ({interval})"


def _describe_row(row: SteeringScoreRow) -> str:
    return (
        f"Towards “{row['value']}”, {row['method']} at layer {row['layer']} shifts the log odds of "
        f"the test replies by {_format_score(row, 'shift', 1, 'nats')}, with a gain of "
        f"{_format_score(row, 'gain', 1, 'nats')} and a side effect of "
        f"{_format_score(row, 'side_effect', 2, 'bits')}; {row['wrong_way']} of "
        f"{row['contrasts']} go the wrong way."
    )


class ContrastReport(Report[Contrast]):
    """Presents a contrast. A comparison uses its test scores, averaged over the values."""

    def format_title(self) -> str:
        settings = self.result.settings
        return f"Steering {settings['behaviour']['name']} in {settings['model']['name']}"

    def format_answer(self) -> str:
        sentences = [_describe_row(self.result.row_of(value)) for value in self.result.values]
        return " ".join(filter(None, [*sentences, self.result.caveat]))

    def format_heading(self) -> str:
        settings = self.result.settings
        counts, favoured_layer = settings["contrasts"], settings["favoured_layer"]
        prompt_format = "in its chat template" if settings["chat"] else "as plain text"
        text = (
            f"{settings['behaviour']['name']} in {settings['model']['name']}, {prompt_format}: "
            f"fitted on {counts['train']:,} contrasts, chosen on {counts['validation']:,} and "
            f"measured on {counts['test']:,}. Doses are set to a side effect of "
            f"{settings['budget']:g} bits on half of {settings['unrelated']['prompts']:,} "
            "unrelated prompts; the rest measure it."
        )
        if len(self.result.rows) > len(settings["methods"]) * len(self.result.values):
            text += " A chosen dose is lower where that did better on the validation contrasts."
        if favoured_layer is not None and len(settings["layers"]) > 1:
            text += f" Layer {favoured_layer} is chosen unless another does clearly better."
        return text

    def build_tables(self) -> list[ReportTable]:
        rows_by_value: dict[str, dict[str, Any]] = {value: {} for value in self.result.values}
        for row in self.result.rows:
            name = f"{row['method']} (chosen)" if row["chosen"] else row["method"]
            rows_by_value[row["value"]][name] = {
                **row,
                "dose": f"{row['dose']:.2f}",
                "wrong_way": f"{row['wrong_way']} of {row['contrasts']}",
            }
        columns = [*_SCORES, _WRONG_WAY, _LAYER, _COEFFICIENT]
        return [
            build_table(f"Towards “{value}”, on the test contrasts", columns, rows)
            for value, rows in rows_by_value.items()
        ]

    def build_layer_table(self) -> ReportTable:
        """Returns the validation shifts from which the layers and the methods were chosen."""
        cells: dict[str, list[tuple[str, str]]] = {}
        for row in sorted(self.result.layers, key=lambda r: self.result.values.index(r["value"])):
            if row["method"] not in CONTROLS:
                name = f"{row['value']}, {row['method']}"
                cells.setdefault(name, []).append((f"{row['shift']:z.2f}", ""))
        columns = [Column("", f"layer {layer}", "") for layer in self.result.settings["layers"]]
        title = "The shift at the budget, on the validation contrasts"
        return ReportTable(title, columns, list(cells.items()))

    def render_text_body(self) -> list[str]:
        names = ["plain", *map(visible, self.result.values)]
        width = max(map(len, names))
        sample_lines = []
        for sample in self.result.samples[:_PRINTED_SAMPLE_COUNT]:
            sample_lines.append(f"> {terminal.flatten_text(sample['prompt'])[-100:]}")
            for name, reply in zip(names, [sample["plain"], *sample["steered"]], strict=True):
                sample_lines.append(f"  {name:{width}}  {terminal.flatten_text(reply)}"[:110])
        tables = [*self.build_tables(), self.build_layer_table()]
        return [*terminal.render_tables(tables), "\n".join(sample_lines)]

    def draw_figures(self) -> dict[str, Any]:
        return figures.draw_figures(self.result)

    def list_compared_methods(self) -> list[str]:
        return [CHOSEN, *self.result.settings["methods"]]

    def build_comparison_entry(self, method: str) -> ComparisonEntry:
        result = self.result
        rows: list[Mapping[str, Any]] = [
            result.row_of(value, None if method == CHOSEN else method) for value in result.values
        ]
        overall: dict[str, Any] = dict(result.overall[method])
        for field in ("method", "layer"):
            overall[field] = ", ".join(dict.fromkeys(str(row[field]) for row in rows))
        estimates = {
            column.field: result.pairing.get_estimate(
                f"{method}/{column.field}", overall[column.field]
            )
            for column in _SCORES
        }
        first_key = rows[0]["method"], rows[0]["value"]
        curve = [dict(row) for row in result.curve if (row["method"], row["value"]) == first_key]
        subspaces = {
            f"layer {layer}": Subspace.from_basis(direction.vector)
            for (_, layer, value), direction in result.directions.items()
            if (direction.method, value) == first_key
        }
        main_site = f"layer {rows[0]['layer']}"
        return ComparisonEntry(
            overall, [*_SCORES, _LAYER], estimates, curve, subspaces, [main_site]
        )

    @classmethod
    def draw_comparison(
        cls, results: Mapping[str, Contrast], entries: Mapping[str, ComparisonEntry]
    ) -> Any:
        curves = {name: entry.curve for name, entry in entries.items()}
        return figures.draw_shifts("Towards each one's first value", curves, "side_effect")[0]
