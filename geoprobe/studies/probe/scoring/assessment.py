"""Applies the same measurements to every method's subspace."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from geoprobe.core.errors import notify
from geoprobe.core.origin import Origin
from geoprobe.core.subspace import Subspace
from geoprobe.finders.fit import Fit
from geoprobe.results.pairing import Pairing
from geoprobe.scores.inner.estimates import SPILLOVER_CONTEXTS
from geoprobe.scores.inner.sweeps import DRAWS
from geoprobe.scores.intervals import Estimate, stored_interval
from geoprobe.studies.common.text.intervals import adjust_for_test_split
from geoprobe.studies.common.text.logit_table import LogitTable
from geoprobe.studies.common.text.weighted_contexts import ContextSplits
from geoprobe.studies.probe.contexts.conditions import build_condition_masks
from geoprobe.studies.probe.contexts.long_words import has_mostly_long_words
from geoprobe.studies.probe.pipeline import ProbePipeline
from geoprobe.studies.probe.result import MethodResult, Row, ScoreSummary, list_compared_fields
from geoprobe.studies.probe.scoring import measures
from geoprobe.studies.probe.scoring.candidates import tokenize_candidates
from geoprobe.studies.probe.scoring.control import ChoiceOutcome, ForcedChoice
from geoprobe.studies.probe.scoring.cost import OrdinaryText
from geoprobe.studies.probe.verdict.held_out import HeldOut

_MAX_CONTEXTS_ABOVE_RANK_1 = 1500  # the cost is quadratic in their number
_MAX_CHOICE_POSITIONS = 1000
_INNER_POOL_SIZE_PER_VALUE = 8  # each draw from the pool runs the network

type Estimates = dict[str, Estimate]


def summarize_estimates(estimates: Estimates) -> ScoreSummary:
    """Returns the estimates' values and 95% intervals as JSON data."""
    return {
        "scores": {field: float(estimate.value) for field, estimate in estimates.items()},
        "intervals": {field: stored_interval(estimate) for field, estimate in estimates.items()},
    }


class Assessment(NamedTuple):
    """One method's result, with the estimates that paired differences and the verdict need."""

    result: MethodResult  # without `differences` and `variation`
    estimates: Estimates  # named as in `Run.to_rows`
    held_out: Estimates  # of the fit without the held-out lexemes, without a prefix
    columns: dict[str, np.ndarray]  # of `Run.examples`


def compute_differences(
    method: str, assessments: Mapping[str, Assessment]
) -> dict[str, dict[str, list[Any]]]:
    """Returns `MethodResult.differences` for `method`."""
    differences: dict[str, dict[str, list[Any]]] = {n: {} for n in assessments if n != method}
    for name, by_field in differences.items():
        for field, estimate in assessments[method].estimates.items():
            if field in assessments[name].estimates:
                difference = estimate - assessments[name].estimates[field]
                by_field[field] = [float(difference.value), *stored_interval(difference)]
    return differences


class Assessor:
    """Measures subspaces on the test contexts of `splits`, subsampled where a measure is costly."""

    def __init__(self, pipeline: ProbePipeline, splits: ContextSplits, max_rank: int) -> None:
        self._pipeline, self._splits = pipeline, splits
        model, concept, head = pipeline.model, pipeline.concept, pipeline.head
        test, pool, seed = splits.test, splits.pool, pipeline.options.seed

        max_count = _MAX_CONTEXTS_ABOVE_RANK_1 if max_rank > 1 else len(test)
        self._score_contexts = test.subsample_with_notice(
            max_count, seed, "Above rank 1 the scores use"
        )
        spillover = test if has_mostly_long_words(test) else test.take(~test.is_long)
        spillover = spillover.subsample_with_notice(SPILLOVER_CONTEXTS, seed, "Spillover uses")
        anywhere = splits.everywhere.subsample_with_notice(
            SPILLOVER_CONTEXTS, seed, "Spillover anywhere uses"
        )
        self._spillover_inputs = {
            field: (contexts, head, LogitTable(model.unembed, contexts.states, len(head.bias)))
            for field, contexts in (("spillover", spillover), ("spillover_anywhere", anywhere))
        }
        max_count = _MAX_CHOICE_POSITIONS if splits.source.get("every_position") else len(test)
        choices = test.subsample_with_notice(
            max_count, seed, "Forced choice and the table of examples use"
        )
        self._candidates = tokenize_candidates(
            model, concept, head, choices, pipeline.options.cache
        )
        if test.site and max_rank > 1:
            pool = pool.subsample_by_value(_INNER_POOL_SIZE_PER_VALUE, seed)
            if len(test) > DRAWS:
                notify(f"Above rank 1, h∥ is drawn from {DRAWS} of {len(test):,} test contexts.")
        self.forced_choice = ForcedChoice(self._candidates, concept, head, pool)

    @functools.cached_property
    def _baselines(self) -> Estimates:
        return {
            "probe_accuracy": measures.estimate_probe_accuracy(None, self._splits),
            "majority_accuracy": measures.estimate_majority_accuracy(self._splits),
        }

    def _adjust_intervals(self, estimates: Estimates) -> Estimates:
        return {
            field: adjust_for_test_split(e, self._splits.source) for field, e in estimates.items()
        }

    def estimate_scores(self, subspace: Subspace, held_out: HeldOut | None = None) -> Estimates:
        """Returns the information scores and their fractions, on all words or those `held_out`."""
        test, head = self._score_contexts, self._pipeline.head
        if held_out:
            test, head = held_out.reweight_test(test), held_out.head
        return self._adjust_intervals(measures.estimate_information(subspace, test, head))

    def _score_conditions(
        self, subspace: Subspace, outcome: ChoiceOutcome
    ) -> dict[str, ScoreSummary]:
        """Returns the scores and control rates within each condition of `by`.

        A condition's contexts are paired only with each other, but do draws from the whole pool.
        """
        by, head, contexts = self._pipeline.options.by, self._pipeline.head, self._score_contexts
        if by is None:
            return {}
        test_masks, score_masks, choice_masks = (
            build_condition_masks(by, each.examples)
            for each in (self._splits.test, contexts, self._candidates.contexts)
        )
        summaries: dict[str, ScoreSummary] = {}
        for name, mask in test_masks.items():
            estimates = self.forced_choice.estimate_rates(outcome, choice_masks.get(name, False))
            if name in score_masks:
                test = dataclasses.replace(contexts, weights=contexts.weights * score_masks[name])
                estimates = measures.estimate_information(subspace, test, head) | estimates
            summary = summarize_estimates(self._adjust_intervals(estimates))
            summaries[name] = {"contexts": int(mask.sum()), **summary}
        return summaries

    def assess_fit(self, fit: Fit, text: OrdinaryText) -> Assessment:
        """Takes every measurement of one subspace that needs no second fit."""
        subspace, pipeline, splits = fit.subspace, self._pipeline, self._splits
        scores = self.estimate_scores(subspace)
        for field, inputs in self._spillover_inputs.items():
            scores[field] = measures.measure_spillover(subspace, *inputs)
        scores["explained_variance"] = measures.estimate_explained_variance(subspace, splits.test)
        outcome = self.forced_choice.run_interventions(subspace)
        control = self.forced_choice.estimate_rates(outcome) | self._baselines
        control["erased_probe_accuracy"] = measures.estimate_probe_accuracy(subspace, splits)
        estimates = self._adjust_intervals(scores | control)
        summary = summarize_estimates(estimates)
        moved_words = measures.find_moved_words(subspace, splits, pipeline.head, pipeline.model)
        origin = subspace.origin or Origin.from_identity(pipeline.model.identity(), pipeline.layer)
        result = MethodResult(
            subspace=dataclasses.replace(subspace, origin=origin),
            converged=fit.converged,
            history=fit.history.tolist(),
            scores={field: summary["scores"][field] for field in scores},
            control={field: summary["scores"][field] for field in control},
            intervals=summary["intervals"],
            held_out={},
            differences={},
            words=dict(zip(pipeline.concept.values, moved_words, strict=True)),
            cost=text.measure_cost(subspace),
            conditions=self._score_conditions(subspace, outcome),
            variation={},
        )
        points = np.asarray(subspace.coordinates(self._candidates.contexts.states), float).round(4)
        columns = {f"coordinate_{axis + 1}": column for axis, column in enumerate(points.T[:2])}
        return Assessment(result, estimates, {}, columns | outcome.columns)

    def assess_method(self, method: str, text: OrdinaryText) -> Assessment:
        """Fits and measures `method`, and scores a second fit on the held-out words."""
        assessment = self.assess_fit(self._pipeline.trainer.fit(method), text)
        if not (held_out := self._pipeline.held_out):
            return assessment
        refit = held_out.trainer.fit(method)
        scores = self.estimate_scores(refit.subspace, held_out)
        summary: ScoreSummary = {**summarize_estimates(scores), "converged": refit.converged}
        return assessment._replace(
            result=dataclasses.replace(assessment.result, held_out=summary),
            estimates=assessment.estimates | {f"held_out_{f}": e for f, e in scores.items()},
            held_out=scores,
        )

    def build_pairing(self, assessments: Mapping[str, Assessment]) -> Pairing:
        """Returns what `compare` needs for paired differences between runs."""
        test, fields = self._splits.test, list_compared_fields(self._pipeline.concept.values)
        estimates = {
            f"{name}/{field}": estimate
            for name, assessment in assessments.items()
            for field, estimate in assessment.estimates.items()
            if field in fields
        }
        return Pairing.from_estimates(
            [(str(e.context), e.fact) for e in test.examples], test.groups, estimates
        )

    def build_example_rows(self, assessments: Mapping[str, Assessment]) -> list[Row]:
        """Returns a row for each test context of forced choice, with the input's extra columns."""
        columns = {key: each.tolist() for key, each in self.forced_choice.baseline.columns.items()}
        for name, assessment in assessments.items():
            columns |= {f"{name}_{key}": each.tolist() for key, each in assessment.columns.items()}
        contexts = self._candidates.contexts
        weights = contexts.weights / contexts.weights.sum()
        rows = []
        for index, example in enumerate(contexts.examples):
            inputs = {
                "context": str(example.context),
                "fact": example.fact,
                "foil": example.foil or "",
                "suffix": example.suffix,
                "value": self._pipeline.concept.values[example.value],
                "forms": " / ".join(filter(None, self._candidates.forms[index] or ())),
                "group": example.group,
                "weight": float(weights[index]),
            }
            outputs = {key: column[index] for key, column in columns.items()}
            extra = {
                f"input_{key}" if key in inputs or key in outputs else key: text
                for key, text in example.extra.items()
            }
            rows.append(inputs | extra | outputs)
        return rows
