"""A circuit's result, its rows, and the queries that the report and the figures share."""

import dataclasses
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict

from geoprobe.core.place import Kind, Place
from geoprobe.results.base import Result
from geoprobe.results.storage.directories import DirectoryPath
from geoprobe.results.storage.format import Format
from geoprobe.results.verdict import Verdict

HEAD_INPUTS = ("query", "key", "value")
EMBEDDING_ROW, DIRECT_PATH_ROW = "embedding", "direct path"
"""The names of the two rows that are no head or MLP: one writes a subspace, the other reads it."""
TOP_COMPONENTS, TOP_HEADS, RANDOM_COMPONENTS = "top components", "top heads", "random components"
"""The kinds of set that are patched together."""
TARGET_SHARE = 0.9
"""A top set has the smallest size at which it carries this fraction of the full effect."""

type RankedField = Literal["log_odds", "writes", "reads"]


class Component(NamedTuple):
    """A head of a layer, or for `head=None` its MLP."""

    layer: int
    head: int | None

    @property
    def name(self) -> str:
        """The conventional name, such as "head 9.6" or "MLP 9"."""
        return f"MLP {self.layer}" if self.head is None else f"head {self.layer}.{self.head}"

    @property
    def place(self) -> Place:
        """The activation that is the component's output."""
        return Place(self.layer, Kind.MLP if self.head is None else Kind.HEAD)


class PatchEffect(TypedDict):
    """A change in log odds and its interval. It is None for a component that was not patched."""

    log_odds: float | None
    log_odds_low: float | None
    log_odds_high: float | None


class ComponentRow(PatchEffect):
    """A head, an MLP, the embedding or the direct path. `writes` and `reads` need a subspace."""

    component: str
    layer: int | None
    head: int | None
    estimate: float | None
    exact: bool
    writes: NotRequired[float | None]
    writes_low: NotRequired[float | None]
    writes_high: NotRequired[float | None]
    reads: NotRequired[float | None]
    reads_low: NotRequired[float | None]
    reads_high: NotRequired[float | None]


class RegionEffect(PatchEffect):
    """The effect of a patch in one region."""

    region: int


class SubspaceSite(RegionEffect):
    """Where the given subspace is, and the effect of swapping it."""

    layer: int
    rank: int


class HeadRow(TypedDict):
    """A head's effect by region and by input, and its attention to each region from `region`."""

    layer: int
    head: int
    region: int
    regions: list[RegionEffect]
    query: float
    query_low: float | None
    query_high: float | None
    key: float
    key_low: float | None
    key_high: float | None
    value: float
    value_low: float | None
    value_high: float | None
    attention: list[float]


class SetPoint(PatchEffect):
    """The effect of a set of the kind `sets`, and its `share` of the full effect."""

    sets: str
    size: int
    share: float
    share_low: float | None
    share_high: float | None


class CircuitPicks(TypedDict):
    """What was selected `on` a split: the rows' order, the top sets' sizes, the heads' targets."""

    on: Literal["training", "test"]
    order: dict[RankedField, list[str]]
    sizes: dict[str, int | None]
    attended: list[int]


class HeatMap(NamedTuple):
    """Each layer's heads (None-padded) and MLP. An effect of size `scale` has the full colour."""

    columns: list[str]
    rows: list[list[ComponentRow | None]]
    scale: float


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Circuit(Result):
    """The result of `circuit`, which prints as its heat map. docs/formats.md lists the fields.

    Attributes:
        regions: The names of the task's regions.
        example: A test pair: its `base` and `source` spans, and their answers.
        overall: The unpatched `accuracy`, and the `full` effect of patching everything.
        curve: The effects of sets of components that are patched alone.
        kept_curve: The effects that remain when all components outside a set are corrupted.
    """

    STUDY_NAME = "circuit"
    FORMAT = Format(
        name="circuit",
        version=3,
        file="circuit.json",
        keys=(
            "settings",
            "notes",
            "regions",
            "example",
            "overall",
            "components",
            "heads",
            "curve",
            "kept_curve",
            "site",
            "picks",
        ),
        files=("components.csv",),
    )
    _CSV = "components.csv"

    verdict: Verdict = Verdict(
        unassessed_reason="a circuit runs no checks; a trace of the same task has a verdict"
    )
    regions: list[str]
    example: dict[str, Any]
    overall: dict[str, float]
    components: list[ComponentRow]
    heads: list[HeadRow]
    curve: list[SetPoint]
    kept_curve: list[SetPoint]
    site: SubspaceSite | None
    picks: CircuitPicks

    def to_rows(self) -> list[dict[str, Any]]:
        """Returns one flat row for each component. `log_odds` is None unless it was patched."""
        return [dict(row) for row in self.components]

    def list_largest(self, field: RankedField = "log_odds") -> list[ComponentRow]:
        """Returns the rows that have `field`, largest first on the split `picks["on"]`."""
        rows = {row["component"]: row for row in self.components}
        return [rows[name] for name in self.picks["order"].get(field, [])]

    def get_curves(self, kept: bool = False) -> dict[str, list[SetPoint]]:
        """Returns the points of `curve`, or with `kept` of `kept_curve`, by kind of set."""
        points = self.kept_curve if kept else self.curve
        kinds = dict.fromkeys(point["sets"] for point in points)
        return {kind: [point for point in points if point["sets"] == kind] for kind in kinds}

    def get_selected_point(self, kind: str, kept: bool = False) -> SetPoint | None:
        """Returns the point of `get_curves(kept)[kind]` at the size in `picks`, if there is one."""
        points = self.get_curves(kept).get(kind, [])
        return next((point for point in points if point["size"] == self.picks["sizes"][kind]), None)

    def build_heat_map(self) -> HeatMap:
        """Arranges the components by layer. Heads set the scale, since one MLP can dominate."""
        heads = range(self.settings["model_heads"])
        by_component = {(row["layer"], row["head"]): row for row in self.components}
        rows = [
            [by_component.get((layer, head)) for head in (*heads, None)]
            for layer in range(self.settings["model_layers"])
        ]
        effects = [
            row["log_odds"] if row["exact"] else row["estimate"]
            for row in self.components
            if row["head"] is not None
        ]
        scale = max(0.1, *(abs(effect or 0) for effect in effects))
        return HeatMap([*map(str, heads), "MLP"], rows, scale)


def load_circuit(folder: DirectoryPath) -> Circuit:
    """Opens what `Circuit.save` or `geoprobe circuit --out` wrote. It needs no model."""
    return Circuit.load(folder)
