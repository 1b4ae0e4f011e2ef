"""The kinds of single file that geoprobe writes for a user, and how each is told from others."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import safetensors

_GGUF_ARCHITECTURE = b"general.architecture\x08\0\0\0\x0d\0\0\0\0\0\0\0controlvector"
"""A GGUF file's first entry: its key, the type of a string, the string's length, and the string."""


class FileKind(NamedTuple):
    """A kind of file, which only a file of the same kind may replace.

    Attributes:
        name: The kind's name in messages.
        suffixes: The file extensions of its formats. A file may also have none.
        describes: Whether an existing file is of this kind, judged by its content.
    """

    name: str
    suffixes: tuple[str, ...]
    describes: Callable[[Path], bool]


def first_bytes(file: Path, size: int = 128) -> bytes:
    """The first bytes of a file, which may be as large as a model."""
    with file.open("rb") as opened:
        return opened.read(size)


def our_tensors(file: Path) -> set[str]:
    """The tensors' names if geoprobe wrote this safetensors file, and otherwise an empty set.

    Only the file's header is read.
    """
    try:
        with safetensors.safe_open(file, "numpy") as opened:
            return set(opened.keys()) if "sha256" in (opened.metadata() or {}) else set()
    except safetensors.SafetensorError:
        return set()


def _is_subspace(file: Path) -> bool:
    return {"read", "write", "center"} <= our_tensors(file)


def _is_vector(file: Path) -> bool:
    start = first_bytes(file)
    if start.startswith(b"GGUF"):
        return _GGUF_ARCHITECTURE in start
    return any(re.fullmatch(r"direction\.\d+", name) for name in our_tensors(file))


SUBSPACE = FileKind("subspace", (".safetensors",), _is_subspace)
VECTOR = FileKind("steering vector", (".gguf", ".safetensors"), _is_vector)
