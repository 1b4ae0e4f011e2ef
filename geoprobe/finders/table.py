"""Every method by name, with what it needs."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from geoprobe.core.errors import InputError
from geoprobe.finders.causal import fit_causal
from geoprobe.finders.das import fit_das
from geoprobe.finders.fit import Fit, FitAttempt, orthogonal
from geoprobe.finders.inlp import fit_inlp
from geoprobe.finders.inner_causal import fit_inner_causal
from geoprobe.finders.leace import fit_leace
from geoprobe.finders.linear import compute_weighted_mean, sample_basis
from geoprobe.finders.linear_das import fit_linear_das
from geoprobe.finders.mean_difference import fit_mean_difference
from geoprobe.finders.pattern import fit_own_pattern, fit_pattern_sites
from geoprobe.finders.rlace import fit_rlace
from geoprobe.finders.training import Training
from geoprobe.finders.unembedding import fit_mean_gradient, fit_unembedding

GIVEN = "given"
"""The name under which the user's own subspace is scored."""


class Finder(NamedTuple):
    """One method of finding a subspace, with the inputs that it needs.

    Attributes:
        needs: Besides the states: "labels", "gradients", an affine "head", or the "remainder" of
            the network with pairs. `causal` takes the head where there is one.
        together: Fits several sites of one layer faster than one by one, and orients the fits.
    """

    fit: Callable[[Training], Fit]
    needs: tuple[str, ...]
    together: Callable[[Sequence[Training]], Sequence[FitAttempt]] | None = None


def _causal(training: Training, oblique: bool = False) -> Fit:
    if training.head is None:
        return fit_inner_causal(training)
    return fit_causal(
        training.key,
        training.states,
        training.head,
        rank=training.rank,
        oblique=oblique,
        spillover_weight=training.spillover_weight,
        weights=training.weights,
    )


def _unembedding(training: Training) -> Fit:
    if training.head is None:
        assert training.gradients, "only unpaired contexts ask for this method"
        return fit_mean_gradient(training.states, training.gradients(), training.weights)
    return fit_unembedding(training.states, training.head, weights=training.weights)


def _probe(training: Training) -> Fit:
    """Fits the span of one logistic regression's weight vectors, which is INLP's first round."""
    return fit_inlp(
        training.states,
        training.labels,
        rank=min(training.rank, int(training.labels.max())),
        weights=training.weights,
    )


def _random(training: Training) -> Fit:
    basis = sample_basis(training.key, training.states.shape[1], training.rank)
    return Fit(subspace=orthogonal(basis, compute_weighted_mean(training.states, training.weights)))


FINDERS = {
    "causal": Finder(_causal, ("gradients",)),
    "causal-oblique": Finder(functools.partial(_causal, oblique=True), ("head",)),
    "unembedding": Finder(_unembedding, ("head",)),
    "pattern": Finder(fit_own_pattern, ("gradients",), fit_pattern_sites),
    "linear-das": Finder(fit_linear_das, ("gradients", "remainder")),
    "das": Finder(lambda t: fit_das([t])[0], ("remainder",), fit_das),
    "leace": Finder(lambda t: fit_leace(t.states, t.labels, weights=t.weights), ("labels",)),
    "inlp": Finder(
        lambda t: fit_inlp(t.states, t.labels, rank=t.rank, weights=t.weights), ("labels",)
    ),
    "rlace": Finder(
        lambda t: fit_rlace(t.key, t.states, t.labels, rank=t.rank, weights=t.weights), ("labels",)
    ),
    "mean-difference": Finder(
        lambda t: fit_mean_difference(t.states, t.labels, weights=t.weights), ("labels",)
    ),
    "probe": Finder(_probe, ("labels",)),
    "random": Finder(_random, ()),
}


def without(*lacking: str) -> list[str]:
    """The names of the methods that need none of the inputs `lacking`, such as "labels"."""
    return [name for name, finder in FINDERS.items() if not set(lacking) & set(finder.needs)]


def check_methods(methods: str | Sequence[str], known: Collection[str] = FINDERS) -> list[str]:
    """Checks method names, given as a list or with commas, and returns them without repeats.

    Each must be among `known`, the methods that work at the site.
    """
    names = methods.split(",") if isinstance(methods, str) else methods
    names = list(dict.fromkeys(filter(None, (str(name).strip() for name in names))))
    for name in names:
        if name not in known:
            cause = f"There is no method {name!r}"
            # Another site helps only in a study that offers all site-independent finders.
            if name in FINDERS and set(without("head", "remainder")) <= set(known):
                head = "head" in FINDERS[name].needs
                site = "the final state, with affine logits" if head else "a --layer"
                cause = f"The method {name!r} needs {site}"
            raise InputError(f"{cause}; choose from {', '.join(known)}.")
    return names
