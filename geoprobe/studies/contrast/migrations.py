"""Converts contrasts of earlier formats.

Format 1 scored edits of the reply alone; only its `exports` have coefficients for every token.
Saved again, it has format 2 and is marked by the setting `scored`, so one migration serves both.
"""

from geoprobe.finders.directions import ERASURE
from geoprobe.results.migrations import Migrations
from geoprobe.results.storage.format import Fields
from geoprobe.studies.contrast.result import SteeringOverrides

_IN_REPLY = "in the reply"


def _compute_all_token_factor(content: Fields, value: str) -> float:
    """Returns the all-token over the reply-only coefficient of `value`'s export, at equal KL."""
    rows = {(row["method"], row["layer"], row["value"]): row for row in content["layers"]}
    for export in content["exports"]:
        row = rows.get((export["method"], export["layer"], value))
        if export["value"] == value and row and row["dose"]:
            # The KL grows with the square of a small coefficient.
            kl_ratio = max(row["side_effect"], 1e-12) / max(export["side_effect"], 1e-12)
            return export["dose"] / row["dose"] * kl_ratio**0.5
    return 1.0


def _build_steering_overrides(content: Fields) -> SteeringOverrides:
    overrides: SteeringOverrides = {}
    for row in reversed(content["rows"]):  # so that the chosen rows take precedence
        method, value = row["method"], row["value"]
        if method != ERASURE:
            overrides[None, value] = overrides[method, value] = (
                row | {"dose": row["dose"] * _compute_all_token_factor(content, value)},
                f"This contrast measured {method} in the reply alone, so its dose for all tokens "
                "is an estimate; run the contrast again to measure it.",
            )
    for row in content["exports"]:
        overrides[None, row["value"]] = overrides[row["method"], row["value"]] = (row, "")
    return overrides


def _migrate_up_to_format_2(content: Fields) -> None:
    settings = content["settings"]
    settings.setdefault("favoured_layer", None)
    settings["behaviour"].setdefault("roles", {})
    if settings.setdefault("scored", _IN_REPLY) != _IN_REPLY:
        return
    exports = "; ".join(
        f"{row['dose']:.2f} of {row['method']} at layer {row['layer']} towards “{row['value']}”"
        for row in content["exports"]
    )
    content["caveat"] = (
        "These scores are of edits of the reply alone, as an earlier release made them. Steering "
        "edits the prompt too"
        + (f", with the doses stored for that: {exports}." if exports else ".")
    )
    content["steering_overrides"] = _build_steering_overrides(content)


MIGRATIONS: Migrations = {2: _migrate_up_to_format_2}
