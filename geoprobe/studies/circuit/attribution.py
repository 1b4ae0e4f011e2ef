"""Attributes a subspace at one site to the heads and MLPs that write it, and those that read it.

The residual is a sum, so the change of h∥ from a base to its source is exactly that of the
embedding plus those of the heads and MLPs below. Each *writes* its projection on the whole change.

A swap of h∥ adds δ to the residual, and so to every later component's input. The gradient with
respect to the site's state is the sum of the gradients through those inputs and of the direct path
to the output. Integrated from the base to the swap, gradient · δ is the effect, and each *reads*
its term of that sum.

The integral is a Gauss-Legendre sum. Where a norm follows the attention, the heads share its scale.
Where a block scales the whole residual, as in Gemma 4, each term is scaled too, and that family's
per-layer embeddings count as the embedding.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core import devices
from geoprobe.core.arrays import matmul
from geoprobe.core.errors import InputError, notify
from geoprobe.core.patch import Edit, Patch, one_token_each
from geoprobe.core.place import EMBEDDING, Kind, Place
from geoprobe.core.subspace import Subspace, project
from geoprobe.models.readouts.components import compute_input_deltas, project_head_deltas
from geoprobe.scores.intervals import Estimate
from geoprobe.storage.tensors import digest
from geoprobe.studies.circuit.patching import Patcher
from geoprobe.studies.circuit.result import DIRECT_PATH_ROW, EMBEDDING_ROW

_NODE_COUNTS = (4, 8, 16)  # of the quadrature; the next is tried while the shares do not sum to 1
_SUM_TOLERANCE = 0.03


@jax.jit
def _project_masked(subspace: Subspace, bases: Any, sources: Any, mask: Any, scale: float) -> Any:
    return scale * project(subspace, sources - bases) * mask[:, None]


@jax.jit
def _project_deltas(bases: jax.Array, sources: jax.Array, read: jax.Array) -> jax.Array:
    return matmul(sources - bases, read)[:, None]


@jax.jit
def _stack_writer_terms(delta: jax.Array, write: jax.Array, projections: list[Any]) -> jax.Array:
    """Returns (pairs, 1 + writers): δ · δ, and δ · each writer's `projections` in the residual."""
    terms = (jnp.hstack(projections) * matmul(delta, write)[:, None]).sum(2)
    return jnp.column_stack([(delta**2).sum(1), terms])


@functools.partial(jax.jit, static_argnames="group_count")
def _dot_by_group(gradients: jax.Array, deltas: jax.Array, group_count: int) -> jax.Array:
    """Returns (pairs, group_count): the dot products over equal parts of the width."""
    return (gradients * deltas).reshape(len(deltas), group_count, -1).sum(2)


_concatenate_columns = jax.jit(jnp.hstack)


class SubspaceAttribution:
    """Measures the writers and readers of `subspace` at the last token of `region` in `layer`."""

    def __init__(self, patcher: Patcher, subspace: Subspace, layer: int, region: int) -> None:
        self.patcher, self.subspace, self.layer, self.region = patcher, subspace, layer, region
        self.network, self.forward = patcher.network, patcher.forward
        self.positions = patcher.contexts.positions[:, region]
        self.has_region = patcher.contexts.paired(region)
        self.writers = [EMBEDDING_ROW, *(c.name for c in patcher.components if c.layer <= layer)]
        self.readers = [*(c.name for c in patcher.components if c.layer > layer), DIRECT_PATH_ROW]

    def _gather_states(self, place: Place, rows: np.ndarray) -> list[jax.Array]:
        """Returns the bases' and the sources' activations at `place`, for the pairs `rows`."""
        return [
            self.forward.gather_states(place, contexts[rows], self.positions[contexts[rows]])
            for contexts in (self.patcher.pairs.bases, self.patcher.pairs.sources)
        ]

    def _project_delta(self, place: Place, rows: np.ndarray) -> jax.Array:
        """Returns (pairs, heads or 1, rank): the source's output less the base's, projected."""
        bases, sources = self._gather_states(place, rows)
        if place.kind != Kind.HEAD:
            return _project_deltas(bases, sources, self.subspace.read)
        return project_head_deltas(self.network, place.layer, bases, sources, self.subspace.read)

    def _compute_swap_delta(self, rows: np.ndarray, scale: float = 1.0) -> jax.Array:
        """Returns (pairs, width): `scale` times δ, which is 0 for a pair that lacks the region."""
        bases, sources = self._gather_states(Place(self.layer), rows)
        return _project_masked(self.subspace, bases, sources, self.has_region[rows], float(scale))

    def _compute_scale(self, first: int, last: int) -> float:
        """Returns the factor by which the blocks from `first` to `last` multiply the residual."""
        return math.prod(map(self.network.output_scale, range(first, last + 1)))

    def _compute_writer_terms(self, rows: np.ndarray) -> np.ndarray:
        """Returns (pairs, 1 + writers): δ · δ, and then δ · each writer's change of h∥."""
        places = [place for place in (EMBEDDING, *self.patcher.places) if place.layer <= self.layer]
        projections = [self._project_delta(place, rows) for place in places]
        delta = self._compute_swap_delta(rows)
        table = np.array(
            devices.fetch(_stack_writer_terms(delta, self.subspace.write, projections))
        )
        scales = [self._compute_scale(max(place.layer, 0), self.layer) for place in places]
        table[:, 1:] *= np.repeat(scales, [each.shape[1] for each in projections])
        if self.network.shapes[0].layer_input:
            table[:, 1] = table[:, 0] - table[:, 2:].sum(1)
        return table

    def _build_shift(self, rows: np.ndarray, place: Place, shift: Any) -> Patch:
        bases = self.patcher.pairs.bases[rows]
        return one_token_each(place, self.positions[bases], Edit(shift=shift))

    def _compute_dot_products(self, rows: np.ndarray, fraction: float) -> dict[Place, np.ndarray]:
        """Returns gradient · change at each later residual and head input, (pairs, its groups)."""
        network, pairs = self.network, self.patcher.pairs.take(rows)
        layers = range(self.layer + 1, network.layers)
        widths = {Place(layer): network.width for layer in (self.layer, *layers)}
        for layer in layers:
            inputs = network.shapes[layer].head_inputs.items()
            widths |= {Place(layer, kind): groups.number * groups.size for kind, groups in inputs}
        shift = self._build_shift(rows, Place(self.layer), self._compute_swap_delta(rows, fraction))
        zeros = [self._build_shift(rows, place, np.zeros((1, n))) for place, n in widths.items()]
        edits = self.forward.gradients(pairs.bases, [shift, *zeros], pairs.odds)[1:]
        gradients = {place: edit.shift for place, edit in zip(widths, edits, strict=True)}
        block_inputs = [Place(layer - 1) for layer in layers]
        residuals = self.forward.capture_states(pairs.bases, shift, block_inputs) if layers else {}
        products = {}
        for layer in (self.layer, *layers):
            place = Place(layer)
            delta = self._compute_swap_delta(rows, self._compute_scale(layers.start, layer))
            products[place] = _dot_by_group(gradients[place], delta, 1)
            if layer + 1 in layers:
                # `residuals` is empty if no pair has the site.
                residual = residuals[place].gather() if residuals else delta
                for kind, deltas in compute_input_deltas(
                    network, layer + 1, residual, delta
                ).items():
                    place = Place(layer + 1, kind)
                    group_count = network.shapes[layer + 1].head_inputs[kind].number
                    products[place] = _dot_by_group(gradients[place], deltas, group_count)
        table = devices.fetch(_concatenate_columns(list(products.values())))
        ends = np.cumsum([each.shape[1] for each in products.values()])
        return dict(zip(products, np.split(table, ends[:-1], axis=1), strict=True))

    def _compute_reader_terms(self, rows: np.ndarray, fraction: float) -> np.ndarray:
        """Returns (pairs, readers): each one's gradient · δ, at the state plus `fraction` of δ."""
        products, columns = self._compute_dot_products(rows, fraction), []
        for layer in range(self.layer + 1, self.network.layers):
            shape = self.network.shapes[layer]
            head_terms = np.zeros((len(rows), shape.heads))
            for kind, groups in shape.head_inputs.items():
                if Place(layer, kind) in products:
                    group_size = shape.heads // groups.number  # heads with one key split its term
                    head_terms += products[Place(layer, kind)].repeat(group_size, 1) / group_size
            # All else that this block adds to the gradient comes through its MLP's input.
            block_term = products[Place(layer - 1)] - products[Place(layer)]
            columns += [head_terms, block_term - head_terms.sum(1, keepdims=True)]
        return np.hstack([*columns, products[Place(self.network.layers - 1)]])

    def _map_batches(self, cache_key: list[Any], compute: Callable[..., np.ndarray]) -> np.ndarray:
        return self.patcher.stage(
            [*cache_key, self.layer, self.region],
            lambda: {"": np.concatenate([compute(rows) for rows in self.patcher.split_batches()])},
            self.subspace.arrays(),
        )[""]

    def _integrate_reader_terms(self, node_count: int) -> np.ndarray:
        nodes, weights = np.polynomial.legendre.leggauss(node_count)
        tables = []
        for fraction in ((nodes + 1) / 2).tolist():
            compute = functools.partial(self._compute_reader_terms, fraction=fraction)
            tables.append(self._map_batches(["readers", fraction], compute))
        return np.average(tables, 0, weights)

    def _average(self, values: np.ndarray) -> Estimate:
        return self.patcher.average(values, mask=self.has_region)

    def measure_swap(self) -> Estimate:
        """Returns the mean change in log odds when the base gets the source's h∥."""

        def build_patches(rows: np.ndarray) -> list[Patch]:
            patch = self._build_shift(rows, Place(self.layer), self._compute_swap_delta(rows))
            return [patch._replace(positions=np.where(self.has_region[rows], patch.positions, -1))]

        cache_key = ["swap", self.layer, self.region, digest(self.subspace.arrays())]
        return self._average(self.patcher.compute_effects(cache_key, [build_patches])[0])

    def measure_writers(self) -> dict[str, Estimate]:
        """Returns each writer's share of the subspace's change from base to source, by name."""
        table = self._map_batches(["writers"], self._compute_writer_terms)
        if not table[:, 0].any():
            raise InputError(
                "At that site each base has its source's coordinates; choose a later site."
            )
        total, *terms = map(self._average, table.T / table[:, 0].mean())
        return {name: term.share_of(total) for name, term in zip(self.writers, terms, strict=True)}

    def measure_readers(self, effect: Estimate) -> dict[str, Estimate]:
        """Returns each reader's share of `effect`, the result of `measure_swap`, by name."""
        sign = np.sign(effect.value)
        for node_count in _NODE_COUNTS:
            table = sign * self._integrate_reader_terms(node_count)
            shares = [self._average(terms).share_of(effect.times(sign)) for terms in table.T]
            total = sum(share.value for share in shares)
            if abs(total - 1) < _SUM_TOLERANCE:
                break
        else:
            notify(f"Warning: the readers' shares add up to {total:.0%}, with {node_count} points.")
        return dict(zip(self.readers, shares, strict=True))

    def rank_writers(self) -> list[str]:
        """Returns `writers`, from the largest absolute share down."""
        sums = self._map_batches(["writers"], self._compute_writer_terms)[:, 1:].sum(0)
        return [self.writers[index] for index in np.argsort(-abs(sums), kind="stable")]

    def rank_readers(self) -> list[str]:
        """Returns `readers`, from the largest absolute share down."""
        sums = self._integrate_reader_terms(_NODE_COUNTS[0]).sum(0)
        return [self.readers[index] for index in np.argsort(-abs(sums), kind="stable")]
