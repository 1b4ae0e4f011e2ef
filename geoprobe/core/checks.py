"""Turns what users pass into float32 arrays, or says what is wrong with it.

Traced arrays have no values yet, so only their shapes are checked.
"""

import numbers
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core.errors import InputError

type ArrayLike = Any
"""A NumPy or JAX array, a torch tensor, or nested lists."""


def is_traced(tree: Any) -> bool:
    """Whether any array in `tree` is a tracer of `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def to_numpy(array: ArrayLike, name: str) -> np.ndarray:
    """Converts to a NumPy array, keeping the kind of element. `name` is for error messages."""
    if is_traced(array):
        raise InputError(f"{name} is traced, and its values are needed; call this outside jit.")
    if isinstance(array, list | tuple) and any(
        hasattr(x, "detach") for x in jax.tree.leaves(array)
    ):
        array = [to_numpy(row, name) for row in array]
    try:
        if hasattr(array, "detach"):  # torch, whose bfloat16 and gradients NumPy cannot take
            array = array.detach().cpu()
            array = array.float() if array.is_floating_point() else array
        return np.asarray(array)
    except ValueError as error:
        raise InputError(f"{name} has rows of different lengths; pass an array.") from error
    except (TypeError, RuntimeError) as error:
        raise InputError(f"{name} is no dense array of numbers ({error}).") from error


def as_floats(array: ArrayLike, name: str) -> Any:
    """Converts to a float32 array of any shape. Refuses NaN, infinity and sizes of 1e15 or more.

    `name` is for error messages. A traced array's values are not checked.
    """
    if is_traced(array):
        return jnp.asarray(array, jnp.float32)
    array = to_numpy(array, name)
    if array.dtype != bool and not any(
        jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer)
    ):
        raise InputError(f"{name} must hold real numbers, not {array.dtype}.")
    with np.errstate(over="ignore"):
        array = array.astype(np.float32, copy=False)
    # Within this bound, squares and their sums stay finite in float32.
    if array.size and not -1e15 < array.min() <= array.max() < 1e15:
        rows = np.unique(np.nonzero(~(np.abs(np.atleast_1d(array)) < 1e15))[0])
        raise InputError(
            f"{name} has NaN, infinity or a number beyond 1e15 in row {rows[0]} (counting from 0; "
            f"{len(rows)} of {len(np.atleast_1d(array))} rows); remove or recompute such rows."
        )
    return array


def float_type(array: ArrayLike) -> Any:
    """The array's floating dtype if JAX supports it, and otherwise float32."""
    name = str(getattr(array, "dtype", "")).removeprefix("torch.")
    known = name in ("bfloat16", "float16", "float64")
    return jax.dtypes.canonicalize_dtype(jnp.dtype(name if known else "float32"))


def as_states(states: ArrayLike, name: str = "states", width: int | None = None) -> Any:
    """Checks states of shape (n, d) with n > 0. If the head's `width` is given, d must equal it."""
    states = as_floats(states, name)
    if states.size == 0:
        raise InputError(f"{name} is empty; pass at least one state.")
    if states.ndim != 2:
        raise InputError(
            f"{name} must have shape (n, d), one state a row, not {states.shape}; reshape it."
        )
    if width is not None and states.shape[1] != width:
        raise InputError(
            f"{name} has width {states.shape[1]} but the head has width {width}; "
            "take both from the same model."
        )
    return states


def as_weights(weights: ArrayLike | None, count: int, name: str = "weights") -> Any:
    """One weight a row, scaled to sum to 1; uniform if None."""
    if weights is None:
        return np.full(count, 1 / count, np.float32)
    weights = as_floats(weights, name)
    if weights.shape != (count,):
        raise InputError(f"{name} has shape {weights.shape}; pass one for each of {count} rows.")
    if not is_traced(weights):
        if weights.min() < 0:
            raise InputError(
                f"{name} is negative in row {np.argmax(weights < 0)}; use weights of 0 or more."
            )
        if not weights.any():
            raise InputError(f"{name} is all zero; give at least one row a positive weight.")
    return weights / weights.sum()


def as_tokens(tokens: ArrayLike, vocabulary: int) -> Any:
    """Checks a list of token ids, since JAX would silently clamp an id out of range."""
    tokens = jnp.asarray(tokens) if is_traced(tokens) else to_numpy(tokens, "tokens")
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise InputError("tokens must be a non-empty list of integer token ids.")
    if is_traced(tokens):  # an id below 0 would count from the end; this one gives NaN
        inside = (tokens >= 0) & (tokens < vocabulary)
        return jnp.where(inside, tokens.astype(jnp.int32), vocabulary)
    outside = tokens[(tokens < 0) | (tokens >= vocabulary)]
    if outside.size:
        raise InputError(
            f"Token id {outside[0]} is outside the vocabulary of {vocabulary}; "
            "use the model's own tokenizer."
        )
    return tokens.astype(np.int32)


def as_key(key: Any) -> jax.Array:
    """Checks that `key` is a JAX random key, either typed or of the older uint32 form."""
    if not isinstance(key, jax.Array) or not (
        jnp.issubdtype(key.dtype, jax.dtypes.prng_key if key.ndim == 0 else jnp.uint32)
        and key.ndim < 2
    ):
        raise InputError(f"key must be jax.random.key(seed), not a {type(key).__name__}.")
    return key


def as_count(count: Any, name: str, least: int = 1) -> int:
    """Checks that `count` is a whole number of at least `least`."""
    if not isinstance(count, int | np.integer) or count < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {count!r}.")
    return int(count)


def check_strength(strength: Any) -> float:
    """Returns `strength` as a float, if it is finite. A negative one reverses the edit."""
    if not isinstance(strength, numbers.Real) or not abs(float(strength)) < 1e6:
        raise InputError(f"strength must be a finite number, such as 1.0, not {strength!r:.40}.")
    return float(strength)


def check_characters(text: str) -> None:
    """Refuses a lone surrogate, which is how a flag that is not UTF-8 arrives."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        around = text[max(error.start - 20, 0) : error.end + 20]
        raise InputError(f"{around!r} has half of a character; give the text as UTF-8.") from None


def as_spillover_weight(weight: float) -> float:
    """Checks that the weight of spillover in a loss is a finite number, 0 or more."""
    if as_floats(weight, "spillover_weight").ndim or weight < 0:
        raise InputError(f"spillover_weight must be 0 or more, not {weight!r:.40}.")
    return float(weight)


def as_rank(rank: int | None, values: int, width: int) -> int:
    """Checks and returns a subspace's dimension, which may not exceed the states' `width`.

    For None it is `values`, the number of concept values, minus one, and at most `width`.
    """
    if rank is None:
        return min(values - 1, width)
    if as_count(rank, "rank") > width:
        raise InputError(f"rank {rank} is above the states' width; choose 1 to {width}.")
    return int(rank)


def _label_order(name: Any) -> tuple[bool, Any]:
    is_number = isinstance(name, int | float | np.number)
    return not is_number, name if is_number else str(name)


def as_labels(labels: ArrayLike, weights: np.ndarray) -> np.ndarray:
    """Converts integers, strings, booleans or one-hot rows to one-hot rows (n, classes).

    Classes are sorted, with any texts after the numbers, so the order of the rows does not matter.
    `weights` has one entry a row. A class whose rows all have weight 0 gets no column, and its rows
    are put in the first.
    """
    # In a list of strings NumPy would spell a NaN as the class "nan".
    spelled = isinstance(labels, list | tuple) and any(isinstance(name, str) for name in labels)
    labels = np.array(labels, object) if spelled else to_numpy(labels, "labels")
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim not in (1, 2) or len(labels) != len(weights):
        raise InputError(
            f"labels has shape {labels.shape}; pass one for each of {len(weights)} states."
        )
    if labels.ndim == 2:
        rows = as_floats(labels, "labels")
        wrong = ((rows != 0) & (rows != 1)).any(1) | (rows.sum(1) != 1)
        if wrong.any():
            raise InputError(f"labels is not one-hot in row {wrong.argmax()}; set exactly one 1.")
        labels = rows.argmax(1)
    names = labels.tolist()
    if not all(isinstance(name, Hashable) for name in names):
        raise InputError("labels must be integers, strings, booleans or one-hot rows.")
    missing = [row for row, name in enumerate(names) if name is None or name != name]
    if missing:
        raise InputError(f"labels is None or NaN in row {missing[0]}; label or remove that row.")
    present = sorted({names[row] for row in np.flatnonzero(weights)}, key=_label_order)
    classes = {name: index for index, name in enumerate(present)}
    if len(classes) < 2:
        raise InputError(
            f"labels has one class only ({next(iter(classes))!r}); add states of another value."
        )
    if labels.dtype.kind == "f" and (labels % 1).any():
        raise InputError("labels holds fractions; pass classes, not a continuous quantity.")
    indices = np.array([classes.get(name, 0) for name in names])
    return (indices[:, None] == np.arange(len(classes))[None]).astype(np.float32)
