"""Ancestral and nucleus sampling (Holtzman et al. 2020), for any `Network`."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from geoprobe.core import devices
from geoprobe.core.arrays import MASKED
from geoprobe.core.errors import InputError, notify
from geoprobe.core.patch import Edit
from geoprobe.core.place import FINAL, Place
from geoprobe.core.progress import progress
from geoprobe.core.subspace import Subspace
from geoprobe.core.words import Tokens
from geoprobe.models.network import Advance, Network, PersistentSteering, token_logits, unembed

TOP_P = 0.9
"""The nucleus from which the studies sample."""
_BLOCK = 256
_CACHED_TOKENS = 10_000  # in one batch, on each device
_STOP_CHECK_INTERVAL = 16
"""The steps between two reads of the stop flag from an accelerator, each of which drains its queue.

A CPU's flag is read at every step, since that transfers nothing and a wasted step is expensive.
"""


class Steering(NamedTuple):
    """Steering by swaps: at every step, the newest token takes h∥ from a state drawn from a pool.

    h∥ is the part of the state at `place` that lies in the `subspace`.

    Attributes:
        pool: (m, d): the states. A pool of only the subspace's center erases the subspace.
        weights: (m,): the chance of each state, with a sum of 1.
        combine: A `jax.tree_util.Partial` that gives the logits to draw from, for the plain and
            the changed ones; by default they are the changed ones.
    """

    place: Place
    subspace: Subspace
    pool: Any
    weights: Any
    combine: Callable[[Array, Array], Array] | None = None


@dataclasses.dataclass(frozen=True)
class Sample:
    """One continuation, without its prompt or EOS."""

    tokens: list[int]
    states: np.ndarray  # (tokens, d): the state that predicted each token
    nats: np.ndarray  # (tokens,): each one's surprisal under the unsteered model
    filled_window: bool


def _pick(uniform: Array, masses: Array) -> Array:
    """Draws an index in each row of `masses`, in proportion to them, by a `uniform` number a row.

    The masses need not add up to 1. An entry without mass is never picked.
    """
    cumulative = jnp.where(masses > 0, masses.cumsum(-1), -1)
    return (cumulative >= uniform[:, None] * cumulative.max(-1, keepdims=True)).argmax(-1)


def draw(keys: Array, logits: Float[Array, "n words"], top_p: float) -> tuple[Array, Array]:
    """Draws one token a row from the nucleus, and gives the log normaliser of each row's softmax.

    The nucleus is the likeliest tokens that reach `top_p` together. Sorting the vocabulary would
    cost as much as the model. Instead, draw a token and keep it if the likelier ones fall short of
    `top_p`; if not, the nucleus lies among those, so draw again there.
    """
    logits = jnp.pad(logits, ((0, 0), (0, -logits.shape[1] % _BLOCK)), constant_values=MASKED)
    peak = logits.max(-1)
    masses = jnp.exp(logits - peak[:, None])
    blocks = masses.reshape(len(masses), -1, _BLOCK)
    rows = jnp.arange(len(masses))

    def above(floor: Array) -> Array:
        return jnp.where(blocks > floor[:, None, None], blocks, 0).sum(-1)

    def attempt(number: Array | int, floor: Array, sums: Array) -> Array:
        uniform = jax.vmap(lambda key: jax.random.uniform(jax.random.fold_in(key, number), (2,)))(
            keys
        )
        block = _pick(uniform[:, 0], sums)
        chosen = blocks[rows, block]
        return block * _BLOCK + _pick(uniform[:, 1], jnp.where(chosen > floor[:, None], chosen, 0))

    sums = blocks.sum(-1)
    zeros = jnp.zeros(len(masses))
    normalisers = peak + jnp.log(sums.sum(-1))
    if top_p >= 1:
        return attempt(0, zeros, sums), normalisers

    def redraw(carry: Any) -> Any:
        attempt_index, tokens, floor, likelier, is_outside = carry
        tokens = jnp.where(is_outside, attempt(attempt_index, floor, likelier), tokens)
        floor = masses[rows, tokens]
        likelier = above(floor)
        return attempt_index + 1, tokens, floor, likelier, likelier.sum(-1) >= top_p * sums.sum(-1)

    initial = jnp.array(0), jnp.zeros(len(masses), int), zeros, sums, jnp.ones(len(masses), bool)
    return jax.lax.while_loop(lambda carry: carry[-1].any(), redraw, initial)[1], normalisers


def _row_keys(key: Array, rows: Array) -> Array:
    """Two keys for each row, so that its text depends on neither the batch nor the devices."""
    return jax.vmap(lambda row: jax.random.split(jax.random.fold_in(key, row)))(rows)


@jax.jit
def drawn_states(key: Array, rows: Array, pool: Array, weights: Array) -> Array:
    """Draws one state of the pool for each row, with the chances `weights`.

    A token that is sampled with the drawn state's h∥, its part in the subspace, follows Eq. 23.
    """
    keys = _row_keys(key, rows)[:, 0]
    return pool[jax.vmap(lambda row_key: jax.random.choice(row_key, len(pool), p=weights))(keys)]


_edited = jax.jit(Edit.__call__)


@jax.jit
def _draw_step_states(key: Array, step: int, rows: Array, pool: Array, weights: Array) -> Array:
    return drawn_states(jax.random.fold_in(key, step), rows, pool, weights)


class _StepOutput(NamedTuple):
    """The result of one sampling step.

    Attributes:
        tokens: (rows,): the sampled tokens.
        nats: (rows,): their surprisals under the baseline `states`.
        states: (rows, d).
        is_finite: Whether the states that were sampled from are finite.
        lengths: (rows,): each row's index of its first EOS so far, or else its maximum length.
        should_stop: Whether all rows have ended, or a value is not finite.
    """

    tokens: Array
    nats: Array
    states: Array
    is_finite: Array
    lengths: Array
    should_stop: Array


@functools.partial(jax.jit, static_argnames=("cap", "top_p"))
def _sample_step(
    key: Array,
    step: int,
    rows: Array,
    lengths: Array,
    states: Array,
    steered_states: Array | None,
    combine: Callable[[Array, Array], Array] | None,
    output_layer: tuple[Array, Array],
    cap: float | None,
    eos: Array,
    top_p: float,
) -> _StepOutput:
    """Samples each row's next token, from `steered_states` if given. Step 0 samples no `eos`."""
    is_first = step == 0
    steered = logits = unembed(output_layer, cap, devices.split_rows(states))
    if steered_states is not None:
        steered = unembed(output_layer, cap, devices.split_rows(steered_states))
        steered = combine(logits, steered) if combine else steered
    is_eos = jnp.zeros(logits.shape[1], bool).at[eos].set(True)
    allowed = jnp.where(is_eos[None] & is_first, MASKED, steered)
    row_keys = _row_keys(jax.random.fold_in(key, step), rows)[:, 1]
    tokens, normalisers = draw(row_keys, allowed, top_p)
    if steered_states is None:  # which saves a second pass over the vocabulary
        embeddings, bias = output_layer
        eos_logits = jnp.where(is_first, unembed((embeddings[eos], bias[eos]), cap, states), MASKED)
        normalisers = jax.nn.logsumexp(jnp.column_stack([normalisers, eos_logits]), axis=-1)
    else:
        normalisers = jax.nn.logsumexp(logits, axis=-1)
    nats = normalisers - token_logits(output_layer, cap, states, tokens)
    is_finite = jnp.isfinite(states if steered_states is None else steered_states).all()
    lengths = jnp.where(is_eos[tokens], jnp.minimum(lengths, step), lengths)
    should_stop = (lengths.max() <= step + 1) | ~(is_finite & jnp.isfinite(nats).all())
    return devices.gather(_StepOutput(tokens, nats, states, is_finite, lengths, should_stop))


def _start_decoding(
    network: Any,
    prompts: Sequence[Tokens],
    steps: int,
    steering: Steering | PersistentSteering | None,
    key: Array,
    rows: np.ndarray,
) -> tuple[Any, Advance]:
    """Starts decoding as `Network.start` does, with pairs of baseline and steered final states.

    If only one model runs, the second of each pair is None. `rows` are the prompts' indices among
    all prompts, which select their edits and seed their draws from the steering's pool.
    """
    if isinstance(steering, Steering):
        pool = devices.resident((steering.pool, steering.weights))
        subspace = devices.resident(steering.subspace)
        edits = (
            Edit(_draw_step_states(key, step, rows, *pool), subspace=subspace)
            for step in itertools.count()
        )
        if steering.place != FINAL:
            return network.start_with_transient_edits(prompts, steps, steering.place, edits)

        def add_edited(states: Array) -> tuple[Array, Array]:
            return states, _edited(next(edits), states)

        states, advance = network.start(prompts, steps)
        return add_edited(states), lambda tokens: add_edited(advance(tokens))
    if steering is None:
        states, advance = network.start(prompts, steps)
    else:
        steering = steering._replace(edit=devices.resident(steering.edit.take(rows)))
        if steering.with_baseline:
            return network.start_with_baseline(prompts, steps, steering)
        states, advance = network.start(prompts, steps, steering)
    return (states, None), lambda tokens: (advance(tokens), None)


def _fetch_outputs(
    outputs: list[_StepOutput], steering: Steering | PersistentSteering | None
) -> list[Any]:
    """Copies `outputs` to the host in one call, and drops the steps after the first stop flag."""
    outputs = jax.device_get(outputs)
    step_count = next(step for step, output in enumerate(outputs, 1) if output.should_stop)
    last = outputs[step_count - 1]
    has_finite_nats = np.isfinite(np.asarray(last.nats)).all()
    has_baseline = not isinstance(steering, PersistentSteering) or steering.with_baseline
    if steering and not last.is_finite and (has_finite_nats or not has_baseline):
        raise InputError(
            f"Steering at {steering.place} gave NaN or infinity; check the scale of the subspace, "
            "or the strength."
        )
    if not (has_finite_nats and last.is_finite):
        raise InputError("The model gave NaN or infinite logits; check its weights.")
    return outputs[:step_count]


def _choose_batch_size(network: Network, prompt_count: int, slots_per_prompt: int) -> int:
    """Returns the size of equal batches whose key-value cache fits the memory budget."""
    max_slots = devices.batch(_CACHED_TOKENS, network.cache_bytes, 2**16)
    max_size = max(1, max_slots // slots_per_prompt) * jax.device_count()
    size = -(-prompt_count // -(-prompt_count // max_size))
    if devices.memory() and network.cache_bytes:
        # On an accelerator, padding rows cost less than compiling another shape.
        size = min(max_size, max(16, 1 << (size - 1).bit_length()))
    return devices.round_to_devices(size)


def generate(
    key: Array,
    network: Network,
    prompts: Sequence[Tokens],
    eos: Sequence[int],
    max_tokens: int,
    top_p: float,
    steering: Steering | PersistentSteering | None = None,
) -> list[Sample]:
    """Continues each prompt until EOS, `max_tokens` or the window. EOS is never the first token."""
    if not 0 < top_p <= 1:
        raise InputError(f"top_p must be above 0 and at most 1, not {top_p}.")
    limits = np.minimum(max_tokens, [network.window + 1 - len(prompt) for prompt in prompts])
    steps = int(limits.max())
    size = _choose_batch_size(network, len(prompts), max(map(len, prompts)) + steps)
    check_interval = _STOP_CHECK_INTERVAL if devices.memory() and network.cache_bytes else 1
    eos_ids = np.flatnonzero(np.isin(np.arange(len(network.output_layer[1])), eos))
    combine = steering.combine if isinstance(steering, Steering) else None
    options = combine, network.output_layer, network.logit_cap, devices.replicate(eos_ids), top_p
    samples = []
    with progress(None, "Sampling", -(-len(prompts) // size) * steps) as bar:
        for begin in range(0, len(prompts), size):
            rows = np.minimum(np.arange(begin, begin + size), len(prompts) - 1)
            batch_prompts = [prompts[row] for row in rows.tolist()]
            states, advance = _start_decoding(
                network, batch_prompts, steps - 1, steering, key, rows
            )
            device_rows, lengths = map(devices.replicate, np.array([rows, limits[rows]], np.int32))
            outputs = []
            for step in range(steps):
                output = _sample_step(key, step, device_rows, lengths, *states, *options)
                outputs.append(output)
                bar.update()
                if step + 1 == steps or ((step + 1) % check_interval == 0 and output.should_stop):
                    break
                states, lengths = advance(output.tokens), output.lengths
            del advance  # frees the cache before the next batch allocates its own
            outputs = _fetch_outputs(outputs, steering)
            tokens, nats, states = (
                np.stack([output[field] for output in outputs], 1) for field in range(3)
            )
            for row, length in enumerate(outputs[-1].lengths[: len(prompts) - begin].tolist()):
                is_full = bool(length == limits[begin + row] < max_tokens)
                fields = tokens[row, :length].tolist(), states[row, :length], nats[row, :length]
                samples.append(Sample(*fields, filled_window=is_full))
    if stopped := sum(sample.filled_window for sample in samples):
        notify(
            f"{stopped} of {len(samples)} continuations stopped early, at the model's window "
            f"of {network.window} tokens."
        )
    return samples
