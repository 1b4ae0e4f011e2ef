"""Array operations that the maths shares."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from geoprobe.core.out_of_memory import ADVICE, is_out_of_memory

MASKED = -1e9
"""A logit that gives a word probability 0. It is finite, so that `0 * MASKED` is 0."""

SMALLEST_SUM = 1e-26
"""Below this a float32 sum of products of exponentials may have lost terms to underflow."""


def in_float32[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Decorates a public function so that it gives the same result under `JAX_ENABLE_X64`.

    The function must take concrete input, not traced arrays. If it runs out of memory, a note on
    the error says what to do.
    """

    @functools.wraps(function)
    def wrapped(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        try:
            with jax.enable_x64(False):
                return function(*arguments, **options)
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error) and ADVICE not in getattr(error, "__notes__", ()):
                error.add_note(ADVICE)
            raise

    return wrapped


def matmul(left: Array | np.ndarray, right: Array | np.ndarray) -> Array:
    """A true float32 product: GPUs default to TF32 and TPUs to bfloat16."""
    return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)


def minus_max(logits: Array) -> Array:
    """Shifts each row of logits so that its largest is 0. The softmax stays the same."""
    return logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True))


def soft_cap(scores: Array, cap: float | Array | None) -> Array:
    """Scores squashed to within ±`cap`, as in Gemma 2; unchanged for None."""
    return scores if cap is None else cap * jnp.tanh(scores / cap)


def entropy(probabilities: Float[Array, "*rows outcomes"]) -> Float[Array, "*rows"]:
    """Entropy in nats over the last axis, with a finite gradient at 0. NaN input gives NaN."""
    safe = jnp.where(probabilities <= 1e-30, 1.0, probabilities)
    return -(safe * jnp.log(safe)).sum(-1)


def fold_marked(update: Callable[[Any, Array, Array], Any], start: Any, marked: Array) -> Any:
    """Folds `update(carry, rows, columns)` over the true entries of the boolean table `marked`.

    The carry begins as `start`, and each call gets the indices of one batch of entries. The last
    batch is padded with indices out of range. It costs nothing if no entry is true.
    """

    def step(state: tuple[Any, Array]) -> tuple[Any, Array]:
        carry, pending = state
        rows, columns = jnp.nonzero(
            pending, size=max(pending.shape) // 2 + 1, fill_value=pending.shape
        )
        return update(carry, rows, columns), pending.at[rows, columns].set(False, mode="drop")

    return jax.lax.while_loop(lambda state: state[1].any(), step, (start, marked))[0]


def log_matmul(left: Float[Array, "n k"], right: Float[Array, "m k"]) -> Float[Array, "n m"]:
    """`log(exp(left) @ exp(right).T)`. Entries that underflow are summed again in log space."""
    sums = matmul(jnp.exp(minus_max(left)), jnp.exp(minus_max(right)).T)

    def redo(table: Array, i: Array, j: Array) -> Array:
        return table.at[i, j].set(jax.nn.logsumexp(left[i] + right[j], axis=-1), mode="drop")

    table = jnp.log(sums) + left.max(-1)[:, None] + right.max(-1)[None]
    return fold_marked(redo, table, sums < SMALLEST_SUM)


def orthonormalise(vectors: Float[Array, "d rank"]) -> Float[Array, "d rank"]:
    """Gram-Schmidt on the columns: each keeps its orientation."""
    if vectors.shape[1] == 1:
        return vectors / jnp.linalg.norm(vectors)
    basis, triangle = jnp.linalg.qr(vectors)
    return basis * jnp.where(jnp.diag(triangle) < 0, -1.0, 1.0)[None]
