"""Checks that a detector beats chance and its controls, transfers, and is used by the model.

The checks compare AUROCs, which need no threshold and so are fair to unbalanced labels.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from geoprobe.data.labelled.splitting import LabelledSplits
from geoprobe.results.verdict import Check, Verdict, format_percent
from geoprobe.scores.intervals import Estimate
from geoprobe.studies.common.checks import (
    check_permutation_test,
    decide_threshold,
    format_required_data,
)
from geoprobe.studies.detect.metrics import estimate_metrics
from geoprobe.studies.detect.selection import Candidate, ClassifierSelection
from geoprobe.studies.detect.shift_effect import MAX_SHIFTED_TEXTS, ShiftEffect

_MIN_LEAD = 0.02  # in AUROC; a check fails if the lead's interval ends below this
_CHANCE, _NEAR_CHANCE = 0.5, 0.6
_MIN_EFFECT = 0.1
_MIN_LABELLING_COUNT = 20  # with fewer, a permutation test cannot reach 5%
_MIN_MEAN_GROUP_SIZE = 1.5  # from which advice names groups and not texts


class SampleSize(NamedTuple):
    """The size of a set of texts. Its groups of linked texts are the independent draws."""

    text_count: int
    group_count: int

    def format_advice(self, amount: str) -> str:
        """Advises more of whatever narrows an interval; `amount` is as in "ten times as many"."""
        if self.text_count < _MIN_MEAN_GROUP_SIZE * self.group_count:
            return f"use {amount} texts"
        groups = "1 group" if self.group_count == 1 else f"{self.group_count:,} groups"
        return (
            f"use {amount} groups, since the {self.text_count:,} scored texts are in {groups} and "
            "each group counts as one draw"
        )


def measure_sample(group_ids: np.ndarray) -> SampleSize:
    """Counts the texts and the groups, given each text's group ID."""
    return SampleSize(len(group_ids), len(np.unique(group_ids)))


def _format_estimate(estimate: Estimate) -> str:
    low, high = estimate.interval()
    return f"{estimate.value:z.2f} ({low:z.2f} to {high:z.2f})"


def check_null(aurocs: Sequence[float], labelling_count: int, size: SampleSize) -> Check:
    """Checks that the test AUROC with the true labels, `aurocs[0]`, beats the shuffled ones.

    `labelling_count` is the number of distinct test labellings. If it is small, many shuffles
    repeat the true labels, so a failure says nothing about the concept.
    """
    check = check_permutation_test(aurocs[0], aurocs[1:], "AUROC")
    if check.passed or labelling_count >= _MIN_LABELLING_COUNT:
        return check
    return Check(
        None,
        f"The test labels have only {labelling_count} permutations, too few for a test at 5%; "
        f"{size.format_advice('about 4 times as many')}.",
    )


def check_controls(
    auroc: Estimate, controls: Mapping[str, Estimate], claim: str, size: SampleSize
) -> Check:
    """Checks that the detector's `auroc` exceeds each control's, by a paired interval.

    `claim` completes the sentence "The detector reads more than".
    """
    leads = {name: auroc - control for name, control in controls.items()}
    outcomes = {name: decide_threshold(leads[name], 0, fail_below=_MIN_LEAD) for name in leads}
    name = min(leads, key=lambda name: (bool(outcomes[name]), leads[name].value))
    lead, passed = leads[name], outcomes[name]
    if passed is None and lead.value <= 1e-9:  # more data cannot confirm a lead of 0
        passed = False
    verb = {True: "reads", False: "is not shown to read", None: "may not read"}[passed]
    return Check(
        passed,
        f"The detector {verb} more than {claim}: its AUROC is {auroc.value:.2f}, against "
        f"{controls[name].value:.2f} from {name}, a lead of {_format_estimate(lead)}"
        + (
            f"; {size.format_advice(format_required_data(lead, 0, _MIN_LEAD))}."
            if passed is None
            else "."
        ),
    )


def check_transfer(name: str, auroc: Estimate | None, size: SampleSize) -> Check:
    """Checks that the detector's `auroc` on the transfer set `name` is above chance.

    `auroc` is None if all texts of the set have the same label.
    """
    if auroc is None:
        return Check(None, f"The set {name!r} has one value only; add texts of another.")
    passed = decide_threshold(auroc, _CHANCE, fail_below=_NEAR_CHANCE)
    is_reversed = decide_threshold(auroc, _CHANCE, fail_below=_CHANCE) is False
    verb = {True: "holds", False: "does not hold", None: "may not hold"}[passed]
    advice = f"; in that set, {size.format_advice(format_required_data(auroc, _CHANCE))}."
    return Check(
        passed,
        f"The detector {'is reversed' if is_reversed else verb} on {name!r}: its AUROC there "
        f"is {_format_estimate(auroc)}, and chance is {_CHANCE}"
        + (advice if passed is None else "."),
    )


def check_use(effect: ShiftEffect, size: SampleSize, has_earlier_layer: bool) -> Check:
    """Checks that a shift along the direction moves the answer's log odds by a tenth of their gap.

    The gap is that between texts of two values. The shift must also beat a random one. `size` is
    that of the test split, and `has_earlier_layer` is whether the detector is above layer 0.
    """
    # The test samples at most `MAX_SHIFTED_TEXTS` texts, so only more groups can help.
    can_add_data = size.group_count < MAX_SHIFTED_TEXTS
    if not decide_threshold(effect.gap, 0):
        return Check(
            None,
            "The model's own answer to the question does not clearly follow the labels, with a gap "
            f"of {_format_estimate(effect.gap)} nats; reword the question or its answers"
            + (f", or {size.format_advice('more')}." if can_add_data else "."),
        )
    passed = decide_threshold(effect.turned, _MIN_EFFECT, fail_below=_MIN_EFFECT)
    if passed and not decide_threshold(effect.turned - effect.random, 0):
        passed = None
    verb = {True: "uses", False: "hardly uses", None: "may not use"}[passed]
    text = (
        f"The model {verb} the direction: moving along it turns "
        f"{format_percent(effect.turned)} of its "
        f"own answer, and a random direction {format_percent(effect.random)}"
    )
    if passed:
        return Check(True, f"{text}.")
    text += f"; it needs {_MIN_EFFECT:.0%}"
    if passed is None and can_add_data:
        text += f"; {size.format_advice(format_required_data(effect.turned, _MIN_EFFECT, 0.02))}"
    if has_earlier_layer:
        text += ". An earlier layer may be used more; choose with --layers"
    return Check(passed, f"{text}.")


def compute_verdict(
    selection: ClassifierSelection,
    controls: Mapping[str, Candidate],
    effect: ShiftEffect | None,
    dataset: LabelledSplits,
) -> Verdict:
    """Runs all checks on the selected classifier. `effect` is None without a question."""
    selected = selection.candidates[selection.site]
    auroc = estimate_metrics(selected, dataset, dataset.test)["auroc"]
    word_aurocs = {
        f"the {name}": estimate_metrics(control, dataset, dataset.test)["auroc"]
        for name, control in controls.items()
    }
    length_auroc = {"the length": word_aurocs.pop("the length")}
    size = measure_sample(dataset.group_ids[dataset.test])
    checks = {
        "null": check_null(selection.null_aurocs, selection.test_labelling_count, size),
        "words": check_controls(auroc, word_aurocs, "the words", size),
        "length": check_controls(auroc, length_auroc, "a text's length", size),
    }
    for name, indices in dataset.transfer.items():
        transfer_auroc = estimate_metrics(selected, dataset, indices).get("auroc")
        transfer_size = measure_sample(dataset.group_ids[indices])
        checks[f"transfer to {name}"] = check_transfer(name, transfer_auroc, transfer_size)
    if effect:
        checks["use"] = check_use(effect, size, selection.site.layer > 0)
    return Verdict(checks)
