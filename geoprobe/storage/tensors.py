"""safetensors files that carry a checksum, so that damage is found on reading."""

import hashlib
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from geoprobe.core.errors import InputError
from geoprobe.storage.files import write_atomically


def digest(arrays: Mapping[str, Any]) -> str:
    """SHA-256 of the arrays' names, types, shapes and contents."""
    hasher = hashlib.sha256()
    for name in sorted(arrays):
        array = np.ascontiguousarray(arrays[name])
        hasher.update(f"{name} {array.dtype.name} {array.shape}".encode())
        hasher.update(array.tobytes())
    return hasher.hexdigest()


def write_tensors(path: str | os.PathLike[str], arrays: Mapping[str, Any], **metadata: str) -> None:
    """Writes arrays and metadata atomically as a safetensors file with a checksum."""
    # The writer would silently scramble an array that is not contiguous.
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    # Its header is UTF-8, which has no lone surrogates.
    texts = {key: text.encode(errors="backslashreplace").decode() for key, text in metadata.items()}
    content = safetensors.numpy.save(contiguous, texts | {"sha256": digest(contiguous)})
    write_atomically(path, content)


def read_tensors(path: str | os.PathLike[str]) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Reads a safetensors file's arrays and metadata, and verifies its checksum if it has one."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names, metadata = file.keys(), file.metadata() or {}
            arrays = {name: file.get_tensor(name) for name in names}
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist.") from error
    except (safetensors.SafetensorError, OSError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged or is no safetensors file ({error}).") from error
    if "sha256" in metadata and metadata["sha256"] != digest(arrays):
        raise InputError(f"{path} is damaged: its checksum does not match.")
    return arrays, metadata


def check_format(path: str | os.PathLike[str], found: object, newest: int) -> None:
    """Refuses a file whose format version, `found`, is missing or above `newest`."""
    if not str(found).isdigit() or int(str(found)) < 1:
        raise InputError(f"{path} is damaged or not geoprobe's: it has no format version.")
    if int(str(found)) > newest:
        raise InputError(
            f"{path} has format {found}, and this geoprobe reads up to {newest}; upgrade geoprobe."
        )
