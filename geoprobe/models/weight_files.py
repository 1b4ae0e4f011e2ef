"""Opens safetensors and torch files lazily. No code in a checkpoint is ever run."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import safetensors

from geoprobe.core.errors import InputError
from geoprobe.core.out_of_memory import raise_if_out_of_memory
from geoprobe.models.flax_backend.torch_file import open_torch_file

Tensors = Mapping[str, Callable[[], np.ndarray]]
"""Maps each tensor's name to a function that reads it."""


def _read_safetensor(path: Path, key: str) -> np.ndarray:
    with safetensors.safe_open(path, "numpy") as file:  # closed at once, to free its pages
        return file.get_tensor(key)


def _open_safetensors(path: Path) -> Tensors:
    with safetensors.safe_open(path, "numpy") as file:
        keys = file.keys()
    return {key: functools.partial(_read_safetensor, path, key) for key in keys}


def open_tensors(path: Path) -> Tensors:
    """Returns the tensors of one safetensors or torch file, without reading their values."""
    try:
        return open_torch_file(path) if path.suffix == ".bin" else _open_safetensors(path)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise_if_out_of_memory(error)
        raise InputError(
            f"{path} is damaged or holds more than weights ({error!r:.100}); "
            "download or save it again."
        ) from error
