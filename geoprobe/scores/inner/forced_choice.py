"""The probability of whole words when h∥ at an inner site is drawn from a pool (section 6.2)."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core.arrays import MASKED, log_matmul, matmul
from geoprobe.core.site import Outputs, Site, by_group, run_swaps
from geoprobe.core.subspace import Subspace
from geoprobe.scores.affine.forced_choice import Choices
from geoprobe.scores.inner.coordinates import compute_coordinates
from geoprobe.scores.inner.nodes import interpolation
from geoprobe.scores.inner.sweeps import DRAWS, Request, swapped, sweep_all
from geoprobe.scores.interchange import log_normalisers


def _log_probabilities(site: Site, outputs: Outputs) -> np.ndarray:
    flat = outputs.final.reshape(-1, outputs.final.shape[2])
    normalisers = log_normalisers(site.readout.unembed, flat)
    return outputs.words - normalisers.reshape(*outputs.words.shape[:2], 1)


@jax.jit
def _mixed(table: Any, to_pool: Any, mixtures: Any) -> Any:
    """(n, mixtures, words): the log of each word's mean probability under each mixture.

    `table` (n, nodes, words) has the log probabilities at the states that were run, and `to_pool`
    (pool, nodes) interpolates them to the pool's states. Each row of `mixtures` weights the pool.
    """
    log_mixtures = jnp.where(mixtures > 0, jnp.log(mixtures), MASKED)
    return jax.lax.map(
        lambda at_nodes: log_matmul(log_mixtures, matmul(to_pool, at_nodes).T), table
    )


def choose(
    subspace: Subspace, site: Site, tokens: np.ndarray, pool: np.ndarray, mixtures: np.ndarray
) -> Choices:
    """The words' log probabilities when h∥ at an inner site is drawn from `pool` (Eq. 23).

    Each row of `mixtures` is a distribution over the pool's states, and gets its own result.

    The site's words are one for each value, and then the concept's `tokens`. A word's later tokens
    attend to the swapped state, and are not swapped themselves.
    """
    # A state that is a whole mixture, such as the origin, may lie far outside the pool's range.
    direct = (mixtures == 1).any(0) | (subspace.rank != 1) | (len(pool) <= DRAWS)
    (outputs,) = run_swaps([(site, swapped(site, subspace, pool[direct]))])
    table = _log_probabilities(site, outputs)
    to_pool = np.eye(len(pool), dtype="f4")[:, direct]
    if not direct.all():
        uniform = np.ones(len(site.contexts))
        (sweep,) = sweep_all([Request(site, subspace, uniform, uniform, pool[~direct])])
        table = np.hstack([table, _log_probabilities(site, sweep.fetch_outputs())])
        points = sweep.rescale(compute_coordinates(subspace, pool))
        to_pool = np.hstack([to_pool, interpolation(points, sweep.count) * ~direct[:, None]])
    mixed = np.asarray(_mixed(table, to_pool, mixtures)).swapaxes(0, 1)
    values = len(site.concept)
    totals = np.stack([by_group(words, site.concept) for words in mixed])
    return Choices(mixed[..., :values], totals, tokens[mixed[..., values:].argmax(-1)])
