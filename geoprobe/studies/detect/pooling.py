"""Pools every layer's states of many texts in one forward pass, and keeps them on disk."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core.errors import InputError
from geoprobe.core.place import Place
from geoprobe.core.progress import progress
from geoprobe.models.model import Model
from geoprobe.models.text.spans import Span
from geoprobe.storage.scratch import ScratchArray

MEAN, LAST = POOLINGS = "mean", "last"


@jax.jit
def _is_finite(states: jax.Array) -> jax.Array:
    return jnp.isfinite(states).all()


class PooledStates:
    """The pooled states of many texts, on disk. `states[place, pooling]` has shape (texts, d)."""

    def __init__(self, model: Model, spans: Sequence[Span], places: Sequence[Place]) -> None:
        sequences = [span.tokens for span in spans]
        positions = [span.positions for span in spans]
        model.check_tokens(sequences)
        self._model_name = model.name
        self._arrays: dict[tuple[Place, str], ScratchArray] = {}
        self._row_of_text = np.empty(len(spans), int)
        offset = 0
        with progress(None, "Encoding", len(spans)) as bar:
            for text_indices, by_place in model.network.pooled(sequences, positions, places):
                arrays = itertools.chain.from_iterable(by_place)
                for key, states in zip(itertools.product(places, POOLINGS), arrays, strict=True):
                    if key not in self._arrays:
                        self._arrays[key] = ScratchArray(len(spans), states.shape[1])
                    self._arrays[key].write(offset, states)
                self._row_of_text[text_indices] = offset + np.arange(len(text_indices))
                offset += len(text_indices)
                bar.update(len(text_indices))

    def __getitem__(self, key: tuple[Place, str]) -> jax.Array:
        """Uploads one array of states. Raises `InputError` if any of them is not finite."""
        states = jax.device_put(self._arrays[key].take(self._row_of_text))
        if not _is_finite(states):
            raise InputError(f"{self._model_name} gave NaN or infinite states; check its weights.")
        return states
