"""JAX's cache of compiled code, which the commands turn on and the library leaves alone."""

import os
import re

import jax

from geoprobe.storage.files import cache_folder


def enable_cache() -> None:
    """Turns on JAX's persistent compilation cache, unless the user has set its directory."""
    if not os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        jax.config.update("jax_compilation_cache_dir", str(cache_folder() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


def remove_damaged_entries(warning: str) -> bool:
    """Removes the cache entries that a JAX warning calls damaged, as JAX never replaces them.

    Returns whether the warning was of that kind.
    """
    match = re.match(r"Error reading persistent compilation cache entry for '(\w+)'", warning)
    if match:
        for path in (cache_folder() / "compiled").glob(f"{match[1]}-*"):
            path.unlink(missing_ok=True)
    return bool(match)
