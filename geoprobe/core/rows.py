"""References to rows of a device array, so that selecting rows compiles and transfers nothing."""

import dataclasses
from typing import Any

import jax
import numpy as np

from geoprobe.core import devices


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """The lazy form of `table[indices]`. `np.asarray` copies the rows to the host.

    Attributes:
        table: A device array (rows, width), or a `Store`.
        indices: (count,), on the host. The index −1 selects a row of zeros.
    """

    table: Any
    indices: np.ndarray

    @property
    def shape(self) -> tuple[int, int]:
        """The row count and the width."""
        return len(self.indices), self.table.shape[1]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, selection: Any) -> "Rows":
        return Rows(self.table, self.indices[selection])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        padded = self.pad(devices.round_up_rows(len(self))).gather()
        rows = devices.fetch(padded) if isinstance(padded, jax.Array) else padded
        return np.array(rows[: len(self)], dtype)

    def pad(self, row_count: int) -> "Rows":
        """Appends rows of zeros until there are `row_count` rows."""
        return self.scatter(np.arange(len(self)), row_count)

    def scatter(self, targets: np.ndarray, row_count: int) -> "Rows":
        """Returns `row_count` rows: these at the indices `targets`, and zeros elsewhere."""
        indices = np.full(row_count, -1, np.int32)
        indices[targets] = self.indices
        return Rows(self.table, indices)

    def gather(self) -> Any:
        """Returns the rows as an array for compiled code. Each row count compiles once."""
        indices = self.indices.astype(np.int32, copy=False)
        if isinstance(self.table, jax.Array):
            return devices.take_rows(self.table, indices)
        return self.table.take(indices)


def as_rows(array: Any, row_count: int) -> Rows:
    """Wraps an array of `row_count` rows, or broadcasts a single row. Uploads a host array."""
    if isinstance(array, Rows):
        return array[np.arange(row_count) % max(len(array), 1)]
    indices = np.arange(row_count) % max(len(array), 1)
    if not isinstance(array, jax.Array):
        capacity = 1 if len(array) == 1 else devices.round_up_rows(len(array))
        table = np.zeros((capacity, array.shape[1]), np.float32)
        table[: len(array)] = array
        array = devices.replicate(table)
    return Rows(array, indices)
