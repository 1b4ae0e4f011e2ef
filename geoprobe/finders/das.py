"""Distributed alignment search (Geiger et al. 2024), on CausalGym's schedule."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from geoprobe.core.arrays import orthonormalise
from geoprobe.core.errors import InputError
from geoprobe.core.progress import progress
from geoprobe.core.site import Outputs, log_total
from geoprobe.core.steps import Step
from geoprobe.core.subspace import Subspace, swap
from geoprobe.finders.fit import Fit, orthogonal
from geoprobe.finders.linear import compute_weighted_mean, sample_basis
from geoprobe.finders.minimise import adam, minimise
from geoprobe.finders.training import Training

STEPS = 100
_BATCH, _RATE, _WARM_UP = 4, 5e-3, 10
_orthonormalise = jax.jit(orthonormalise)


def _rate() -> optax.Schedule:
    rising = optax.linear_schedule(0, _RATE, _WARM_UP)
    falling = optax.linear_schedule(_RATE, 0, STEPS - _WARM_UP)
    return optax.join_schedules([rising, falling], [_WARM_UP])


@Step
def _swapped(fixed: Any, vectors: Float[Array, "sites d rank"]) -> Float[Array, "swaps d"]:
    """The bases' states, each with its component in the span of `vectors` taken from its source.

    `fixed` holds each site's states (n, d), and the indices of the bases and of the sources, each
    (sites, batch). Each site has its own vectors, and the result has the sites' rows in order.
    """
    states, *indices = fixed
    bases, sources = (
        jnp.stack([array[rows] for array, rows in zip(states, each, strict=True)])
        for each in indices
    )
    basis = jax.vmap(orthonormalise)(vectors)
    subspaces = Subspace(basis, basis, jnp.zeros(basis.shape[:2]))
    return jax.vmap(swap)(subspaces, bases, sources).reshape(-1, bases.shape[2])


@jax.jit
def _losses(
    unembed: Callable[[Array], Array], outputs: Outputs, wanted: Bool[Array, "sites batch words"]
) -> tuple[Outputs, Float[Array, " sites"]]:
    """Returns the summed loss's gradient with respect to `outputs`, and then each site's loss.

    The loss is the cross-entropy on the sources' answers.

    Both come from one compiled function, or the output embedding would be copied at every step.
    """

    def total(outputs: Outputs) -> tuple[Array, Array]:
        answers = log_total(outputs.words.reshape(wanted.shape), wanted)
        normalisers = jax.nn.logsumexp(unembed(outputs.final), axis=-1).reshape(answers.shape)
        by_site = (normalisers - answers).mean(1)
        return by_site.sum(), by_site

    return jax.grad(total, has_aux=True)(outputs)


def fit_das(trainings: Sequence[Training]) -> list[Fit]:
    """For each site, the orthogonal subspace whose swap makes the source's answer likeliest.

    The sites must lie in one layer. Their fits are independent, and share each pass through the
    network, since four pairs alone would leave its matrix products mostly idle.
    """
    first, steps = trainings[0], []
    for training in trainings:
        site, pairs = training.interchanges()
        drawn = pairs.take(training.draw_pairs(STEPS, _BATCH))
        steps.append(
            (site.contexts[drawn.bases], site.positions[drawn.bases], *drawn[:2], drawn.odds.wanted)
        )
    contexts, positions, *arrays = (np.stack(column, 1) for column in zip(*steps, strict=True))
    reruns = site.readout.reruns(
        site.place, contexts.reshape(STEPS, -1), positions.reshape(STEPS, -1)
    )

    site_states = jax.device_put([training.states for training in trainings])

    def loss_and_gradient(vectors: Array, batch: Any) -> tuple[Array, Array]:
        rerun, bases, sources, wanted = batch
        states, to_vectors = _swapped.vjp((site_states, bases, sources), vectors)
        outputs, to_states = rerun(states)
        slopes, losses = _losses(site.readout.unembed, outputs, wanted)
        return losses, to_vectors(to_states(slopes))[0]

    start = sample_basis(first.key, first.states.shape[1], first.rank)
    batches = progress(zip(reruns, *arrays, strict=True), "Training DAS", STEPS)
    fitted, history = minimise(
        loss_and_gradient, jnp.stack([start] * len(trainings)), batches, adam(_rate)
    )
    if not np.isfinite(history).all():
        raise InputError(f"Training DAS at {site.place} gave NaN or infinity; check the weights.")
    fits = []
    for training, vectors, site_history in zip(trainings, fitted, history.T, strict=True):
        basis = _orthonormalise(vectors)
        center = compute_weighted_mean(training.states, training.weights)
        fits.append(training.orient(Fit(subspace=orthogonal(basis, center), history=site_history)))
    return fits
