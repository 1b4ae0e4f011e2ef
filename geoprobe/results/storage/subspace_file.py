"""Saved subspaces, and directions that were found with other tools."""

import dataclasses
import os
from pathlib import Path

import numpy as np

from geoprobe.core.checks import as_floats
from geoprobe.core.errors import InputError, notify
from geoprobe.core.subspace import ARRAYS, Subspace, as_subspace
from geoprobe.results.migrations import migrate_subspace_metadata
from geoprobe.results.storage.origin_metadata import decode_origin, encode_origin
from geoprobe.results.storage.vector_file import is_vector_file, load_vector
from geoprobe.storage.destination import writing
from geoprobe.storage.file_kinds import SUBSPACE
from geoprobe.storage.files import as_path
from geoprobe.storage.tensors import check_format, read_tensors, write_tensors

FORMAT = 2


def save_subspace(
    path: str | os.PathLike[str], subspace: Subspace, *, overwrite: bool = False
) -> None:
    """Writes `read`, `write` and `center` to a safetensors file, atomically.

    The file records the subspace's `origin`, if it has one; `Subspace.with_site` gives it one.
    With `overwrite` it replaces an earlier subspace, but never a file of another kind.
    """
    checked = as_subspace(subspace)
    metadata = encode_origin(checked.origin) if checked.origin else {}
    with writing(path, SUBSPACE, overwrite) as file:
        write_tensors(file, checked.arrays(), geoprobe_format=str(FORMAT), **metadata)


def _read_npy(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is no .npy file of numbers ({error}).") from error


def load_subspace(path: str | os.PathLike[str]) -> Subspace:
    """Opens a saved subspace, or a `.npy` or safetensors file that holds one array.

    That array is a direction (d,), or several as columns (d, rank) or as rows (rank, d). An
    exported steering vector gives its direction, with a notice.
    """
    path = as_path(path, "path")
    if is_vector_file(path):
        vector = load_vector(path)
        notify(
            f"{path} holds a vector to add, and only its direction is taken, as a subspace; "
            "to steer with it, give attach the file itself."
        )
        return dataclasses.replace(Subspace.from_basis(vector.shift), origin=vector.origin)
    arrays, metadata = ({"": _read_npy(path)}, {}) if path.suffix == ".npy" else read_tensors(path)
    if "geoprobe_format" in metadata:
        check_format(path, metadata["geoprobe_format"], FORMAT)
    migrate_subspace_metadata(metadata, path)
    try:
        origin = decode_origin(metadata)
        if set(arrays) == set(ARRAYS):
            return as_subspace(
                Subspace(**{k: as_floats(v, k) for k, v in arrays.items()}, origin=origin)
            )
        if len(arrays) != 1:
            raise InputError(f"It holds {len(arrays)} arrays; save the direction alone.")
        (vectors,) = arrays.values()
        if vectors.ndim == 2 and len(vectors) < vectors.shape[1]:
            vectors = vectors.T
        return dataclasses.replace(Subspace.from_basis(vectors), origin=origin)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
