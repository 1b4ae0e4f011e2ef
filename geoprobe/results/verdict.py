"""Whether a result supports the claim that the model keeps the concept in a subspace."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from geoprobe.scores.intervals import Estimate

MIN_TOTAL_BITS = 0.02
"""The minimum information about the concept, in bits, of which a fraction is meaningful."""

MIN_TRANSFER_FRACTION = 0.25
"""The fraction of its effect that a subspace must keep on new words, as an interval's low end."""

SUPPORTED, NOT_SUPPORTED, NOT_ENOUGH_DATA = "supported", "not supported", "not enough data"
NOT_ASSESSED = "not assessed"


def format_percent_interval(value: float, low: float | None, high: float | None) -> str:
    """Formats a fraction and its interval, as in "62% (55% to 70%)".

    `low` and `high` are None or infinite if there is no interval.
    """
    if low is None or high is None or not math.isfinite(high - low):
        return f"{value:z.0%} (no interval)"
    return f"{value:z.0%} ({low:z.0%} to {high:z.0%})"


def format_percent(estimate: Estimate) -> str:
    """Formats an estimated fraction and its interval, as in "62% (55% to 70%)"."""
    return format_percent_interval(estimate.value, *estimate.interval())


class Check(NamedTuple):
    """One test, and its evidence in a sentence."""

    passed: bool | None  # None if the data cannot tell; the text then says what to add
    text: str


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The checks that a result passed or failed, by name; docs/verdict.md explains them.

    Without `checks` the result is not assessed, and `unassessed_reason` says why.
    """

    checks: Mapping[str, Check] = dataclasses.field(default_factory=dict)
    unassessed_reason: str = "no check was run"

    @property
    def outcome(self) -> str:
        """The verdict in words.

        It is "not supported" if any check failed, and else "not enough data" if any is undecided.
        """
        results = {check.passed for check in self.checks.values()}
        if not results:
            return NOT_ASSESSED
        if False in results:
            return NOT_SUPPORTED
        return NOT_ENOUGH_DATA if None in results else SUPPORTED

    @property
    def supported(self) -> bool | None:
        """Whether all checks pass; None if the result was not assessed."""
        return self.outcome == SUPPORTED if self.checks else None

    @property
    def reasons(self) -> list[str]:
        """The evidence of the checks that decide the outcome."""
        if not self.checks:
            return [f"Not assessed: {self.unassessed_reason}."]
        deciding = {SUPPORTED: True, NOT_SUPPORTED: False, NOT_ENOUGH_DATA: None}[self.outcome]
        return list(dict.fromkeys(c.text for c in self.checks.values() if c.passed == deciding))

    @property
    def headline(self) -> str:
        """The outcome, worded for the first line of a report."""
        return f"{self.outcome} to tell" if self.outcome == NOT_ENOUGH_DATA else self.outcome

    def __bool__(self) -> bool:
        return bool(self.supported)

    def encode(self) -> dict[str, Any]:
        """Returns the verdict as JSON data."""
        checks = {name: check._asdict() for name, check in self.checks.items()}
        summary = {"supported": self.supported, "outcome": self.outcome, "reasons": self.reasons}
        return summary | {"checks": checks}

    @classmethod
    def decode(cls, stored: Mapping[str, Any]) -> "Verdict":
        """Returns the verdict that `encode` stored."""
        if not stored["checks"]:
            return cls({}, stored["reasons"][0].removeprefix("Not assessed: ").removesuffix("."))
        return cls({name: Check(c["passed"], c["text"]) for name, c in stored["checks"].items()})
