"""The scores of an interchange, in which a base takes h∥ from a source of another value.

`log_odds` and `interchange_accuracy` are CausalGym's (Arora et al. 2024).
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from geoprobe.core import devices
from geoprobe.core.arrays import MASKED
from geoprobe.core.rows import Rows
from geoprobe.core.site import Odds
from geoprobe.scores.intervals import Estimate

OVERSHOOT = 0.5
"""By how many nats a subspace must pass the whole state's log odds to count as overshooting."""

LEAST_EFFECT = 0.5
"""In nats of log odds. Less is too little to name, or to take a share of."""

FEWEST_GROUPS = 10
"""With fewer groups of test pairs, or with groups that agree exactly, a mean has no interval.

With five or seven groups, the intervals of `facts` covered less than 90%.
"""

_ROWS = 128  # of whole-vocabulary logits at a time
_KEPT_TILES = 2  # of the sources', which every layer and method needs again
_TILES_PER_TRANSFER = 32


class Pairs(NamedTuple):
    """Pairs for interchanges, in which a base context takes h∥ from a source context.

    `bases` and `sources` are row numbers among a site's contexts.

    Attributes:
        odds: Among the words that are scored after each base, the source's answer is wanted,
            against the base's own.
    """

    bases: np.ndarray
    sources: np.ndarray
    odds: Odds

    def take(self, rows: Any) -> "Pairs":
        """The pairs at `rows`."""
        return Pairs(self.bases[rows], self.sources[rows], self.odds.take(rows))


def margins(words: Any, pairs: Pairs) -> np.ndarray:
    """Each pair's log odds of the source's answer against the base's: log p(y_s) − log p(y_b).

    `words` holds the scored words' log probabilities after each pair's base.
    """
    masked = np.where(np.stack(pairs.odds), np.asarray(words), np.float32(MASKED))
    maxima = masked.max(-1)
    totals = maxima + np.log(np.exp(masked - maxima[..., None]).sum(-1))
    return totals[0] - totals[1]


def needing_groups(estimate: Estimate) -> Estimate:
    """A copy of the estimate that has an interval only with `FEWEST_GROUPS` groups or more."""
    return dataclasses.replace(estimate, fewest=FEWEST_GROUPS)


def as_divergence(estimate: Estimate) -> Estimate:
    """A copy of the estimate with the interval that suits a KL divergence or an information score.

    That interval needs `FEWEST_GROUPS` groups, reaches further upward, and stops at 0.
    """
    bounds = 0.0, estimate.bounds[1]
    return dataclasses.replace(needing_groups(estimate), is_divergence=True, bounds=bounds)


def for_these_words(estimate: Estimate) -> Estimate:
    """A copy of the estimate whose interval treats the cue words and the frames as fixed."""
    return dataclasses.replace(estimate, shared=np.zeros(0))


def is_clear(log_odds: Estimate, least: float = LEAST_EFFECT) -> bool:
    """Whether the estimate is above `least`, and its interval, if it has one, lies above 0."""
    is_doubtful = log_odds.has_interval and log_odds.interval()[0] <= 0
    return bool(log_odds.value > least and not is_doubtful)


def overshoots(subspace: Estimate, whole: Estimate) -> bool:
    """Whether swapping a subspace clearly moves the log odds more than swapping the whole state.

    The task's cue words and frames count as fixed. An effect between 0 and the whole state's never
    overshoots, even if the whole state's effect is negative.
    """
    subspace, whole = for_these_words(subspace), for_these_words(whole)
    if subspace.value > 0:
        return subspace.value > OVERSHOOT and is_clear(subspace - whole, OVERSHOOT)
    return is_clear(-whole) and is_clear(whole - subspace, OVERSHOOT)


@functools.partial(jax.jit, donate_argnames="results")
def _write_softmax_summary(
    results: Array, index: int, unembed: Callable[[Array], Array], final: Float[Array, "n d"]
) -> Array:
    """Sets `results[index]` to each row's log normaliser, and the id of its likeliest token."""
    logits = unembed(final)
    summary = jnp.stack([jax.nn.logsumexp(logits, axis=-1), logits.argmax(-1)], dtype=jnp.float32)
    return devices.gather(results.at[index].set(summary))


@jax.jit
def _compute_log_softmax(unembed: Callable[[Array], Array], final: Float[Array, "n d"]) -> Array:
    return jax.nn.log_softmax(unembed(final))


@functools.partial(jax.jit, donate_argnames="results")
def _write_divergences(
    results: Array, index: int, unembed: Callable[[Array], Array], first: Array, final: Array
) -> Array:
    """Sets `results[index]` to each row's KL(first ‖ second) in bits, and second's top token id.

    `first` holds log probabilities, and second is the distribution after the states `final`.
    """
    second = _compute_log_softmax(unembed, final)
    bits = jnp.maximum((jnp.exp(first) * (first - second)).sum(-1), 0) / np.log(2)
    summary = jnp.stack([bits, second.argmax(-1)], dtype=jnp.float32)
    return devices.gather(results.at[index].set(summary))


def _collect_tiles(write: Callable[..., Array], arguments: Any, tile_size: int) -> np.ndarray:
    """Calls `write` with each tuple in `arguments`, and returns all results, (tiles, 2, tile_size).

    The results are float32, which is exact for token ids, so that one transfer has both fields.
    """
    chunks, arguments = [], iter(arguments)
    for first in arguments:
        results = devices.replicate(np.zeros((_TILES_PER_TRANSFER, 2, tile_size), np.float32))
        rest = itertools.islice(arguments, _TILES_PER_TRANSFER - 1)
        for index, each in enumerate(itertools.chain([first], rest)):
            results = write(results, index, *each)
        chunks.append(devices.fetch(results)[: index + 1])
    return np.concatenate(chunks)


def _gather_tile(states: Rows | np.ndarray, tile: int, tile_size: int) -> Any:
    """Returns the rows of tile number `tile`. The last tile is padded with the first rows."""
    rows = states[np.arange(tile * tile_size, (tile + 1) * tile_size) % len(states)]
    return rows.gather() if isinstance(rows, Rows) else rows


def summarise_softmax(
    unembed: Callable[[Array], Array], final: Rows | np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the softmax's log normaliser and the likeliest token's id for each final state."""
    tiles = ((unembed, _gather_tile(final, i, _ROWS)) for i in range(-(-len(final) // _ROWS)))
    normalisers, token_ids = np.hstack(list(_collect_tiles(_write_softmax_summary, tiles, _ROWS)))
    return normalisers[: len(final)], token_ids[: len(final)].astype(int)


def log_normalisers(unembed: Callable[[Array], Array], final: np.ndarray) -> np.ndarray:
    """The softmax's log normaliser for each final state."""
    return summarise_softmax(unembed, final)[0]


class Divergences:
    """Computes KL(source ‖ swapped) of the next token in bits, for fixed sources.

    `sources` holds their final states, (n, d).
    """

    def __init__(self, unembed: Callable[[Array], Array], sources: Rows) -> None:
        self._unembed, self._sources = unembed, sources
        self._tile_count = -(-len(sources) // _ROWS)
        self._tile_size = -(-len(sources) // self._tile_count)
        self._get_source_tile = functools.lru_cache(_KEPT_TILES)(self._compute_source_tile)

    def _compute_source_tile(self, tile: int) -> Array:
        states = _gather_tile(self._sources, tile, self._tile_size)
        return _compute_log_softmax(self._unembed, states)

    def __call__(self, swaps: Sequence[Rows]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns for each swap the runs' KL(source ‖ swapped), and their likeliest tokens' ids.

        Each of `swaps` holds the final states (n, d) after it, in the order of the sources.
        """
        if not swaps:
            return []
        arguments = (
            (self._unembed, self._get_source_tile(tile), _gather_tile(final, tile, self._tile_size))
            for tile in range(self._tile_count)
            for final in swaps
        )
        tiles = _collect_tiles(_write_divergences, arguments, self._tile_size)
        results = np.concatenate(np.split(tiles, self._tile_count), axis=2)
        return [(bits, ids.astype(int)) for bits, ids in results[..., : len(self._sources)]]
