"""Keeps a long process below Linux's limit on memory mappings, at which XLA aborts it.

On a CPU, every compiled kernel takes several mappings for as long as JAX caches its program.
"""

from pathlib import Path

import jax

_MAPPINGS = Path("/proc/self/maps")
_MAX_MAPPING_COUNT = Path("/proc/sys/vm/max_map_count")


def count_mappings() -> int:
    """Returns the number of this process's memory mappings. It needs Linux."""
    return _MAPPINGS.read_bytes().count(b"\n")


def release_if_near_limit() -> None:
    """Clears JAX's in-memory caches if the process has used half of its memory mappings."""
    if _MAX_MAPPING_COUNT.exists() and 2 * count_mappings() > int(_MAX_MAPPING_COUNT.read_text()):
        jax.clear_caches()
