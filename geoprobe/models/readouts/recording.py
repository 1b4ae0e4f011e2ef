"""One plain pass over some contexts, whose activations, keys and values are kept."""

import functools
import itertools
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core import devices
from geoprobe.core.errors import InputError
from geoprobe.core.patch import Edit
from geoprobe.core.place import EMBEDDING, FINAL, Place
from geoprobe.core.progress import progress
from geoprobe.core.words import Branches, Tokens
from geoprobe.models.flax_backend.decoder.attention import Cache
from geoprobe.models.flax_backend.decoder.forward import Pass, from_position
from geoprobe.models.flax_backend.decoder.pieces import LUGGAGE
from geoprobe.models.flax_backend.network import FlaxNetwork
from geoprobe.models.flax_backend.packing import choose_row_length, pack, power_of_two
from geoprobe.models.network import first_rows
from geoprobe.storage.scratch import Room, Store

_MIN_BATCH_TOKENS, _MAX_BATCH_TOKENS = 256, 2048  # per device


def limit_batch_tokens(max_tokens: int) -> int:
    """Returns the token count of a runner's batches, if memory and caches allow `max_tokens`.

    All batches have this one size, so it is small enough that padding a short request is cheap.
    """
    low, high = (jax.device_count() * limit for limit in (_MIN_BATCH_TOKENS, _MAX_BATCH_TOKENS))
    return min(max_tokens, max(low, max_tokens // 2), high)


class Trees(NamedTuple):
    """The tokens of all contexts in one list, and where the recording has each.

    A branch is the start of a word that may follow a context. The list has each context's tokens,
    and then the last token of each of its branches.

    Attributes:
        starts: (contexts + 1,): where each context's tokens start in the list.
        lengths: (contexts,): the tokens up to and including the first whose final state is read.
        slots: Where the recording has each token. Contexts that start alike may share slots.
        seen_until: The index in the list of the last token that sees each one.
        slot_positions: The position of the token in each of the recording's slots.
        has_past: Whether keys and values are recorded, so that a run may start at any token.
    """

    starts: np.ndarray
    lengths: np.ndarray
    slots: np.ndarray
    seen_until: np.ndarray
    slot_positions: np.ndarray
    has_past: bool


def _layout(sequences: Sequence[Tokens], branches: Sequence[Branches]) -> list[np.ndarray]:
    """The arrays that `Trees` needs: its `starts`, each token's position, and its `seen_until`.

    They index one list, which has each sequence's tokens and then one token for each of its
    `branches`, the word prefixes that may follow it.
    """
    starts, positions, seen_until = [0], list[int](), list[int]()
    for sequence, its_branches in zip(sequences, branches, strict=True):
        first_branch = starts[-1] + len(sequence)
        starts.append(first_branch + len(its_branches))
        positions += [
            *range(len(sequence)),
            *(len(sequence) + len(branch) - 1 for branch in its_branches),
        ]
        seen_until += [starts[-1] - 1] * len(sequence)
        for index, branch in enumerate(its_branches, first_branch):
            seen_until.append(
                index + sum(other[: len(branch)] == branch for other in its_branches) - 1
            )
    return list(map(np.array, (starts, positions, seen_until)))


@jax.jit
def _by_token(cache: Cache) -> jax.Array:
    rows = jnp.stack(cache).transpose(1, 3, 0, 2, 4)
    return devices.gather(rows.reshape(rows.shape[0] * rows.shape[1], -1))


@jax.jit
def _update_all_finite(all_finite: jax.Array, states: jax.Array) -> jax.Array:
    return devices.gather(all_finite & jnp.isfinite(states).all())


def _assign_prefix_ids(sequences: Sequence[Tokens], trees: Trees) -> np.ndarray:
    """Returns an id for each slot. Two slots share one if their tokens end the same prefix."""
    prefix_ids = np.arange(len(trees.slot_positions))
    trie: dict[tuple[int, int], int] = {}
    for sequence, start in zip(sequences, trees.starts.tolist(), strict=False):
        parent = -1
        for token, slot in zip(
            sequence, trees.slots[start:][: len(sequence)].tolist(), strict=True
        ):
            prefix_ids[slot] = parent = trie.setdefault((parent, token), slot)
    return prefix_ids


class Recording:
    """The activations of a plain pass at `places`, and all that is needed to rerun from them.

    They stay on the device as far as they fit there, the keys and values first. The rest is kept on
    disk, so that memory does not grow with the contexts.
    """

    def __init__(
        self,
        network: FlaxNetwork,
        sequences: Sequence[Tokens],
        branches: Sequence[Branches],
        lengths: np.ndarray,
        places: Collection[Place],
        with_past: bool,
    ) -> None:
        paths, reads = list[Tokens](), list[Sequence[int]]()
        for sequence, its_branches in zip(sequences, branches, strict=True):
            paths += [sequence, *([*sequence, *branch] for branch in its_branches)]
            reads += [range(len(sequence)), *([len(sequence) + len(b) - 1] for b in its_branches)]
        row = 64 if with_past else choose_row_length(sequences)
        tokens = network.batch_tokens(power_of_two(max(row, *map(len, paths))), with_past)
        if with_past:  # the size of the runs' batches, so that both share compiled code
            tokens = limit_batch_tokens(tokens)
        batches = list(pack(paths, reads, tokens, None, row))
        self._starts = np.cumsum([0, *(batch.tokens.size for batch in batches)]).tolist()
        self._network = network
        self._views = list[Any]()
        room = Room()
        self.places = {*places, *(place.stream_before for place in places), FINAL}
        above = range(min(self.places).layer + 1, network.layers) if with_past else ()
        self._stores: dict[Place | int | str, Store] = {}  # a layer's number stands for its past
        slots = np.empty(first_rows(reads)[-1], np.int32)
        all_finite = devices.replicate(np.True_)
        for batch, start in zip(progress(batches, "Encoding"), self._starts, strict=False):
            slots[batch.targets] = start + batch.reads
            plain = Pass(
                network.parts, batch.view, caches={} if above else None, wanted=self.places
            )
            final = plain.run(plain.embed(batch.tokens), EMBEDDING)
            all_finite = _update_all_finite(all_finite, final)
            pasts: dict[Any, Any] = {
                layer: _by_token((plain.caches or {})[layer]) for layer in above
            }
            if plain.luggage is not None:
                pasts[LUGGAGE] = plain.luggage
            for name, rows in (pasts | plain.seen).items():
                if name not in self._stores:
                    self._stores[name] = Store(self._starts[-1], rows.shape[1], room)
                self._stores[name].append(rows)
            if not with_past:
                self._views.append(plain.view)
        if not devices.fetch(all_finite):
            raise InputError("The model gave NaN or infinite states; check its weights.")
        starts, positions, seen_until = _layout(sequences, branches)
        slot_positions = np.zeros(slots.max() + 1, np.int32)
        slot_positions[slots] = positions
        self.trees = Trees(starts, lengths, slots, seen_until, slot_positions, with_past)
        self._sequences = sequences

    @functools.cached_property
    def prefix_ids(self) -> np.ndarray:
        """An id for each slot. Slots with equal ids have equal activations, up to rounding."""
        return _assign_prefix_ids(self._sequences, self.trees)

    def __getitem__(self, place: Place) -> Store:
        """The activations at a place, by slot."""
        return self._stores[place]

    def past(self, slots: Any, layer: int) -> Any:
        """Block `layer`'s keys and values at these slots, side by side; None if none were kept."""
        return self._stores[layer].take(slots) if self.trees.has_past else None

    def luggage(self, slots: np.ndarray) -> Any:
        """The token ids and shared keys and values at these slots, as `Pass.luggage` holds them.

        None in a family whose blocks need neither.
        """
        return self._stores[LUGGAGE].take(slots) if LUGGAGE in self._stores else None

    def edited(self, place: Place, edit: Edit, first: int) -> Store:
        """The final states by slot, when one edit acts on the stream from the position `first` on.

        All tokens get the same edit, so texts that start alike still share that start.
        """
        finals = Store(self._starts[-1], self._network.width, Room())
        for view, (start, stop) in zip(self._views, itertools.pairwise(self._starts), strict=True):
            slots = np.arange(start, stop)
            edits = from_position({place: [edit]}, view, first)
            through = Pass(self._network.parts, view, edits, luggage=self.luggage(slots))
            finals.append(through.run(self[place].take(slots), place))
        return finals
