"""Fits directions, scales them to the budget, and chooses among them without the test contrasts.

Each value has its own choice, among the edits that `steer`, `attach` and an export can all make.
`do` is not one, so it is chosen only if no other method steers. Below a coefficient of 1 it
interpolates, since setting the coordinate fully may exceed the budget.
"""

import itertools
from collections.abc import Collection

import numpy as np

from geoprobe.core.errors import notify
from geoprobe.core.progress import progress
from geoprobe.finders.directions import DO, ERASURE, GRADIENT, fit_direction
from geoprobe.studies.contrast.coefficient_search import MIN_BUDGET_FRACTION, find_coefficient
from geoprobe.studies.contrast.contrast_split import ContrastSplit
from geoprobe.studies.contrast.options import ContrastOptions
from geoprobe.studies.contrast.result import ADDITIVE_METHODS, CONTROLS, METHODS
from geoprobe.studies.contrast.scoring import SteeringScorer
from geoprobe.studies.contrast.trial import SteeringTrial

_MAX_COEFFICIENT = 1000.0
_DECAY, _MAX_DECAY_STEPS = 0.7, 6  # each step halves the side effect
_MAX_CANDIDATES = 3  # the methods and layers at which lower coefficients are tried
_MEMORIZATION_WEIGHT = 1 / 3
"""The weight of the gradient's shift, where validation mostly repeats the training phrasings.

The gradient is fitted to raise those very tokens. On three such sets it had two to four times the
mean difference's shift, and steered free replies no better.
"""
_UNFAVOURED_WEIGHT = 2 / 3
"""The weight of a shift at another layer than the favoured one."""


class SteeringTuner:
    """Fits every method at every layer on construction, and ranks the trials on validation.

    Attributes:
        states, gradients: Those of the training replies by layer, each (contrasts, values, d).
        trials: Every direction, with its largest coefficient within the budget.
    """

    def __init__(
        self,
        train: ContrastSplit,
        validation: SteeringScorer,
        options: ContrastOptions,
        favoured_layer: int | None,
    ) -> None:
        self.train, self.validation, self.budget = train, validation, options.budget
        self._methods, self._favoured_layer = options.methods or METHODS, favoured_layer
        self._repeats_phrasings = validation.contrasts.compute_phrasing_overlap(train) > 0.5
        self.states = train.compute_states()
        self.gradients = self.states  # a placeholder, which only the gradient method would read
        if GRADIENT in self._methods:
            self.gradients = train.compute_gradients(list(self.states))
        self.trials = self._fit_trials(options.seed)

    def _fit_trials(self, seed: int) -> list[SteeringTrial]:
        trials = []
        last_coefficients = dict[str, float]()  # by method, to start its next search
        sites = list(itertools.product(self._methods, self.states))
        for method, layer in progress(sites, "Scaling to the budget"):
            states, gradients = self.states[layer], self.gradients[layer]
            noise = np.random.default_rng([seed, layer]).normal(size=(1, *states.shape[1:]))
            noise = np.broadcast_to(
                noise.astype(np.float32), states.shape
            )  # to share a compilation
            for value_index in range(self.train.shape[1]):
                direction = fit_direction(method, states, gradients, value_index, noise)
                trial = SteeringTrial(method, layer, value_index, direction)
                trial = self._scale_to_budget(trial, last_coefficients.get(method) or 1.0)
                last_coefficients[method] = trial.coefficient
                self.validation.compute_effects(trial)  # cached now, under the progress bar
                trials.append(trial)
        kls = [self.validation.compute_side_effect(t) for t in trials if t.method != ERASURE]
        if count := sum(kl < MIN_BUDGET_FRACTION * self.budget for kl in kls):
            notify(
                f"No dose was found at which {count} directions use up the budget; they use less."
            )
        return trials

    def _scale_to_budget(self, unit_trial: SteeringTrial, initial: float) -> SteeringTrial:
        def compute_kl(coefficient: float) -> float:
            return self.validation.compute_side_effect(unit_trial.scale(coefficient))

        maximum = 1.0 if unit_trial.method == ERASURE else _MAX_COEFFICIENT
        return unit_trial.scale(find_coefficient(compute_kl, self.budget, initial, maximum))

    def compute_shift(self, trial: SteeringTrial) -> float:
        """Returns the mean shift on the validation contrasts, in nats."""
        return float(self.validation.compute_effects(trial)[0].mean())

    def has_gain(self, trial: SteeringTrial) -> bool:
        """Returns whether `trial` raises the log probability of its value's validation replies."""
        return bool(self.validation.compute_effects(trial)[1].mean() > 0)

    def _compute_weighted_shift(self, trial: SteeringTrial) -> float:
        shift = self.compute_shift(trial)
        if trial.method == GRADIENT and self._repeats_phrasings:
            shift *= _MEMORIZATION_WEIGHT
        if self._favoured_layer not in (None, trial.layer):
            shift *= _UNFAVOURED_WEIGHT
        return shift

    def _rank_trials(self, value_index: int, methods: Collection[str]) -> list[SteeringTrial]:
        trials = [t for t in self.trials if t.value_index == value_index and t.method in methods]
        return sorted(trials, key=self._compute_weighted_shift, reverse=True)

    def _tune_coefficient(self, trial: SteeringTrial) -> SteeringTrial | None:
        """Returns `trial` at its own or a lower coefficient, with the largest shift and a gain.

        Returns None if none has a gain. The shift is unimodal, so the search stops once it falls.
        """
        best = None
        for step in range(_MAX_DECAY_STEPS + 1):
            scaled = trial.scale(_DECAY**step)
            if best and self.compute_shift(scaled) <= self.compute_shift(best):
                break
            best = scaled if self.has_gain(scaled) else best
        return best

    def _choose_trial(self, value_index: int) -> SteeringTrial:
        """Returns the best trial with a gain within the budget, or else the best at the budget."""
        ranked = self._rank_trials(value_index, ADDITIVE_METHODS)
        ranked = ranked or self._rank_trials(value_index, [DO])
        ranked = [trial for trial in ranked if trial.layer] or ranked  # llama.cpp cannot add at 0
        score = self._compute_weighted_shift
        tuned = list[SteeringTrial]()
        for trial in ranked[:_MAX_CANDIDATES]:
            if tuned and score(trial) <= max(map(score, tuned)):
                break
            if best := self._tune_coefficient(trial):
                tuned.append(best)
        return max([*tuned, *filter(self.has_gain, ranked)], key=score, default=ranked[0])

    def choose_trials(self) -> list[SteeringTrial]:
        """Returns each value's chosen method, layer and coefficient."""
        chosen = list(map(self._choose_trial, range(self.train.shape[1])))
        for value, trial in zip(self.validation.values, chosen, strict=True):
            if not self.has_gain(trial):
                notify(
                    f"Warning: no dose that was tried raises the {value!r} replies of the "
                    "validation contrasts, so steering towards them may only suppress the others."
                )
        additive_methods = set(self._methods).intersection(ADDITIVE_METHODS)
        if self._repeats_phrasings and additive_methods > {GRADIENT}:
            notify(
                "Most validation replies repeat a phrasing of the training replies. The gradient "
                "is fitted to those very words, so its shift counted for a third in the choice."
            )
        return chosen

    def select_baseline(self, method: str, chosen: SteeringTrial) -> SteeringTrial:
        """Returns the trial of `method` at the budget and its best layer, for `chosen`'s value.

        The controls, and the method of `chosen` itself, take the layer of `chosen`.
        """
        ranked = self._rank_trials(chosen.value_index, [method])
        if method in (*CONTROLS, chosen.method):
            return next(trial for trial in ranked if trial.layer == chosen.layer)
        return ranked[0]
