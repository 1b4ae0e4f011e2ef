"""Checks whether the chosen edit removes the concept's effect, and little else."""

import dataclasses
from collections.abc import Sequence

from geoprobe.results.verdict import Check, Verdict, format_percent
from geoprobe.scores.intervals import UNBOUNDED, Estimate
from geoprobe.studies.common.checks import decide_threshold, format_required_data
from geoprobe.studies.erase.audit import EditAudit, build_other_answer_rows
from geoprobe.studies.erase.result import MIN_KEPT, RANDOM
from geoprobe.studies.erase.rows import OtherAnswersAudit
from geoprobe.studies.erase.search import EditTrial
from geoprobe.studies.erase.splitting import TaskSplits

_MIN_GAP = 0.25  # nats; a ratio to a smaller logit difference is noise
_MAX_SIGNED_LEFT = 0.25
_MAX_ABSOLUTE_LEFT = 0.75


def _format_estimate(estimate: Estimate, digits: int, unit: str) -> str:
    low, high = estimate.interval()
    ends = f"{low:z.{digits}f} to {high:z.{digits}f}" if estimate.has_interval else "no interval"
    return f"{estimate.value:z.{digits}f} {unit} ({ends})"


def _is_under(fraction: Estimate, threshold: float) -> bool | None:
    """Returns True if the whole interval is under `threshold`, and else False or None (undecided).

    It is False if `fraction` is at least `threshold`, and its interval reaches below it by no more
    than the margin of `decide_threshold`.
    """
    complement = dataclasses.replace(-fraction, value=1 - fraction.value, bounds=UNBOUNDED)
    passed = decide_threshold(complement, 1 - threshold)
    return None if not passed and fraction.value < threshold else passed


def _format_advice(
    passed: bool | None, estimate: Estimate, threshold: float, holds_out: str
) -> str:
    """Returns the end of a check's text, which for an undecided check says what data to add.

    `holds_out` is `TaskSplits.holds_out`: what the splits do not share.
    """
    if passed is not None:
        return "."
    unit = "cue words" if holds_out.startswith("words") else holds_out
    return f"; use {format_required_data(estimate, threshold)} {unit}."


def check_effect(gap: Estimate, holds_out: str) -> Check:
    """Checks that the baseline's mean logit difference `gap` is positive and reaches `_MIN_GAP`."""
    passed = decide_threshold(gap, 0, fail_below=_MIN_GAP, min_value=_MIN_GAP)
    verb = {True: "has", False: "lacks", None: "may lack"}[passed]
    return Check(
        passed,
        f"The plain model {verb} the effect: the two sentences of a test pair differ by "
        f"{_format_estimate(gap, 2, 'nats')} in the log odds of their answers"
        + _format_advice(passed, gap, 0 if gap.value >= _MIN_GAP else _MIN_GAP, holds_out),
    )


def check_erased(signed: Estimate, holds_out: str) -> Check:
    """Checks that the remaining fraction of the signed gap is within ±`_MAX_SIGNED_LEFT`."""
    outcomes = {_is_under(signed, _MAX_SIGNED_LEFT), _is_under(-signed, _MAX_SIGNED_LEFT)}
    passed = False if False in outcomes else None if None in outcomes else True
    verb = {True: "is gone", False: "is not gone", None: "may not be gone"}[passed]
    return Check(
        passed,
        f"On new {holds_out} the effect {verb}: {format_percent(signed)} of the signed gap "
        "is left"
        + ("" if passed else f", and at most {_MAX_SIGNED_LEFT:.0%} either way may be")
        + _format_advice(
            passed, signed if signed.value > 0 else -signed, _MAX_SIGNED_LEFT, holds_out
        ),
    )


def check_not_reversed(left: Estimate, holds_out: str) -> Check:
    """Checks that the absolute gaps shrink, since a signed mean of 0 could hide reversed pairs."""
    passed = _is_under(left, _MAX_ABSOLUTE_LEFT)
    verb = {
        True: "shrink, and do not merely reverse",
        False: "do not shrink enough",
        None: "may not shrink enough",
    }[passed]
    return Check(
        passed,
        f"The single pairs' gaps {verb}: {format_percent(left)} of their absolute size is left"
        + ("" if passed else f", and at most {_MAX_ABSOLUTE_LEFT:.0%} may be")
        + _format_advice(passed, left, _MAX_ABSOLUTE_LEFT, holds_out),
    )


def check_side_effect(side_effect: Estimate, related: Estimate, budget: float) -> Check:
    """Checks the side effect on ordinary text against `budget`, and reports that on related text.

    It passes if the estimate is within `budget`, and fails if its whole interval is above it.
    `related` has no threshold, since a successful edit must change predictions on related text.
    """
    is_over = decide_threshold(side_effect, budget)
    passed = True if side_effect.value <= budget else False if is_over else None
    verb = {True: "is within", False: "is over", None: "may be over"}[passed]
    advice = "; to measure it on more text, raise --tokens and extend any --ordinary-text."
    return Check(
        passed,
        f"The side effect on ordinary text {verb} the budget of {budget:g} bits: it is "
        f"{_format_estimate(side_effect, 3, 'bits a token')}{advice if passed is None else '.'} "
        f"On text about the concept it is {_format_estimate(related, 3, 'bits a token')}. That "
        "counts the intended change of answers together with any damage, so it has no budget.",
    )


def check_kept(name: str, gap: Estimate, kept: Estimate, holds_out: str) -> Check:
    """Checks that the kept task `name` retains `MIN_KEPT` of its gap after the edit.

    `gap` is the baseline's mean logit difference, and `kept` the fraction of it that remains. The
    check passes if that estimate is high enough, and fails if its whole interval is too low.
    """
    if gap.value < _MIN_GAP:
        return Check(
            None,
            f"The plain model hardly does the task {name!r}, with a gap of {gap.value:z.2f} nats; "
            "choose a task to keep that it does.",
        )
    is_lost = decide_threshold(kept, MIN_KEPT, fail_below=MIN_KEPT) is False
    passed = True if kept.value >= MIN_KEPT else False if is_lost else None
    verb = {True: "holds", False: "does not hold", None: "may not hold"}[passed]
    return Check(
        passed,
        f"The task {name!r} {verb}: {format_percent(kept)} of its gap is kept on its test pairs"
        + ("" if passed else f", and it needs {MIN_KEPT:.0%}")
        + _format_advice(passed, kept, MIN_KEPT, holds_out),
    )


def audit_other_answers(audit: EditAudit, source: str) -> OtherAnswersAudit | None:
    """Returns the result's field `other_answers`; None if the baseline lacks the effect there."""
    scores = audit.other_scores
    if scores is None or scores.baseline.logit_difference.value < _MIN_GAP:
        return None
    is_erased = check_erased(scores.signed_ratio, "answers").passed
    if is_erased:
        is_erased = check_not_reversed(scores.absolute_ratio, "answers").passed
    return {"source": source, "is_erased": is_erased, "rows": build_other_answer_rows(scores)}


def _describe_conflict(trials: Sequence[EditTrial], kept_names: Sequence[str]) -> str:
    """Returns a sentence if every trial that removed the effect broke a kept task, and else ""."""
    estimates = [trial.estimates for trial in trials if trial.method != RANDOM]
    kept = [
        e["kept"].value
        for e in estimates
        if kept_names and abs(e["signed"].value) < _MAX_SIGNED_LEFT
    ]
    if not kept or max(kept) >= MIN_KEPT:
        return ""
    return (
        f" These edits cannot separate the concept from {' and '.join(map(repr, kept_names))}: on "
        f"validation, those that removed it kept at most {max(kept):z.0%}."
    )


def compute_verdict(
    audit: EditAudit,
    splits: TaskSplits,
    kept_splits: Sequence[TaskSplits],
    trials: Sequence[EditTrial],
    budget: float,
) -> Verdict:
    """Runs the checks of the chosen edit's `audit`: effect, erasure, side effect and kept tasks."""
    estimates = audit.estimates
    checks = {"effect": check_effect(audit.scores.baseline.logit_difference, splits.holds_out)}
    if checks["effect"].passed:  # a ratio to a logit difference of 0 is undefined
        passed, text = check_erased(estimates["signed"], splits.holds_out)
        conflict = "" if passed else _describe_conflict(trials, [s.test.name for s in kept_splits])
        checks["erased"] = Check(passed, text + conflict)
        checks["not_reversed"] = check_not_reversed(estimates["left"], splits.holds_out)
    checks["side_effect"] = check_side_effect(
        estimates["side_effect"], estimates["related_side_effect"], budget
    )
    for index, (scores, each) in enumerate(zip(audit.kept_scores, kept_splits, strict=True)):
        checks[f"kept_{index}"] = check_kept(
            scores.task.name, scores.baseline.logit_difference, scores.signed_ratio, each.holds_out
        )
    return Verdict(checks)
