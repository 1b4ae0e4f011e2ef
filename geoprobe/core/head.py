"""The model's softmax layer (Eq. 2), with the concept value of every token."""

import dataclasses
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from geoprobe.core import devices
from geoprobe.core.arrays import matmul
from geoprobe.core.checks import ArrayLike, as_floats, as_states, as_weights, is_traced, to_numpy
from geoprobe.core.errors import InputError

LARGEST_LOGIT = 1e5
"""float32 rounds a logit of this size by 0.004 nats. Real models' stay below a few thousand."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Head:
    """Output embeddings and the paper's partition of the vocabulary. Make one by `from_arrays`.

    Attributes:
        embeddings: (V, d).
        values: (V,). Each token's concept value from 0, or -1 for n/a.
        bias: (V,).
        lexemes: (V,). The forms of one word share a number; -1 where a token is unpaired.
        concept_tokens: The ids of the concept's tokens, ordered by value.
        token_counts: The number of tokens of each concept value.
        concept_first: Whether `concept_tokens` is 0, 1, 2, ..., so that a slice selects them.
    """

    embeddings: Array
    values: Array
    bias: Array
    lexemes: Array
    concept_tokens: Array
    token_counts: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    concept_first: bool = dataclasses.field(metadata={"static": True})

    @classmethod
    def from_arrays(
        cls,
        embeddings: ArrayLike,
        values: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        lexemes: ArrayLike | None = None,
    ) -> "Head":
        """Builds a head whose logits are `states @ embeddings.T + bias`.

        Args:
            embeddings: (V, d).
            values: (V,) integers: each token's concept value 0..C-1, or -1 for n/a.
            bias: (V,), or None for zeros.
            lexemes: (V,) integers that are equal for the forms of one word (*is*, *are*), and -1
                for unpaired tokens. `fit_unembedding` weights the forms of a word alike.

        >>> Head.from_arrays(np.eye(3), [0, 1, -1]).values.tolist()
        [0, 1, -1]
        """
        matrix = as_floats(embeddings, "embeddings")
        if matrix.ndim != 2:
            raise InputError(f"embeddings must have shape (V, d), not {matrix.shape}.")
        size = len(matrix)
        values = _token_numbers(values, "values", size)
        bias = np.zeros(size, np.float32) if bias is None else as_floats(bias, "bias")
        if bias.shape != (size,):
            raise InputError(f"bias has shape {bias.shape}; pass one for each of {size} tokens.")
        lexemes = _token_numbers(np.full(size, -1) if lexemes is None else lexemes, "lexemes", size)

        counts = np.bincount(values[values >= 0])
        if not counts.size:
            raise InputError(
                "No token has a concept value; mark concept words 0, 1, ... in values."
            )
        if len(counts) == 1 or not counts.all():
            absent = 1 if len(counts) == 1 else counts.argmin()
            raise InputError(
                f"No token has value {absent}; a concept needs two or more values, numbered from 0."
            )
        rows = np.argsort(values, kind="stable")[size - counts.sum() :].astype(np.int32)
        if not (isinstance(embeddings, jax.Array) and embeddings.dtype == jnp.float32):
            embeddings = matrix if is_traced(matrix) else devices.replicate(matrix)
        return cls(
            embeddings=embeddings,
            values=jnp.asarray(values),
            bias=jnp.asarray(bias),
            lexemes=jnp.asarray(lexemes),
            concept_tokens=jnp.asarray(rows),
            token_counts=tuple(counts.tolist()),
            concept_first=bool((rows == np.arange(len(rows))).all()),
        )


def _token_numbers(numbers: ArrayLike, name: str, size: int) -> np.ndarray:
    if is_traced(numbers):
        raise InputError(f"{name} is traced; call Head.from_arrays outside jit and pass the head.")
    numbers = to_numpy(numbers, name)
    if numbers.shape != (size,):
        raise InputError(
            f"{name} has shape {numbers.shape} but embeddings has {size} rows; pass one a token, "
            "and embeddings of shape (V, d)."
        )
    if numbers.dtype.kind not in "iu" or ((numbers < -1) | (numbers >= size)).any():
        raise InputError(f"{name} must be integers from 0, below {size}, or -1 for n/a.")
    return numbers.astype(np.int32)


def as_contexts(
    states: ArrayLike, head: Head, weights: ArrayLike | None, names: str = "states weights"
) -> tuple[Any, Any]:
    """Checks states against the head, and returns them with weights that sum to 1.

    `names` holds the two arguments' names for error messages, with a space between them.
    """
    if not isinstance(head, Head):
        raise InputError(f"Expected a Head, not a {type(head).__name__}; use Head.from_arrays.")
    states_name, weights_name = names.split()
    states = as_states(states, states_name, head.embeddings.shape[1])
    sizes = _logit_sizes(states, head.embeddings)
    if is_traced(sizes):
        states = jnp.where((sizes <= LARGEST_LOGIT).all(), states, jnp.nan)
    else:
        rows = np.flatnonzero(np.asarray(sizes) > LARGEST_LOGIT)
        if rows.size:
            raise InputError(
                f"{states_name} is too large in row {rows[0]} (counting from 0; {len(rows)} of "
                f"{len(states)} rows): its logits may pass {LARGEST_LOGIT:,.0f}, where float32 "
                "cannot tell probabilities apart; pass the states that the output embedding "
                "multiplies."
            )
    return states, as_weights(weights, len(states), weights_name)


@jax.jit
def _logit_sizes(states: Array, embeddings: Array) -> Array:
    """A bound on each state's logits without the bias: its norm times the longest embedding's."""
    states, embeddings = jax.lax.stop_gradient((states, embeddings))
    return jnp.linalg.norm(states, axis=1) * jnp.linalg.norm(embeddings, axis=1).max()


def logits(head: Head, states: Float[Array | np.ndarray, "n d"]) -> Float[Array, "n words"]:
    """The next token's logits, `states @ embeddings.T + bias` (Eq. 2)."""
    return matmul(states, head.embeddings.T) + head.bias[None]


def has_other_words(head: Head) -> bool:
    """Whether the head has tokens outside the concept, whose value is n/a."""
    return sum(head.token_counts) < len(head.values)


def narrow(head: Head, others: Int[Array, " others"] | None = None) -> Head:
    """Restricts the head to the concept's tokens, ordered by value, then the token ids `others`."""
    rows = head.concept_tokens if others is None else jnp.concatenate([head.concept_tokens, others])
    return Head(
        embeddings=head.embeddings[rows],
        values=head.values[rows],
        bias=head.bias[rows],
        lexemes=head.lexemes[rows],
        concept_tokens=jnp.arange(len(head.concept_tokens)),
        token_counts=head.token_counts,
        concept_first=True,
    )


def concept_columns(head: Head, table: Array) -> Array:
    """The columns of a (..., V) table that are concept words, ordered by value."""
    return (
        table[..., : sum(head.token_counts)]
        if head.concept_first
        else table[..., head.concept_tokens]
    )


def by_value(head: Head, table: Array) -> list[Array]:
    """Splits the concept's columns of a (..., V) table into one array for each value."""
    ends = list(itertools.accumulate(head.token_counts))
    return jnp.split(concept_columns(head, table), ends[:-1], axis=-1)


def with_na(head: Head, probabilities: list[Array]) -> Array:
    """Stacks `probabilities`, one array for each concept value, on a new last axis.

    If the head has tokens outside the concept, the remaining probability comes last, as n/a.
    """
    rest = [1 - sum(probabilities[1:], probabilities[0])] if has_other_words(head) else []
    return jnp.stack(probabilities + rest, axis=-1)


def value_probabilities(head: Head, probabilities: Array) -> Array:
    """Sums a distribution over words (..., V) into one over concept values, with any n/a last."""
    return with_na(head, [part.sum(-1) for part in by_value(head, probabilities)])
