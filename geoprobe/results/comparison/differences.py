"""How results differ: in their numbers and their settings."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from geoprobe.results.comparison.entry import ComparisonEntry
from geoprobe.results.record import Record
from geoprobe.results.rendering.columns import get_value_and_interval, to_interval_fields
from geoprobe.scores.intervals import stored_interval

_NAMING_SETTINGS = ("model.name", "model.revision", "concept", "task.name", "layer", "rank", "seed")


def subtract_scores(
    later: ComparisonEntry, first: ComparisonEntry, has_same_rows: bool
) -> dict[str, Any]:
    """Subtracts the scores of `first` from those of `later`, as fields `FIELD_difference`.

    With `has_same_rows`, which becomes the field `paired`, an interval is paired if both results
    stored the score's influences. Otherwise the margins add in squares (Zou and Donner 2008).
    """
    fields: dict[str, Any] = {"paired": has_same_rows}
    for field, estimate in later.estimates.items():
        if field not in first.estimates:
            continue
        value, low, high = get_value_and_interval(later.row, field)
        base, base_low, base_high = get_value_and_interval(first.row, field)
        difference, base_estimate = value - base, first.estimates[field]
        if low is None or base_low is None:
            interval: Sequence[float | None] = [None, None]
        elif has_same_rows and estimate and base_estimate:
            interval = stored_interval(estimate - base_estimate)
        else:
            lower_margin = math.hypot(value - low, base_high - base)
            upper_margin = math.hypot(high - value, base - base_low)
            interval = [difference - lower_margin, difference + upper_margin]
        fields |= to_interval_fields(f"{field}_difference", [difference, *interval])
    return fields


def _flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        elif not key.startswith("words_"):
            yield prefix + key, value


def find_differing_settings(results: Sequence[Record]) -> dict[str, list[Any]]:
    """Returns each setting that differs between `results`, with its values; None if absent."""
    flat = [dict(_flatten_settings(result.settings)) for result in results]
    columns = {key: [settings.get(key) for settings in flat] for key in itertools.chain(*flat)}
    return {key: values for key, values in columns.items() if len(set(map(json.dumps, values))) > 1}


def generate_names(results: Sequence[Record]) -> list[str]:
    """Names the results by the first settings that tell them apart, or else by their order."""
    differing = find_differing_settings(results)
    names: list[tuple[str, ...]] = [()] * len(results)
    for key in (key for key in _NAMING_SETTINGS if key in differing):
        texts = [
            f"{key} {value}" if isinstance(value, int) else str(value or "final").split("/")[-1]
            for value in differing[key]
        ]
        extended = [(*name, text) for name, text in zip(names, texts, strict=True)]
        names = extended if len(set(extended)) > len(set(names)) else names
    if len(set(names)) < len(names):
        names = [(*name, f"#{index}") for index, name in enumerate(names, 1)]
    return list(map(", ".join, names))
