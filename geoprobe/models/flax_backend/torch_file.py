"""Reads the tensors of a file from `torch.save`, without torch.

GPT-J, OPT and many older models are published only in this form. The file holds a pickle that
describes each tensor as a view of a storage, and the storages' bytes. Since torch 1.6 these are
the members of a zip archive; before, they simply followed each other.
"""

import collections
import functools
import pickle
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

_DTYPES: dict[str, np.dtype] = {
    "DoubleStorage": np.dtype(np.float64),
    "FloatStorage": np.dtype(np.float32),
    "HalfStorage": np.dtype(np.float16),
    "BFloat16Storage": np.dtype(jnp.bfloat16),
    "LongStorage": np.dtype(np.int64),
    "IntStorage": np.dtype(np.int32),
    "ShortStorage": np.dtype(np.int16),
    "CharStorage": np.dtype(np.int8),
    "ByteStorage": np.dtype(np.uint8),
    "BoolStorage": np.dtype(np.bool_),
}
_OLD_FORMAT_MARK = 0x1950A86A20F9469CFC6C


class _Tensor(NamedTuple):
    """A view of a storage. `offset` and `strides` count numbers, not bytes."""

    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Storage(NamedTuple):
    dtype: np.dtype
    length: int


class _Unpickler(pickle.Unpickler):
    """Unpickles only dictionaries and descriptions of tensors. It imports nothing a file names."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _DTYPES:
            return name
        known = {
            "collections.OrderedDict": collections.OrderedDict,
            "torch._utils._rebuild_tensor_v2": lambda *parts: _Tensor(*parts[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
        }
        if f"{module}.{name}" not in known:
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return known[f"{module}.{name}"]

    def persistent_load(self, saved: Any) -> str:
        _, kind, key, _device, length, *view = saved
        if any(view):
            raise pickle.UnpicklingError("it has a view of a storage, from before torch 0.4")
        self.storages[key] = _Storage(_DTYPES[kind], length)
        return key


_Layout = tuple[Any, dict[str, _Storage], dict[str, int]]
"""What was saved, its storages, and where in the file each storage starts."""


def _start_of(file: IO[bytes], member: zipfile.ZipInfo, least_size: int = 0) -> int:
    """Seeks to a zip member's bytes, and returns that offset.

    Raises if the member is compressed, or has fewer than `least_size` bytes. The bytes are read
    directly, since torch may leave out their CRC.
    """
    if member.compress_type != zipfile.ZIP_STORED or member.file_size < least_size:
        raise ValueError(f"{member.filename} is compressed or too short")
    # A member's header has 30 bytes, and ends with the lengths of two fields that follow it.
    file.seek(member.header_offset + 26)
    return file.seek(member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4))))


def _zip_layout(file: IO[bytes]) -> _Layout:
    with zipfile.ZipFile(file) as archive:
        members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "byteorder" in members:
        _start_of(file, members["byteorder"])
        if file.read(6) != b"little":
            raise ValueError("it is big-endian")
    _start_of(file, members["data.pkl"])
    unpickler = _Unpickler(file)
    saved = unpickler.load()
    starts = {
        key: _start_of(file, members[f"data/{key}"], length * dtype.itemsize)
        for key, (dtype, length) in unpickler.storages.items()
    }
    return saved, unpickler.storages, starts


def _old_layout(file: IO[bytes]) -> _Layout:
    mark, _version, system = (_Unpickler(file).load() for _ in range(3))
    if mark != _OLD_FORMAT_MARK or not system["little_endian"]:
        raise ValueError("it is not from torch.save on a little-endian machine")
    unpickler = _Unpickler(file)
    starts = {}
    saved = unpickler.load()
    for key in _Unpickler(file).load():
        dtype, length = unpickler.storages[key]
        if struct.unpack("<q", file.read(8)) != (length,):
            raise ValueError("a storage has the wrong length")
        starts[key] = file.tell()
        file.seek(starts[key] + length * dtype.itemsize)
    return saved, unpickler.storages, starts


def _view(path: Path, tensor: _Tensor, storage: _Storage, start: int) -> np.ndarray:
    """The tensor, mapped from the file. NumPy refuses one that reaches past its storage."""
    size = storage.dtype.itemsize
    stored = np.memmap(path, np.uint8, "r")[start : start + storage.length * size]
    strides = [stride * size for stride in tensor.strides]
    return np.ndarray(tensor.shape, storage.dtype, stored, tensor.offset * size, strides)


def _copy(view: Callable[[], np.ndarray]) -> np.ndarray:
    return view().copy()


def open_torch_file(path: Path) -> dict[str, Callable[[], np.ndarray]]:
    """Maps the name of each tensor in a file from `torch.save` to a function that reads it."""
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        saved, storages, starts = _zip_layout(file) if is_zip else _old_layout(file)
    tensors: dict[str, Callable[[], np.ndarray]] = {}
    for name, tensor in dict(saved).items():
        if isinstance(tensor, _Tensor):
            key = tensor.storage
            view = functools.partial(_view, path, tensor, storages[key], starts[key])
            view()  # so that a file that is cut short fails on opening
            tensors[name] = functools.partial(_copy, view)
    return tensors
