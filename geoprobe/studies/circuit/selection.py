"""Makes a circuit's selections on the training pairs, so that the test pairs only measure."""

from collections.abc import Iterable, Sequence

import numpy as np

from geoprobe.core.errors import notify
from geoprobe.scores.interchange import LEAST_EFFECT
from geoprobe.studies.circuit.heads import compute_mean_attention
from geoprobe.studies.circuit.patching import Patcher
from geoprobe.studies.circuit.result import Component

# `_STEP_SIZE` more components are measured while one of the last `_TAIL_SIZE` is large.
_STEP_SIZE, _TAIL_SIZE = 8, 4
_LARGE_FRACTION = 0.05  # of the full effect


class ComponentSelector:
    """Ranks the components by their `estimates` on the `training` pairs, and selects among them."""

    def __init__(self, training: Patcher, seed: int) -> None:
        self.training = training
        table = training.estimate_effects(seed)
        self.estimates = dict(zip(training.components, table[0].tolist(), strict=True))
        self._region_estimates = dict(zip(training.components, table[1:].T, strict=True))

    def _has_large_effect(self, components: Sequence[Component]) -> bool:
        full = self.training.full_effect.value
        effects = [abs(each.mean()) for _, each in self.training.compute_single_effects(components)]
        return full > LEAST_EFFECT and max(effects) > _LARGE_FRACTION * full

    def select_largest(self, exact: int | str) -> list[Component]:
        """Returns the `exact` largest components, and more while the last are still large."""
        order = sorted(self.estimates, key=lambda component: -abs(self.estimates[component]))
        min_count = count = len(order) if isinstance(exact, str) else min(exact, len(order))
        while 0 < count < len(order) and self._has_large_effect(order[:count][-_TAIL_SIZE:]):
            count = min(count + _STEP_SIZE, len(order))
        if count > min_count:
            notify(
                f"Measured {count} components and not {min_count}, since the last ones were still "
                "large on the training pairs."
            )
        return order[:count]

    def rank_components(self, include_mlps: bool) -> np.ndarray:
        """Returns each component's rank from the highest estimate down; inf if it is excluded."""
        candidates = [each for each in self.estimates if include_mlps or each.head is not None]
        order = sorted(candidates, key=lambda component: -self.estimates[component])
        return np.array([order.index(each) if each in order else np.inf for each in self.estimates])

    def select_region(self, head: Component, regions: Iterable[int]) -> int:
        """Returns the one of `regions` in which `head` has the largest absolute estimate."""
        return max(regions, key=lambda region: abs(self._region_estimates[head][region]))

    def select_attended_region(self, head: Component, region: int) -> int:
        """Returns the index of the region to which `head` attends most from `region`.

        The index after the last region stands for the tokens outside all regions, such as BOS.
        """
        weights = compute_mean_attention(self.training, head, region)
        return int(np.argmax([*weights, 1 - weights.sum()]))
