"""R-LACE against its dense form."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import geoprobe as gp
from benchmarks.timing import Time, compare, measure
from benchmarks.workload import Workload
from geoprobe.core.head import narrow
from geoprobe.finders import rlace
from geoprobe.finders.labelled import as_labelled
from geoprobe.scores.affine.observed import predicted_values

_STATES = 3600  # a Linzen training split
_KEY = jax.random.key(0)


def _rlace(states: np.ndarray, labels: np.ndarray) -> Iterator[dict[str, Any]]:
    width, data = states.shape[1], as_labelled(states, labels, None)
    optimum = np.asarray(gp.fit_mean_difference(states, labels).subspace.write)[:, 0]

    def block_time(dense: bool, repeats: int) -> Time:
        start = rlace.init(_KEY, data, 1, dense)
        return measure(lambda: rlace.play(_KEY, data, start, 1, dense, rlace.BLOCK), repeats)

    ours = measure(lambda: gp.fit_rlace(_KEY, states, labels).subspace, 9)
    reached = abs(optimum @ np.asarray(gp.fit_rlace(_KEY, states, labels).subspace.write)[:, 0])
    print(f"R-LACE at d = {width} has cosine {reached:.6f} with the difference of the class means.")

    # The dense form stops, like the thin one, at the end of a block.
    players, blocks = rlace.init(_KEY, data, 1, True), 0
    while abs(optimum @ np.asarray(players.erased.vectors)[:, 0]) < reached - 1e-5 and blocks < 8:
        players = rlace.play(jax.random.fold_in(_KEY, blocks), data, players, 1, True, rlace.BLOCK)
        blocks += 1
    dense = blocks * block_time(True, 1).run
    yield compare(f"an R-LACE fit, d = {width}", ours, "the dense form", dense)

    matrix, eigh = jnp.cov(states.T), jax.jit(jnp.linalg.eigh)
    step = Time(block_time(False, 9).run / rlace.BLOCK)
    yield compare(f"an R-LACE step, d = {width}", step, "eigh", measure(lambda: eigh(matrix)).run)


def run(work: Workload) -> Iterator[dict[str, Any]]:
    """The labels are the model's likelier value. States are cut, or padded with noise, to width."""
    states = work.states(_STATES)
    first = np.asarray(predicted_values(states, narrow(work.head)))[:, 0]
    labels = (first > np.median(first)).astype(int)
    noise = np.random.default_rng(0).normal(0, np.median(states.std(0)), (_STATES, 1280))
    for width in (768, 1280):
        yield from _rlace(np.hstack([states, noise])[:, :width].astype(np.float32, "C"), labels)
