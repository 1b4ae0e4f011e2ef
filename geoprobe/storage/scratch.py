"""Arrays that grow with the contexts: on the device while they fit, and else in a file."""

import functools
import tempfile
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core import devices

ROOM_ON_A_CPU = 2**27
"""The most bytes of one `Room` that stay in a CPU's memory."""


class ScratchArray:
    """Rows of float32 in a temporary file, which vanishes with this object or with the process."""

    def __init__(self, rows: int, width: int) -> None:
        self._shape = max(rows, 1), width
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._file.truncate(4 * self._shape[0] * width)
        weakref.finalize(self, self._file.close)

    def write(self, first: int, rows: np.ndarray) -> None:
        """Stores `rows` from row `first` on."""
        self._file.seek(4 * first * self._shape[1])
        self._file.write(np.ascontiguousarray(rows, np.float32).data)
        self._file.flush()

    def take(self, rows: np.ndarray | slice) -> np.ndarray:
        """Reads rows, without a copy for a slice.

        The file is mapped anew for each call, so that no page stays resident.
        """
        return np.asarray(np.memmap(self._file, np.float32, "r", shape=self._shape)[rows])


class Room:
    """A budget of device memory that several `Store`s share.

    It is half of the memory that is free now, beyond one batch's workspace. So it accounts for the
    weights and for every earlier store, and leaves memory for later ones.
    """

    def __init__(self) -> None:
        self._free_bytes: float = ROOM_ON_A_CPU
        if capacity := devices.memory():
            self._free_bytes = (capacity * (1 - devices.WORKSPACE) - devices.get_used_bytes()) / 2

    def reserve(self, byte_count: int) -> bool:
        """Deducts `byte_count` from the budget if it fits, and returns whether it did."""
        fits = devices.is_true_on_all_hosts(byte_count <= self._free_bytes)
        if fits:
            self._free_bytes -= byte_count
        return fits


class Store:
    """Rows of float32, kept on the device if `room` allows and otherwise in a temporary file.

    The rows are appended in order, and after that only read.
    """

    def __init__(self, rows: int, width: int, room: Room) -> None:
        self.shape = rows, width
        self._file = None if room.reserve(4 * rows * width) else ScratchArray(rows, width)
        self._filled = 0
        self._parts: list[jax.Array] = []

    def append(self, rows: jax.Array) -> None:
        """Stores the next rows."""
        if self._file is None:
            self._parts.append(rows)
        else:
            self._file.write(self._filled, devices.fetch(rows))
        self._filled += len(rows)

    @functools.cached_property
    def _whole(self) -> jax.Array:
        parts, self._parts = self._parts, []
        return jnp.concatenate(parts, dtype=jnp.float32) if parts[1:] else parts[0]

    def take(self, rows: Any) -> Any:
        """Returns the rows at the indices `rows`, with zeros for −1.

        The result is a JAX array, or a NumPy array if the store is in a file.
        """
        if self._file is None:
            return devices.take_rows(self._whole, rows)
        rows = np.asarray(rows)
        result = self._file.take(rows)
        result[rows < 0] = 0
        return result

    def fetch(self, rows: np.ndarray) -> np.ndarray:
        """Copies the selected rows to the host."""
        return devices.fetch_rows(self._whole, rows) if self._file is None else self.take(rows)
