"""The checks that the studies' verdicts share. Each passes, fails, or says what data it lacks."""

import math
from collections.abc import Sequence

import numpy as np

from geoprobe.results.verdict import MIN_TRANSFER_FRACTION, Check, format_percent
from geoprobe.scores.intervals import Estimate

MIN_WORD_COUNT = 4
"""The minimum word count of each value: two to fit on, and two that are new."""
MIN_LEXEME_COUNT = 6
"""The minimum lexeme count for a permutation test at 5%: with two values, six give 31 shuffles."""

_SIGNIFICANCE_LEVEL = 0.05
_TIE_TOLERANCE = 1e-4  # relative; a smaller difference is rounding error
_FAIL_MARGIN = 0.15  # an interval that ends less than this above its threshold fails


def decide_threshold(
    estimate: Estimate,
    threshold: float,
    *,
    fail_below: float | None = None,
    min_value: float = -math.inf,
) -> bool | None:
    """Decides every check that compares an interval with a threshold. Negate for an upper limit.

    Returns:
        True if the whole interval is above `threshold` and the estimate is at least `min_value`;
        False if the whole interval is below `fail_below`, by default `threshold + _FAIL_MARGIN`;
        and otherwise None, since more data could give either outcome.
    """
    low, high = estimate.interval()
    if fail_below is None:
        fail_below = threshold + _FAIL_MARGIN
    if low > threshold and estimate.value >= min_value:
        return True
    return False if high < fail_below else None


def format_required_data(
    estimate: Estimate, threshold: float, min_distance: float = _FAIL_MARGIN / 2
) -> str:
    """Formats how much more data is needed, such as "about 3 times as many".

    With that much the interval, which narrows with √n, would exclude `threshold`. Its distance from
    the estimate is taken to be at least `min_distance`.
    """
    if not estimate.has_interval:
        return "more varied"
    low, high = estimate.compute_unclipped_interval()
    factor = ((high - low) / 2 / max(abs(estimate.value - threshold), min_distance)) ** 2
    return (
        f"about {max(math.ceil(factor), 2)} times as many" if factor < 10 else "ten times as many"
    )


def check_above_chance(accuracy: Estimate, chance: float, data: str = "sentences") -> Check:
    """Checks that the accuracy's whole interval is above chance.

    `data` names what the user should add if the check cannot tell.
    """
    passed = decide_threshold(accuracy, chance)
    verb = {True: "does", False: "does not do", None: "may not do"}[passed]
    return Check(
        passed,
        f"The model {verb} the task above chance: unaided it picks the right word in "
        f"{format_percent(accuracy)}, and chance is {chance:.0%}"
        + (f"; use {format_required_data(accuracy, chance)} {data}." if passed is None else "."),
    )


def compute_labelling_key(values: np.ndarray) -> bytes:
    """Returns a key that is equal for labellings that differ only in the values' names."""
    _, first_indices, inverse = np.unique(values.ravel(), return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_indices))[inverse].tobytes()


def check_permutation_test(
    score: float, shuffles: Sequence[float], unit: str, tries: int = 1
) -> Check:
    """Runs a permutation test at 5%, in which a tie counts against the concept.

    Args:
        score: The concept's score, with its true values.
        shuffles: The scores of distinct shuffles, none of which is the concept itself.
        tries: The number of such tests of which the best will be taken; they share the 5%.
    """
    count = len(shuffles)
    level = _SIGNIFICANCE_LEVEL / tries
    if 1 / (count + 1) > level:
        missing_count = math.ceil(
            math.log2(1 / level / (count + 1))
        )  # each lexeme doubles the shuffles
        return Check(
            None,
            f"The values can be shuffled in only {count} ways, so p cannot fall below "
            f"{1 / (count + 1):.2f}; add {missing_count} or more words of each value.",
        )
    exceed_count = int(np.sum(np.asarray(shuffles) >= score - _TIE_TOLERANCE * abs(score)))
    if (exceed_count + 1) / (count + 1) > level:
        return Check(
            False,
            f"The concept does not beat its null: {exceed_count} of {count} shuffles of its "
            f"values do as well (up to {max(shuffles):.2f} {unit}, against {score:.2f}).",
        )
    return Check(
        True,
        f"The concept beats {count - exceed_count} of {count} shuffles of its values "
        f"({score:.2f} {unit}, against at most {max(shuffles):.2f}).",
    )


def check_generalization(
    fraction: Estimate, subject: str, measure: str, data: str, words: str = "new words"
) -> Check:
    """Checks that a fit keeps enough of its effect on words that it was not fitted on.

    `fraction` is what it keeps. The other arguments are phrases for the message: `subject`
    keeps that fraction of `measure` on `words`, and more of `data` would narrow the interval.
    """
    passed = decide_threshold(fraction, MIN_TRANSFER_FRACTION)
    verb = {True: "carries", False: "does not carry", None: "may not carry"}[passed]
    return Check(
        passed,
        f"{subject} {verb} over to {words}: there it has {format_percent(fraction)} of {measure}"
        + ("" if passed else f", and needs {MIN_TRANSFER_FRACTION:.0%}")
        + (
            f"; use {format_required_data(fraction, MIN_TRANSFER_FRACTION)} {data}."
            if passed is None
            else "."
        ),
    )
