"""Scores a direction at a coefficient, on one split of the contrasts and the unrelated prompts."""

import dataclasses
from collections.abc import Sequence
from typing import cast

import numpy as np

from geoprobe.finders.directions import against_others
from geoprobe.scores.intervals import NON_NEGATIVE, Estimate, as_columns
from geoprobe.studies.contrast.cached_model import CachedReplies
from geoprobe.studies.contrast.contrast_split import ContrastSplit, estimate_mean
from geoprobe.studies.contrast.result import SteeringRow, SteeringScoreRow
from geoprobe.studies.contrast.trial import SteeringTrial


@dataclasses.dataclass(frozen=True)
class SteeringScorer:
    """Scores trials on `contrasts`, and on the model's own replies to `unrelated` prompts."""

    values: Sequence[str]
    contrasts: ContrastSplit
    unrelated: CachedReplies

    def compute_effects(self, trial: SteeringTrial) -> tuple[np.ndarray, np.ndarray]:
        """Returns each contrast's shift and gain, in nats.

        The gain is the increase in the log probability of the reply of the trial's value. The shift
        is the gain minus the mean increase for the other replies.
        """
        batch = self.contrasts.batch
        token_deltas = batch.compute_log_prob_deltas(trial)
        deltas = np.bincount(batch.reply_indices, token_deltas).reshape(self.contrasts.shape)
        return against_others(deltas, trial.value_index), deltas[:, trial.value_index]

    def compute_side_effect(self, trial: SteeringTrial) -> float:
        """Returns the mean KL from the unedited model, in bits a token."""
        return float(self.unrelated.compute_kl(trial).mean())

    def estimate_scores(self, trials: Sequence[SteeringTrial]) -> dict[str, Estimate]:
        """Estimates the shift, the gain and the side effect, each averaged over `trials`."""
        shifts, gains = np.mean(list(map(self.compute_effects, trials)), axis=0)
        kl = np.mean([self.unrelated.compute_kl(t) for t in trials], axis=0)
        side_effect = estimate_mean(kl, self.unrelated.reply_indices)
        return {
            "shift": self.contrasts.estimate_mean(shifts),
            "gain": self.contrasts.estimate_mean(gains),
            "side_effect": side_effect.with_bounds(NON_NEGATIVE),
        }

    def build_steering_row(self, trial: SteeringTrial) -> SteeringRow:
        """Returns the fields that identify `trial`."""
        value, coefficient = self.values[trial.value_index], trial.coefficient
        return SteeringRow(method=trial.method, layer=trial.layer, value=value, dose=coefficient)

    def build_score_row(self, trial: SteeringTrial) -> SteeringScoreRow:
        """Returns the scores of `trial`, with their intervals."""
        shifts, _ = self.compute_effects(trial)
        scores = as_columns(self.estimate_scores([trial]))
        counts = {"wrong_way": int((shifts < 0).sum()), "contrasts": len(shifts)}
        return cast(SteeringScoreRow, {**self.build_steering_row(trial), **scores, **counts})
