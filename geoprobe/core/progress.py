"""Progress bars for long stages, on standard error. `TQDM_DISABLE=1` turns them off."""

import sys
from collections.abc import Iterable
from typing import Any

import tqdm

from geoprobe.core.display import visible


class Delayed(tqdm.tqdm):
    """A bar that appears only if its stage takes over two seconds, and leaves no trace."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"delay": 2, "mininterval": 2, "leave": False})

    def refresh(self, *arguments: Any, **options: Any) -> None:
        """Redraws only after the delay, since the hub client asks even with nothing to fetch."""
        if not self.disable and self.format_dict["elapsed"] >= self.delay:
            super().refresh(*arguments, **options)


def print_message(line: str) -> None:
    """Prints one line on standard error, clear of any progress bar."""
    tqdm.tqdm.write(visible(line), file=sys.stderr)


def progress(items: Iterable[Any] | None, label: str, total: int | None = None) -> Delayed:
    """A bar that wraps `items`. If they are None, the caller advances it to `total` by `update`."""
    layout = "{desc}: {percentage:3.0f}% |{bar:20}| {elapsed}<{remaining}"
    return Delayed(items, visible(label), total, bar_format=layout)
