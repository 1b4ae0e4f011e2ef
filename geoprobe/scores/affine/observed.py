"""Information on the real states alone, without counterfactual pairs (Eq. 7 and 12)."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from geoprobe.core.arrays import entropy, in_float32
from geoprobe.core.checks import ArrayLike, to_numpy
from geoprobe.core.head import Head, as_contexts, logits, value_probabilities
from geoprobe.core.subspace import Subspace, as_subspace, no_subspace
from geoprobe.scores.affine.sums import evaluate, scored_words
from geoprobe.scores.affine.tiles import map_states


@jax.jit
def predicted_values(states: Array, head: Head) -> Array:
    """p(c | h) for each state; n/a comes last if the head has such words."""
    return map_states(
        lambda tile: value_probabilities(head, jax.nn.softmax(logits(head, tile))),
        states,
        head,
    )


def word_information(
    states: ArrayLike, head: Head, *, weights: ArrayLike | None = None, na: str = "value"
) -> Array:
    """I(X; H) in bits (Eq. 7): how much a state says about the next word.

    The arguments are those of `evaluate`, but by default all words count.
    """
    states, weights = as_contexts(states, head, weights)
    nothing = no_subspace(states.shape[1])  # so every pair is a real state
    scores = evaluate(nothing, states, head, weights=weights, na=na)
    return scores.counterfactual_total + scores.word_info


@in_float32
def correlational_erasure(
    subspace: Subspace,
    states: ArrayLike,
    head: Head,
    *,
    weights: ArrayLike | None = None,
    na: str = "exclude",
) -> Array:
    """I(C; H⊥) in bits by Eq. 12, the measure that the paper argues against.

    States whose h⊥ agree to five digits are one outcome. Real states all differ, so on them this
    equals `total` for any subspace. It takes concrete arrays only.
    """
    states, weights = as_contexts(states, head, weights)
    states, weights = to_numpy(states, "states"), to_numpy(weights, "weights")
    erased = to_numpy(as_subspace(subspace).erase(states), "The subspace")
    sizes = np.abs(states).max(1)  # their median, so that one large state does not merge the rest
    grid = np.rint(erased / (1e-5 * (np.median(sizes) or sizes.max() or 1)))
    _, outcome = np.unique(grid, axis=0, return_inverse=True)
    values = predicted_values(states, scored_words(head, na))
    joint = jax.ops.segment_sum(weights[:, None] * values, outcome, outcome.max() + 1)
    nats = entropy(joint.sum(0)) + entropy(joint.sum(1)) - entropy(joint.ravel())
    return jnp.maximum(nats, 0) / math.log(2)
