"""What a model's backend provides. It knows token ids, and nothing of text or concepts."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from geoprobe.core.arrays import matmul, soft_cap
from geoprobe.core.patch import Edit
from geoprobe.core.place import FINAL, Place
from geoprobe.core.words import Tokens

Advance = Callable[[Any], Any]
"""Appends one token to each row of a batch and returns the rows' new states."""


class PersistentSteering(NamedTuple):
    """Steering by an edit of the residual stream, which later tokens attend to.

    Attributes:
        edit: Its arrays have one row for all prompts, or one for each.
        first_position: The edit acts on a prompt from this position on, and on every new token.
        with_baseline: Whether the unsteered model runs too. If not, decoding takes half the
            arithmetic, and a sample's states and surprisals are the steered model's.
    """

    place: Place
    edit: Edit
    first_position: int
    with_baseline: bool = True


class Network(Protocol):
    """A model's backend: token ids in, states out.

    The final state is what the output embedding multiplies: normed, and only once. The state at
    layer ℓ is the output of block ℓ, from 0, and is never normed.
    """

    @property
    def masked(self) -> bool:
        """Whether it predicts a masked word, and not the next one."""

    @property
    def layers(self) -> int:
        """The number of blocks."""

    @property
    def logit_cap(self) -> float | None:
        """The bound to which a tanh squashes the logits; None if they are not capped."""

    @property
    def window(self) -> int:
        """The most tokens that a sequence may have."""

    @property
    def vocabulary(self) -> int:
        """The number of token ids."""

    @property
    def cache_bytes(self) -> int:
        """The bytes of one token's keys and values on a JAX device; 0 if they lie elsewhere."""

    @property
    def output_layer(self) -> tuple[jax.Array, jax.Array]:
        """The output embeddings (V, d) and the bias (V,), in float32."""

    def states(
        self,
        sequences: Sequence[Tokens],
        reads: Sequence[Sequence[int]],
        batch_size: int | None,
        place: Place = FINAL,
    ) -> np.ndarray:
        """The states at `place`, at positions `reads[i]` of each sequence i.

        The result has one row a position, sequence by sequence. `place` is `FINAL` or in the
        residual stream. A batch has at most `batch_size` sequences, if that is given.
        """

    def pooled(
        self, sequences: Sequence[Tokens], reads: Sequence[Sequence[int]], places: Sequence[Place]
    ) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        """Yields, batch by batch, some sequences' indices and their pooled states at each place.

        Each array is (2, sequences, d): the mean state over the positions `reads[i]`, and the state
        at the last of them.
        """

    def start(self, prompts: Sequence[Tokens], steps: int) -> tuple[Any, Advance]:
        """Starts decoding: the prompts' final states, and a function that appends a token a row.

        That function uses a key-value cache, and may be called `steps` times.
        """


def unembed(output_layer: tuple[jax.Array, jax.Array], cap: float | None, states: Any) -> jax.Array:
    """The logits of final states."""
    embeddings, bias = output_layer
    return soft_cap(matmul(states, embeddings.T) + bias[None], cap)


def unembed_few(output_layer: Any, cap: float | None, states: jax.Array) -> jax.Array:
    """The logits of final states, by a product that suits few states.

    For few states, a CPU is twice as fast with the embeddings on the left.
    """
    if len(states) > 32:
        return unembed(output_layer, cap, states)
    product = jax.lax.optimization_barrier(matmul(output_layer[0], states.T))
    return soft_cap(product.T + output_layer[1][None], cap)


def token_logits(
    output_layer: tuple[jax.Array, jax.Array], cap: float | None, states: Any, tokens: Any
) -> jax.Array:
    """The logit of one given token for each state. The states' rows broadcast against `tokens`."""
    embeddings, bias = output_layer
    return soft_cap((embeddings[tokens] * states).sum(-1) + bias[tokens], cap)


def pad_rows(rows: Sequence[Tokens], length: int, left: bool) -> tuple[np.ndarray, np.ndarray]:
    """Pads rows of ids to `length`, and gives them with a mask that is true at real tokens.

    Padding is masked out, so any id would do; it is 0.
    """
    lengths = np.array([len(row) for row in rows])[:, None]
    real = np.arange(length) >= length - lengths if left else np.arange(length) < lengths
    tokens = np.zeros(real.shape, np.int32)
    tokens[real] = np.concatenate(rows)
    return tokens, real


def first_rows(reads: Sequence[Sequence[Any]]) -> np.ndarray:
    """The running total of the lengths of `reads`, from 0: one entry more than `reads` has.

    Entry i is the row at which sequence i starts in the result of `Network.states`.
    """
    return np.cumsum([0, *map(len, reads)])
