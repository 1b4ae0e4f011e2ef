"""Fits a method at some sites, or takes its fits from the cache."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from geoprobe.core.errors import InputError
from geoprobe.core.subspace import ARRAYS, Subspace
from geoprobe.finders.fit import Fit, FitAttempt
from geoprobe.finders.table import FINDERS
from geoprobe.finders.training import Training
from geoprobe.storage.cache import Arrays, cached, from_json, to_json


class FitCacheKey(NamedTuple):
    """The cache key of some fits: all that they depend on besides the method.

    `settings` must be JSON, so any arrays go in `arrays`.
    """

    settings: Any
    arrays: Mapping[str, Any] | None = None


def _fit_all(method: str, sites: Sequence[Callable[[], Training]]) -> list[FitAttempt]:
    finder = FINDERS[method]
    attempts: dict[int, FitAttempt] = {}
    batched: dict[int, Training] = {}
    for index, make_training in enumerate(sites):
        try:
            training = make_training()
            if "remainder" in finder.needs:
                training.interchanges()
            if finder.together:
                batched[index] = training
            else:
                attempts[index] = training.orient(finder.fit(training))
        except InputError as error:
            attempts[index] = str(error)
    if batched and finder.together:
        attempts.update(zip(batched, finder.together(list(batched.values())), strict=True))
    return [attempts[index] for index in range(len(sites))]


def fit_sites(
    method: str, sites: Sequence[Callable[[], Training]], key: FitCacheKey, cache: bool
) -> list[FitAttempt]:
    """Fits `method` at several sites of one layer. Each gives a fit, or the reason for none.

    Each of `sites` builds that site's training data, and is called only if the cache lacks the
    fits.
    """

    if not cache:
        return _fit_all(method, sites)

    def compute() -> Arrays:
        arrays: dict[str, Any] = {}
        outcomes = list[bool | str]()
        for index, fit in enumerate(_fit_all(method, sites)):
            outcomes.append(fit if isinstance(fit, str) else bool(fit.converged))
            if isinstance(fit, Fit):
                fit_arrays = fit.subspace.arrays() | {"history": fit.history}
                arrays |= {f"{index}/{name}": array for name, array in fit_arrays.items()}
        return jax.device_get(arrays) | {"outcomes": to_json(outcomes)}

    arrays = cached("fits", [method, key.settings], compute, inputs=key.arrays)
    return [
        outcome
        if isinstance(outcome, str)
        else Fit(
            subspace=Subspace(*jax.device_put([arrays[f"{index}/{name}"] for name in ARRAYS])),
            converged=outcome,
            history=arrays[f"{index}/history"],
        )
        for index, outcome in enumerate(from_json(arrays["outcomes"]))
    ]
