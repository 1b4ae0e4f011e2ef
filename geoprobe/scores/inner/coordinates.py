"""Runs contexts with new coordinates in a subspace. Only the coordinates reach the host."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from geoprobe.core.arrays import matmul
from geoprobe.core.checks import ArrayLike
from geoprobe.core.patch import Edit, one_token_each
from geoprobe.core.rows import Rows
from geoprobe.core.site import Site
from geoprobe.core.subspace import Subspace, coordinates_from


def _pad_rank(subspace: Subspace) -> Subspace:
    """Gives a subspace of rank 0 one column of zeros, so that it shares the shapes of rank 1."""
    if subspace.rank:
        return subspace
    zeros = np.zeros((len(subspace.read), 1), np.float32)
    return Subspace(*jax.device_put((zeros, zeros, subspace.center)))


@jax.jit
def _project_states(subspace: Subspace, states: Array) -> Float[Array, "n rank"]:
    return coordinates_from(subspace, states, subspace.center[None])


def compute_coordinates(subspace: Subspace, states: ArrayLike) -> np.ndarray:
    """Returns the coordinates (n, rank) of `states` in float64; one column of zeros at rank 0."""
    return np.asarray(_project_states(_pad_rank(subspace), states), float)


class _SiteSummary(NamedTuple):
    """What the host needs of a site.

    Attributes:
        coordinates: (n, rank).
        tolerances: (n,): a smaller change of a context's coordinates is lost in rounding.
    """

    coordinates: Any
    tolerances: Any


@jax.jit
def _summarize_sites(
    subspaces: list[Subspace], states: list[Array]
) -> tuple[Float[Array, "d columns"], list[_SiteSummary]]:
    """Returns all sites' `write` side by side, and each site's summary."""
    summaries = [
        _SiteSummary(
            _project_states(subspace, rows),
            1e-6 * jnp.abs(rows).max(1) / jnp.maximum(jnp.abs(subspace.write).sum(1).max(), 1e-30),
        )
        for subspace, rows in zip(subspaces, states, strict=True)
    ]
    return jnp.hstack([subspace.write for subspace in subspaces]), summaries


@jax.jit
def _expand_offsets(offsets: Array, writes: Array) -> Float[Array, "rows d"]:
    return matmul(offsets, writes.T)


@dataclasses.dataclass(frozen=True, eq=False)
class _ShiftTable:
    """The table `offsets @ writes.T` for `Rows`, whose rows are computed as a batch takes them.

    So the number of rows is no compiled shape.
    """

    offsets: np.ndarray
    writes: Array

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.offsets), len(self.writes)

    def take(self, indices: np.ndarray) -> Array:
        return _expand_offsets(self.offsets[indices] * (indices[:, None] >= 0), self.writes)


class CoordinateSwapper:
    """Sets the coordinates of some sites' contexts. The sites share a readout and a place.

    Attributes:
        coordinates: For each site, the result of `compute_coordinates` on its own states.
    """

    def __init__(self, targets: Sequence[tuple[Site, Subspace]]) -> None:
        self._sites = [site for site, _ in targets]
        self._writes, summaries = _summarize_sites(
            [_pad_rank(subspace) for _, subspace in targets],
            [site.device_states for site in self._sites],
        )
        self._summaries = jax.device_get(summaries)
        self._ranks = [subspace.rank for _, subspace in targets]
        self.coordinates = [summary.coordinates.astype(float) for summary in self._summaries]

    def run(self, points: Mapping[int, np.ndarray]) -> dict[int, tuple[np.ndarray, list[Rows]]]:
        """Runs all n contexts of site i with each of the coordinates `points[i]` (k, rank).

        Returns for each i the words' logits (n, k, words), and the n final states at each point.
        """
        starts = np.cumsum([0, *(array.shape[1] for array in self.coordinates)])
        contexts, positions, offsets = [], [], []
        for index, targets in points.items():
            site, tolerances = self._sites[index], self._summaries[index].tolerances
            differences = targets[None] - self.coordinates[index][:, None]
            is_changed = (np.abs(differences).max(2) > tolerances[:, None]) & (
                self._ranks[index] > 0
            )
            contexts.append(site.contexts.repeat(len(targets)))
            positions.append(np.where(is_changed, site.positions[:, None], -1).ravel())
            padding = (0, 0), (starts[index], starts[-1] - starts[index + 1])
            offsets.append(np.pad(differences.reshape(-1, targets.shape[1]), padding))
        runs = np.arange(sum(map(len, contexts)))
        shifts = Rows(_ShiftTable(np.vstack(offsets, dtype=np.float32), self._writes), runs)
        patch = one_token_each(site.place, np.concatenate(positions), Edit(shift=shifts))
        outputs = site.readout.run_on_device(np.concatenate(contexts), [patch])
        results = {}
        site_runs = np.split(runs, np.cumsum(list(map(len, contexts)))[:-1])
        for (index, targets), indices in zip(points.items(), site_runs, strict=True):
            grid = indices.reshape(-1, len(targets))
            results[index] = outputs.words[grid], [outputs.final[column] for column in grid.T]
        return results
