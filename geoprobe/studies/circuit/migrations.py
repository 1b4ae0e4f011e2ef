"""Converts circuits of earlier formats."""

import numpy as np

from geoprobe.results.migrations import Migrations
from geoprobe.results.storage.format import Fields
from geoprobe.studies.circuit.result import TARGET_SHARE, TOP_COMPONENTS, TOP_HEADS


def _add_picks(content: Fields) -> None:
    """Adds `picks` to a circuit of format 1, which selected by its values on the test pairs."""
    order = {}
    for field in ("log_odds", "writes", "reads"):
        rows = [row for row in content["components"] if row.get(field) is not None]
        magnitudes = {row["component"]: abs(row[field]) for row in rows}
        order[field] = sorted(magnitudes, key=magnitudes.__getitem__, reverse=True)
    points = [point for point in content["curve"] if point["share"] >= TARGET_SHARE]
    attention = [head["attention"] for head in content["heads"]]
    content["picks"] = {
        "on": "test",
        "order": order,
        "sizes": {
            kind: min((point["size"] for point in points if point["sets"] == kind), default=None)
            for kind in (TOP_COMPONENTS, TOP_HEADS)
        },
        "attended": [int(np.argmax([*weights, 1 - sum(weights)])) for weights in attention],
    }


def _add_kept_curve(content: Fields) -> None:
    """Format 2 measured no set kept alone."""
    content["kept_curve"] = []


MIGRATIONS: Migrations = {1: _add_picks, 2: _add_kept_curve}
