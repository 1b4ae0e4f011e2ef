"""The logits of unedited states, computed once for all methods.

The product with the whole vocabulary costs far more than all that a method then does with it,
since a swap at the final state only adds a term of the subspace's rank.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from geoprobe.core import devices
from geoprobe.core.threads import end_if_abandoned
from geoprobe.scores.affine.tiles import logit_tiles, row_tiles
from geoprobe.storage.scratch import Room, ScratchArray

_MAX_SPILLED_LOGITS = 2**29  # 2 GiB on disk


class LogitTable:
    """The logits of some states over the whole vocabulary, computed once and kept on the device.

    Iterating yields them in blocks of rows, as `logit_tiles` does, and may be repeated. Tiles
    beyond the memory budget are recomputed each time, which on an accelerator is faster than an
    upload. A CPU first spills some to a file.
    """

    def __init__(
        self, unembed: Callable[[Any], Any], states: np.ndarray, vocabulary_size: int
    ) -> None:
        self._unembed, self._states, self._vocabulary_size = unembed, states, vocabulary_size
        self._tiles = row_tiles(len(states))
        self._stored: tuple[list[Any], ScratchArray | None, int] | None = None
        self._lock = threading.Lock()  # methods run in parallel, and only one computes them

    def _compute_tiles(self, tiles: np.ndarray) -> Iterator[Any]:
        for rows in tiles:
            end_if_abandoned()
            yield next(logit_tiles(self._unembed, self._states[rows]))

    def _store_tiles(self) -> tuple[list[Any], ScratchArray | None, int]:
        """Returns the tiles on the device, the file of the next ones, and the file's tile count."""
        room, tile_size = Room(), self._tiles.shape[1] * self._vocabulary_size
        resident_count = sum(room.reserve(4 * tile_size) for _ in self._tiles)
        resident = list(self._compute_tiles(self._tiles[:resident_count]))
        spilled = self._tiles[resident_count:][: _MAX_SPILLED_LOGITS // tile_size]
        if devices.memory() or not len(spilled):
            return resident, None, 0
        file = ScratchArray(spilled.size, self._vocabulary_size)
        for index, tile in enumerate(self._compute_tiles(spilled)):
            file.write(index * len(tile), np.asarray(tile))
        return resident, file, len(spilled)

    def __iter__(self) -> Iterator[Any]:
        with self._lock:
            self._stored = self._stored or self._store_tiles()
        (resident, file, spilled_count), size = self._stored, self._tiles.shape[1]
        for tile in resident:
            end_if_abandoned()
            yield tile
        for index in range(spilled_count):
            assert file
            end_if_abandoned()
            yield file.take(slice(index * size, (index + 1) * size))
        yield from self._compute_tiles(self._tiles[len(resident) + spilled_count :])
