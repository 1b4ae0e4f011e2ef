"""SHA-256 digests of files, computed in parallel and cached on disk for large files."""

import concurrent.futures
import hashlib
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from geoprobe.storage.cache import Arrays, cached

MIN_CACHED_BYTES = 2**24
"""A smaller file is hashed about as fast as a cache entry is read."""

MIN_CACHED_AGE_SECONDS = 3
"""Timestamps can be as coarse as 2 s, so a newer file could be rewritten under the same key."""


def _hash_file(path: Path) -> bytes:
    """Returns the digest of `path`, from the cache if the file's metadata is unchanged.

    The key includes the ctime, which every write advances and `os.utime` cannot set back.
    """

    def compute_digest() -> Arrays:
        with path.open("rb") as file:
            return {"digest": np.frombuffer(hashlib.file_digest(file, "sha256").digest(), np.uint8)}

    status = path.stat()
    key = [str(path), status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]
    age_seconds = time.time() - max(status.st_mtime, status.st_ctime)
    is_cacheable = status.st_size >= MIN_CACHED_BYTES and age_seconds >= MIN_CACHED_AGE_SECONDS
    return cached("digests", key, compute_digest, enabled=is_cacheable)["digest"].tobytes()


def hash_files(paths: Sequence[Path]) -> list[bytes]:
    """Returns the SHA-256 digest of each of `paths`, in order."""
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return list(pool.map(_hash_file, [path.resolve() for path in paths]))
