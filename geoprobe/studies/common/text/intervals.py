"""The units of a run's intervals: the strings of running text, or the sentences of examples."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from geoprobe.scores.interchange import FEWEST_GROUPS
from geoprobe.scores.intervals import Estimate

MIN_STRING_COUNT = 20
"""The minimum string count for an interval. With ten, some covered under 80%."""

NO_INTERVAL_NOTE = (
    f"Some scores have no interval, since fewer than {MIN_STRING_COUNT} strings of text or "
    f"{FEWEST_GROUPS} sentences of examples decide them, or since all agree exactly. That cannot "
    "show how far others would differ. Give more examples or text, or raise --tokens; the cost of "
    "erasure takes its strings from --ordinary-text."
)


def _require_groups(estimate: Estimate, min_count: int) -> Estimate:
    """Removes the estimate's interval if fewer than `min_count` groups influence it."""
    group_count = np.count_nonzero(estimate.influence)
    return estimate if group_count >= min_count else dataclasses.replace(estimate, fewest=min_count)


def adjust_for_running_text(estimate: Estimate) -> Estimate:
    """Adapts an estimate's interval to running text, where each passage (string) is one group.

    It allows for rare groups, since a string that lists names or repeats itself can move a score
    more than all others together. With under `MIN_STRING_COUNT` strings there is no interval.
    """
    return _require_groups(estimate.with_rare_groups(), MIN_STRING_COUNT)


def adjust_for_test_split(estimate: Estimate, source: Mapping[str, Any]) -> Estimate:
    """Adapts an estimate's interval to a run's test data, which its setting `source` describes.

    Running text goes through `adjust_for_running_text`. Examples keep their interval, unless
    fewer than `FEWEST_GROUPS` sentences have any influence on the estimate.
    """
    is_running_text = source["kind"] != "examples" and "test_files" not in source
    return (
        adjust_for_running_text(estimate)
        if is_running_text
        else _require_groups(estimate, FEWEST_GROUPS)
    )
