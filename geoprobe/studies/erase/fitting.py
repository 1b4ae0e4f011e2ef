"""The subspaces that each closed-form method takes out of the matrices."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core.arrays import matmul
from geoprobe.core.errors import InputError
from geoprobe.core.place import Place
from geoprobe.core.subspace import Subspace
from geoprobe.core.weight_edit import WeightEdit
from geoprobe.data.tasks.task import Task
from geoprobe.finders.balanced import choose_rank, compute_balanced_factors
from geoprobe.finders.linear import compute_singular_basis
from geoprobe.finders.whitened import SecondMoment, build_dual_subspace, factor_second_moment
from geoprobe.models.model import Model
from geoprobe.models.readouts.runner import open_network
from geoprobe.studies.erase.reference_text import ReferenceText
from geoprobe.studies.erase.result import WHITENED
from geoprobe.studies.erase.sites import PairSites

_RIDGE = 0.1  # for `whitened`, relative to the second moment's median diagonal entry
_FOLD_COUNT = 5
_MAX_VALUES_WITH_FIXED_RANK = 6

type _RankedSubspace = tuple[Subspace, jax.Array]
"""A subspace whose columns are 0 from the given rank on."""


@jax.jit
def _compute_whole_effect(gradients: jax.Array, deltas: jax.Array) -> jax.Array:
    return (gradients * deltas).sum()


@functools.partial(jax.jit, static_argnames="rank")
def _fit_read_directions(
    gradients: jax.Array, deltas: jax.Array, rank: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the balanced read directions, their rank, and their effect summed over the rows."""
    read, write, fitted_rank = compute_balanced_factors(gradients, deltas, rank)
    return read, fitted_rank, (matmul(gradients, write) * matmul(deltas, read)).sum()


@jax.jit
def _factor_text_moment(outputs: jax.Array) -> SecondMoment:
    return factor_second_moment(outputs, _RIDGE * jnp.median((outputs**2).sum(0)))


@jax.jit
def _fit_subspace(
    outputs: jax.Array, read: jax.Array, moment: SecondMoment | None
) -> _RankedSubspace:
    """Fits a subspace that writes where the pairs' deltas covary with their coordinates on `read`.

    Args:
        outputs: A matrix's output in each base and then its source, and any rows of zeros.
        moment: If given, the subspace reads least under it, and not in the span of `read`.
    """
    deltas = outputs[1::2] - outputs[::2]
    write, rank = compute_singular_basis(matmul(deltas.T, matmul(deltas, read)), read.shape[1])
    return build_dual_subspace(read if moment is None else moment.solve(write), write), rank


@functools.partial(jax.jit, static_argnames="rank")
def _fit_mean_difference(states: jax.Array, contrasts: jax.Array, rank: int) -> _RankedSubspace:
    """Fits the span of the values' centred means, `contrasts` (values, rows) @ `states`."""
    basis, fitted_rank = compute_singular_basis(matmul(states.T, contrasts.T), rank)
    return build_dual_subspace(basis, basis), fitted_rank


@jax.jit
def _build_orthogonal_subspace(vectors: jax.Array) -> Subspace:
    basis = jnp.linalg.qr(vectors)[0]
    return Subspace(basis, basis, jnp.zeros(len(basis)))


def _fetch_edit(subspaces: Mapping[Place, _RankedSubspace], strength: float) -> WeightEdit:
    """Copies `subspaces` to the host in one transfer, without their zero columns."""
    trimmed = {
        place: Subspace(subspace.read[:, :rank], subspace.write[:, :rank], subspace.center)
        for place, (subspace, rank) in zip(
            subspaces, jax.device_get(list(subspaces.values())), strict=True
        )
        if rank
    }
    return WeightEdit(trimmed, strength)


class EditFitter:
    """Fits edits of a model's weight matrices on the training pairs.

    Attributes:
        rank: The largest rank of any matrix's subspace.
        effects: For each matrix, the predicted logit difference of its subspace, in nats.
        ranking: The matrices that have a subspace, the largest effect first.
    """

    def __init__(self, model: Model, task: Task, text: ReferenceText, rank: int | None) -> None:
        self._network = open_network(model)
        writers = self._network.writers
        self._sites = sites = PairSites(model, task, [*writers, Place(model.layers - 1)])
        gradients = sites.compute_gradients(writers)
        self.rank = rank or self._choose_rank(task, gradients)
        fits = [
            _fit_read_directions(gradients[place], sites.compute_deltas(place), self.rank)
            for place in writers
        ]
        self._read_directions = {place: fit[0] for place, fit in zip(writers, fits, strict=True)}
        summaries = jax.device_get([fit[1:] for fit in fits])
        self.effects = {
            place: float(effect) / (sites.pair_indices.max() + 1)
            for place, (fitted_rank, effect) in zip(writers, summaries, strict=True)
            if fitted_rank
        }
        if not self.effects:
            raise InputError("The log odds of the answers do not depend on the pairs' sentences.")
        self.ranking = sorted(self.effects, key=lambda place: -self.effects[place])
        self._get_moment = functools.cache(
            lambda place: _factor_text_moment(text.compute_matrix_outputs(place))
        )

    def _choose_rank(self, task: Task, gradients: dict[Place, jax.Array]) -> int:
        """Returns the number of values less one, if the task has few values.

        With many or none, it is chosen by cross-validation in the matrix with the largest effect.
        """
        if 0 < len(task.values) <= _MAX_VALUES_WITH_FIXED_RANK:
            return len(task.values) - 1
        sites = self._sites
        effects = [_compute_whole_effect(gradients[p], sites.compute_deltas(p)) for p in gradients]
        place = list(gradients)[np.argmax(jax.device_get(effects))]
        # A pair's sites are summed, as its effect is.
        scale = len(sites.pair_indices) / float(sites.pair_indices.max() + 1)
        folds = sites.paired.groups[sites.contexts] % _FOLD_COUNT
        return choose_rank(scale * gradients[place], sites.compute_deltas(place), folds).rank

    def fit_sequentially(self, method: str, places: Sequence[Place], strength: float) -> WeightEdit:
        """Fits `pattern` or `whitened` in the matrices at `places`, each after those below it.

        Fitted independently, an upper matrix would remove again what a lower one has removed, and
        so reverse the concept in the training words.
        """
        network = self._network
        forward_pass = self._sites.create_layerwise_pass()
        subspaces = {}
        for place in sorted(places):
            subspaces[place] = _fit_subspace(
                forward_pass.read(network, place),
                self._read_directions[place],
                self._get_moment(place) if method == WHITENED else None,
            )
            network = network.erased(WeightEdit({place: subspaces[place][0]}, strength))
        return _fetch_edit(subspaces, strength)

    def fit_mean_difference(self, layer: int, at_cue: bool, strength: float) -> WeightEdit:
        """Returns an edit that removes the values' mean difference at `layer` from every matrix.

        The means are of the residual at the cue word if `at_cue`, or else at the last token.
        """
        sites = self._sites
        values = sites.paired.values[sites.contexts[:, 0]]
        members = (np.unique(values)[:, None] == values) & (
            sites.is_cue if at_cue else sites.is_last
        )
        weights = members / members.sum(1, keepdims=True)
        contrasts = (weights - weights.mean(0)).astype(np.float32)
        subspace = _fit_mean_difference(
            sites.gather_activations(Place(layer)), contrasts, self.rank
        )
        return _fetch_edit(dict.fromkeys(self._network.writers, subspace), strength)

    def sample_edit(
        self, places: Sequence[Place], seed: int, rank: int, strength: float
    ) -> WeightEdit:
        """Returns a control edit, which removes a random subspace from each matrix at `places`."""
        noise = np.random.default_rng(seed).normal(size=(len(places), self._network.width, rank))
        subspaces = jax.device_get(list(map(_build_orthogonal_subspace, noise.astype(np.float32))))
        return WeightEdit(dict(zip(places, subspaces, strict=True)), strength)
