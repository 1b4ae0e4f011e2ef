"""Fits the methods on the training split, and prepares the inputs that each one needs."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from geoprobe.core.errors import InputError
from geoprobe.core.head import Head, narrow
from geoprobe.core.site import Odds, Site
from geoprobe.finders.causal import SPILLOVER_WEIGHT
from geoprobe.finders.fit import Fit
from geoprobe.finders.pattern import head_gradients
from geoprobe.finders.table import FINDERS
from geoprobe.finders.training import Training
from geoprobe.scores.interchange import Pairs
from geoprobe.studies.common.fitting import FitCacheKey, fit_sites
from geoprobe.studies.common.text.weighted_contexts import WeightedContexts
from geoprobe.studies.probe.contexts.inner_site import get_site


@jax.jit
def _select_pair_gradients(gradients: Any, values: Any, bases: Any, sources: Any) -> jax.Array:
    """Returns (pairs, d): the gradient of the source's value against the base's, at the base."""
    by_value = jnp.pad(gradients, ((0, 0), (1, 0), (0, 0)))
    return by_value[bases, values[sources]] - by_value[bases, values[bases]]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Trainer:
    """Fits any method on the training contexts. Its fields are all that a fit depends on."""

    train: WeightedContexts
    head: Head
    model_fingerprint: str  # in the cache's key, stands for the head's rows of other words
    rank: int
    seed: int = 0
    spillover_weight: float = SPILLOVER_WEIGHT
    cache: bool = True
    uses_long_words: bool = False  # whether methods that need logits fit on multi-token words

    @functools.cached_property
    def _logit_contexts(self) -> WeightedContexts:
        """The training contexts of the methods that need logits: see `uses_long_words`."""
        return self.train.take(self.train.is_long == self.uses_long_words)

    @functools.cached_property
    def _site(self) -> Site | None:
        return get_site(self._logit_contexts, self.head)

    @functools.cached_property
    def _gradients(self) -> jax.Array | np.ndarray:
        site = self._site
        if not site:
            return head_gradients(self._logit_contexts.states, self.head)
        shape = len(site.concept), len(site.contexts), site.concept.shape[1]
        first, *others = np.broadcast_to(site.concept[:, None], shape)
        return np.stack([site.gradients(Odds(mask, first)) for mask in others], axis=1)

    def _sample_pairs(self, site: Site) -> Pairs:
        """Pairs each context of nonzero weight with a source of another value, drawn by weight."""
        values = self._logit_contexts.values
        weights = self._logit_contexts.weights.astype(float)
        rng = np.random.default_rng(self.seed)
        bases = np.flatnonzero(weights)
        sources = np.empty_like(bases)
        for value in np.unique(values[bases]):
            has_value = values[bases] == value
            mass = weights * (values != value)
            if not mass.any():
                kind = "long" if self.uses_long_words else "single-token"
                raise InputError(
                    f"The training contexts of {kind} words have one value only; give examples of "
                    "both forms of each word."
                )
            sources[has_value] = rng.choice(len(values), has_value.sum(), p=mass / mass.sum())
        odds = Odds(site.concept[values[sources]], site.concept[values[bases]])
        return Pairs(bases, sources, odds)

    def _compute_pair_gradients(self, pairs: Pairs) -> jax.Array:
        values = self._logit_contexts.values
        return _select_pair_gradients(self._gradients, values, pairs.bases, pairs.sources)

    def _build_training(self, method: str) -> Training:
        needs_logits = bool(set(FINDERS[method].needs) - {"labels"})
        train = self._logit_contexts if needs_logits else self.train
        site = self._site if needs_logits else None
        pairs = self._sample_pairs(site) if site else None
        return Training(
            seed=self.seed,
            states=train.states,
            labels=train.values,
            weights=train.weights,
            rank=self.rank,
            gradients=lambda: self._gradients,
            pair_gradients=functools.partial(self._compute_pair_gradients, pairs)
            if pairs
            else None,
            head=None if site else self.head,
            site=site,
            pairs=pairs,
            spillover_weight=self.spillover_weight,
        )

    def fit(self, method: str) -> Fit:
        """Fits `method`, or loads its fit from the cache."""
        inputs: dict[str, Any] = {"states": self.train.states, "labels": self.train.values}
        inputs |= {"weights": self.train.weights, "values": self.head.values}
        inputs |= {"bias": self.head.bias, "lexemes": narrow(self.head).lexemes}
        settings = [self.model_fingerprint, self.rank, self.seed, self.spillover_weight]
        if self.train.site:
            settings += [self.train.site.place, self.train.tokens]
        inputs["long"] = self.train.is_long == self.uses_long_words
        if self.uses_long_words and self._site:
            inputs["words"] = self._site.unchanged.words
        training = functools.partial(self._build_training, method)
        (fit,) = fit_sites(method, [training], FitCacheKey(settings, inputs), self.cache)
        if isinstance(fit, str):
            raise InputError(fit)
        return fit
