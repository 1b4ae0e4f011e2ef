"""The names of a task's regions."""

from collections.abc import Sequence
from typing import Any

from geoprobe.core.errors import InputError

REPLY = "reply"
"""The region that a chat template adds after the user's turn."""


def get_region_index(region: Any, names: Sequence[str]) -> int:
    """Returns the index of `region`, which is a name or an index."""
    if isinstance(region, str) and region in names:
        return names.index(region)
    if not isinstance(region, bool) and str(region).isdecimal() and int(region) < len(names):
        return int(region)
    choices = ", ".join(f"{index} ({name})" for index, name in enumerate(names))
    raise InputError(f"There is no region {region!r:.40}; choose from {choices}.")
