"""Runs every context at enough points of a subspace to stand for all n² swaps.

At rank 1 a context's logits are a smooth function of one coordinate. So the network runs at a few
nodes over the pool's range, and the logits are interpolated. Nothing bounds that function, so the
nodes are doubled until two tests pass. The scores must have stopped changing. And the interpolant
must give back each context's real output at its own coordinate, which no node was fitted to.

Above rank 1 every context runs with the h∥ of the same few states, drawn from the pool.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core.arrays import entropy, matmul
from geoprobe.core.rows import Rows
from geoprobe.core.site import Outputs, Site
from geoprobe.core.subspace import Subspace, swap
from geoprobe.scores.inner.coordinates import CoordinateSwapper, compute_coordinates
from geoprobe.scores.inner.nodes import NODE_COUNTS, interpolation, nodes
from geoprobe.scores.inner.sums import among_concept, score_table

DRAWS = 24
"""How many of the pool's states stand for it above rank 1."""

MAX_NODES = max(NODE_COUNTS[-1], DRAWS)
"""The node count to which arrays are padded, so that one shape compiles."""

_POINTS = 129  # a larger pool is replaced by this many nodes, which keeps the sum linear in n
_CONTEXTS_AT_ONCE = 1024

# In bits. Convergence is geometric, so a level's error is far below its change from the one before.
_CHANGE, _FIRST_CHANGE, _OWN_ERROR = 8e-3, 5e-4, 1e-3


class Request(NamedTuple):
    """A subspace to sweep at a site, with the weight and the concept value of each context."""

    site: Site
    subspace: Subspace
    weights: np.ndarray
    values: np.ndarray
    also: np.ndarray | None = None  # further states, whose coordinates the nodes must span


@dataclasses.dataclass(eq=False)
class Sweep:
    """The model's outputs for a request's contexts, with h∥ set to each of some points, the nodes.

    Attributes:
        words: (n, nodes, words): the scored words' logits.
        final_states: For each node the n final states, on the device.
        coordinates: (n, rank): the contexts' own; one column of zeros at rank 0.
        span: The middle and the radius of Chebyshev nodes; None if the nodes are drawn states.
        draws: Which contexts were drawn, if so.
        change: The most that a score moved with the last nodes, in bits.
        settled: Whether the nodes were enough.
    """

    request: Request
    words: np.ndarray
    final_states: list[Rows]
    coordinates: np.ndarray
    span: tuple[float, float] | None = None
    draws: np.ndarray | None = None
    change: float = 0.0
    settled: bool = True

    @property
    def count(self) -> int:
        """The number of nodes."""
        return self.words.shape[1]

    @property
    def weights(self) -> np.ndarray:
        """The contexts' weights, scaled to sum to 1."""
        return (self.request.weights / self.request.weights.sum()).astype(np.float32)

    def rescale(self, coordinates: np.ndarray) -> np.ndarray:
        """Maps `coordinates` (m, 1) to (m,), on a scale where the nodes run from −1 to 1."""
        middle, radius = self.span or (0, 1)
        return (coordinates[:, 0] - middle) / radius

    def fetch_outputs(self) -> Outputs:
        """Returns the outputs on the host, with shape (n, nodes, ...)."""
        return Outputs(self.words, np.stack(list(map(np.asarray, self.final_states)), 1))

    def to_nodes(self, count: int | None = None) -> np.ndarray:
        """(n, nodes): the weights by which the nodes stand in for each context's own h∥.

        For Chebyshev nodes they are interpolation weights; `count` asks for that many nodes in
        place of the sweep's own. For drawn states, only a drawn context has a weight, on its own
        node.
        """
        if self.draws is None:
            return interpolation(self.rescale(self.coordinates), count or self.count)
        drawn = np.arange(len(self.weights))[:, None] == self.draws[None]
        whole_pool = len(self.draws) == len(self.weights) <= DRAWS
        return (drawn / (1 if whole_pool else self.weights[self.draws][None])).astype(np.float32)

    def arrays(self) -> tuple[np.ndarray, ...]:
        """The arguments of `score_table` but for the weights, padded so that one shape compiles."""
        site, count = self.request.site, self.count
        if self.draws is not None:
            to_points, to_pool = np.eye(count), self.to_nodes()
        elif len(self.weights) <= _POINTS:
            to_points, to_pool = self.to_nodes(), np.eye(len(self.weights))
        else:
            to_points, to_pool = interpolation(nodes(_POINTS), count), self.to_nodes(_POINTS)
        padding = (0, max(MAX_NODES - count, 0))
        spare = (0, min(len(self.weights), _POINTS) - len(to_points))
        words = self.words - self.words.max(-1, keepdims=True)  # to round less
        return (
            np.pad(words, ((0, 0), padding, (0, 0))),
            site.unchanged_words,
            site.concept,
            np.pad(to_points, (spare, padding)).astype(np.float32),
            np.pad(to_pool, ((0, 0), spare)).astype(np.float32),
        )


@jax.jit
def _swap_all(subspace: Subspace, states: Any, sources: Any) -> Any:
    return swap(subspace, states[:, None], sources[None])


def swapped(site: Site, subspace: Subspace, sources: np.ndarray) -> np.ndarray:
    """(n, sources, d): each context's state with the h∥ of each source."""
    return np.asarray(_swap_all(subspace, site.device_states, sources.astype(np.float32)))


def _compute_span(request: Request, coordinates: np.ndarray) -> tuple[float, float]:
    coordinates = coordinates[request.weights > 0]
    if request.also is not None:
        coordinates = np.vstack([coordinates, compute_coordinates(request.subspace, request.also)])
    return (coordinates.max() + coordinates.min()) / 2, np.ptp(coordinates) / 2 + 1e-30


@jax.jit
def _compute_convergence_metrics(arrays: tuple[Any, ...], weights: Any, to_nodes: Any) -> Any:
    """Returns the scores as a vector, and the interpolated entropy's mean absolute error in bits.

    That entropy is over the concept's words, and is taken at each context's own coordinate, where
    the real output is known.
    """
    table, real, concept, *_ = arrays
    interpolated = (to_nodes[:, :, None] * table).sum(1)
    actual, expected = (entropy(among_concept(words, concept)) for words in (interpolated, real))
    scores = jnp.stack(jax.tree.leaves(score_table(*arrays, weights)))
    return scores, matmul(weights, jnp.abs(actual - expected)) / np.log(2)


def _measure_convergence(sweeps: Sequence[Sweep]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Returns `_compute_convergence_metrics` of each of `sweeps`, in one transfer."""
    metrics = []
    for sweep in sweeps:
        to_nodes = np.pad(sweep.to_nodes(), ((0, 0), (0, MAX_NODES - sweep.count)))
        metrics.append(_compute_convergence_metrics(sweep.arrays(), sweep.weights, to_nodes))
    return jax.device_get(metrics)


def _sweep_nodes(requests: Sequence[Request]) -> list[Sweep]:
    """Sweeps subspaces of rank 0 or 1, doubling the Chebyshev nodes until the scores settle."""
    swapper = CoordinateSwapper([(request.site, request.subspace) for request in requests])
    spans = list(map(_compute_span, requests, swapper.coordinates))

    def run_nodes(indices: Sequence[int], points: np.ndarray) -> Any:
        return swapper.run({i: (spans[i][0] + spans[i][1] * points)[:, None] for i in indices})

    sweeps = [
        Sweep(requests[i], words, final_states, swapper.coordinates[i], spans[i])
        for i, (words, final_states) in run_nodes(range(len(requests)), nodes(3)).items()
    ]
    # At rank 0 all nodes give the same outputs.
    pending = [i for i, request in enumerate(requests) if request.subspace.rank]
    at_ends = [dataclasses.replace(sweeps[i], words=sweeps[i].words[:, ::2]) for i in pending]
    metrics = _measure_convergence(at_ends + [sweeps[i] for i in pending])
    previous_scores = {i: scores for i, (scores, _) in zip(pending, metrics, strict=False)}
    metrics = metrics[len(pending) :]
    for count in NODE_COUNTS[1:]:
        for i, (scores, own_error) in zip(pending, metrics, strict=True):
            sweeps[i].change = float(np.abs(scores - previous_scores[i]).max())
            limit = _FIRST_CHANGE if count == 3 else _CHANGE
            sweeps[i].settled = bool(sweeps[i].change < limit and own_error < _OWN_ERROR)
            previous_scores[i] = scores
        pending = [i for i in pending if not sweeps[i].settled]
        if not pending or count == NODE_COUNTS[-1]:
            break
        for i, (words, final_states) in run_nodes(pending, nodes(2 * count - 1)[1::2]).items():
            sweep = sweeps[i]
            sweep.words = np.insert(sweep.words, np.arange(1, count), words, axis=1)
            interleaved = zip(sweep.final_states, final_states, strict=False)
            sweep.final_states = [*itertools.chain(*interleaved), sweep.final_states[-1]]
        metrics = _measure_convergence([sweeps[i] for i in pending])
    return sweeps


def draw_pool(weights: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    """Draws `count` row indices in proportion to `weights`, so that each value gets its share.

    The rows are sorted by their concept `values`, and taken at even steps of the cumulative weight.
    A row may repeat.
    """
    random = np.random.default_rng(0)
    order = np.lexsort((random.random(len(values)), values))
    marks = (np.arange(count) + random.random()) / count
    return order[np.searchsorted(np.cumsum(weights[order]) / weights.sum(), marks)]


def _sweep_draws(requests: Sequence[Request]) -> list[Sweep]:
    """Sweeps subspaces above rank 1, with up to `DRAWS` of the contexts' states as the nodes."""
    draws = [
        np.arange(len(request.weights))
        if len(request.weights) <= DRAWS
        else draw_pool(request.weights, request.values, DRAWS)
        for request in requests
    ]
    swapper = CoordinateSwapper([(request.site, request.subspace) for request in requests])
    targets = {i: swapper.coordinates[i][rows] for i, rows in enumerate(draws)}
    return [
        Sweep(requests[i], *outputs, swapper.coordinates[i], draws=draws[i])
        for i, outputs in swapper.run(targets).items()
    ]


def sweep_in_batches(requests: Sequence[Request]) -> Iterator[list[Sweep]]:
    """Yields batches of sweeps, in order. The requests' sites must share a readout and a layer."""
    size = max(1, _CONTEXTS_AT_ONCE // len(requests[0].weights))
    for begin in range(0, len(requests), size):
        batch = requests[begin : begin + size]
        low = [request for request in batch if request.subspace.rank <= 1]
        high = [request for request in batch if request.subspace.rank > 1]
        by_nodes = iter(_sweep_nodes(low) if low else [])
        by_draws = iter(_sweep_draws(high) if high else [])
        yield [next(by_nodes if request.subspace.rank <= 1 else by_draws) for request in batch]


def sweep_all(requests: Sequence[Request]) -> Iterator[Sweep]:
    """Yields the sweeps of `sweep_in_batches` one by one."""
    return itertools.chain.from_iterable(sweep_in_batches(requests))
