"""Converts erasures of earlier formats."""

from geoprobe.results.migrations import Migrations
from geoprobe.results.rendering.columns import get_value_and_interval, to_interval_fields
from geoprobe.results.storage.format import Fields
from geoprobe.studies.erase.result import PROBE_SITES, NoProbeReason


def _add_attacks(content: Fields) -> None:
    """Marks related text, other answers, relearning and the probe on new words as unmeasured.

    The probe of format 1 was fitted on the edit's training words, so it moves to `seen_probe_at_*`.
    """
    content["settings"]["related_text"] = None
    content["settings"]["ordinary_text"].setdefault("column", None)
    for row in content["rows"]:
        for field in ("related_side_effect", "other_left", "other_signed"):
            row |= to_interval_fields(field, [None] * 3)
    content |= {"other_answers": None, "changes": [], "relearning": None, "added": []}
    for row in content["audit"].values():
        for site in PROBE_SITES:
            row |= to_interval_fields(f"seen_{site}", get_value_and_interval(row, site))
            row |= to_interval_fields(site, [None] * 3) | {f"{site}_layer": None}
    skip_reason = NoProbeReason.FORMAT_1.value
    content["probe"] = {"skip_reason": skip_reason, "word_count": 0, "before": [], "after": []}


MIGRATIONS: Migrations = {1: _add_attacks}
