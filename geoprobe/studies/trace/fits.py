"""Fits a method at a trace's sites, and chooses their ranks."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from geoprobe.core.checks import ArrayLike
from geoprobe.core.errors import InputError
from geoprobe.core.patch import Edit, Patch
from geoprobe.core.place import Place
from geoprobe.core.progress import progress
from geoprobe.core.subspace import Subspace, no_subspace
from geoprobe.finders.balanced import ChosenRank, choose_rank
from geoprobe.finders.fit import FitAttempt
from geoprobe.finders.table import FINDERS, GIVEN
from geoprobe.finders.training import Training, adopt
from geoprobe.storage.cache import cached, from_json, to_json
from geoprobe.storage.scratch import Room, Store
from geoprobe.storage.tensors import digest
from geoprobe.studies.common.fitting import FitCacheKey, fit_sites
from geoprobe.studies.common.pairs.alignment import create_source_patch, find_differing_tokens
from geoprobe.studies.common.pairs.contexts import PairedContexts
from geoprobe.studies.trace.options import TraceOptions
from geoprobe.studies.trace.sites import SiteIndex
from geoprobe.studies.trace.swaps import PairMask, SubspaceLookup

INTERPOLATION_PLACE = Place(0)
"""Where a base is interpolated towards its source, for the gradients."""
_GRADIENT_BATCH_SIZE = 256  # pairs whose gradients at all sites are in memory together
_MAX_VALIDATION_PAIRS = 512


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class SiteFitter:
    """Fits subspaces at the sites of a trace, on a task's training pairs.

    Attributes:
        layers, regions: The sites that will be fitted. One backward pass serves them all.
        rank: None chooses one at each site.
        folds: (pairs, 2): each sentence's fold, for the cross-validation in `choose_rank`.
        interpolate: Whether gradients are taken between base and source. If the two are unrelated
            sentences, they are taken at the base.
        model_identity: The model's fingerprint and dtype, for the cache.
    """

    train: PairedContexts
    layers: Sequence[int]
    regions: Sequence[int]
    rank: int | None
    folds: np.ndarray
    interpolate: bool
    options: TraceOptions
    model_identity: list[str]
    given: Subspace | None
    _ranks: dict[SiteIndex, ChosenRank] = dataclasses.field(default_factory=dict, init=False)
    _fits: dict[tuple[int, int, str], FitAttempt] = dataclasses.field(
        default_factory=dict, init=False
    )

    @functools.cached_property
    def identity(self) -> list[Any]:
        """All that a fit depends on besides its method and its site."""
        data = digest({"pairs": to_json(self.train.identity), "folds": self.folds})
        return [self.model_identity, data, self.rank, self.interpolate, self.options.seed]

    @functools.cached_property
    def _varying_regions(self) -> list[int]:
        return [region for region in self.regions if self.train.varies[region]]

    @functools.cached_property
    def _gradients(self) -> dict[int, Store]:
        """For each layer, the gradient of each pair's log odds with respect to its base's state.

        The rows are ordered by batch, then by region, then by pair.

        At the base itself the network is saturated. So each base is first interpolated towards its
        source by a uniform fraction, and the mean of gradient · difference is the whole effect.
        """
        train, width, count = self.train, self.train.remainder.width, len(self.folds)
        regions, room = self._varying_regions, Room()
        stores = {layer: Store(count * len(regions), width, room) for layer in self.layers}
        rng = np.random.default_rng(self.options.seed)
        tokens = find_differing_tokens(train)
        fractions = ((rng.permutation(count) + 0.5) / count).astype(np.float32)[:, None]
        zero_shift = Edit(shift=np.zeros((1, width), np.float32))
        for start in progress(range(0, count, _GRADIENT_BATCH_SIZE), "Gradients"):
            rows = np.arange(start, min(start + _GRADIENT_BATCH_SIZE, count))
            pairs = train.pairs.take(rows)
            runs = np.tile(rows - start, len(regions))
            positions = train.positions[pairs.bases][:, regions].T.ravel()
            patches = [Patch(Place(layer), runs, positions, zero_shift) for layer in self.layers]
            if self.interpolate:
                edit = Edit(mask=fractions[rows])
                patches.insert(
                    0, create_source_patch(train, rows, tokens, INTERPOLATION_PLACE, edit)
                )
            cotangents = train.remainder.gradients(pairs.bases, patches, pairs.odds)
            for layer, edit in zip(self.layers, cotangents[self.interpolate :], strict=True):
                stores[layer].append(edit.shift)
        return stores

    def get_gradients(self, layer: int, region: int) -> ArrayLike:
        """Returns (pairs, d): all pairs' gradients; 0 where all contexts have the same state."""
        count, regions = len(self.folds), self._varying_regions
        if region not in regions:
            return np.zeros((count, self.train.remainder.width), np.float32)
        offsets = np.arange(count) % _GRADIENT_BATCH_SIZE
        starts = np.arange(count) - offsets
        batch_sizes = np.minimum(count - starts, _GRADIENT_BATCH_SIZE)
        rows = starts * len(regions) + regions.index(region) * batch_sizes + offsets
        return self._gradients[layer].take(rows)

    def _build_training(
        self, layer: int, region: int, needs: Sequence[str], mask: PairMask, rank: int
    ) -> Training:
        train, site = self.train, self.train.site(layer, region)
        reaches_output = train.remainder.reaches_output(site.place, site.contexts, site.positions)
        if needs and not train.varies[region]:
            raise InputError("All training contexts have the same state there.")
        if needs and not reaches_output.any():
            raise InputError("After the last block, only the last token reaches the answer.")
        is_used = train.paired(region) & mask
        if not is_used.any():
            raise InputError("No training pair has this region in both sentences.")
        weights = train.get_weights(region)
        if mask is not True:
            weights = weights * np.isin(np.arange(len(weights)), train.pairs.take(is_used)[:2])
        return Training(
            seed=self.options.seed,
            states=site.device_states,
            labels=train.values,
            weights=weights,
            rank=rank,
            pair_gradients=functools.partial(self.get_gradients, layer, region),
            site=site,
            pairs=train.pairs,
            pair_mask=is_used,
        )

    def select_rank(self, layer: int, region: int) -> ChosenRank:
        """Returns the fixed rank, or else the one that `pattern` needs at this site."""
        if self.rank is not None:
            return ChosenRank(self.rank, None)

        def compute_rank() -> dict[str, np.ndarray]:
            rng = np.random.default_rng(self.options.seed)
            mask = rng.permutation(len(self.folds)) < _MAX_VALIDATION_PAIRS
            try:
                training = self._build_training(layer, region, ["gradients"], mask, 1)
                deltas = training.deltas
            except InputError:  # the fit reports the cause
                return {"rank": to_json(ChosenRank(1, None))}
            assert training.pair_gradients
            chosen = choose_rank(training.pair_gradients(), deltas, self.folds, training.pair_mask)
            return {"rank": to_json(chosen)}

        if (layer, region) not in self._ranks:
            key = [self.identity, layer, region]
            arrays = cached("ranks", key, compute_rank, enabled=self.options.cache)
            self._ranks[layer, region] = ChosenRank(*from_json(arrays["rank"]))
        return self._ranks[layer, region]

    def fit(
        self,
        layer: int,
        regions: Sequence[int],
        method: str,
        mask: PairMask = True,
        rank: int | None = None,
    ) -> list[FitAttempt]:
        """Fits `method` on the training pairs in `mask`; by default at each site's own rank."""
        if method == GIVEN and self.given:
            sites = [
                (self.train.site(layer, r).device_states, self.train.get_weights(r))
                for r in regions
            ]
            return [adopt(self.given, *site) for site in sites]
        ranks = [rank or self.select_rank(layer, region).rank for region in regions]
        trainings = [
            functools.partial(self._build_training, layer, r, FINDERS[method].needs, mask, size)
            for r, size in zip(regions, ranks, strict=True)
        ]
        key = FitCacheKey([self.identity, layer, list(regions), ranks], {"seen": mask})
        return fit_sites(method, trainings, key, self.options.cache)

    def fit_memoised(self, layer: int, regions: Sequence[int], method: str) -> list[FitAttempt]:
        """Fits `method` on all training pairs, once for each site however many cells swap it."""
        if missing := [r for r in dict.fromkeys(regions) if (layer, r, method) not in self._fits]:
            for region, attempt in zip(missing, self.fit(layer, missing, method), strict=True):
                self._fits[layer, region, method] = attempt
        return [self._fits[layer, region, method] for region in regions]

    def get_subspace(self, attempt: FitAttempt) -> Subspace:
        """Returns the subspace of a fit, which has rank 0 if the fit failed."""
        if isinstance(attempt, str):
            return no_subspace(self.train.remainder.width)
        return attempt.subspace

    def create_lookup(
        self, method: str, mask: PairMask = True, rank: int | None = None
    ) -> SubspaceLookup:
        """Returns a lookup that calls `fit` with these arguments on the first use of each site."""

        @functools.cache
        def look_up(layer: int, region: int) -> Subspace:
            if mask is True and rank is None:
                return self.get_subspace(self.fit_memoised(layer, [region], method)[0])
            return self.get_subspace(self.fit(layer, [region], method, mask, rank)[0])

        return look_up
