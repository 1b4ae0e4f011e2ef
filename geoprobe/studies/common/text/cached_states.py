"""A model's states, kept on disk for the next study."""

from collections.abc import Sequence

import numpy as np

from geoprobe.core.place import FINAL, Place
from geoprobe.core.words import Tokens
from geoprobe.models.model import Model
from geoprobe.storage.cache import cached


def get_cached_states(
    model: Model,
    sequences: Sequence[Tokens],
    readout_positions: Sequence[Sequence[int]],
    cache: bool,
    place: Place = FINAL,
) -> np.ndarray:
    """Returns the concatenated states at `readout_positions[i]` of each sequence i."""
    settings = [model.fingerprint, model.dtype, sequences, readout_positions, place]
    return cached(
        "states",
        settings,
        lambda: {"states": model.states_at(sequences, readout_positions, place)},
        enabled=cache,
    )["states"]
