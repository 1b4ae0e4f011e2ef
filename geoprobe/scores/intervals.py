"""95% intervals from each string's influence on an estimate, given the fitted subspace.

An estimate is a smooth function of the contexts' weights w. With gradient g, context i has the
influence w_i (g_i − Σ w g), and the variance is the sum of squared influences. Contexts of one
string are not independent, so their influences are added first.

The entropy of a mean is too low on few strings, which biases `word_info` down and `containment` up
by about a standard error. That bias doubles on half of the strings, so two halves measure it.

An interval is widened by the bias and not shifted, so that it holds the value that `evaluate`
returns.

Where a tail is heavy, a sample's variance says too little. A kind of string that makes up 3 in n
strings is missing from one sample of n in twenty (the rule of three), and that sample looks calm.
So `with_rare_groups` lengthens each side by three more strings like the most influential one on
that side, as an empirical Bernstein bound adds the range to the standard error. Withholding the
interval where one string dominates would not help: those are the samples whose intervals cover.

An estimate carries the `bounds` of its score, and its interval is clipped to them. The true value
lies within the bounds, so clipping costs no coverage. Sums, differences and ratios derive their
bounds from those of their operands.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import scipy.special

Bounds = tuple[float, float]
"""The minimum and the maximum that a score can take."""
UNBOUNDED: Bounds = (-math.inf, math.inf)
NON_NEGATIVE: Bounds = (0.0, math.inf)
UNIT_INTERVAL: Bounds = (0.0, 1.0)

# Without `rare`, the variance on one side gains so many times the excess of that side's largest
# squared influence over the other's.
_UNSEEN = 4
_MISSING = 3  # groups, by the rule of three
_UNCANCELLED = 2  # times a difference's own largest influence, so that like methods stay paired
_ROUNDING = 1e-6  # of an estimate; groups that are nearer to it agree exactly


@dataclasses.dataclass(frozen=True, eq=False)
class Estimate:
    """An estimated number with each group's influence on it, from which its interval follows.

    A group is a set of contexts that are not independent, such as those of one sentence.

    Attributes:
        value: The estimate.
        influence: (groups,). Estimates on the same contexts combine into paired ones.
        bias: How far `value` is expected to lie above the truth.
        trials: For a proportion, the effective number of rows; otherwise None.
        groups: The groups' numbers, if the estimate may be paired with one on other groups.
        fewest: How many groups must differ from the estimate for it to have an interval.
        least_margin: The interval reaches at least so far to each side, unless all groups give 0.
        shared: The influences of what several groups have in common; see scores/draws.py.
        is_divergence: Whether its error grows with its value, as that of an information does.
        rare: The lowest and the highest influence of a group that the sample may lack, if the
            interval allows for such groups.
        bounds: The score's range, to which the interval is clipped. With `trials` it is [0, 1].
    """

    value: float
    influence: np.ndarray
    bias: float = 0.0
    trials: float | None = None
    groups: np.ndarray | None = None
    fewest: int = 0
    least_margin: float = 0.0
    shared: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    is_divergence: bool = False
    rare: tuple[float, float] | None = None
    bounds: Bounds = UNBOUNDED

    def __post_init__(self) -> None:
        if self.trials is not None:
            object.__setattr__(self, "bounds", UNIT_INTERVAL)

    def with_bounds(self, bounds: Bounds) -> "Estimate":
        """Returns a copy whose interval is clipped to `bounds`, the range of the score."""
        return dataclasses.replace(self, bounds=bounds)

    def __neg__(self) -> "Estimate":
        return self.times(-1)

    def times(self, factor: float) -> "Estimate":
        """The estimate multiplied by a constant."""
        rare = None
        if self.rare:
            lowest, highest = sorted(factor * end for end in self.rare)
            rare = lowest, highest
        # 0 × inf is NaN, so a factor of 0 is a separate case.
        minimum, maximum = sorted(factor * bound if factor else 0.0 for bound in self.bounds)
        return Estimate(
            factor * self.value,
            factor * self.influence,
            factor * self.bias,
            groups=self.groups,
            fewest=self.fewest,
            shared=factor * self.shared,
            rare=rare,
            bounds=(minimum, maximum),
        )

    def __sub__(self, other: "Estimate") -> "Estimate":
        difference = Estimate(
            self.value - other.value,
            self.influence - other.influence,
            self.bias - other.bias,
            groups=self.groups,
            fewest=max(self.fewest, other.fewest),
            shared=self.shared - other.shared,
            bounds=(self.bounds[0] - other.bounds[1], self.bounds[1] - other.bounds[0]),
        )
        if not (self.rare and other.rare):
            return difference
        # The groups that were seen move both terms alike. A rare one may move either alone.
        lowest, highest = difference.extremes
        limit = _UNCANCELLED * max(-lowest, highest)
        lowest = min(lowest, max(min(self.rare[0], -other.rare[1]), -limit))
        highest = max(highest, min(max(self.rare[1], -other.rare[0]), limit))
        return dataclasses.replace(difference, rare=(lowest, highest))

    @property
    def _influences(self) -> np.ndarray:
        return np.concatenate([self.influence, self.shared], dtype=np.float64)

    @property
    def extremes(self) -> tuple[float, float]:
        """The minimum and the maximum over `influence`, `shared` and 0."""
        return float(self._influences.min(initial=0)), float(self._influences.max(initial=0))

    def with_rare_groups(self) -> "Estimate":
        """A copy whose interval allows for groups that are too rare to be in the sample."""
        return dataclasses.replace(self, rare=self.extremes)

    def share_of(self, whole: "Estimate") -> "Estimate":
        """This estimate divided by `whole`, by the delta method.

        The ratio is 0 where `whole` is no more than rounding error. It is non-negative if both
        operands are, and otherwise unbounded. It has no upper bound, since a part can overshoot.
        """
        bounds = NON_NEGATIVE if min(self.bounds[0], whole.bounds[0]) >= 0 else UNBOUNDED
        if whole.value < 1e-6:
            return dataclasses.replace(self.times(0), value=0.0, bias=0.0, bounds=bounds)
        ratio = self.value / whole.value
        change = self - whole.times(ratio)
        return dataclasses.replace(change.times(1 / whole.value), value=ratio, bounds=bounds)

    @property
    def has_interval(self) -> bool:
        """Whether at least `fewest` groups differ from the estimate, as an interval needs.

        A proportion always has an interval, and so has an estimate that is 0 up to rounding.
        """
        differing = abs(self.influence) * len(self.influence) > _ROUNDING * abs(self.value)
        is_zero = abs(self.influence).max(initial=abs(self.value)) < _ROUNDING
        return bool(self.trials is not None or is_zero or differing.sum() >= self.fewest)

    def _margins(self, variance: float, quantile: float) -> tuple[float, float]:
        """How far the interval reaches below the estimate, and how far above, before any bias.

        Each is `quantile` standard errors, widened for skew or for rare groups.
        """
        if self.rare:
            margin = quantile * variance**0.5
            return margin - _MISSING * self.rare[0], margin + _MISSING * self.rare[1]
        # Where a tail is heavy, most samples lack its end, and show too little variance there.
        lowest, highest = self.extremes
        skew = _UNSEEN * (highest**2 - lowest**2)
        below, above = variance + max(0, -skew), variance + max(0, skew)
        return quantile * below**0.5, quantile * above**0.5

    def interval(self) -> tuple[float, float]:
        """Returns the 95% interval, clipped to `bounds`; (−inf, inf) unless `has_interval`."""
        low, high = self.compute_unclipped_interval()
        if not self.has_interval:
            return low, high
        # Rounding can put `value` just outside `bounds`, and the interval must still contain it.
        minimum, maximum = min(self.bounds[0], self.value), max(self.bounds[1], self.value)
        return max(low, minimum), min(high, maximum)

    def compute_unclipped_interval(self) -> tuple[float, float]:
        """Returns Student's interval, widened for bias and skew, or Wilson's for a proportion.

        It ignores `bounds`, so its width measures the sampling error.
        """
        if not self.has_interval:
            return -math.inf, math.inf
        groups = max(len(self.influence), 2)
        squares = self._influences**2
        variance = float(squares.sum()) * groups / (groups - 1)
        if self.trials is None:
            # Satterthwaite's degrees of freedom: a variance that few groups make up is unsure.
            freedom = squares.sum() ** 2 / (squares @ squares) if variance else 1
            quantile = float(scipy.special.stdtrit(min(freedom, groups - 1), 0.975))
            below, above = self._margins(variance, quantile)
            if self.is_divergence and self.value > 0:
                # A sample that gives too low a value also gives too low an error. So the upper
                # margin grows as the error would at the upper end, at most threefold.
                above *= 1 + min(above / self.value, 2)
            low, high = sorted((self.value, self.value - self.bias))
            least = self.least_margin if variance else 0
            return low - max(below, least), high + max(above, least)
        quantile = float(scipy.special.stdtrit(groups - 1, 0.975))
        spread = self.value * (1 - self.value)
        slack = quantile**2 * max(variance / spread if spread > 1e-9 else 0, 1 / self.trials)
        middle = self.value + slack / 2
        margin = (slack * spread + slack**2 / 4) ** 0.5
        return (middle - margin) / (1 + slack), (middle + margin) / (1 + slack)


def weighted_sum(estimates: Sequence[Estimate], weights: Sequence[float]) -> Estimate:
    """The weighted sum of estimates that were made on the same groups."""
    total = estimates[0].times(0)
    for estimate, weight in zip(estimates, weights, strict=True):
        total = total - estimate.times(-weight)
    return total


def by_group(influence: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Sums the contexts' influences within each group, in the order of the sorted group numbers.

    `groups` has each context's group, such as its sentence.
    """
    return np.bincount(np.unique(groups, return_inverse=True)[1], influence)


def mean(numbers: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> Estimate:
    """Estimates the weighted mean of `numbers`, with the influence of each of the `groups`."""
    weights = weights.astype(np.float64) / weights.sum(dtype=np.float64)
    value = float((numbers * weights).sum() / weights.sum())
    names, member = np.unique(groups, return_inverse=True)
    return Estimate(value, np.bincount(member, weights * (numbers - value)), groups=names)


def proportion(hits: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> Estimate:
    """Estimates the weighted mean of `hits`, each between 0 and 1, with Wilson's interval.

    `groups` numbers each row's group; the interval treats rows of one group as dependent.
    """
    found = mean(hits, weights, groups)
    shares = weights / weights.sum(dtype=np.float64)
    value = float(np.clip(found.value, 0, 1))
    trials = 1 / float(shares @ shares)
    return dataclasses.replace(found, value=value, trials=trials)


def stratified(
    parts: Sequence[tuple[np.ndarray, Estimate]], weights: np.ndarray, groups: np.ndarray
) -> Estimate:
    """Combines estimates on subsets of the contexts into their weighted mean.

    Each of `parts` is a mask of contexts and the estimate that was made on them.
    """
    numbers, counted = np.zeros(len(weights)), np.zeros(len(weights))
    for rows, estimate in parts:
        numbers[rows], counted[rows] = estimate.value, weights[rows]
    whole = mean(numbers, counted, groups)
    bias = 0.0
    for rows, estimate in parts:
        share = counted[rows].sum() / counted.sum()
        whole.influence[np.isin(np.unique(groups), groups[rows])] += share * estimate.influence
        bias += share * estimate.bias
    minima, maxima = zip(*(estimate.bounds for _, estimate in parts), strict=True)
    return dataclasses.replace(whole, bias=float(bias), bounds=(min(minima), max(maxima)))


def with_gradients(
    function: Callable[[jax.Array], Any], weights: jax.Array
) -> tuple[Any, jax.Array]:
    """Returns the result of `function`, a tree of scalars, and their gradients by `weights`.

    The gradients are one array (scalars, n), in the order of the tree's leaves. `function` gets the
    n contexts' weights scaled to sum to 1. Call this under `jit`.
    """

    def flat(weights: jax.Array) -> Any:
        result = function(weights / weights.sum())
        return jax.numpy.stack(jax.tree.leaves(result)), result

    values, pull_back, result = jax.vjp(flat, weights, has_aux=True)
    return result, jax.lax.map(pull_back, jax.numpy.eye(len(values)))[0]


def split_weights(weights: np.ndarray, groups: np.ndarray, parts: int) -> list[np.ndarray]:
    """Deals the groups into `parts` sets, and returns the weights with all but one set zeroed.

    There is one array for each set that has any weight. An estimate's bias is measured on these.
    """
    part = np.unique(groups, return_inverse=True)[1] % parts
    by_part = [weights * (part == index) for index in range(parts)]
    return [part_weights for part_weights in by_part if part_weights.any()]


def as_estimates(
    result: Any,
    gradients: np.ndarray,
    parts: list[np.ndarray],
    on_parts: list[Any],
    groups: np.ndarray,
) -> Any:
    """Turns each scalar in the tree `result` into an `Estimate`.

    The influences come from `gradients`, those of the scalars with respect to the contexts'
    weights. The bias comes from `on_parts`, the result under each of the weights `parts` from
    `split_weights`.
    """
    values, structure = jax.tree.flatten(result)
    means = np.average([jax.tree.leaves(part) for part in on_parts], 0, np.sum(parts, 1))
    estimates = [
        Estimate(float(value), by_group(np.sum(parts, 0) * gradient, groups), float(mean - value))
        for value, gradient, mean in zip(values, gradients, means, strict=True)
    ]
    return jax.tree.unflatten(structure, estimates)


def stored_interval(estimate: Estimate) -> list[Any]:
    """The estimate's interval as `[low, high]`, or two Nones if it has none."""
    return [float(end) if math.isfinite(end) else None for end in estimate.interval()]


def as_columns(estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    """Flattens estimates into the columns `name`, `name_low` and `name_high` of a table's row.

    The last two are the interval's ends, or None if there is no interval.
    """
    columns: dict[str, Any] = {}
    for field, estimate in estimates.items():
        low, high = stored_interval(estimate)
        columns |= {field: float(estimate.value), f"{field}_low": low, f"{field}_high": high}
    return columns
