"""A trace's maps by layer and region, which the terminal, the page and the figures all show."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from geoprobe.results.rendering.columns import get_column
from geoprobe.studies.common.pairs.regions import REPLY
from geoprobe.studies.trace.result import Trace
from geoprobe.studies.trace.sites import WHOLE, index_by_site, is_reversed

_INFORMATION_FIELDS = ("subspace_info", "erasure", "containment", "spillover")


class Heatmap(NamedTuple):
    """One field of one method's cells.

    Attributes:
        scale: The magnitude that gets the full colour.
        words: Each region's words in the example pair.
        rows: The cells, by layer.
        has_reversed: Whether some swap clearly moves the choice away from the source's answer.
    """

    title: str
    method: str
    field: str
    scale: float
    words: list[str]
    rows: Mapping[int, list[Mapping[str, Any]]]
    has_reversed: bool

    @property
    def caption(self) -> str:
        """The title and the unit."""
        unit = "log odds, nats" if self.field == "log_odds" else f"{self.method}, bits"
        remark = "; below 0 is reversed" if self.has_reversed else ""
        return f"{self.title}: {unit}{remark}"

    def format_value(self, value: float) -> str:
        """Returns a cell's number, or a dot if it rounds to 0."""
        digits = 1 if self.field == "log_odds" else 2
        return f"{value:.{digits}f}" if round(value, digits) else "·"

    def is_dark(self, value: float) -> bool:
        """Returns whether a cell's colour needs white text."""
        return abs(value) > 0.7 * self.scale


def _format_region_label(trace: Trace, region: int) -> str:
    name = trace.regions[region]
    words = trace.example["base"][region].strip() or name
    return REPLY if name == REPLY else words.split("\n")[-1]


def _build_map(trace: Trace, title: str, method: str, field: str, scale: float) -> Heatmap:
    cells = index_by_site(trace.cells, method)
    layers, regions = trace.settings["layers"], trace.settings["regions"]
    words = [_format_region_label(trace, region) for region in regions]
    rows: dict[int, Any] = {layer: [cells[layer, region] for region in regions] for layer in layers}
    has_reversed = field == "log_odds" and any(map(is_reversed, cells.values()))
    return Heatmap(title, method, field, scale, words, rows, has_reversed)


def build_effect_maps(trace: Trace) -> list[Heatmap]:
    """Returns maps of log odds on one scale: the whole state's, and those of `methods`."""
    scale = max(1.0, *(abs(cell["log_odds"]) for cell in trace.cells if cell["method"] == WHOLE))
    return [
        _build_map(trace, "The whole state" if name == WHOLE else name, name, "log_odds", scale)
        for name in dict.fromkeys([WHOLE, *trace.settings["methods"]])
    ]


def build_information_maps(trace: Trace) -> list[Heatmap]:
    """Returns maps of the main method's information scores; none if some site lacks them.

    Their common scale ends at the largest total information of any cell.
    """
    method = trace.mapped_method
    if not method or any("total" not in cell for cell in trace.cells if cell["method"] == method):
        return []
    scale = max(0.1, *(cell.get("total", 0) for cell in trace.cells))
    return [_build_map(trace, get_column(f).label, method, f, scale) for f in _INFORMATION_FIELDS]
