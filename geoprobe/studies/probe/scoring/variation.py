"""Measures how much a fit varies when the same contexts are split and fitted with other seeds."""

import dataclasses
from collections.abc import Mapping

from geoprobe.core.errors import without_notices
from geoprobe.core.progress import progress
from geoprobe.core.subspace import angle
from geoprobe.studies.common.text.weighted_contexts import ContextSplits
from geoprobe.studies.probe.pipeline import ProbePipeline
from geoprobe.studies.probe.result import SeedVariation
from geoprobe.studies.probe.scoring.assessment import Assessment, Assessor


def split_with_other_seeds(pipeline: ProbePipeline) -> dict[int, ContextSplits]:
    """Splits the corpus with each further seed. A split may be refused, so call this first."""
    first, count = pipeline.options.seed, pipeline.options.seeds
    with without_notices():  # they would repeat the first split's, with other counts
        return {seed: pipeline.corpus.split(seed) for seed in range(first + 1, first + count)}


def measure_variation(
    pipeline: ProbePipeline,
    assessments: Mapping[str, Assessment],
    other_splits: Mapping[int, ContextSplits],
    max_rank: int,
) -> dict[str, SeedVariation]:
    """Refits each method of `assessments`, which are the first seed's, on the `other_splits`."""
    if not other_splits:
        return {}
    fits_by_method = {name: [(a.result.subspace, a.estimates)] for name, a in assessments.items()}
    with without_notices():
        for seed in progress(list(other_splits), "Refitting"):
            splits = pipeline.move_to_site(other_splits[seed], seed)
            trainer = dataclasses.replace(pipeline.trainer, train=splits.train, seed=seed)
            assessor = Assessor(pipeline, splits, max_rank)
            for name, fits in fits_by_method.items():
                subspace = trainer.fit(name).subspace
                outcome = assessor.forced_choice.run_interventions(subspace)
                control = assessor.forced_choice.estimate_rates(outcome)
                fits.append((subspace, assessor.estimate_scores(subspace) | control))
    return {
        name: {
            "seeds": [pipeline.options.seed, *other_splits],
            "scores": {
                field: [float(estimates[field].value) for _, estimates in fits]
                for field in fits[-1][1]
                if all(field in estimates for _, estimates in fits)
            },
            "angles": [[0.0 if a is b else angle(a, b) for b, _ in fits] for a, _ in fits],
        }
        for name, fits in fits_by_method.items()
    }
