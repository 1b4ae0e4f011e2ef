"""A closed form from the output embeddings alone: it needs no labels and no training."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from geoprobe.core.arrays import in_float32, matmul
from geoprobe.core.checks import ArrayLike
from geoprobe.core.errors import InputError
from geoprobe.core.head import Head, as_contexts, by_value, logits, narrow
from geoprobe.finders.fit import Fit, orthogonal
from geoprobe.finders.linear import compute_weighted_mean, leading_directions
from geoprobe.finders.signs import orient_subspace


@jax.jit
def _value_embeddings(
    states: Float[Array, "n d"], head: Head, weights: Float[Array, " n"]
) -> tuple[Float[Array, "d values"], Array]:
    """Each concept value's mean output embedding, centred over the values, and whether they differ.

    A word's weight is its probability among its value's words, averaged over the states. The forms
    of one lexeme (*is*, *are*) get the mean of their weights, so that what they share cancels in
    the differences.
    """
    words = narrow(head)
    within = [jax.nn.softmax(part) for part in by_value(words, logits(words, states))]
    share = matmul(weights, jnp.concatenate(within, axis=1))

    size = len(head.bias)
    lexeme = jnp.maximum(words.lexemes, 0)
    paired = jnp.where(words.lexemes >= 0, share, 0)
    forms = jnp.zeros((size, len(within))).at[lexeme, words.values].add(paired)
    of_lexeme = forms.mean(1)[lexeme] * (share + 1e-30) / (forms[lexeme, words.values] + 1e-30)
    share = jnp.where(words.lexemes >= 0, of_lexeme, share)

    parts = zip(by_value(words, share), by_value(words, words.embeddings.T), strict=True)
    means = jnp.stack([matmul(vectors, part / part.sum()) for part, vectors in parts], axis=1)
    differences = means - means.mean(1, keepdims=True)
    return differences, jnp.abs(differences).max() > 1e-6 * jnp.abs(words.embeddings).max()


@in_float32
def fit_unembedding(states: ArrayLike, head: Head, *, weights: ArrayLike | None = None) -> Fit:
    """The orthogonal subspace spanned by the differences of the values' output embeddings.

    At the last layer it already holds most of the concept. The states only weight the words.
    The last value's embedding is on the positive side of each coordinate.

    >>> head = Head.from_arrays([[1.0, 1.0], [1.0, -1.0]], [0, 1])
    >>> abs(fit_unembedding([[3.0, 0.0]], head).subspace.write).round().tolist()
    [[0.0], [1.0]]
    """
    states, weights = as_contexts(states, head, weights)
    differences, are_distinct = _value_embeddings(states, head, weights)
    if not are_distinct:
        raise InputError(
            "The values have the same mean output embedding, so no direction tells them apart; "
            "check the word list."
        )
    count = differences.shape[1]
    subspace = orthogonal(
        leading_directions(differences, count - 1), compute_weighted_mean(states, weights)
    )
    return Fit(subspace=orient_subspace(subspace, differences.T, np.eye(count), np.ones(count)))


@jax.jit
def _average_gradients(gradients: Array, weights: Array) -> Float[Array, "d later"]:
    return jax.vmap(compute_weighted_mean, (1, None), 1)(gradients, weights)


def fit_mean_gradient(states: ArrayLike, gradients: ArrayLike, weights: ArrayLike) -> Fit:
    """The orthogonal subspace spanned by the weighted means of `gradients` (n, values − 1, d).

    It stands in for `fit_unembedding` where each context has words of its own.
    """
    differences = _average_gradients(gradients, weights)
    basis = leading_directions(differences, differences.shape[1])
    return Fit(subspace=orthogonal(basis, compute_weighted_mean(states, weights)))
