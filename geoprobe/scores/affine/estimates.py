"""The exact engine's scores with what their intervals need: influences and a bias."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from geoprobe.core import devices
from geoprobe.core.head import Head
from geoprobe.core.subspace import Subspace
from geoprobe.scores.affine import streamed
from geoprobe.scores.affine.nodes import NODE_COUNTS, with_enough_nodes
from geoprobe.scores.affine.sums import score_sums, scored_words, spillover_sum
from geoprobe.scores.affine.tiles import padded_rows
from geoprobe.scores.definitions import bound_scores
from geoprobe.scores.intervals import (
    NON_NEGATIVE,
    Estimate,
    as_estimates,
    by_group,
    split_weights,
    with_gradients,
)

_FEW_LOGITS = 2**21


@functools.partial(jax.jit, static_argnames=("sums", "nodes"))
def _with_gradients(
    sums: Callable[..., Any],
    subspace: Subspace,
    states: Array,
    head: Head,
    weights: Array,
    nodes: int | None,
) -> tuple[Any, Array]:
    result, gradients = with_gradients(lambda w: sums(subspace, states, head, w, nodes), weights)
    return result, devices.gather(gradients)


def _estimates(
    sums: Callable[..., Any],
    subspace: Subspace,
    states: Any,
    head: Head,
    weights: np.ndarray,
    groups: np.ndarray,
    parts: int,
) -> Any:
    """Computes `sums` with an `Estimate` for each of its scalars.

    With `parts` = 2 the bias is measured on two halves of the groups; with 1 it is taken to be 0.
    """
    weights = (weights / weights.sum()).astype(np.float32)
    # Further rows without weight leave few shapes to compile.
    rows = padded_rows(len(weights))
    states, groups = states[rows], groups[rows]
    weights = np.pad(weights, (0, len(rows) - len(weights)))
    halves = split_weights(weights, groups, parts)
    # With few logits, another compilation costs more than needless nodes or gradients do.
    few = subspace.rank == 1 and len(states) * len(head.bias) < _FEW_LOGITS

    def compute(nodes: int | None) -> Any:
        both = functools.partial(_with_gradients, sums, subspace, states, head, nodes=nodes)
        result, gradients = both(weights)
        if len(halves) == 1:
            return result, gradients, [result]
        if few:
            return result, gradients, [both(w)[0] for w in halves]
        return result, gradients, [sums(subspace, states, head, w / w.sum(), nodes) for w in halves]

    found = with_enough_nodes(compute, subspace, states, head, NODE_COUNTS[1 if few else 0])
    result, gradients, on_halves = jax.device_get(found)
    return as_estimates(result, gradients, halves, on_halves, groups)


def estimate_scores(
    subspace: Subspace, states: np.ndarray, head: Head, weights: np.ndarray, groups: np.ndarray
) -> dict[str, Estimate]:
    """An `Estimate` of each of `evaluate`'s scores, with the softmax over the concept's words."""
    head = scored_words(head, "exclude")
    estimates = _estimates(score_sums, subspace, states, head, weights, groups, 2)
    return bound_scores(vars(estimates), len(head.token_counts))


def estimate_spillover(
    subspace: Subspace,
    states: np.ndarray,
    head: Head,
    weights: np.ndarray,
    groups: np.ndarray,
    known: Iterable[Any] | None = None,
) -> Estimate:
    """An `Estimate` of `spillover`. Its bias is not measured, and is given as 0.

    Measuring it would take two more whole-vocabulary sums. `known` may hold the states'
    `logit_tiles`, which makes rank 1 several times faster.
    """
    weights = (weights / weights.sum()).astype(np.float32)
    found = streamed.spillover(subspace, states, head, weights, known) if known else None
    if found:
        value, gradient = found
        return Estimate(value, by_group(weights * gradient, groups), bounds=NON_NEGATIVE)
    return _estimates(spillover_sum, subspace, states, head, weights, groups, 1).with_bounds(
        NON_NEGATIVE
    )
