"""Stores a result's arrays in a file, whose digest the result's JSON records."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from geoprobe.core.errors import InputError
from geoprobe.storage.tensors import digest, read_tensors, write_tensors


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> str:
    """Writes the arrays, and returns their digest for the result's JSON."""
    write_tensors(path, arrays)
    return digest(arrays)


def read_arrays(path: Path, stored_digest: str, kind: str) -> dict[str, np.ndarray]:
    """Reads a result's arrays. Raises `InputError` unless their digest is `stored_digest`."""
    arrays, _ = read_tensors(path)
    if digest(arrays) != stored_digest:
        raise InputError(f"{path} is not this {kind}'s; make the {kind} again.")
    return arrays
