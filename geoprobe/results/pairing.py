"""What a result stores so that its difference from another result gets a paired interval.

A group of test rows has an influence on an estimate: its contribution to the estimate's error. Two
results on the same test rows can subtract their influences group by group.
"""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from geoprobe.results.storage.arrays import read_arrays, write_arrays
from geoprobe.results.storage.format import compute_checksum
from geoprobe.scores.intervals import UNBOUNDED, Bounds, Estimate

INFLUENCES_FILE = "influences.safetensors"
_SHARED = "/shared"


@dataclasses.dataclass(frozen=True, eq=False)
class Pairing:
    """The test rows' influences on a result's estimates.

    Attributes:
        rows: A hash of the test rows' texts, and of how they are grouped.
        influences: For some estimates the bias, and then each group's influence. Under
            `NAME/shared`, the influences of the cue words and the frames.
    """

    rows: str = ""
    influences: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_estimates(
        cls,
        texts: Sequence[Sequence[str]],
        group_ids: np.ndarray,
        estimates: Mapping[str, Estimate],
    ) -> "Pairing":
        """Builds the pairing of some estimates from each test row's texts and group.

        Groups are sorted by their texts, so neither the rows' order nor the groups' ids matter.
        """
        members = collections.defaultdict(list)
        for text, group_id in zip(texts, group_ids.tolist(), strict=True):
            members[group_id].append(list(text))
        order = sorted(members, key=lambda group_id: sorted(members[group_id]))
        influences = {}
        for name, estimate in estimates.items():
            estimate_ids = np.asarray(estimate.groups).tolist()
            by_group = dict(zip(estimate_ids, estimate.influence, strict=True))
            ordered = [by_group.get(group_id, 0) for group_id in order]
            influences[name] = np.array([estimate.bias, *ordered], "f4")
            if estimate.shared.size:
                influences[name + _SHARED] = estimate.shared.astype("f4")
        rows: list[Any] = [sorted(members[group_id]) for group_id in order]
        # Influences can be paired only with those that count the same cue words and frames.
        rows += sorted({estimate.shared.size for estimate in estimates.values()} - {0})
        return cls(compute_checksum(rows), influences)

    def __or__(self, other: "Pairing") -> "Pairing":
        """Merges the influences of two pairings, under one hash of both sets of test rows."""
        return Pairing(
            compute_checksum([self.rows, other.rows]), {**self.influences, **other.influences}
        )

    def get_estimate(self, name: str, value: float, bounds: Bounds = UNBOUNDED) -> Estimate | None:
        """Rebuilds the estimate `name` around `value`; None if its influences were not stored.

        `bounds` is the score's range, which is not stored.
        """
        stored_influences = self.influences.get(name)
        if stored_influences is None:
            return None
        shared = self.influences.get(name + _SHARED, np.zeros(0)).astype(float)
        return Estimate(
            value,
            stored_influences[1:].astype(float),
            float(stored_influences[0]),
            shared=shared,
            bounds=bounds,
        )

    def write(self, directory: Path) -> dict[str, str] | None:
        """Saves the influences, and returns the entry for them in the result's JSON.

        An empty pairing writes nothing and returns None.
        """
        if not self.rows:
            return None
        return {
            "rows": self.rows,
            "sha256": write_arrays(directory / INFLUENCES_FILE, self.influences),
        }

    @classmethod
    def read(cls, directory: Path, stored: Mapping[str, Any] | None) -> "Pairing":
        """Opens the influences that `write` saved, given its entry; None gives an empty pairing."""
        if stored is None:
            return cls()
        return cls(
            stored["rows"], read_arrays(directory / INFLUENCES_FILE, stored["sha256"], "result")
        )
