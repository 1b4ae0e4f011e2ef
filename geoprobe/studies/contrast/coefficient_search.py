"""Finds the coefficient at which a direction has a given KL."""

import math
from collections.abc import Callable

MIN_BUDGET_FRACTION = 0.94
"""A KL between this fraction of the budget and the budget counts as equal to the budget."""

_MAX_ITERATIONS, _MAX_STEP = 12, 8.0


def find_coefficient(
    compute_kl: Callable[[float], float], budget: float, initial: float, maximum: float
) -> float:
    """Returns a coefficient whose KL is just within `budget`, or `maximum` if that is within it.

    The KL grows with the square of a small coefficient, so the first step assumes that exponent.
    Later steps estimate the exponent from the last two points, and stay inside the bracket.

    >>> round(find_coefficient(lambda x: 0.05 * x**2, 0.2, initial=1.0, maximum=1000.0), 1)
    2.0
    """
    target_kl = budget * (1 + MIN_BUDGET_FRACTION) / 2
    coefficient = min(initial, maximum)
    exponent = 2.0
    low, high = 0.0, math.inf
    previous = None
    for _ in range(_MAX_ITERATIONS):
        kl = max(compute_kl(coefficient), 1e-12)
        if kl <= budget and (kl >= MIN_BUDGET_FRACTION * budget or coefficient == maximum):
            return coefficient
        if kl <= budget:
            low = coefficient
        else:
            high = coefficient
        if previous:
            slope = math.log(kl / previous[1]) / math.log(coefficient / previous[0])
            exponent = min(max(slope, 0.1), 30.0)
        step = min(max((target_kl / kl) ** (1 / exponent), 1 / _MAX_STEP), _MAX_STEP)
        previous = (coefficient, kl)
        coefficient = min(coefficient * step, maximum)
        if not low < coefficient < high:
            coefficient = math.sqrt(low * high)
    return low
