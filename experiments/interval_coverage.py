"""How often the 95% intervals cover the true values. Pass --sampled for the default job's size.

Real contexts serve as the population, so the true values are known. Each trial draws as many of
its strings as a test split has, with replacement. A coverage is that of the trials that have an
interval, and the share of those without one is given beside it.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from absl import flags
from matplotlib.figure import Figure

from geoprobe.cli.shell import Flags
from geoprobe.core.progress import progress
from geoprobe.finders.causal import likeliest_words
from geoprobe.scores.affine.estimates import estimate_spillover
from geoprobe.scores.intervals import Estimate, proportion
from geoprobe.studies.common.text.intervals import adjust_for_test_split
from geoprobe.studies.common.text.weighted_contexts import WeightedContexts
from geoprobe.studies.probe.scoring import candidates, measures
from geoprobe.studies.probe.scoring.control import ForcedChoice
from support.drawing import COLOURS, legend_below, panels
from support.experiment import Experiment
from support.launch import experiment_from, launch

Measure = Callable[[np.ndarray, np.ndarray, np.ndarray], Mapping[str, Estimate]]
"""Estimates from rows of the population, their weights and their groups."""

_METHODS = ("causal", "leace", "random")
_ROUNDING = 1e-6
_ENOUGH = 88  # percent


def _summary(truth: float, intervals: list[tuple[float, float]], trials: int) -> dict[str, Any]:
    """The share of trials whose interval is `absent`, and the others' coverage and median width."""
    found = {"truth": truth, "absent": 1 - len(intervals) / trials}
    if not intervals:
        return found | {"coverage": None, "width": None}
    low, high = np.transpose(intervals)
    covered = (low - _ROUNDING <= truth) & (truth <= high + _ROUNDING)
    return found | {"coverage": float(covered.mean()), "width": float(np.median(high - low))}


def coverage(
    measure: Measure, population: WeightedContexts, *, groups: int, trials: int, seed: int
) -> dict[str, dict[str, Any]]:
    """Each field's true value, and how the trials' intervals did; see `_summary`."""
    truth = measure(np.arange(len(population)), population.weights, population.groups)
    members = [np.flatnonzero(population.groups == name) for name in np.unique(population.groups)]
    draws = np.random.default_rng(seed).integers(len(members), size=(trials, groups))
    most = max(sum(len(members[index]) for index in draw) for draw in draws)
    intervals: dict[str, list[tuple[float, float]]] = {field: [] for field in truth}
    for draw in progress(draws, "Simulating"):
        rows = np.concatenate([members[index] for index in draw])
        names = np.repeat(np.arange(groups), [len(members[index]) for index in draw])
        # Rows without weight give every trial one shape, and so one compilation.
        weights = np.pad(population.weights[rows], (0, most - len(rows)))
        estimates = measure(np.resize(rows, most), weights, np.resize(names, most))
        for field, estimate in estimates.items():
            if estimate.has_interval:
                intervals[field].append(estimate.interval())
    return {field: _summary(truth[field].value, intervals[field], trials) for field in truth}


def simulate_splits(experiment: Experiment, trials: int) -> dict[str, Any]:
    """For speed, spillover here is over the 1,500 likeliest other words."""
    splits, head = experiment.splits, experiment.head
    every = experiment.corpus.contexts
    population = every.take(~every.is_long)
    groups = len(set(splits.test.groups) & set(population.groups))
    fewer_words = likeliest_words(population.subsample(256, 0).states, head)
    choices = candidates.tokenize_candidates(
        experiment.model, experiment.concept, head, population, True
    )
    choice = ForcedChoice(choices, experiment.concept, head, splits.pool)
    subspaces = {method: experiment.trainer.fit(method).subspace for method in _METHODS}
    columns = {
        method: choice.run_interventions(subspace).columns for method, subspace in subspaces.items()
    }

    def measure(rows: np.ndarray, weights: np.ndarray, groups: np.ndarray) -> dict[str, Estimate]:
        sample = WeightedContexts(states=population.states[rows], weights=weights, groups=groups)

        def rate(column: np.ndarray, among: Any = True) -> Estimate:
            hits = np.nan_to_num(column[rows].astype(float)) > 0.5
            return proportion(hits, weights * choices.is_scored[rows] * among, groups)

        found, right = {}, choice.baseline.columns["correct"][rows] == 1
        for method, subspace in subspaces.items():
            by_field = measures.estimate_information(subspace, sample, head)
            by_field["spillover"] = estimate_spillover(
                subspace, sample.states, fewer_words, weights, groups
            )
            by_field["accuracy"] = rate(choice.baseline.columns["correct"])
            by_field["erased_accuracy"] = rate(columns[method]["erased_correct"])
            for value, name in enumerate(experiment.concept.values):
                opposite = population.values[rows] != value
                by_field[f"do_turned_{name}"] = rate(
                    columns[method][f"do_{name}"], opposite & right
                )
            found[method] = {
                field: adjust_for_test_split(e, splits.source) for field, e in by_field.items()
            }
        first, second = (found[method] for method in _METHODS[:2])
        differing = [field for field in first if field not in ("total", "accuracy")]
        found["causal - leace"] = {field: first[field] - second[field] for field in differing}
        return {
            f"{name}: {field}": e
            for name, by_field in found.items()
            for field, e in by_field.items()
        }

    simulate = functools.partial(
        coverage, measure, population, groups=groups, trials=trials, seed=experiment.options.seed
    )
    settings = experiment.describe() | {"trials": trials, "groups": groups}
    return {"settings": settings, "fields": experiment.point(["coverage", trials], simulate)}


def draw(results: dict[str, Any]) -> Figure:
    """Coverage against the size of the true value, with lines at 95% and at the least allowed."""
    figure, ((axes,),) = panels(1, 1, (7, 4))
    names = dict.fromkeys(key.partition(":")[0] for key in results["fields"])
    for name, colour in zip(names, COLOURS, strict=False):
        rows = [row for key, row in results["fields"].items() if key.startswith(f"{name}:")]
        rows = [row for row in rows if row["coverage"] is not None]
        sizes = [max(abs(row["truth"]), 1e-5) for row in rows]
        axes.plot(sizes, [100 * row["coverage"] for row in rows], "o", color=colour, label=name)
    axes.axhline(95, color=COLOURS[-1], linewidth=0.8)
    axes.axhline(_ENOUGH, color=COLOURS[-1], linewidth=0.8, linestyle=":")
    axes.set(xscale="log", xlabel="size of the true value", ylabel="coverage, %")
    legend_below(figure, axes)
    return figure


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_integer("trials", 300, "Simulated test splits.", 1, flag_values=values)


def run(options: Flags) -> dict[str, Any]:
    return simulate_splits(experiment_from(options), options.trials)


if __name__ == "__main__":
    launch("interval_coverage", __doc__, run, draw, define)
