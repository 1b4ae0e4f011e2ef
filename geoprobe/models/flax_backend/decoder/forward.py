"""The one pass through the decoder. It starts and stops at any place, and takes edits anywhere.

A block, or each half of it, is compiled once and called for every layer, so compile time does not
grow with depth. Edits are arguments, so which tokens and heads they mark compiles nothing. A hook
is any function, so the block is cut at its place, and it runs between two compiled pieces.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float

from geoprobe.core import devices
from geoprobe.core.patch import Edit
from geoprobe.core.place import FINAL, Kind, Place
from geoprobe.core.steps import Step
from geoprobe.models.flax_backend.decoder import pieces
from geoprobe.models.flax_backend.decoder.architecture import Architecture
from geoprobe.models.flax_backend.decoder.attention import Cache, View
from geoprobe.models.flax_backend.decoder.embedding import Decoder
from geoprobe.models.flax_backend.decoder.pieces import (
    CACHE,
    LUGGAGE,
    STOP_AT,
    Carried,
    Fixed,
    Piece,
    edited,
)

Edits = Mapping[Place, list[Edit]]
"""The edits at each place, in the order in which they act."""

# The stages at which attention's weights, and the heads' outputs, are complete.
_WEIGHED, _HALF = STOP_AT[Kind.ATTENTION], STOP_AT[Kind.HEAD]


@functools.cache
def _builder(structure: Any) -> Callable[..., Any]:
    return lambda *arrays: structure.unflatten(arrays)


def _flattened(module: Any) -> Partial:
    """Wraps a module's arrays in a function of no arguments that rebuilds the module.

    `jit` takes this wrapper ten times as fast as it takes an NNX module.
    """
    arrays, structure = jax.tree.flatten(module)
    return Partial(_builder(structure), *arrays)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layers:
    """A decoder's parts in the form that a `Pass` hands to compiled code."""

    embedding: Partial
    blocks: list[Partial]
    final_norm: Partial
    architecture: Architecture = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, decoder: Decoder, architecture: Architecture) -> "Layers":
        """The parts of this decoder."""
        blocks = list(map(_flattened, decoder.blocks))
        return cls(
            _flattened(decoder.embedding), blocks, _flattened(decoder.final_norm), architecture
        )

    def with_kernel(self, place: Place, change: Callable[[Array], Array]) -> "Layers":
        """A copy in which `change` is applied to the matrix whose output is `place`."""
        block = self.blocks[place.layer]()
        blocks = list(self.blocks)
        kernel = block.writer(place.kind).kernel
        changed, sharding = change(kernel.get_value()), kernel.get_value().sharding
        # `device_put` commits an array to its devices, and all that reads it compiles again.
        kernel.set_value(
            changed if changed.sharding == sharding else jax.device_put(changed, sharding)
        )
        blocks[place.layer] = _flattened(block)
        return dataclasses.replace(self, blocks=blocks)


def from_position(edits: Edits, view: View, first: int) -> Edits:
    """Limits edits that have one row for all tokens to the tokens at position `first` or later."""
    return {place: [_only(e, view.positions, first) for e in each] for place, each in edits.items()}


_only = jax.jit(lambda edit, positions, first: edit.only(positions.ravel() >= first))


@jax.jit
def apply_edit(edit: Edit, is_edited: Array, residual: Array) -> Array:
    """Edits the tokens of `residual` at which `is_edited` (rows, length) is true.

    The arrays of `edit` have one row for the whole batch, or one for each of its rows.
    """
    edit = edit.take(jnp.arange(is_edited.size) // is_edited.shape[1])
    return jnp.where(is_edited.reshape(-1, 1), edit(residual), residual)


_STREAM = Kind.STREAM
_EDIT = Step(
    lambda reads, carried, edits: (
        carried | {_STREAM: edited(carried[_STREAM], edits[_STREAM], reads)}
    )
)
_SELECT = Step(lambda reads, carried, _: jax.tree.map(lambda array: array[reads], carried))
_DROP_LUGGAGE = Step(lambda _, carried, __: {_STREAM: carried[_STREAM]})
_NORM = Step(lambda norm, carried, _: {_STREAM: devices.gather(norm()(carried[_STREAM]))})


@jax.jit
def _embed(embedding: Partial, tokens: Array, positions: Array) -> Array:
    return devices.split_rows(embedding()(tokens.ravel(), positions.ravel()))


@functools.partial(jax.jit, static_argnames="width")
def _new_luggage(tokens: Array, width: int) -> Array:
    return devices.split_rows(jnp.zeros((tokens.size, width)).at[:, 0].set(tokens.ravel()))


@jax.jit
def _layer_inputs(embedding: Partial, luggage: Array) -> list[Array]:
    return list(embedding().layer_inputs(luggage[:, 0].astype(jnp.int32)))


def _name(place: Place) -> Kind:
    """The key of a place's activations in the `Carried` dictionary."""
    return _STREAM if place.is_stream else place.kind


@dataclasses.dataclass(eq=False)
class Pass:
    """One batch of tokens on its way through the decoder.

    Attributes:
        past: Gives a layer's `Past`, if the tokens see earlier ones that were recorded.
        caches: Each layer's `Cache`. A layer uses up its entry, if any, and leaves a new one.
        hooks: Functions of a place's activations, which act after its `edits`.
        wanted: The places whose activations are then kept in `seen`.
        tape: A list makes the pass differentiable by its edits, through `gradients`.
        luggage: The tokens' ids and shared keys and values, in a family whose blocks need them
            (see `Architecture.luggage`). `embed` makes it, and `run` brings it up to date. A pass
            that starts from a recorded stream must be given it.
        fuse_blocks: Runs both halves of a block in one call. That halves the dispatch time, but
            the MLP is then compiled again for each shape of attention.
        residual_gradients: `gradients` stores here the gradient by the residual stream at each
            `wanted` place in it.
    """

    layers: Layers
    view: View
    edits: Edits = dataclasses.field(default_factory=dict)
    past: Callable[[int], Any] = lambda layer: None
    caches: dict[int, Cache] | None = None
    hooks: Mapping[Place, Callable[[Array], Array]] = dataclasses.field(default_factory=dict)
    wanted: Collection[Place] = ()
    seen: dict[Place, Array] = dataclasses.field(default_factory=dict)
    tape: list[tuple[list[Place], Callable[..., Any]]] | None = None
    luggage: Any = None
    fuse_blocks: bool = False
    residual_gradients: dict[Place, Array] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        self.view = devices.resident(self.view)
        self._shapes = self.layers.architecture.shapes

    @functools.cached_property
    def _inputs_by_layer(self) -> list[Array]:
        return _layer_inputs(self.layers.embedding, self.luggage)

    def _take(self, step: Step, fixed: Any, carried: Any, edits: Any = None, at: Any = ()) -> Any:
        """Runs a compiled `step`, and returns the new `carried` activations.

        If the pass has a `tape`, the step's pullback is added to it, with the `edits`' places `at`.
        """
        if self.tape is None:
            return step(fixed, carried, edits)
        carried, pullback = step.vjp(fixed, carried, edits)
        self.tape.append((at, pullback))
        return carried

    def _arrive(self, place: Place, carried: Carried, reads: Any = None) -> Carried:
        """Applies a place's edits and its hook, and keeps its activations in `seen` if `wanted`.

        Edits act here only at a place in the stream; a block's pieces apply the others. `reads` are
        the indices of the tokens that `carried` holds; None if it holds all.
        """
        if place.is_stream and place in self.edits:
            carried = self._take(_EDIT, reads, carried, {_STREAM: self.edits[place]}, [place])
        if place in self.hooks:
            carried = carried | {_name(place): self.hooks[place](carried[_name(place)])}
        if place in self.wanted:
            self.seen[place] = carried[_name(place)]
            if self.tape is not None and place.is_stream:
                self.tape.append(([], functools.partial(self._capture_gradient, place)))
        return carried

    def _capture_gradient(self, place: Place, cotangents: Carried) -> tuple[Carried, None]:
        """The pullback of the identity, which stores its cotangent in `residual_gradients`."""
        self.residual_gradients[place] = cotangents[_STREAM]
        return cotangents, None

    def _piece(
        self, layer: int, first: int, stop: int, carried: Carried, inside: list[Place], reads: Any
    ) -> Carried:
        """Runs a block's stages from `first` up to `stop`, with the edits that fall in them.

        `inside` are the places within the block that are edited, hooked or wanted.
        """
        at = [p for p in inside if p in self.edits and first < STOP_AT[p.kind] <= stop]
        edits = {place.kind: self.edits[place] for place in at}
        keeps_cache = self.caches is not None and first < _HALF <= stop
        fixed = Fixed(Piece(first, stop, keeps_cache), self.layers.blocks[layer])
        if first < _WEIGHED <= stop:
            # Attention has no use for `plain`, and would be compiled again for it.
            view = self.view if self._shapes[layer].recurrence else self.view._replace(plain=None)
            fixed = fixed._replace(view=view, earlier=self.past(layer))
        elif edits:
            fixed = fixed._replace(reads=reads)
        if self._shapes[layer].layer_input and stop == STOP_AT[_STREAM]:
            inputs = self._inputs_by_layer[layer]
            fixed = fixed._replace(layer_input=inputs if reads is None else inputs[reads])
        if fixed.view is not None and self.caches and layer in self.caches:
            carried = pieces.run_on_cache(fixed, self.caches.pop(layer), carried, edits)
        else:
            carried = self._take(pieces.run_piece, fixed, carried, edits, at)
        if keeps_cache and self.caches is not None:
            self.caches[layer] = carried.pop(CACHE)
        return carried

    def _block(
        self, layer: int, carried: Carried, inside: list[Place], stop: Place, reads: Any
    ) -> Carried:
        """Runs a block to its end, or to `stop` if that lies in it.

        `inside` are the block's places that are edited, hooked or wanted. With the token indices
        `reads`, only those tokens go on after attention.
        """
        cuts = [place for place in inside if place in self.hooks or place in self.wanted]
        goal = stop.kind if stop.layer == layer else Kind.STREAM
        stops = {STOP_AT[goal], *(STOP_AT[place.kind] for place in cuts)}
        if reads is not None or not self.fuse_blocks:
            stops.add(_HALF)
        first = 0
        for end in sorted(number for number in stops if number <= STOP_AT[goal]):
            if first == _HALF and reads is not None:
                carried = self._take(_SELECT, reads, carried)
            carried = self._piece(
                layer, first, end, carried, inside, reads if end > _HALF else None
            )
            for place in cuts:
                if STOP_AT[place.kind] == end:
                    carried = self._arrive(place, carried)
            first = end
        return carried

    def embed(self, tokens: Any) -> Float[Array, "tokens d"]:
        """The stream at `EMBEDDING`, one row a token."""
        width = self.layers.architecture.luggage
        if width:
            self.luggage = _new_luggage(tokens, width)
        return _embed(self.layers.embedding, tokens, self.view.positions)

    def run(self, stream: Any, start: Place, stop: Place = FINAL, reads: Any = None) -> Array:
        """Runs from the stream at `start`, which is not yet edited, to the activations at `stop`.

        If `reads` lists some tokens, the result has only those, and the last block's MLP skips the
        others.
        """
        by_layer = collections.defaultdict(list)
        for place in sorted({*self.edits, *self.hooks, *self.wanted}):
            by_layer[place.layer].append(place)
        carried: Carried = {_STREAM: stream}
        if self.layers.architecture.luggage and start != FINAL:
            carried[LUGGAGE] = self.luggage
        carried = self._arrive(start, carried)
        top = len(self.layers.blocks) - 1
        layers = range(start.layer + 1, min(stop.layer, top) + 1)
        if reads is not None and not layers:
            carried = self._take(_SELECT, reads, carried)
        for layer in layers:
            places = [place for place in by_layer[layer] if not stop < place]
            selected = reads if layer == layers[-1] else None
            inside = [place for place in places if not place.is_stream]
            carried = self._block(layer, carried, inside, stop, selected)
            if len(places) > len(inside):
                carried = self._arrive(places[-1], carried, selected)
        if reads is None:
            self.luggage = carried.get(LUGGAGE)
        if start < stop == FINAL:
            carried = self._arrive(FINAL, self._take(_NORM, self.layers.final_norm, carried), reads)
        elif self.tape is not None and stop.is_stream and LUGGAGE in carried:
            carried = self._take(_DROP_LUGGAGE, None, carried)  # its pullback adds a zero cotangent
        return carried[_name(stop)]

    def compute_final_states(self, residual: Array, token_indices: Any) -> Array:
        """Applies the final norm to the rows `token_indices` of the last block's output."""
        selected = _SELECT(token_indices, {_STREAM: residual}, None)
        return _NORM(self.layers.final_norm, selected, None)[_STREAM]

    def gradients(self, cotangent: Array) -> dict[Place, list[Edit]]:
        """The gradient with respect to every edit, given that with respect to `run`'s result.

        The call empties the tape.
        """
        found: dict[Place, list[Edit]] = {}
        slopes = {_STREAM: cotangent}
        while self.tape:
            places, pullback = self.tape.pop()
            slopes, by_edits = pullback(slopes)
            found |= {place: by_edits[_name(place)] for place in places}
        return found
