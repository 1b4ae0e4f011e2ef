"""Finished stages on disk, keyed by everything that they depend on."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from geoprobe.core.errors import InputError, notify
from geoprobe.storage import eviction
from geoprobe.storage.files import cache_folder
from geoprobe.storage.tensors import digest, read_tensors, write_tensors

Arrays = dict[str, np.ndarray]

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "transformers", "torch")


def code_digest(folder: Path) -> str:
    """A hash of the contents of all Python files below `folder`, whatever their names or places."""
    files = sorted(hashlib.sha256(path.read_bytes()).digest() for path in folder.rglob("*.py"))
    return hashlib.sha256(b"".join(files)).hexdigest()


def _version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:  # torch is an extra
        return None


@functools.cache
def _environment() -> list[Any]:
    """What every cache key depends on: geoprobe's code, library versions and the kind of device.

    Listing each stage's own files would keep more entries through an upgrade, and would give stale
    results silently when the list missed one.
    """
    code = code_digest(Path(__file__).parent.parent)
    return [code, *map(_version, _LIBRARIES), jax.devices()[0].device_kind]


def to_json(content: Any) -> np.ndarray:
    """Encodes plain data as JSON in a byte array, so that a cached stage can hold it.

    A dataclass, such as a `Place`, is stored as the list of its fields.
    """
    return np.frombuffer(json.dumps(content, default=dataclasses.astuple).encode(), np.uint8)


def from_json(array: np.ndarray) -> Any:
    """Decodes the JSON in a byte array that `to_json` made."""
    return json.loads(array.tobytes())


def cached(
    stage: str,
    settings: Any,
    compute: Callable[[], Arrays],
    *,
    inputs: Mapping[str, Any] | None = None,
    enabled: bool = True,
) -> Arrays:
    """Returns `compute()`, from the disk cache if it ran before with these settings and inputs.

    `settings` is JSON data, `inputs` holds arrays, and `stage` names the folder in the cache.
    """
    # Hosts compute together, so one must not skip a stage that another runs.
    if not enabled or jax.process_count() > 1:
        return compute()
    key = digest({"": to_json([_environment(), settings]), **(inputs or {})})
    path = cache_folder() / stage / f"{key}.safetensors"
    most = eviction.limit()
    if path.exists():
        try:
            arrays, metadata = read_tensors(path)
            if "sha256" in metadata:
                eviction.mark_used(path)
                return arrays
        except InputError:
            notify(f"A damaged cache entry of {stage} is being rebuilt.")
    arrays = compute()
    try:
        size = sum(np.asarray(array).nbytes for array in arrays.values())
        if size < most:
            write_tensors(path, arrays)  # a larger entry would evict all others, and then itself
        eviction.make_room(size, most)
    except OSError as error:
        notify(
            f"The cache cannot be written ({error.strerror}); set GEOPROBE_CACHE to keep stages."
        )
    return arrays


class Stage:
    """The disk cache of one study's stages, in one folder. Every key includes `identity`."""

    def __init__(self, folder: str, identity: Any, enabled: bool) -> None:
        self._folder, self._enabled = folder, enabled
        self._identity = digest({"": to_json(identity)})

    def __call__(self, name: Any, compute: Callable[[], Arrays], inputs: Any = None) -> Arrays:
        """Returns `compute()`, from the cache if it ran before with this `name` and these `inputs`.

        `name` is any JSON data, and `inputs` a mapping of names to arrays, or None.
        """
        key = [self._identity, name]
        return cached(self._folder, key, compute, inputs=inputs, enabled=self._enabled)
