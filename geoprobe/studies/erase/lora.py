"""Optimises a low-rank update of the matrices that write to the residual stream, with Adam."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from geoprobe.core import devices
from geoprobe.core.arrays import matmul
from geoprobe.core.place import EMBEDDING, Kind, Place
from geoprobe.core.weight_edit import LowRankUpdate, WeightEdit
from geoprobe.models.flax_backend.decoder.forward import Pass
from geoprobe.models.flax_backend.decoder.pieces import MATRIX_INPUTS
from geoprobe.models.flax_backend.network import FlaxNetwork
from geoprobe.models.readouts.packed import PackedSequences

_INITIAL_SCALE = 0.3  # the standard deviation of a token's coordinate before training
_ADAM = optax.scale_by_adam(b2=0.99)


class _Scales(NamedTuple):
    """A matrix's typical norms, in whose units one learning rate suits every layer and model.

    Attributes:
        opening: The unit vector along the input at a text's first token. That input may be a
            thousand times as long as others, so the update never reads it.
    """

    input_norm: jax.Array
    output_entry: jax.Array
    opening: jax.Array


class _MatrixState(NamedTuple):
    scales: _Scales
    parameters: LowRankUpdate
    moments: Any
    update: LowRankUpdate


def _scale_parameters(scales: _Scales, parameters: LowRankUpdate) -> LowRankUpdate:
    opening = scales.opening[:, None]
    read = parameters.read - opening * matmul(opening.T, parameters.read)
    return LowRankUpdate(read / scales.input_norm, parameters.write * scales.output_entry)


@jax.jit
def _initialize(inputs: Any, outputs: Any, positions: Any, noise: Any) -> _MatrixState:
    """Starts from an update of 0. `inputs` and `outputs` are the matrix's, at `positions`."""

    def get_typical_norm(rows: jax.Array) -> jax.Array:
        norms = jnp.where(positions.ravel() > 0, jnp.linalg.norm(rows, axis=1), jnp.nan)
        return jnp.nan_to_num(jnp.nanmedian(norms), nan=1) + 1e-12

    opening = inputs[0] / (jnp.linalg.norm(inputs[0]) + 1e-12)
    width = outputs.shape[1]
    scales = _Scales(get_typical_norm(inputs), get_typical_norm(outputs) / width**0.5, opening)
    parameters = LowRankUpdate(_INITIAL_SCALE * noise, jnp.zeros((width, noise.shape[1])))
    update = _scale_parameters(scales, parameters)
    return devices.gather(_MatrixState(scales, parameters, _ADAM.init(parameters), update))


@jax.jit
def _apply_gradient(state: _MatrixState, terms: Sequence[Any], rate: Any) -> _MatrixState:
    """Takes one step of Adam, given the `terms` of the gradient by `state.update`."""
    scale = functools.partial(_scale_parameters, state.scales)
    (gradient,) = jax.vjp(scale, state.parameters)[1](jax.tree.map(lambda *t: sum(t), *terms))
    direction, moments = _ADAM.update(gradient, state.moments)
    parameters = jax.tree.map(lambda old, step: old - rate * step, state.parameters, direction)
    return devices.gather(_MatrixState(state.scales, parameters, moments, scale(parameters)))


def list_trainable_matrices(network: FlaxNetwork) -> list[Place]:
    """Returns the outputs of all matrices that write to the stream, except those of experts."""
    return [
        place
        for place in network.writers
        if place.kind != Kind.MLP_OUT or network.shapes[place.layer].has_dense_mlp
    ]


class LoraOptimizer:
    """Holds a rank-`rank` update of each trainable matrix of `network`, which is 0 at first.

    The first batch of `sample` gives the scale of each matrix's inputs and outputs.
    """

    def __init__(self, network: FlaxNetwork, sample: PackedSequences, rank: int, seed: int) -> None:
        self._network = network
        inputs = {
            p: Place(p.layer, MATRIX_INPUTS[p.kind]) for p in list_trainable_matrices(network)
        }
        batch = sample.batches[0]
        forward_pass = Pass(network.parts, batch.view, wanted={*inputs, *inputs.values()})
        forward_pass.run(forward_pass.embed(batch.tokens), EMBEDDING)
        seen, rng = forward_pass.seen, np.random.default_rng(seed)
        self._states = {}
        for place, source in inputs.items():
            noise = rng.standard_normal((seen[source].shape[1], rank), np.float32)
            self._states[place] = _initialize(
                seen[source], seen[place], batch.view.positions, noise
            )

    def take_step(
        self,
        sequences: PackedSequences,
        compute_cotangent: Callable[[jax.Array], jax.Array],
        learning_rate: float,
    ) -> None:
        """Lowers a loss. `compute_cotangent` gives its gradient by the final states."""
        edits = {place: [state.update] for place, state in self._states.items()}
        gradients = sequences.differentiate(self._network, edits, compute_cotangent)
        for place, state in self._states.items():
            terms = [gradient[place][0] for gradient in gradients]
            self._states[place] = _apply_gradient(state, terms, np.float32(learning_rate))

    def fetch_edit(self) -> WeightEdit:
        """Copies the current updates to the host."""
        updates = jax.device_get([state.update for state in self._states.values()])
        return WeightEdit({}, 1.0, dict(zip(self._states, updates, strict=True)))
