"""A list of arrays that are read back whole, so that reading compiles nothing."""

from collections.abc import Iterator
from typing import Any

import jax

from geoprobe.core import devices
from geoprobe.storage.scratch import Room, ScratchArray


class ChunkList:
    """Float32 arrays of one width, with at most `row_count` rows in all.

    They stay on the device while `memory_budget` allows, and the rest go to a temporary file.
    """

    def __init__(self, row_count: int, memory_budget: Room) -> None:
        self._row_count, self._memory_budget = row_count, memory_budget
        self._chunks: list[jax.Array | slice] = []
        self._file: ScratchArray | None = None
        self._file_row_count = 0

    def append(self, chunk: jax.Array) -> None:
        """Stores the next array."""
        if self._memory_budget.reserve(chunk.nbytes):
            self._chunks.append(chunk)
            return
        self._file = self._file or ScratchArray(self._row_count, chunk.shape[1])
        self._file.write(self._file_row_count, devices.fetch(chunk))
        self._chunks.append(slice(self._file_row_count, self._file_row_count + len(chunk)))
        self._file_row_count += len(chunk)

    def __iter__(self) -> Iterator[Any]:
        for chunk in self._chunks:
            yield self._file.take(chunk) if self._file and isinstance(chunk, slice) else chunk
