"""Limits the cache's size by removing the least recently used entries.

`$GEOPROBE_CACHE` may name any folder, so only files that are named as geoprobe's count.
"""

import contextlib
import math
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from geoprobe.core.errors import InputError
from geoprobe.storage.files import cache_folder

GIB = 2**30
_LIMIT = "10"
_OURS = re.compile(
    r"[a-z]+/\.?[0-9a-f]{64}\.safetensors(\.[0-9a-f]{32}\.partial)?"
    r"|compiled/\w+-[0-9a-f]{64}-(cache|atime)"
)
_TRUSTED_SECONDS = 60
_looks: dict[tuple[Path, float], tuple[float, float]] = {}  # the room left, and when that was seen


class Entry(NamedTuple):
    """One file in the cache: its last use as a Unix time, its bytes, and its path.

    Entries sort by their last use.
    """

    used: float
    size: int
    path: Path


def limit() -> float:
    """The cache's size limit in bytes, from `$GEOPROBE_CACHE_GIB`."""
    text = os.environ.get("GEOPROBE_CACHE_GIB") or _LIMIT
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= math.inf:
            return float(text) * GIB
    raise InputError(f"GEOPROBE_CACHE_GIB must be a number, such as {_LIMIT}, not {text!r}.")


def entries() -> list[Entry]:
    """The cache's files, both stages and compiled code, least recently used first."""
    found = []
    for path in cache_folder().glob("*/*"):
        if _OURS.fullmatch(f"{path.parent.name}/{path.name}"):
            with contextlib.suppress(FileNotFoundError):  # another process has evicted it
                status = path.stat()
                found.append(Entry(max(status.st_atime, status.st_mtime), status.st_size, path))
    return sorted(found)


def mark_used(path: Path) -> None:
    """Sets the time of access, which many file systems do not keep by themselves."""
    with contextlib.suppress(OSError):  # a cache that may only be read still serves
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))


def shrink(most: float) -> int:
    """Removes the least recently used entries until at most `most` bytes remain.

    Returns the number of bytes freed.
    """
    found, freed = entries(), 0
    size = sum(entry.size for entry in found)
    for entry in found:
        if most and size - freed <= most:
            break
        entry.path.unlink(missing_ok=True)
        freed += entry.size
    return freed


def make_room(written: int, most: float) -> None:
    """Shrinks the cache to `most` bytes after a write of `written` bytes, unless it has room.

    Listing the cache costs more than a small stage, so the room that the last listing found is
    remembered. Other processes write too, so only half of that room is trusted, and only for a
    minute.
    """
    key = cache_folder(), most
    room, seen = _looks.get(key, (0.0, 0.0))
    if written >= room or time.monotonic() > seen + _TRUSTED_SECONDS:
        shrink(most)
        _looks[key] = (most - sum(entry.size for entry in entries())) / 2, time.monotonic()
    else:
        _looks[key] = room - written, seen
