"""An exported steering vector: the one tensor `direction.LAYER`, in safetensors or GGUF."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from geoprobe.core.checks import as_floats
from geoprobe.core.errors import InputError
from geoprobe.core.origin import Origin
from geoprobe.results.storage.origin_metadata import decode_origin, encode_origin
from geoprobe.storage.control_vector import is_gguf, read_control_vector, write_control_vector
from geoprobe.storage.destination import writing
from geoprobe.storage.file_kinds import VECTOR
from geoprobe.storage.tensors import read_tensors, write_tensors


class SteeringVector(NamedTuple):
    """A vector that steers when it is added to a block's output.

    Attributes:
        shift: (d,), the vector to add, already multiplied by its strength.
        origin: The layer at which it is added, and what is known of the model.
        value: The value that it steers to, if that is known.
    """

    shift: np.ndarray
    origin: Origin
    value: str | None


def save_vector(path: Path, vector: SteeringVector, overwrite: bool) -> None:
    """Writes a control vector for llama.cpp if the name ends in `.gguf`, and else safetensors."""
    origin = vector.origin
    metadata = encode_origin(origin) | ({"value": vector.value} if vector.value else {})
    with writing(path, VECTOR, overwrite) as file:
        if path.suffix.lower() == ".gguf":
            hint = origin.model_type or ""
            write_control_vector(file, origin.layer, vector.shift, hint, metadata)
        else:
            write_tensors(file, {f"direction.{origin.layer}": vector.shift}, **metadata)


def is_vector_file(path: Path) -> bool:
    """Whether the file's content is that of an exported vector, whatever its name."""
    try:
        return VECTOR.describes(path)
    except OSError:  # the subsequent read reports the error
        return False


def load_vector(path: Path) -> SteeringVector:
    """Opens an exported steering vector.

    The layer is read from the tensor's name, since some files record nothing else.
    """
    arrays, metadata = read_control_vector(path) if is_gguf(path) else read_tensors(path)
    match = re.fullmatch(r"direction\.(\d+)", " ".join(arrays))
    if not match or arrays[match[0]].ndim != 1:
        raise InputError(
            f"{path} holds the tensors {', '.join(arrays):.80}; a steering vector's file holds "
            "one vector, direction.LAYER."
        )
    try:
        origin = decode_origin(metadata | {"site": f"layer {match[1]}"})
        shift = np.asarray(as_floats(arrays[match[0]], "The vector"))
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    assert origin is not None
    return SteeringVector(shift, origin, metadata.get("value"))
