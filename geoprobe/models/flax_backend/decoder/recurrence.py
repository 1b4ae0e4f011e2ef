"""The gated delta rule (Yang et al. 2025), as in Qwen3.5's recurrent layers.

Each head keeps a matrix S as its memory. At each token S fades by the factor exp(g), with g ≤ 0.
Then k uᵀ is added to it, where k is the key and u = β (v − Sᵀk) corrects what S recalls for that
key towards the value v, with strength β. The output is o = Sᵀq, for the query q. With G the running
sum of g, that unrolls to

    u_i = β_i (v_i − Σ_{j < i} exp(G_i − G_j) (k_i · k_j) u_j)
    o_i = Σ_{j ≤ i} exp(G_i − G_j) (q_i · k_j) u_j

These sums run over any set of earlier tokens, as attention's do. So a token's k, u and G, with its
input to the convolution, are its *record*, which serves where attention has keys and values: in
prefix trees, in reruns from a changed token, and in sampling. Rows that are plain texts go in
chunks with S between them, so that their time is linear in their length.

In the code, β is `strengths`, g is `fades`, G is `faded`, u is `taken` and o is `read`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from geoprobe.core.arrays import matmul
from geoprobe.models.flax_backend.decoder.attention import Cache, Past, View
from geoprobe.models.flax_backend.decoder.blocks import Block

_CHUNK = 64
_FASTEST_FADE = -30.0  # the least g: a lower one forgets no more, and would cost G its precision


class _Steps(NamedTuple):
    """Some tokens' q, k, v, β and G, each (rows, heads, length, size); β and G have size 1."""

    queries: Array
    keys: Array
    values: Array
    strengths: Array
    faded: Array


def _fading(later: Array, earlier: Array, visible: Bool[Array, "rows 1 length slots"]) -> Array:
    """exp(G_i − G_j) where token i sees token j, and else 0. `later` has G_i, and `earlier` G_j."""
    gaps = jnp.where(visible, later - earlier.mT, 0)
    return jnp.where(visible, jnp.exp(jnp.where(gaps > 0, 0, gaps)), 0)


def _solve(steps: _Steps, visible: Array, by_keys: Array, by_queries: Array) -> tuple[Array, Array]:
    """The updates u and the outputs o of some tokens, by the equations at the top of this file.

    Each u depends on those before it, so together they solve a triangular system. `by_keys` and
    `by_queries` are what any earlier tokens add to the sums for u and for o.
    """
    fading = _fading(steps.faded, steps.faded, visible)
    overlaps = steps.strengths * fading * matmul(steps.keys, steps.keys.mT)
    wanted = steps.strengths * (steps.values - by_keys)
    taken = jax.scipy.linalg.solve_triangular(overlaps, wanted, lower=True, unit_diagonal=True)
    return taken, by_queries + matmul(fading * matmul(steps.queries, steps.keys.mT), taken)


def _in_chunks(steps: _Steps) -> tuple[Array, Array]:
    """The updates u and the outputs o for rows of one text each, in time linear in their length.

    Each chunk of tokens is solved at once, and the memory S carries all earlier chunks. Here
    `steps.faded` holds each token's g, and not the running sum G.
    """
    rows, heads, length, key_size = steps.keys.shape
    size = min(_CHUNK, length)

    def cut(part: Array) -> Array:
        part = jnp.pad(part, ((0, 0), (0, 0), (0, -length % size), (0, 0)))
        return jnp.moveaxis(part.reshape(rows, heads, -1, size, part.shape[3]), 2, 0)

    def through(memory: Array, chunk: _Steps) -> tuple[Array, tuple[Array, Array]]:
        faded = chunk.faded.cumsum(2)
        recalled = (jnp.exp(faded) * matmul(part, memory) for part in (chunk.keys, chunk.queries))
        causal = jnp.tri(size, dtype=bool)[None, None]
        taken, read = _solve(chunk._replace(faded=faded), causal, *recalled)
        kept = (chunk.keys * jnp.exp(faded[:, :, -1:] - faded)).mT
        return jnp.exp(faded[:, :, -1:]) * memory + matmul(kept, taken), (taken, read)

    empty = jnp.zeros((rows, heads, key_size, steps.values.shape[3]))
    by_chunk = jax.lax.scan(through, empty, jax.tree.map(cut, steps))[1]
    taken, read = (jnp.moveaxis(p, 0, 2).reshape(rows, heads, -1, p.shape[4]) for p in by_chunk)
    return taken[:, :, :length], read[:, :, :length]


def _by_head(block: Block, flat: Float[Array, "rows slots width"], number: int) -> Array:
    """Reshapes `number` vectors a slot to (rows, heads, slots, size).

    If there are fewer vectors than heads, each is repeated for its group of heads.
    """
    vectors = flat.reshape(*flat.shape[:2], number, flat.shape[2] // number).swapaxes(1, 2)
    return vectors.repeat(block.shape.heads // number, 1)


def _convolved(block: Block, view: View, inputs: Array, earlier: Array, sees: Array) -> Array:
    """The causal convolution of each channel over a token and the few before it, activated.

    `sees` (rows, length, slots) covers the slots of the `earlier` inputs, and then the new ones.
    """
    taps = block.taps.get_value()[:, 0, ::-1].T[:, None, None]
    total = taps[0] * inputs
    everything = jnp.concatenate([earlier, inputs], 1)
    slot_positions = jnp.hstack([view.slot_positions[:, : earlier.shape[1]], view.positions])
    for back in range(1, len(taps)):
        if view.plain:
            total += taps[back] * jnp.pad(inputs, ((0, 0), (back, 0), (0, 0)))[:, :-back]
            continue
        is_source = sees & (view.positions[:, :, None] - slot_positions[:, None] == back)
        before = jnp.take_along_axis(everything, is_source.argmax(2)[:, :, None], 1)
        total += taps[back] * jnp.where(is_source.any(2, keepdims=True), before, 0)
    return block.activation(total)


def _earlier_records(view: View, earlier: Past | Cache | None, width: int) -> tuple[Array, Array]:
    """The earlier tokens' records (rows, slots, width), and which tokens each new one sees.

    A record is what a recurrent layer keeps of a token, in place of its key and value. The mask is
    (rows, length, slots + length): the earlier tokens, and then the new ones.
    """
    rows, length, _ = view.mask.shape
    if earlier is None:
        return jnp.zeros((rows, 0, width)), view.mask
    if view.cache_slot is None:
        return jnp.asarray(earlier), view.mask
    is_earlier = view.slot_positions[:, None] < view.positions[:, :, None]
    return earlier[0][:, 0], jnp.dstack([view.mask & is_earlier, jnp.ones((rows, length, 1), bool)])


def _unit(flat: Array, size: int) -> Array:
    """Scales each vector of `size` numbers in the last axis to length 1."""
    vectors = flat.reshape(*flat.shape[:2], -1, size)
    return (vectors * jax.lax.rsqrt((vectors**2).sum(3, keepdims=True) + 1e-6)).reshape(flat.shape)


def recur(
    block: Block, view: View, earlier: Past | Cache | None, *heads: Array
) -> tuple[Float[Array, "tokens mixed"], Cache]:
    """Runs a recurrent layer: gives each head's output before its norm and gate, and the cache.

    `heads` are the new tokens' queries, keys and values, from `Block.heads`.
    """
    shape = block.shape
    rows, length, _ = view.mask.shape
    assert shape.recurrence
    size = shape.recurrence.key_size
    key_width = shape.groups * shape.recurrence.key_size
    queries, keys, values = (part.reshape(rows, length, -1) for part in heads)
    values = values.reshape(rows, length, shape.heads, -1)
    inputs = jnp.dstack([queries, keys, values[..., :-2].reshape(rows, length, -1)])
    rate = jax.nn.softplus(values[..., -1] + block.fade_bias.get_value()[None, None])
    fades = (-jnp.exp(block.log_fade.get_value())[None, None] * rate).clip(_FASTEST_FADE)
    strengths = jax.nn.sigmoid(values[..., -2])
    if view.plain:  # padding must leave the memory as it is
        is_real = jnp.diagonal(view.mask, axis1=1, axis2=2)[:, :, None]
        inputs, fades, strengths = (part * is_real for part in (inputs, fades, strengths))

    ends = np.cumsum([shape.convolved, key_width, shape.heads * shape.head_size])
    records, sees = _earlier_records(view, earlier, shape.cache_bytes(4) // 4)
    old_inputs, old_keys, old_taken, old_faded = jnp.split(records, ends, 2)
    mixed = _convolved(block, view, inputs, old_inputs, sees)
    queries, keys, values = jnp.split(mixed, [key_width, 2 * key_width], 2)
    queries, keys = _unit(queries, size) / size**0.5, _unit(keys, size)
    counts = [shape.groups] * 2 + [shape.heads] * 3
    parts = zip((queries, keys, values, strengths, fades), counts, strict=True)
    steps = _Steps(*(_by_head(block, *pair) for pair in parts))

    if view.plain:
        taken, read = _in_chunks(steps)
        faded = fades.cumsum(1)
    else:
        sees_old, sees_new = jnp.split(sees, [records.shape[1]], 2)
        sees_new &= jnp.tri(length, dtype=bool)[None]
        # G only falls, so the least G among the earlier tokens that one sees is the latest's.
        start = jnp.where(sees_old[..., None], old_faded[:, None], 0).min(2, initial=0)
        faded = start + matmul(sees_new.astype(jnp.float32), fades)
        steps = steps._replace(faded=_by_head(block, faded, shape.heads))
        fading = _fading(steps.faded, _by_head(block, old_faded, shape.heads), sees_old[:, None])
        old_keys = _by_head(block, old_keys, shape.groups).mT
        recalled = (
            matmul(fading * matmul(part, old_keys), _by_head(block, old_taken, shape.heads))
            for part in (steps.keys, steps.queries)
        )
        taken, read = _solve(steps, sees_new[:, None], *recalled)

    new_records = jnp.dstack([inputs, keys, taken.swapaxes(1, 2).reshape(rows, length, -1), faded])
    if view.cache_slot is not None:
        new_records = jax.lax.dynamic_update_slice_in_dim(
            records, new_records, view.cache_slot, axis=1
        )
    return read.swapaxes(1, 2).reshape(rows * length, -1), (new_records[:, None],)
