"""A model's scores on a task's pairs, relative to the baseline, which is the unedited model.

A pair's logit difference, `gap` in the result, is the difference between its two sentences in the
log odds of one answer.
"""

import dataclasses
from collections.abc import Iterable
from typing import Self

import numpy as np

from geoprobe.data.tasks.task import Task
from geoprobe.models.model import Model
from geoprobe.models.readouts.packed import PackedOdds
from geoprobe.models.readouts.runner import open_network
from geoprobe.scores.draws import Draws
from geoprobe.scores.intervals import NON_NEGATIVE, Estimate, proportion
from geoprobe.studies.common.pairs.clusters import assign_clusters
from geoprobe.studies.common.pairs.contexts import build_paired_contexts
from geoprobe.studies.erase.sites import append_swapped_pairs


class PairScorer:
    """A task's sentences, tokenized once, to be scored under any edit of the weights."""

    def __init__(self, model: Model, task: Task) -> None:
        paired = build_paired_contexts(model, append_swapped_pairs(task), {}, [])
        remainder = paired.remainder
        self._pair_count = len(task.pairs)
        bases, odds = paired.pairs.bases, paired.pairs.odds
        # A context belongs to its two answers, so all pairs with one base have the same contrast.
        pair_of_context = np.zeros(len(remainder.sequences), int)
        pair_of_context[bases] = np.arange(len(bases))
        sequences = [remainder.sequences[base] for base in bases]
        contrasts = odds.take((pair_of_context, None))
        self._odds = PackedOdds(remainder.network, sequences, remainder.words, bases, contrasts)

    def compute_log_odds(self, model: Model) -> np.ndarray:
        """(pairs, 2): after the base and the source, the log odds of that sentence's own answer."""
        foil_log_odds = np.asarray(self._odds.compute(open_network(model)), np.float64)
        return -foil_log_odds[: 2 * self._pair_count, 0].reshape(2, -1).T


@dataclasses.dataclass(frozen=True, eq=False)
class TaskScores:
    """One model's scores on `task`.

    Attributes:
        draws: The dependence between the pairs, for the intervals.
        log_odds: (pairs, 2): after the base and after the source, the log odds of that sentence's
            own answer against the other's.
    """

    task: Task
    scorer: PairScorer
    draws: Draws
    log_odds: np.ndarray
    baseline_log_odds: np.ndarray

    @classmethod
    def measure_baseline(cls, model: Model, task: Task) -> Self:
        """Runs the unedited `model` on `task`."""
        scorer = PairScorer(model, task)
        log_odds = scorer.compute_log_odds(model)
        return cls(task, scorer, assign_clusters(task, model.tokenizer.decode), log_odds, log_odds)

    def measure_erased(self, erased_model: Model) -> Self:
        """Returns the scores of `erased_model` on the same task, against the same baseline."""
        return dataclasses.replace(self, log_odds=self.scorer.compute_log_odds(erased_model))

    def take(self, rows: np.ndarray) -> Self:
        """Returns the scores of the pairs `rows` alone, which cannot be measured again."""
        return dataclasses.replace(
            self,
            draws=self.draws.take(rows),
            log_odds=self.log_odds[rows],
            baseline_log_odds=self.baseline_log_odds[rows],
        )

    @property
    def baseline(self) -> Self:
        """The baseline's own scores."""
        return dataclasses.replace(self, log_odds=self.baseline_log_odds)

    @property
    def logit_difference(self) -> Estimate:
        """The mean logit difference, in nats."""
        return self.draws.average(self.log_odds.sum(1))

    @property
    def absolute_ratio(self) -> Estimate:
        """The mean absolute logit difference over the baseline's; `left` in the result."""
        after, before = (self.draws.average(abs(s.log_odds.sum(1))) for s in (self, self.baseline))
        return after.share_of(before).with_bounds(NON_NEGATIVE)

    @property
    def signed_ratio(self) -> Estimate:
        """The mean logit difference over the baseline's; `signed` and `kept` in the result."""
        after, before = self.logit_difference, self.baseline.logit_difference
        return after.share_of(before) if before.value >= 0 else (-after).share_of(-before)

    @property
    def accuracy(self) -> Estimate:
        """The fraction of sentences after which the model prefers their own answer."""
        return self.draws.average((self.log_odds > 0).mean(1), proportion)


def collect_estimates(
    scores: TaskScores, kept_scores: Iterable[TaskScores], **others: Estimate
) -> dict[str, Estimate]:
    """Returns `left`, `signed`, `others`, and the minimum `kept` among any `kept_scores`."""
    estimates = {"left": scores.absolute_ratio, "signed": scores.signed_ratio, **others}
    if kept_ratios := [each.signed_ratio for each in kept_scores]:
        estimates["kept"] = min(kept_ratios, key=lambda ratio: ratio.value)
    return estimates
