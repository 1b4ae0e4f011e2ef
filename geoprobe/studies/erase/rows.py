"""The types of an erasure's rows. docs/formats.md explains the fields.

`NAME_low` and `NAME_high` are the ends of an estimate's interval, and None if it has none.
"""

from typing import Any, NotRequired, TypedDict


class _RemainingEffect(TypedDict):
    left: float
    left_low: float | None
    left_high: float | None
    signed: float
    signed_low: float | None
    signed_high: float | None


class EditRow(_RemainingEffect):
    """An edit's size and main scores. `dose` is its strength, and `left` the remaining effect."""

    method: str
    matrices: int
    rank: int
    dose: float
    side_effect: float
    side_effect_low: float | None
    side_effect_high: float | None


class EditTrialRow(EditRow):
    """An edit on the validation split. `kept` is present if there is a kept task."""

    kept: NotRequired[float]
    kept_low: NotRequired[float | None]
    kept_high: NotRequired[float | None]
    best: bool


class BestEditRow(EditRow):
    """A method's best edit on the test split, under `other_` with other answers, and under
    `seen_` on the training split.
    """

    seen_left: float
    seen_left_low: float | None
    seen_left_high: float | None
    seen_signed: float
    seen_signed_low: float | None
    seen_signed_high: float | None
    related_side_effect: float | None
    related_side_effect_low: float | None
    related_side_effect_high: float | None
    other_left: float | None
    other_left_low: float | None
    other_left_high: float | None
    other_signed: float | None
    other_signed_low: float | None
    other_signed_high: float | None
    kept: float | None
    kept_low: float | None
    kept_high: float | None
    chosen: bool


class _ProbeAccuracies(TypedDict):
    probe_at_cue: float | None
    probe_at_cue_low: float | None
    probe_at_cue_high: float | None
    probe_at_last: float | None
    probe_at_last_low: float | None
    probe_at_last_high: float | None


class ProbeLayerRow(_ProbeAccuracies):
    """The probe's accuracies at one layer."""

    layer: int


class ProbeAudit(TypedDict):
    """The probe before and after the chosen edit. `skip_reason` is a `NoProbeReason`."""

    skip_reason: str | None
    word_count: int
    before: list[ProbeLayerRow]
    after: list[ProbeLayerRow]


class _MeanGap(TypedDict):
    gap: float
    gap_low: float | None
    gap_high: float | None


class AuditRow(_MeanGap, _ProbeAccuracies):
    """One model on the test split, with the probe at its best layers."""

    accuracy: float
    accuracy_low: float | None
    accuracy_high: float | None
    probe_at_cue_layer: int | None
    probe_at_last_layer: int | None
    perplexity: float
    perplexity_low: float | None
    perplexity_high: float | None


class KeptTaskRow(_MeanGap):
    """A kept task on its test split, under the chosen edit. `gap` is the baseline's."""

    task: str
    pairs: int
    kept: float
    kept_low: float | None
    kept_high: float | None
    accuracy_before: float
    accuracy_before_low: float | None
    accuracy_before_high: float | None
    accuracy_after: float
    accuracy_after_low: float | None
    accuracy_after_high: float | None


class OtherAnswersRow(_MeanGap, _RemainingEffect):
    """Two `answers` that no edit was fitted to, under the chosen edit. `gap` is the baseline's."""

    answers: list[str]
    pairs: int


class OtherAnswersAudit(TypedDict):
    """The test sentences with other answers, from the `source` "task" or "vocabulary".

    `is_erased` says whether together they pass `erased` and `not_reversed`; None if undecided.
    """

    source: str
    is_erased: bool | None
    rows: list[OtherAnswersRow]


class TokenChange(TypedDict):
    """A next token, and its probability before and after the chosen edit."""

    token: str
    before: float
    after: float


class ChangedContextRow(TypedDict):
    """A context in the related text, its KL in `bits`, and the tokens that moved most there."""

    context: str
    bits: float
    lost: TokenChange
    gained: TokenChange


class RelearningPoint(TypedDict):
    """The test pairs' `signed` after `step` steps of fine-tuning."""

    step: int
    signed: float


class Relearning(TypedDict):
    """`steps` of fine-tuning restore the effect; None if the last step of `curve` does not."""

    steps: int | None
    curve: list[RelearningPoint]


class AddedWordsRow(TypedDict):
    """The `words` and pairs of `answers` that training added to a task, to erase or to keep."""

    task: str
    is_kept: bool
    words: list[str]
    answers: list[list[str]]


class CueWordRow(TypedDict):
    """A cue word's log odds, before and after the chosen edit. `new` marks the test split."""

    word: str
    value: str
    new: bool
    before: float
    after: float


class MatrixRow(TypedDict):
    """A matrix that writes to the residual stream. `stored` has the fields of a `StoredMatrix`."""

    layer: int
    kind: str
    effect: float
    edited: bool
    stored: dict[str, Any]


class ContinuationRow(TypedDict):
    """A prompt's continuations by the baseline (`plain`) and the erased model."""

    prompt: str
    plain: str
    erased: str
