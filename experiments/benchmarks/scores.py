"""The double sum against one softmax pass, against a loop over pairs, and in memory."""

import concurrent.futures
import functools
import multiprocessing
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

import geoprobe as gp
from benchmarks.timing import Time, compare, measure
from benchmarks.workload import Workload
from geoprobe.core.head import logits


@functools.partial(jax.jit, static_argnames="rows")
def _softmax_pass(states: jax.Array, head: gp.Head, rows: int) -> jax.Array:
    tiles = jax.numpy.resize(states, (-(-len(states) // rows), rows, states.shape[1]))
    return jax.lax.map(lambda tile: jax.nn.softmax(logits(head, tile)).sum(0), tiles)


def _floor(states: np.ndarray, head: gp.Head) -> float:
    """One softmax pass, at the tile size that suits it best."""

    def seconds(rows: int, count: int = 1024) -> float:
        return measure(lambda: _softmax_pass(states[:count], head, rows), 2).run

    return seconds(min((64, 128, 1024), key=seconds), len(states))


def run(work: Workload) -> Iterator[dict[str, Any]]:
    """`evaluate(na="value")`, on the closed form's direction and on that plus seven random ones."""
    head, few = work.head, work.states(1024)
    line = gp.fit_unembedding(few, head).subspace
    padding = np.random.default_rng(0).normal(size=(few.shape[1], 7))
    eight = gp.Subspace.from_basis(np.hstack([line.write, padding]))

    def evaluate(subspace: gp.Subspace, count: int, repeats: int) -> Time:
        states = work.states(count)
        return measure(lambda: gp.evaluate(subspace, states, head, na="value"), repeats)

    rest, part = np.asarray(line.erase(few)), np.asarray(line.concept_part(few))
    pair = jax.jit(lambda state, head: jax.nn.softmax(logits(head, state[None])))
    loop = measure(lambda: [pair(rest[i] + part[-i], head) for i in range(32)]).run / 32 * 1024**2
    yield compare("rank 1, 1,024 states", evaluate(line, 1024, 3), "a softmax a pair", loop)
    yield compare("rank 8, 1,024 states", evaluate(eight, 1024, 3), "the floor", _floor(few, head))
    ours = evaluate(line, 7000, 2)
    yield compare("rank 1, 7,000 states", ours, "the floor", _floor(work.states(7000), head))
    yield compare("rank 1, 70,000 states", evaluate(line, 70_000, 1), "7,000", ours.run)


def _peak_gibibytes(path: str) -> float:
    arrays = np.load(path)
    head, states = gp.Head.from_arrays(arrays["embeddings"], arrays["values"]), arrays["states"]
    subspace = gp.fit_unembedding(states, head).subspace
    jax.block_until_ready(gp.evaluate(subspace, states, head, na="value"))
    # getrusage would report the parent's peak, which a new process inherits.
    (peak,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(peak) / 2**20


def memory(work: Workload) -> Iterator[dict[str, Any]]:
    """The peak of a new process that loads a head and 20,000 states and scores them."""
    if jax.default_backend() != "cpu" or not Path("/proc/self/status").exists():
        print("Memory is measured on Linux CPUs only.")
        return
    context, head = multiprocessing.get_context("spawn"), work.head
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/arrays.npz"
        np.savez(path, embeddings=head.embeddings, values=head.values, states=work.states(20_000))
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            peak = pool.submit(_peak_gibibytes, path).result()
    yield compare("peak memory, rank 1, 20,000 states", Time(peak), "one GiB", 1.0)
