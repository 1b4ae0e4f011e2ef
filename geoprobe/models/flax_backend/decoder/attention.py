"""Self-attention, for tokens that may also see earlier ones: recorded, or in a cache."""

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from geoprobe.core import devices
from geoprobe.core.arrays import MASKED, soft_cap
from geoprobe.models.flax_backend.decoder.blocks import Block
from geoprobe.models.flax_backend.decoder.products import product

Past = Float[Array, "rows slots keys_and_values"]
"""The keys and values of earlier tokens."""
Cache = tuple[Float[Array, "rows groups slots size"], ...]
"""Attention's keys and values, in the type of the block's matrices; or a recurrence's records."""


@jax.tree_util.register_static
class Plain(enum.Enum):
    """Marks a batch in which each row is one text. It is static, so compiled code can branch."""

    ROWS = enum.auto()


class View(NamedTuple):
    """The attention mask and the positions of a batch: which tokens see which.

    A slot is a token that can be attended to. The slots are those of the earlier tokens, and then
    those of the new ones.

    Attributes:
        positions: (rows, length): each new token's position in its text.
        mask: (rows, length, slots): whether each new token sees each slot.
        slot_positions: (rows, slots): the position of the token in each slot.
        cache_slot: Where one new token a row is written into a `Cache`, which has all the slots.
        plain: Set if each row is one text, with any padding at its ends.
    """

    positions: Any
    mask: Any
    slot_positions: Any
    cache_slot: Any = None
    plain: Plain | None = None


def _by_row(vectors: Float[Array, "tokens heads size"], rows: int, dtype: Any) -> Array:
    """Reshapes the vectors to (rows, heads, length, size), and casts them to `dtype`."""
    return vectors.reshape(rows, -1, *vectors.shape[1:]).swapaxes(1, 2).astype(dtype)


def _with_earlier(view: View, earlier: Past | Cache | None, new: list[Array]) -> list[Array]:
    """The keys and values of all slots: the `new` ones, joined to any `earlier` ones."""
    if earlier is None:
        return new
    if view.cache_slot is None:
        past = jnp.asarray(earlier, new[0].dtype)
        past = past.reshape(*past.shape[:2], 2, new[0].shape[1], -1)
        pairs = zip(past.transpose(2, 0, 3, 1, 4), new, strict=True)
        return [jnp.concatenate(pair, axis=2) for pair in pairs]
    return [
        jax.lax.dynamic_update_slice_in_dim(old, entry, view.cache_slot, axis=2)
        for old, entry in zip(earlier, new, strict=True)
    ]


def weigh(
    block: Block, view: View, earlier: Past | Cache | None, *heads: Array
) -> tuple[Float[Array, "rows heads length slots"], Cache]:
    """The attention weights of the new tokens, and the keys and values of all slots.

    A query weighs the keys that `view` lets it see, within the block's sliding window. `heads` are
    the new tokens' queries, keys and values, from `Block.heads`. The heads of a group share their
    keys, so they are stacked like further queries.
    """
    shape = block.shape
    rows, length, slots = view.mask.shape
    queries, keys, values = (part.reshape(len(part), -1, shape.head_size) for part in heads)
    positioned = *block.positioned(queries, keys, view.positions.ravel()), values
    queries, *new = (_by_row(part, rows, block.qkv.dtype) for part in positioned)
    queries, keys, values = devices.split_rows([queries, *_with_earlier(view, earlier, new)])
    stacked = queries.reshape(rows, shape.groups, -1, shape.head_size)
    scores = product(stacked, keys.swapaxes(2, 3)).reshape(rows, shape.heads, length, slots)
    distances = view.positions[:, :, None] - view.slot_positions[:, None]
    visible = view.mask & (distances < block.reach.get_value())
    scores = jnp.where(visible[:, None], soft_cap(scores, shape.attention_cap), MASKED)
    return jax.nn.softmax(scores), (keys, values)


def mix(
    weights: Float[Array, "rows heads length slots"], values: Float[Array, "rows groups slots size"]
) -> Float[Array, "tokens mixed"]:
    """Each head's weighted mean of the values, with the heads side by side."""
    rows, heads, length, slots = weights.shape
    mixed = product(weights.reshape(rows, values.shape[1], -1, slots), values)
    return mixed.reshape(rows, heads, length, -1).swapaxes(1, 2).reshape(rows * length, -1)
