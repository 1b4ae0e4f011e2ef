"""The open pass: read and edit any place of a model with a function of your own."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core.arrays import in_float32
from geoprobe.core.checks import is_traced
from geoprobe.core.errors import InputError
from geoprobe.core.place import EMBEDDING, FINAL, Kind, Place
from geoprobe.data.tables.cells import listed
from geoprobe.models.flax_backend.decoder.attention import Plain, View
from geoprobe.models.flax_backend.decoder.forward import Pass
from geoprobe.models.flax_backend.network import FlaxNetwork
from geoprobe.models.model import Batch, Model, as_model
from geoprobe.models.network import unembed_few
from geoprobe.models.readouts.runner import open_network

Function = Callable[[jax.Array], Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Output:
    """What `forward` gives. `output[place]` has a place's activations, after its edit."""

    logits: Any
    activations: dict[Place, jax.Array]

    def __getitem__(self, place: Place) -> jax.Array:
        if place not in self.activations:
            raise InputError(f"{place!r} was not read; pass it in read=[...].")
        return self.activations[place]


@jax.jit
def _causal_view(mask: jax.Array) -> View:
    positions = jnp.maximum(mask.cumsum(1, dtype=jnp.int32) - 1, 0)
    visible = jnp.tri(mask.shape[1], dtype=bool)[None] & mask[:, None]
    return View(positions, visible, positions, plain=Plain.ROWS)


@jax.jit
def _logits(output: Any, final: jax.Array, last: jax.Array | None) -> jax.Array:
    """The logits of final states (..., d). `output` is the output layer and the logits' cap.

    With `last`, the states are (n, length, d), and only position `last[i]` of row i is used.
    """
    final = final if last is None else final[jnp.arange(len(last)), last]
    layer, cap = output
    logits = unembed_few(layer, cap, final.reshape(-1, final.shape[-1]))
    return logits.reshape(*final.shape[:-1], -1)


_normed = jax.jit(lambda norm, stream: norm()(stream))


def _shaped(network: FlaxNetwork, place: Place, activations: jax.Array, rows: int) -> jax.Array:
    """Reshapes activations (tokens, width) of a batch of `rows` texts to (rows, length, width).

    At a place of the heads, the width is split into (heads, size). Attention's weights are returned
    as they are.
    """
    if place.kind == Kind.ATTENTION:
        return activations
    by_head = place.kind in (Kind.QUERY, Kind.KEY, Kind.VALUE, Kind.GATE, Kind.HEAD)
    last_axes = (-1, network.shapes[place.layer].head_size) if by_head else (-1,)
    return activations.reshape(rows, len(activations) // rows, *last_axes)


def _check_routing(network: FlaxNetwork, place: Place, weights: jax.Array) -> None:
    experts = network.shapes[place.layer].experts
    if not experts:
        return
    most = int((weights != 0).sum(-1).max())
    if most > experts.active:
        raise InputError(
            f"The edit at {place!r} gives a token {most} experts, and the layer runs "
            f"{experts.active}; set the other weights to 0."
        )


def _hook(network: FlaxNetwork, place: Place, edit: Function, rows: int) -> Function:
    """Wraps a user's `edit` function for a `Pass`, whose activations have one row a token.

    The wrapper reshapes them to a batch of `rows` texts and back, and checks the edit's result.
    """
    if not callable(edit):
        raise InputError(f"The edit at {place!r} must be a function, not {edit!r:.40}.")

    def hook(activations: jax.Array) -> jax.Array:
        given = _shaped(network, place, activations, rows)
        try:
            edited = edit(given)
        except Exception as error:
            error.add_note(f"It arose in the edit at {place!r}, whose shape is {given.shape}.")
            raise
        shape = getattr(edited, "shape", None)
        if shape != given.shape:
            found = f"a {type(edited).__name__}" if shape is None else f"the shape {shape}"
            raise InputError(f"The edit at {place!r} gave {found}; it must give {given.shape}.")
        edited = jnp.asarray(edited, jnp.float32)
        if not (is_traced(edited) or jnp.isfinite(edited).all()):
            cause = "gave" if jnp.isfinite(given).all() else "was given"
            raise InputError(f"The edit at {place!r} {cause} NaN or infinity.")
        if place.kind == Kind.ROUTER and not is_traced(edited):
            _check_routing(network, place, edited)
        return edited.reshape(activations.shape)

    return hook


def _check_places(model: Model, places: Iterable[Any]) -> None:
    for place in places:
        if not isinstance(place, Place):
            raise InputError(f'Expected a place such as Place(3, "head"), not {place!r:.40}.')
        if place != FINAL and place.layer >= model.layers:
            raise InputError(
                f"{model.name} has no {place!r}; its last layer is {model.layers - 1}."
            )
        if place.is_stream:
            continue
        why = open_network(model).shapes[place.layer].lacks(place.kind)
        if why:
            raise InputError(f"{model.name} has no {place!r}: layer {place.layer} {why}.")


def _check_batch(model: Model, batch: Any) -> None:
    if not isinstance(batch, Batch):
        raise InputError(f"Expected a batch, not {batch!r:.40}; use model.tokenize(texts).")
    shape = np.shape(batch.tokens)
    window = model.network.window
    if len(shape) != 2 or np.shape(batch.mask) != shape or np.shape(batch.last) != shape[:1]:
        raise InputError(
            "A batch's tokens and mask must have one shape (n, length), and last (n,)."
        )
    if shape[1] > window:
        raise InputError(f"The batch has {shape[1]} tokens a row, and the window only {window}.")
    if not is_traced(batch.tokens):
        model.check_tokens(list(np.asarray(batch.tokens)))


def _loaded(model: Model) -> FlaxNetwork:
    """The network, with weights that are plain arrays even if it is first used under `jax.jit`."""
    network = open_network(as_model(model))
    with jax.core.eval_context():
        jax.tree.leaves(network)
    return network


@in_float32
def forward(
    model: Model,
    batch: Batch,
    edits: Mapping[Place, Function] | None = None,
    read: Iterable[Place] | Place = (),
    logits: str | None = "last",
) -> Output:
    """Runs the model on a batch, with any JAX function as an edit at any place.

    It is pure, so it works under `jax.grad`, `jax.vmap` and `jax.jit`. Under `jit`, make the model
    an argument, or its weights become constants. docs/forward.md has the places and some recipes.

    Args:
        model: From `load_model`, of a family that runs in Flax.
        batch: From `model.tokenize`.
        edits: For each place, a function from its activations to new ones of the same shape. It
            sees the opening and the padding too; `batch.after_opening` marks the other tokens.
        read: The places whose activations the result keeps, after any edit there.
        logits: "last" gives the logits after each text's last token, (n, vocabulary), and "all"
            those after every token. None gives no logits, and stops at the last place that is read.
    """
    network = _loaded(model)
    read = listed(read)
    edits = {} if edits is None else edits
    if not isinstance(edits, Mapping):
        raise InputError(f"edits must be a dict of places and functions, not {edits!r:.40}.")
    _check_places(model, [*edits, *read])
    _check_batch(model, batch)
    if logits not in ("last", "all", None) or not (logits or read):
        raise InputError('logits must be "last" or "all", or None if some place is read.')
    rows = len(batch.tokens)
    stop = FINAL if logits else max(read)
    hooks = {place: _hook(network, place, edit, rows) for place, edit in edits.items()}
    view = _causal_view(jnp.asarray(batch.mask, bool))
    through = Pass(network.parts, view, hooks=hooks, wanted=read)
    final = through.run(through.embed(batch.tokens), EMBEDDING, stop)
    seen = {place: _shaped(network, place, through.seen[place], rows) for place in read}
    if not logits:
        return Output(None, seen)
    output = network.output_layer, network.logit_cap
    last = batch.last if logits == "last" else None
    return Output(_logits(output, _shaped(network, FINAL, final, rows), last), seen)


@in_float32
def logit_lens(model: Model, stream: Any) -> jax.Array:
    """The logits that states (..., d) of the stream would give if the model ended there."""
    network = _loaded(model)
    if np.shape(stream)[-1:] != (network.width,):
        raise InputError(f"Expected states (..., {network.width}), not {np.shape(stream)}.")
    final = _normed(network.parts.final_norm, stream)
    return _logits((network.output_layer, network.logit_cap), final, None)
