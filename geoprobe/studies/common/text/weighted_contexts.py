"""Weighted contexts, and how they are split and thinned."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from geoprobe.core.errors import InputError, notify
from geoprobe.core.site import Site
from geoprobe.data.concepts.concept import Concept
from geoprobe.data.corpora.example import Example


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class WeightedContexts:
    """States with what the estimators need to know of each.

    Attributes:
        states: (n, d).
        weights: (n,): uniform for a dataset, 1/T of their string for running text (Eq. 5-11).
        groups: (n,) integers that name each context's sentence or string.
        examples: The concept word after each context; empty for arbitrary positions.
        tokens: Each context's token ids.
        site: The network above the states, unless the logits are an affine map of them.
        long: The site for contexts whose next word (their fact) has a form of several tokens. It
            scores that word's forms. All other contexts have the index −1 in it.
    """

    states: np.ndarray
    weights: np.ndarray
    groups: np.ndarray
    examples: Sequence[Example] = ()
    tokens: Sequence[Sequence[int]] = ()
    site: Site | None = None
    long: Site | None = None

    def __len__(self) -> int:
        return len(self.states)

    @property
    def values(self) -> np.ndarray:
        """The value of each context's word."""
        return np.array([example.value for example in self.examples], np.int32)

    @property
    def final(self) -> np.ndarray:
        """The final states, which at an inner site are not `states`."""
        return self.site.unchanged.final if self.site else self.states

    @property
    def is_long(self) -> np.ndarray:
        """Whether each context's next word is long, that is, has a form of several tokens."""
        return self.long.contexts >= 0 if self.long else np.zeros(len(self), bool)

    def take(self, rows: np.ndarray) -> "WeightedContexts":
        """Returns the contexts at `rows`, which are indices or a mask."""
        rows = np.arange(len(self))[rows]
        return WeightedContexts(
            states=self.states[rows],
            weights=self.weights[rows],
            groups=self.groups[rows],
            examples=[self.examples[row] for row in rows] if self.examples else (),
            tokens=[self.tokens[row] for row in rows] if self.tokens else (),
            site=self.site.take(rows) if self.site else None,
            long=self.long.take(rows) if self.long else None,
        )

    def sample_indices(self, max_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Samples at most `max_count` contexts. Returns their indices, and unbiased new weights.

        It is systematic sampling in proportion to weight; the heaviest contexts are all kept.
        """
        if len(self) <= max_count:
            return np.arange(len(self)), self.weights
        weights = self.weights.astype(np.float64) + 1e-30
        descending = np.sort(weights)[::-1]
        scales = (max_count - np.arange(max_count)) / descending[::-1].cumsum()[::-1][:max_count]
        probabilities = np.minimum(
            weights * scales[np.argmax(scales * descending[:max_count] <= 1)], 1
        )
        rng = np.random.default_rng(seed)
        order = rng.permutation(len(self))
        crossings = np.floor(
            np.cumulative_sum(probabilities[order], include_initial=True) + rng.random()
        )
        rows = np.sort(order[np.diff(crossings) > 0][:max_count])
        return rows, (weights / probabilities)[rows].astype("f4")

    def subsample(self, max_count: int, seed: int) -> "WeightedContexts":
        """Returns at most `max_count` contexts, sampled by weight and reweighted without bias."""
        rows, weights = self.sample_indices(max_count, seed)
        return dataclasses.replace(self.take(rows), weights=weights)

    def subsample_with_notice(self, max_count: int, seed: int, use: str) -> "WeightedContexts":
        """Samples test contexts down to `max_count`, with a notice that starts with `use`."""
        if len(self) > max_count:
            notify(f"{use} {max_count:,} of {len(self):,} test contexts, drawn by weight.")
        return self.subsample(max_count, seed)

    def subsample_by_value(self, max_count: int, seed: int) -> "WeightedContexts":
        """Samples the validation contexts down to at most `max_count` of each value."""
        subsets = [
            self.take(self.values == value).subsample(max_count, seed)
            for value in np.unique(self.values)
        ]
        kept_count = sum(map(len, subsets))
        if kept_count < len(self):
            counts = f"{kept_count:,} of the {len(self):,}"
            notify(f"Interventions draw from {counts} validation contexts.")
        return concatenate_contexts(subsets)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ContextSplits:
    """The training, validation (`pool`) and test contexts. No sentence or string is in two.

    Attributes:
        train: What the finders see.
        pool: The validation split, which interventions draw from.
        test: What is scored.
        everywhere: Positions of any kind in the test split's texts.
        source: Where the contexts came from, for the run's settings.
    """

    train: WeightedContexts
    pool: WeightedContexts
    test: WeightedContexts
    everywhere: WeightedContexts
    source: dict[str, Any]


def concatenate_contexts(subsets: Sequence[WeightedContexts]) -> WeightedContexts:
    """Concatenates `subsets`, whose group ids must be consistent."""
    return WeightedContexts(
        states=np.concatenate([subset.states for subset in subsets]),
        weights=np.concatenate([subset.weights for subset in subsets]),
        groups=np.concatenate([subset.groups for subset in subsets]),
        examples=[example for subset in subsets for example in subset.examples],
        tokens=[tokens for subset in subsets for tokens in subset.tokens],
    )


def assign_group_ids(names: Sequence[Any]) -> np.ndarray:
    """Returns an id for each name, in order of first occurrence."""
    ids: dict[Any, int] = {}
    return np.array([ids.setdefault(name, len(ids)) for name in names], np.int64)


def require_values(examples: Sequence[Example], concept: Concept, split: str) -> None:
    """Raises `InputError` if some value never occurs in `examples`."""
    present = {example.value for example in examples}
    for index, name in enumerate(concept.values):
        if index not in present:
            raise InputError(
                f"The {split} split has no context of the value {name!r} among its "
                f"{len(examples)}; supply more sentences with such words."
            )
