"""A block as a row of stages, each of which ends at a place. Any run of stages is compiled as one.

Such a run is a *piece*. The activations that are still needed are carried in a dictionary, from
which each stage takes its inputs and in which it leaves its outputs. Every array has one row a
token, except for attention's weights and what lies in a `Cache`.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from geoprobe.core import devices
from geoprobe.core.patch import Edit
from geoprobe.core.place import Kind
from geoprobe.core.steps import Step
from geoprobe.core.weight_edit import LowRankUpdate
from geoprobe.models.flax_backend.decoder import attention, recurrence
from geoprobe.models.flax_backend.decoder.blocks import Block

Carried = dict[str, Any]
CACHE = "cache"
LUGGAGE = "luggage"
"""The key of the array that some families carry beside the stream; see `Architecture.luggage`."""
_ATTENDED = "attended"  # all that attention adds to the stream


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Piece:
    """A block's stages from `first` up to `stop`. With `keeps_cache` they also give the `CACHE`."""

    first: int
    stop: int
    keeps_cache: bool = False


class Fixed(NamedTuple):
    """The inputs of a piece that are never differentiated. Any that it does not need is None.

    Attributes:
        block: Gives the `Block` when it is called.
        earlier: The keys and values of earlier tokens.
        reads: The tokens that have a row in the activations, if not all. Edits cover all tokens.
        layer_input: The block's own embedding of the tokens, in a family that has one.
    """

    piece: Piece
    block: Any
    view: Any = None
    earlier: Any = None
    reads: Any = None
    layer_input: Any = None


def _project(block: Block, fixed: Fixed, carried: Carried) -> None:
    shape = block.shape
    carried.update(block.heads(carried[Kind.STREAM]).items())
    if shape.shared and not shape.shared.gives:
        shared = carried[LUGGAGE][:, shape.shared.column :][:, : 2 * shape.groups * shape.head_size]
        carried[Kind.KEY], carried[Kind.VALUE] = jnp.split(shared, 2, axis=1)


def _weigh(block: Block, fixed: Fixed, carried: Carried) -> None:
    shape = block.shape
    heads = [carried.pop(kind) for kind in (Kind.QUERY, Kind.KEY, Kind.VALUE)]
    if shape.shared and shape.shared.gives:
        shared = jnp.hstack(heads[1:])
        at = (0, shape.shared.column)
        carried[LUGGAGE] = jax.lax.dynamic_update_slice(carried[LUGGAGE], shared, at)
    if shape.recurrence:
        carried[Kind.HEAD], carried[CACHE] = recurrence.recur(
            block, fixed.view, fixed.earlier, *heads
        )
    else:
        weights, carried[CACHE] = attention.weigh(block, fixed.view, fixed.earlier, *heads)
        carried[Kind.ATTENTION] = weights


def _mix(block: Block, fixed: Fixed, carried: Carried) -> None:
    cache = carried[CACHE] if fixed.piece.keeps_cache else carried.pop(CACHE)
    if not block.shape.recurrence:
        carried[Kind.HEAD] = attention.mix(carried.pop(Kind.ATTENTION), cache[1])
    if block.shape.gated_heads:
        carried[Kind.HEAD] = block.gated_heads(carried[Kind.HEAD], carried.pop(Kind.GATE))


def _write_attention(block: Block, fixed: Fixed, carried: Carried) -> None:
    carried[Kind.ATTENTION_OUT] = block.out(carried.pop(Kind.HEAD))


def _fire(block: Block, fixed: Fixed, carried: Carried) -> None:
    carried[_ATTENDED] = block.normed_output(Kind.ATTENTION_OUT, carried.pop(Kind.ATTENTION_OUT))
    if block.shape.experts:
        carried[Kind.ROUTER] = block.routed(carried[Kind.STREAM], carried[_ATTENDED])
    if block.shape.has_dense_mlp:
        carried[Kind.NEURONS] = block.neurons(carried[Kind.STREAM], carried[_ATTENDED])


def _mixed_experts(block: Block, carried: Carried) -> jax.Array:
    return block.mixed_experts(carried[Kind.STREAM], carried[_ATTENDED], carried.pop(Kind.ROUTER))


def _write_mlp(block: Block, fixed: Fixed, carried: Carried) -> None:
    if block.shape.has_dense_mlp:
        carried[Kind.MLP_OUT] = block.down(carried.pop(Kind.NEURONS))
    else:
        carried[Kind.MLP_OUT] = _mixed_experts(block, carried)


def _norm_mlp(block: Block, fixed: Fixed, carried: Carried) -> None:
    written = carried.pop(Kind.MLP_OUT)
    if block.shape.experts and block.shape.has_dense_mlp:
        written = block.dense_norm(written) + block.mixture_norm(_mixed_experts(block, carried))
    carried[Kind.MLP] = block.normed_output(Kind.MLP_OUT, written)


def _add(block: Block, fixed: Fixed, carried: Carried) -> None:
    stream = carried[Kind.STREAM] + carried.pop(_ATTENDED) + carried.pop(Kind.MLP)
    carried[Kind.STREAM] = block.finished(stream, fixed.layer_input)


_STAGES = [
    (_project, (Kind.KEY, Kind.VALUE, Kind.QUERY, Kind.GATE)),
    (_weigh, (Kind.ATTENTION,)),
    (_mix, (Kind.HEAD,)),
    (_write_attention, (Kind.ATTENTION_OUT,)),
    (_fire, (Kind.ROUTER, Kind.NEURONS)),
    (_write_mlp, (Kind.MLP_OUT,)),
    (_norm_mlp, (Kind.MLP,)),
    (_add, (Kind.STREAM,)),
]
STOP_AT = {kind: number for number, (_, kinds) in enumerate(_STAGES, 1) for kind in kinds}
"""For each kind of place, the `stop` of a piece that ends there."""


MATRIX_INPUTS = {Kind.ATTENTION_OUT: Kind.HEAD, Kind.MLP_OUT: Kind.NEURONS}
"""The input of each matrix that writes to the stream. A `LowRankUpdate` at its output reads it."""


def edited(activations: jax.Array, edits: list[Edit], reads: Any = None) -> jax.Array:
    """Applies the edits in order. With `reads`, the activations have only these tokens' rows."""
    for edit in edits:
        activations = (edit if reads is None else edit.take(reads))(activations)
    return activations


def _run(fixed: Fixed, carried: Carried, edits: dict[Kind, list[Edit]]) -> Carried:
    block = fixed.block()
    carried = dict(devices.split_rows(carried))
    for stage, kinds in _STAGES[fixed.piece.first : fixed.piece.stop]:
        inputs = dict(carried)
        stage(block, fixed, carried)
        for kind in edits.keys() & kinds:
            for edit in edits[kind]:
                if isinstance(edit, LowRankUpdate):
                    carried[kind] += edit.compute_output(inputs[MATRIX_INPUTS[kind]])
                else:
                    carried[kind] = edited(carried[kind], [edit], fixed.reads)
    return carried


run_piece = Step(_run)


@functools.partial(jax.jit, donate_argnames="cache")
def run_on_cache(fixed: Fixed, cache: Any, carried: Carried, edits: Any) -> Carried:
    """Runs a piece as `run_piece` does, after the tokens in `cache`, whose memory it reuses.

    The `cache` that is passed cannot be used again.
    """
    return _run(fixed._replace(earlier=cache), carried, edits)
