"""The types of a trace's rows. docs/formats.md explains the fields.

An interval's ends, `_low` and `_high`, are None if there is no interval.
"""

from typing import NotRequired, TypedDict


class Accuracy(TypedDict):
    """How often the model, with no swap, picks the right one of a pair's two answers."""

    value: float
    low: float
    high: float
    top_token: NotRequired[float]
    pairs: int


class SiteEffect(TypedDict):
    """How far a swap at one site moves the log odds, in nats."""

    layer: int
    region: int
    log_odds: float
    log_odds_low: float | None
    log_odds_high: float | None


class RankPoint(SiteEffect):
    """The effect of `pattern` at one rank, and its `share` of the whole state's."""

    answers: str
    rank: int
    pairs: int
    share: NotRequired[float]
    share_low: NotRequired[float | None]
    share_high: NotRequired[float | None]


class CellScores(TypedDict, total=False):
    """The scores that a cell has if they were measured."""

    promised: float
    node_error: float
    interchange_accuracy: float
    interchange_accuracy_low: float | None
    interchange_accuracy_high: float | None
    top_token: float
    top_token_low: float | None
    top_token_high: float | None
    kl: float
    kl_low: float | None
    kl_high: float | None
    cause: float
    cause_low: float
    cause_high: float
    isolation: float
    isolation_low: float
    isolation_high: float
    total: float
    total_low: float | None
    total_high: float | None
    subspace_info: float
    subspace_info_low: float | None
    subspace_info_high: float | None
    erasure: float
    erasure_low: float | None
    erasure_high: float | None
    encapsulation: float
    encapsulation_low: float | None
    encapsulation_high: float | None
    reconstructed: float
    reconstructed_low: float | None
    reconstructed_high: float | None
    counterfactual_total: float
    counterfactual_total_low: float | None
    counterfactual_total_high: float | None
    word_info: float
    word_info_low: float | None
    word_info_high: float | None
    containment: float
    containment_low: float | None
    containment_high: float | None
    stability: float
    stability_low: float | None
    stability_high: float | None
    spillover: float
    spillover_low: float | None
    spillover_high: float | None


class Cell(SiteEffect, CellScores):
    """One method at one site."""

    region_name: str
    method: str
    overshoots: bool
    converged: bool
    rank: int
