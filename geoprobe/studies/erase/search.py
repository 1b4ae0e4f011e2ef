"""Chooses each method's matrices and strength on the validation pairs and text."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from geoprobe.core.weight_edit import WeightEdit
from geoprobe.models.model import Model
from geoprobe.models.readouts.runner import open_network
from geoprobe.scores.intervals import Estimate, as_columns
from geoprobe.studies.erase.fitting import EditFitter
from geoprobe.studies.erase.reference_text import ReferenceText
from geoprobe.studies.erase.result import MEAN_DIFFERENCE, MIN_KEPT, RANDOM, TRAINED
from geoprobe.studies.erase.task_scores import TaskScores, collect_estimates
from geoprobe.studies.erase.training import ErasureTrainer

_BUDGET_FRACTION = 0.85  # that validation may use, since other text may cost a little more
_BACKOFF_FACTOR = 0.9  # a lowered strength is this fraction of the largest within the limits
_MAX_BACKOFF_STEPS = 6
_LEFT_TOLERANCE = 0.01  # an edit that costs more must lower `left` by more than this
_NEGLIGIBLE_LEFT = 0.02  # training stops here
_INITIAL_MATRIX_COUNT = 2
_INITIAL_RANDOM_RANK = 4


@dataclasses.dataclass(frozen=True, eq=False)
class EditTrial:
    """One edit with its `estimates`, by the names of their fields in the result's rows."""

    method: str
    edit: WeightEdit
    estimates: dict[str, Estimate]

    @property
    def side_effect(self) -> float:
        """The KL divergence on ordinary text, in bits a token."""
        return self.estimates["side_effect"].value

    @property
    def kept(self) -> float:
        """The least fraction that remains of a kept task's gap; 1 without such tasks."""
        return self.estimates["kept"].value if "kept" in self.estimates else 1

    def to_row(self) -> dict[str, Any]:
        """Returns the fields of an `EditRow`, and those of any further estimates."""
        size = {"matrices": len(self.edit.changes), "rank": self.edit.rank, "dose": self.edit.dose}
        return {"method": self.method, **size, **as_columns(self.estimates)}


def _select_best(trials: Sequence[EditTrial]) -> EditTrial:
    """Returns the trial with the least side effect among those with about the minimum `left`."""
    max_left = min(trial.estimates["left"].value for trial in trials) + _LEFT_TOLERANCE
    candidates = [trial for trial in trials if trial.estimates["left"].value <= max_left]
    return min(candidates, key=lambda trial: trial.side_effect)


@dataclasses.dataclass(eq=False)
class EditSearch:
    """Searches for each method's best edit on the validation split, and records all `trials`."""

    model: Model
    fitter: EditFitter
    trainer: ErasureTrainer | None
    baseline: TaskScores
    kept_baselines: Sequence[TaskScores]
    text: ReferenceText
    budget: float
    on_trial: Callable[[], Any]

    def __post_init__(self) -> None:
        self._max_side_effect = _BUDGET_FRACTION * self.budget
        self.trials: list[EditTrial] = []

    def _try_edit(self, method: str, edit: WeightEdit) -> EditTrial:
        erased_model = self.model.with_network(open_network(self.model).erased(edit))
        estimates = collect_estimates(
            self.baseline.measure_erased(erased_model),
            [baseline.measure_erased(erased_model) for baseline in self.kept_baselines],
            side_effect=self.text.measure_cost(erased_model).side_effect,
        )
        self.trials.append(EditTrial(method, edit, estimates))
        self.on_trial()
        return self.trials[-1]

    def _compute_max_scale_factor(self, trial: EditTrial) -> float:
        """Returns the largest factor on the trial's strength within the budget and `MIN_KEPT`.

        The side effect is about quadratic in the strength, and a kept task's loss about linear.
        """
        budget_factor = (self._max_side_effect / max(trial.side_effect, 1e-12)) ** 0.5
        return min(budget_factor, (1 - MIN_KEPT) / max(1 - trial.kept, 1e-12))

    def _back_off(self, trial: EditTrial, fit_edit: Callable[[float], WeightEdit]) -> EditTrial:
        """Tries `fit_edit` at lower strengths than that of `trial`, until one is within limits."""
        for _ in range(_MAX_BACKOFF_STEPS):
            scale_factor = self._compute_max_scale_factor(trial)
            if scale_factor >= 1:
                return trial
            strength = float(f"{trial.edit.dose * scale_factor * _BACKOFF_FACTOR:.2g}")
            trial = self._try_edit(trial.method, fit_edit(strength))
        return self._try_edit(trial.method, fit_edit(0.0))

    def _try_with_backoff(
        self, method: str, fit_edit: Callable[[float], WeightEdit], strength: float
    ) -> EditTrial:
        return self._back_off(self._try_edit(method, fit_edit(strength)), fit_edit)

    def _search_trained(self) -> EditTrial:
        """Returns the best checkpoint within the limits, or the last at a strength within them."""
        assert self.trainer
        candidates = []
        for edit in self.trainer.train():
            trial = self._try_edit(TRAINED, edit)
            self.trainer.adapt_loss(trial.side_effect / self._max_side_effect, trial.kept)
            if self._compute_max_scale_factor(trial) >= 1:
                candidates.append(trial)
                if trial.estimates["left"].value <= _NEGLIGIBLE_LEFT:
                    break
        last = self._back_off(trial, lambda strength: edit._replace(dose=strength))
        return _select_best([*candidates, last])

    def _search_matrix_count(self, method: str) -> EditTrial:
        """Returns a method's best trial, doubling the number of matrices while `left` falls."""
        ranking, strength = self.fitter.ranking, 1.0
        trials = list[EditTrial]()
        for count in (_INITIAL_MATRIX_COUNT * 2**power for power in itertools.count()):
            fit_edit = functools.partial(self.fitter.fit_sequentially, method, ranking[:count])
            trials.append(self._try_with_backoff(method, fit_edit, strength))
            strength = trials[-1].edit.dose
            has_stalled = len(trials) > 2 and _select_best(trials) is not trials[-1]
            if count >= len(ranking) or has_stalled:
                break
        return _select_best(trials)

    def _search_mean_difference(self) -> EditTrial:
        """Returns the best trial of means at the cue in three layers, or at the last token."""
        third, two_thirds = self.model.layers // 3, 2 * self.model.layers // 3
        sites = {(0, True), (third, True), (two_thirds, True), (two_thirds, False)}
        fits = [functools.partial(self.fitter.fit_mean_difference, *site) for site in sorted(sites)]
        return _select_best([self._try_with_backoff(MEAN_DIFFERENCE, fit, 1.0) for fit in fits])

    def _search_control(self, chosen: EditTrial, seed: int) -> EditTrial:
        """Returns a random edit of the matrices of `chosen`, with about the same side effect."""
        sample_edit = functools.partial(self.fitter.sample_edit, list(chosen.edit.changes), seed)
        max_rank = max(open_network(self.model).width // 2, 1)
        rank = min(_INITIAL_RANDOM_RANK, max_rank)
        trial = self._try_edit(RANDOM, sample_edit(rank, 1.0))
        if 0 < trial.side_effect < chosen.side_effect:
            rank = min(int(1.5 * rank * chosen.side_effect / trial.side_effect) + 1, max_rank)
            trial = self._try_edit(RANDOM, sample_edit(rank, 1.0))
        if trial.side_effect > chosen.side_effect:
            strength = float(f"{(chosen.side_effect / trial.side_effect) ** 0.5:.2g}")
            trial = self._try_edit(RANDOM, sample_edit(rank, strength))
        return trial

    def run_methods(self, methods: Sequence[str], seed: int) -> tuple[dict[str, EditTrial], str]:
        """Returns the best trial of each of `methods`, and the chosen method.

        The mean difference is there for comparison, and is chosen only if no other method can be.
        """
        best_trials = {
            method: self._search_trained()
            if method == TRAINED
            else self._search_matrix_count(method)
            for method in methods
            if method not in (MEAN_DIFFERENCE, RANDOM)
        }
        candidates = list(best_trials.values())
        if MEAN_DIFFERENCE in methods:
            best_trials[MEAN_DIFFERENCE] = self._search_mean_difference()
        chosen = _select_best(candidates or [best_trials[MEAN_DIFFERENCE]])
        if RANDOM in methods:
            best_trials[RANDOM] = self._search_control(chosen, seed)
        return best_trials, chosen.method
