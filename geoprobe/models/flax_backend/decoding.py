"""Runs the Flax decoder one token at a time, with a cache of keys and values.

Masks and positions depend only on the prompts' lengths, so no step reads from the device.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core.patch import Edit
from geoprobe.core.place import EMBEDDING, Place
from geoprobe.core.words import Tokens
from geoprobe.models.flax_backend.decoder.attention import Cache, Plain, View
from geoprobe.models.flax_backend.decoder.forward import Layers, Pass, apply_edit
from geoprobe.models.flax_backend.packing import power_of_two
from geoprobe.models.network import PersistentSteering, pad_rows

_SLOT_MULTIPLE = 16  # a cache's length is rounded up to this, so that few shapes compile


@functools.partial(jax.jit, static_argnames="padding")
def _pad_cache(cache: Cache, padding: int) -> Cache:
    return jax.tree.map(lambda part: jnp.pad(part, ((0, 0), (0, 0), (0, padding), (0, 0))), cache)


class CachedDecoder:
    """Decodes a batch of left-padded prompts for up to `step_count` more tokens.

    `steering` acts on the rows from `first_steered_row` on, and its effect is stored in the cache.
    """

    def __init__(
        self,
        layers: Layers,
        window: int,
        prompts: Sequence[Tokens],
        step_count: int,
        steering: PersistentSteering | None = None,
        first_steered_row: int = 0,
    ) -> None:
        self._layers, self._window, self._steering = layers, window, steering
        self._is_steered = np.arange(len(prompts))[:, None] >= first_steered_row
        self._next_slot = length = power_of_two(max(map(len, prompts)))
        self._prompts, self._prompt_mask = pad_rows(prompts, length, left=True)
        padding = step_count + -(length + step_count) % _SLOT_MULTIPLE
        self._slot_mask = np.pad(self._prompt_mask, ((0, 0), (0, padding)))
        self._caches: dict[int, Cache] = {}

    def _create_pass(self, view: View, first_edited_position: int = 0) -> Pass:
        forward_pass = Pass(self._layers, view, caches=self._caches, fuse_blocks=True)
        if self._steering:
            is_edited = self._is_steered & (view.positions >= first_edited_position)
            hook = functools.partial(apply_edit, self._steering.edit, is_edited)
            forward_pass.hooks = {self._steering.place: hook}
        return forward_pass

    def prefill(self) -> jax.Array:
        """Runs the prompts into the cache, and returns the final state at each one's last token."""
        row_count, length = self._prompt_mask.shape
        positions = np.maximum(self._prompt_mask.cumsum(1, dtype=np.int32) - 1, 0)
        mask = np.tri(length, dtype=bool)[None] & self._prompt_mask[:, None]
        view = View(positions, mask, positions, plain=Plain.ROWS)
        forward_pass = self._create_pass(
            view, self._steering.first_position if self._steering else 0
        )
        last_block = Place(len(self._layers.blocks) - 1)
        residual = forward_pass.run(forward_pass.embed(self._prompts), EMBEDDING, last_block)
        for layer, cache in self._caches.items():
            self._caches[layer] = _pad_cache(cache, self._slot_mask.shape[1] - length)
        last_tokens = np.arange(1, row_count + 1, dtype=np.int32) * length - 1
        return forward_pass.compute_final_states(residual, last_tokens)

    def pop_last_tokens(self) -> np.ndarray:
        """Removes the prompts' last tokens and returns them, so that a step can run them again."""
        self._next_slot -= 1
        is_kept = np.arange(self._slot_mask.shape[1]) < self._next_slot
        self._slot_mask = self._slot_mask & is_kept[None]
        return self._prompts[:, -1]

    def _create_step_pass(self) -> Pass:
        # Only rows that have stopped can exceed the window, and their states are not used.
        positions = np.minimum(self._slot_mask.sum(1, dtype=np.int32), self._window - 1)[:, None]
        slot, self._next_slot = self._next_slot, self._next_slot + 1
        offsets = np.arange(self._slot_mask.shape[1], dtype=np.int32)[None] - slot
        self._slot_mask = self._slot_mask | (offsets == 0)
        view = View(positions, self._slot_mask[:, None], positions + offsets, np.int32(slot))
        return self._create_pass(view)

    def step(self, tokens: Any) -> jax.Array:
        """Appends a token to each row, and returns the new final states."""
        forward_pass = self._create_step_pass()
        return forward_pass.run(forward_pass.embed(tokens), EMBEDDING)

    def step_with_transient_edit(
        self, tokens: Any, place: Place, edit: Edit
    ) -> tuple[jax.Array, jax.Array]:
        """Appends a token to each row, and returns the final states without and with `edit`.

        The edit acts on the new token at `place`. The baseline pass comes last and overwrites the
        cache, so the edit affects the choice of one token only.
        """
        baseline = self._create_step_pass()
        start = place.stream_before
        residual = baseline.run(baseline.embed(tokens), EMBEDDING, start)
        edited = self._create_pass(baseline.view)
        edited.edits, edited.luggage = {place: [edit]}, baseline.luggage
        edited_states = edited.run(residual, start)
        return baseline.run(residual, start), edited_states
