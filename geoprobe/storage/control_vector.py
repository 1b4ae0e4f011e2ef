"""Control vectors for llama.cpp, which `--control-vector FILE` adds at every position.

The file is GGUF with the architecture `controlvector`. Its float32 tensor `direction.N` is added to
the output of block N, counted from 0 as our layers are; llama.cpp has no such tensor for block 0.
The keys are those of llama.cpp's `tools/cvector-generator`, and the numbering that of
`src/llama-adapter.cpp`. Our own keys start with `geoprobe.`, and llama.cpp passes over them.
"""

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from geoprobe.core.checks import ArrayLike, as_count, as_floats
from geoprobe.core.errors import InputError
from geoprobe.storage.file_kinds import first_bytes
from geoprobe.storage.files import replacing

_ARCHITECTURE = "controlvector"
_HINT, _OURS = f"{_ARCHITECTURE}.model_hint", "geoprobe."


def write_control_vector(
    path: str | os.PathLike[str],
    layer: int | None,
    vector: ArrayLike,
    model_type: str,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes `vector` atomically as a llama.cpp control vector for the output of block `layer`.

    `layer` must be 1 or more; 0 and None are refused. `model_type`, such as "llama", tells a reader
    which architecture the vector is for.
    """
    import gguf  # slow to load, and only an export needs it

    if as_count(layer, "layer", 0) == 0:
        raise InputError(
            "llama.cpp cannot add a control vector at layer 0; choose a later layer, "
            "or export to a .safetensors file."
        )
    direction = as_floats(vector, "The control vector")
    if direction.ndim != 1 or not direction.size:
        raise InputError(f"A control vector has the shape (width,), not {direction.shape}.")
    with (
        replacing(path) as scratch,
        contextlib.closing(gguf.GGUFWriter(scratch, _ARCHITECTURE)) as writer,
    ):
        writer.add_string(_HINT, model_type)
        writer.add_int32(f"{_ARCHITECTURE}.layer_count", 1)
        for key, text in (metadata or {}).items():
            writer.add_string(_OURS + key, text)
        writer.add_tensor(f"direction.{layer}", np.ascontiguousarray(direction))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def is_gguf(path: Path) -> bool:
    """Whether the file starts as GGUF does."""
    return first_bytes(path).startswith(b"GGUF")


def read_control_vector(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Reads a control vector's tensors and metadata, with the model hint as `model_type`."""
    import gguf

    try:
        file = gguf.GGUFReader(path)
        arrays = {tensor.name: np.array(tensor.data) for tensor in file.tensors}
        metadata = {
            "model_type" if key == _HINT else key.removeprefix(_OURS): str(field.contents())
            for key, field in file.fields.items()
            if key == _HINT or key.startswith(_OURS)
        }
    except (OSError, ValueError, LookupError) as error:
        raise InputError(f"{path} is damaged or is no GGUF file ({error}).") from error
    return arrays, metadata
