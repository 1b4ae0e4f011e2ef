"""What a trace finds, and its stored format."""

import dataclasses
from pathlib import Path
from typing import Any

from geoprobe.core.errors import InputError
from geoprobe.core.subspace import ARRAYS, Subspace
from geoprobe.results.base import Result
from geoprobe.results.record import get_origin
from geoprobe.results.storage.arrays import read_arrays, write_arrays
from geoprobe.results.storage.directories import DirectoryPath
from geoprobe.results.storage.format import Fields, Format
from geoprobe.scores.interchange import needing_groups
from geoprobe.scores.intervals import Estimate
from geoprobe.studies.common.pairs.regions import REPLY, get_region_index
from geoprobe.studies.trace.rows import Accuracy, Cell, RankPoint
from geoprobe.studies.trace.sites import SiteIndex, Sites, get_site, index_by_site

REGION_SEPARATOR = "+"
"""Joins the names of regions that are swapped together."""
SEEN, UNSEEN = "seen", "unseen"
"""Labels a `RankPoint` by whether its fit had seen the test pairs' answers."""
_SUBSPACES_FILE, _DIGEST_KEY = "subspaces.safetensors", "subspaces_sha256"


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Trace(Result):
    """The result of `trace`, which prints as its map. docs/formats.md lists the fields.

    Its `pairing` holds "accuracy" and each "LAYER/REGION/METHOD".

    Attributes:
        regions: The names of the task's regions, and then of those that join several.
        example: A test pair: its `base` and `source` spans, and their answers. If the task's
            frames differ in the regions' order, also this `order` and all pairs' `last_regions`.
        cells: A row for each layer, region and method. The whole state always has its rows.
        main_method: The method that the verdict judges; None if only whole states were swapped.
        subspaces: The fitted subspaces, by layer, region and method.
        ranks: At the best sites, the effect of `pattern` at each rank.
    """

    STUDY_NAME = "trace"
    FORMAT = Format(
        name="trace",
        version=3,
        file="trace.json",
        keys=(
            "settings",
            "notes",
            "regions",
            "example",
            "accuracy",
            "cells",
            "sites",
            "main_method",
            "ranks",
            "verdict",
            _DIGEST_KEY,
        ),
        files=(_SUBSPACES_FILE, "cells.csv"),
    )
    _CSV = "cells.csv"

    regions: list[str]
    example: dict[str, Any]
    accuracy: Accuracy
    cells: list[Cell]
    sites: Sites
    main_method: str | None
    subspaces: dict[tuple[int, int, str], Subspace]
    ranks: list[RankPoint]

    def encode(self, directory: Path) -> Fields:
        arrays = {
            f"{layer}/{region}/{method}/{name}": getattr(subspace, name)
            for (layer, region, method), subspace in self.subspaces.items()
            for name in ARRAYS
        }
        digest = write_arrays(directory / _SUBSPACES_FILE, arrays)
        return {_DIGEST_KEY: digest, "sites": self.sites.encode()}

    @classmethod
    def decode(cls, directory: Path, content: Fields) -> Fields:
        arrays = read_arrays(directory / _SUBSPACES_FILE, content[_DIGEST_KEY], "trace")
        subspaces = {}
        for prefix in dict.fromkeys(key.rpartition("/")[0] for key in arrays):
            layer, region, method = prefix.split("/")
            factors: Fields = {name: arrays[f"{prefix}/{name}"] for name in ARRAYS}
            subspaces[int(layer), int(region), method] = Subspace(**factors)
        return {"subspaces": subspaces, "sites": Sites.decode(content["sites"])}

    def to_rows(self) -> list[dict[str, Any]]:
        """Returns one flat row for each layer, region and method, for `pandas.DataFrame`."""
        methods = self.settings["methods"] + self.settings["compare"]
        return [dict(cell) for cell in self.cells if cell["method"] in methods]

    def subspace(self, layer: int, region: int | str, method: str) -> Subspace:
        """Returns the subspace that `method` found at a site; of rank 0 if it found nothing."""
        index = get_region_index(region, self.regions)
        if (layer, index, method) not in self.subspaces:
            available = [name for *site, name in self.subspaces if site == [layer, index]]
            raise InputError(
                f"The trace has no subspace of {method!r} at layer {layer}, region "
                f"{self.regions[index]!r}; it has {', '.join(available) or 'none there'}."
            )
        origin = get_origin(self.settings, layer=int(layer), region=self.regions[index])
        return dataclasses.replace(self.subspaces[layer, index, method], origin=origin)

    @property
    def mapped_method(self) -> str | None:
        """The main method if it ran at every site, and so has a map."""
        return self.main_method if self.main_method in self.settings["methods"] else None

    @property
    def task_region_count(self) -> int:
        """The number of the task's own regions, without those that join several."""
        return len(self.regions) - len(self.settings["joined"])

    def is_last_word(self, region: int) -> bool:
        """Returns whether `region` ends the sentence in every frame."""
        return [region] == self.example.get("last_regions", [self.task_region_count - 1])

    def describe_region(self, region: int) -> str:
        """Returns a noun phrase for `region`, such as "the last word"."""
        name = self.regions[region]
        if name == REPLY:
            return "the start of the reply"
        if self.is_last_word(region):
            return "the last word"
        return f"the {name}" if self.settings["task"]["named_regions"] else f"“{name}”"

    def format_site_title(self, site: SiteIndex) -> str:
        """Returns a title such as "Layer 9, the last word"."""
        return f"Layer {site[0]}, {self.describe_region(site[1])}"

    def estimate_log_odds(self, site: SiteIndex, method: str) -> Estimate:
        """Returns how far the swap of `method` at `site` moves the log odds, in nats."""
        value = index_by_site(self.cells, method)[site]["log_odds"]
        estimate = self.pairing.get_estimate(f"{site[0]}/{site[1]}/{method}", value)
        assert estimate, "every cell has its influences"
        return needing_groups(estimate)

    def label_cells(self, site: SiteIndex) -> dict[str, Cell]:
        """Returns the cells at `site` by method; * marks overshooting and (!) no convergence."""
        cells = {}
        for cell in self.cells:
            if get_site(cell) == site:
                overshoot_mark = " *" if cell["overshoots"] else ""
                convergence_mark = "" if cell["converged"] else " (!)"
                cells[cell["method"] + overshoot_mark + convergence_mark] = cell
        return cells

    def group_rank_curves(self) -> dict[SiteIndex, dict[str, list[RankPoint]]]:
        """Returns the `ranks` that have a `share`, by site and by "seen" or "unseen answers"."""
        curves: dict[SiteIndex, dict[str, list[RankPoint]]] = {}
        for point in self.ranks:
            if "share" in point:
                site_curves = curves.setdefault(get_site(point), {})
                site_curves.setdefault(f"{point['answers']} answers", []).append(point)
        return curves


def load_trace(folder: DirectoryPath) -> Trace:
    """Opens what `Trace.save` or `geoprobe trace --out` wrote. It needs no model."""
    return Trace.load(folder)
