"""A sweep's scores and spillover, with what their intervals need."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core.arrays import matmul, minus_max
from geoprobe.scores.definitions import bound_scores
from geoprobe.scores.inner.nodes import NODE_COUNTS, interpolation, nodes
from geoprobe.scores.inner.sums import score_table
from geoprobe.scores.inner.sweeps import MAX_NODES, Sweep
from geoprobe.scores.intervals import (
    NON_NEGATIVE,
    Estimate,
    as_estimates,
    by_group,
    split_weights,
    with_gradients,
)

SPILLOVER_CONTEXTS = 512
"""The most contexts for spillover, which takes the whole vocabulary."""

_CHANGE, _FIRST_CHANGE = 3e-3, 1e-3  # bits, from the nodes before


@jax.jit
def _with_gradients(arrays: tuple[Any, ...], weights: Any, halves: Any) -> Any:
    on_halves = jax.lax.map(lambda half: score_table(*arrays, half / half.sum()), halves)
    return *with_gradients(lambda w: score_table(*arrays, w), weights), on_halves


def estimate_scores(sweeps: Sequence[Sweep], groups: np.ndarray) -> list[dict[str, Estimate]]:
    """For each of `sweeps`, an `Estimate` of each field of `Scores` by name. It takes one transfer.

    `groups` has each context's group, for the intervals. If a few drawn contexts give h∥ in place
    of all, they carry the whole influence of that side.
    """
    splits, pending = [], []
    for sweep in sweeps:
        weights = sweep.weights
        halves = split_weights(weights, groups, 2)
        if not all((half @ sweep.to_nodes()).any() for half in halves):
            halves = [weights]  # one half has none of the drawn states
        splits.append(halves)
        pending.append(_with_gradients(sweep.arrays(), weights, np.stack([halves[0], halves[-1]])))
    results = []
    for sweep, halves, outputs in zip(sweeps, splits, jax.device_get(pending), strict=True):
        scores, gradients, both = outputs
        on_halves = [jax.tree.map(operator.itemgetter(half), both) for half in range(len(halves))]
        estimates = as_estimates(scores, gradients, halves, on_halves, groups)
        results.append(bound_scores(vars(estimates), len(sweep.request.site.concept)))
    return results


def _for_tokens(by_outcome: Any, merged: Any) -> Any:
    """Copies `by_outcome` (V,), giving all tokens in the mask `merged` the first one's entry.

    Those tokens count as one outcome, whose entry is kept at the first of them.
    """
    return jnp.where(merged, by_outcome[merged.argmax()], by_outcome)


class _NodeWeights(NamedTuple):
    """Spillover's own `count` nodes. Node axes are padded with zeros.

    Attributes:
        mixes: (nodes, sweep nodes): interpolates the final states from the sweep's nodes.
        shares: (nodes,): each node's weight in the pool.
        coarse_shares: (nodes,): those weights if only every other node is used.
    """

    count: Any
    mixes: Any
    shares: Any
    coarse_shares: Any


class _SpilloverTerms(NamedTuple):
    """The terms of spillover in bits, for the next token L.

    Attributes:
        divergences: (nodes,): the KL divergence of each node's q(L | h∥) from q(L).
        coarse_value: Spillover under the `coarse_shares`.
        log_ratios: (rows,): each context's expected log q(L | h∥) / q(L).
        is_constant: Whether no node changes any final state, in which case the rest is not valid.
    """

    divergences: Any
    coarse_value: Any
    log_ratios: Any
    is_constant: Any


@jax.jit
def _compute_spillover_terms(
    unembed: Any, final_states: list[Any], merged: Any, weights: Any, node_weights: _NodeWeights
) -> _SpilloverTerms:
    """Makes one pass over the vocabulary for each node, and none if the states are constant."""
    count, mixes, shares, coarse_shares = node_weights
    states = jnp.stack(final_states)
    is_constant = (states == states[:1]).all()

    def add_node(index: Any, carry: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        averages, likelihoods, mixture = carry
        node_states = jnp.tensordot(mixes[index], states, 1, precision="highest")
        masses = jnp.exp(minus_max(unembed(node_states)))
        inverses = 1 / masses.sum(1)
        tokens = matmul(weights * inverses, masses)
        average = jnp.where(merged, 0, tokens).at[merged.argmax()].set(tokens.sum(where=merged))
        scales = shares[index] * inverses
        return (
            averages.at[index].set(average),
            likelihoods + matmul(masses, _for_tokens(jnp.log(average + 1e-30), merged)) * scales,
            mixture + masses * scales[:, None],
        )

    shapes = (len(mixes), len(merged)), len(weights), (len(weights), len(merged))
    averages, likelihoods, mixture = jax.lax.fori_loop(
        0, jnp.where(is_constant, 0, count), add_node, tuple(map(jnp.zeros, shapes))
    )

    def compute_divergences(node_shares: Any) -> tuple[Any, Any]:
        marginal = jnp.maximum(matmul(node_shares, averages), 1e-30)[None]
        # The two last terms sum to 0, and cancel the rounding errors of the normalisation.
        terms = averages * jnp.log(jnp.maximum(averages, 1e-30) / marginal) - averages + marginal
        return terms.sum(1) / np.log(2), jnp.log(marginal[0])

    divergences, log_marginal = compute_divergences(shares)
    return _SpilloverTerms(
        divergences,
        matmul(coarse_shares, compute_divergences(coarse_shares)[0]),
        (likelihoods - matmul(mixture, _for_tokens(log_marginal, merged))) / np.log(2),
        is_constant,
    )


class _SpilloverEstimator:
    """Estimates one sweep's spillover with more and more nodes, of which `counts` remain to try."""

    def __init__(self, sweep: Sweep, merged: np.ndarray) -> None:
        self._sweep, self._merged, weights = sweep, merged, sweep.weights
        counts = [count for count in NODE_COUNTS if count >= min(sweep.count, 5)]
        self.counts = counts if sweep.span else [sweep.count]
        self._rows = np.sort(
            np.random.default_rng(0).permutation(len(weights))[:SPILLOVER_CONTEXTS]
        )
        self._row_weights = weights[self._rows] / weights[self._rows].sum()
        self._size = max(MAX_NODES, sweep.count)
        states = [rows[self._rows].gather() for rows in sweep.final_states]
        self._final_states = states + states[:1] * (self._size - sweep.count)

    def _compute_masses(self, count: int) -> np.ndarray:
        return self._sweep.weights.astype(float) @ self._sweep.to_nodes(count)

    def dispatch(self) -> _SpilloverTerms:
        """Starts the computation with the next of `counts`."""
        sweep, count, size = self._sweep, self.counts[0], self._size
        mixes = np.zeros((size, size), np.float32)
        mixes[:count, : sweep.count] = (
            interpolation(nodes(count), sweep.count) if sweep.span else np.eye(count)
        )
        shares, coarse_shares = np.zeros((2, size), np.float32)
        masses = self._compute_masses(count)
        shares[:count] = masses / masses.sum()
        if sweep.span:
            coarse_shares[:count:2] = self._compute_masses(count // 2 + 1)
        node_weights = _NodeWeights(np.int32(count), mixes, shares, coarse_shares)
        arrays = self._final_states, self._merged, self._row_weights, node_weights
        return _compute_spillover_terms(sweep.request.site.readout.unembed, *arrays)

    def finish(self, terms: _SpilloverTerms, groups: np.ndarray) -> Estimate | None:
        """Returns the estimate from the result of `dispatch`; None if it needs more nodes."""
        sweep, count = self._sweep, self.counts.pop(0)
        if terms.is_constant:
            return Estimate(0.0, by_group(np.zeros(len(groups)), groups), bounds=NON_NEGATIVE)
        masses, divergences = self._compute_masses(count), terms.divergences[:count].astype(float)
        value = float(masses @ divergences / masses.sum())
        limit = _FIRST_CHANGE if count == 3 else _CHANGE
        if self.counts and not abs(value - terms.coarse_value) < limit:
            return None
        # A context counts twice: it gives its h∥ to the pool, and its h⊥ to every node.
        influence = sweep.weights * (sweep.to_nodes(count) @ (divergences - value)) / masses.sum()
        log_ratios = terms.log_ratios.astype(float)
        influence[self._rows] += self._row_weights * (log_ratios - self._row_weights @ log_ratios)
        return Estimate(max(value, 0.0), by_group(influence, groups), bounds=NON_NEGATIVE)


def estimate_spillover(
    sweeps: Sequence[Sweep], merged: np.ndarray, groups: np.ndarray
) -> list[Estimate]:
    """Each sweep's I_q(L; H∥), for the next token L with the mask `merged` (V,) as one outcome.

    It is the pool's mean divergence of q(L | h∥) from q(L). A pass over the whole vocabulary costs
    about as much as a swap, so that divergence has nodes of its own, at interpolated final states.
    Each round of nodes takes one transfer for all sweeps.
    """
    pending = {index: _SpilloverEstimator(sweep, merged) for index, sweep in enumerate(sweeps)}
    estimates = {}
    while pending:
        outputs = jax.device_get({index: each.dispatch() for index, each in pending.items()})
        for index, terms in outputs.items():
            if (estimate := pending[index].finish(terms, groups)) is not None:
                estimates[index] = estimate
                del pending[index]
    return [estimates[index] for index in range(len(sweeps))]
