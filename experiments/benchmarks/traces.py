"""A trace's swaps against their matrix products, and its compile time."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import geoprobe as gp
from benchmarks.timing import Time, compare, measure
from geoprobe.core.arrays import matmul
from geoprobe.core.errors import without_notices
from geoprobe.core.patch import Edit, one_token_each
from geoprobe.core.place import Place
from geoprobe.models.readouts.runner import open_network
from geoprobe.studies.common.pairs.contexts import build_paired_contexts
from support.experiment import Experiment

_NODES, _ROWS = 5, (256, 1024)


def swaps(experiment: Experiment) -> Iterator[dict[str, Any]]:
    """At the subject of the bundled task, in the first layer.

    Each token from the site on passes every block above. In the last block, all but the final one
    need only their keys and values. The rate is the best of one product of the MLP's shape.
    """
    model, task = experiment.model, gp.load_task("number", pairs=50)
    shape = open_network(model).shapes[0]
    side = build_paired_contexts(model, task, {}, [Place(0)])
    site = side.site(0, task.regions.index("subject"))
    contexts, positions = site.contexts.repeat(_NODES), site.positions.repeat(_NODES)
    states = 1.1 * site.states.repeat(_NODES, 0)
    patch = one_token_each(site.place, positions, Edit(states))
    ours = measure(lambda: side.remainder.run(contexts, [patch]))

    def rate(rows: int) -> float:
        left, right = jnp.ones((rows, shape.width)), jnp.ones((shape.width, shape.inner))
        return left.size * shape.inner / measure(lambda: jax.jit(matmul)(left, right), 20).run

    tokens = int(np.sum(side.remainder.last[contexts] - positions + 1))
    products = shape.parameters * (tokens * (model.layers - 2) + len(contexts))
    products += (tokens - len(contexts)) * 2 * shape.width * shape.groups * shape.head_size
    floor = products / max(map(rate, _ROWS))
    yield compare(f"{len(contexts)} swaps", ours, "their matrix products", floor)


def compiling(experiment: Experiment) -> Iterator[dict[str, Any]]:
    """The bare trace. A trace of its first and last layer goes before, and compiles for it."""
    model, task = experiment.model, gp.load_task("number")
    jax.clear_caches()
    with without_notices():
        two, every = (
            measure(lambda asked=layers: gp.trace(model, task, layers=asked, cache=False), 1)  # type: ignore[misc]
            for layers in ([0, model.layers - 1], None)
        )
    compiled = two.compile + every.compile
    yield compare("compiling a trace", Time(compiled), "all of it", every.run + compiled)
    yield compare("compiling for all layers", Time(compiled), "for two", two.compile)
