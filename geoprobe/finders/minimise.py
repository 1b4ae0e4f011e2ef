"""Adam on any loss. The finders that optimise say what to minimise, and this says how."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from geoprobe.core.threads import end_if_abandoned

BLOCK = 20  # steps to a point of the history


@functools.cache
def adam(schedule: Callable[..., optax.Schedule], *arguments: Any) -> optax.GradientTransformation:
    """Adam on one of optax's schedules. Equal arguments give one object, and so one compilation."""
    return optax.adam(schedule(*arguments))


def cosine_adam(peak: float, steps: int) -> optax.GradientTransformation:
    """Adam with a rate that falls from `peak` to 0."""
    return adam(optax.cosine_decay_schedule, peak, steps)


@functools.partial(jax.jit, static_argnames="optimiser")
def step(
    optimiser: optax.GradientTransformation, parameters: Array, state: Any, gradient: Array
) -> tuple[Array, Any]:
    """The parameters and the optimiser's state after one step."""
    updates, state = optimiser.update(gradient, state)
    return parameters + jnp.asarray(updates), state


def minimise(
    loss_and_gradient: Callable[[Array, Any], tuple[Array, Array]],
    start: Array,
    batches: Iterable[Any],
    optimiser: optax.GradientTransformation,
    watched: Any = None,
) -> tuple[Array, np.ndarray]:
    """Takes a step on each batch, and returns the parameters and a history of the loss.

    The history has one point for each `BLOCK` steps: the loss on the batch `watched`, with a first
    point before any step. Without `watched`, a point is the block's mean loss.
    """
    parameters = start
    state = optimiser.init(start)
    losses = list[Array]()
    history: list[Any] = [] if watched is None else [[loss_and_gradient(start, watched)[0]]]

    def add_point() -> None:
        history.append(
            [*losses] if watched is None else [loss_and_gradient(parameters, watched)[0]]
        )
        losses.clear()

    for batch in batches:
        end_if_abandoned()
        loss, gradient = loss_and_gradient(parameters, batch)
        parameters, state = step(optimiser, parameters, state, gradient)
        losses.append(loss)
        if len(losses) == BLOCK:
            add_point()
            jax.block_until_ready(parameters)  # bounds the queue of steps, so that Ctrl-C works
    if losses:
        add_point()
    return parameters, np.array(
        [np.mean(block, 0) for block in jax.device_get(history)], np.float32
    )
