"""Runs `probe`: fits each method's subspace for a concept, scores it, and gives a verdict."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from geoprobe.core.errors import InputError, notify
from geoprobe.core.subspace import Subspace
from geoprobe.core.threads import side_by_side
from geoprobe.data.tables.passages import read_text
from geoprobe.finders.table import GIVEN, check_methods, without
from geoprobe.finders.training import adopt
from geoprobe.models.model import Model
from geoprobe.models.text.chat import Templated
from geoprobe.results.rendering.columns import format_magnitude
from geoprobe.results.verdict import MIN_TOTAL_BITS
from geoprobe.studies.common.given_subspace import load_given_subspace
from geoprobe.studies.probe.checks import decide_verdict
from geoprobe.studies.probe.contexts.corpus import list_text_files
from geoprobe.studies.probe.options import ProbeOptions
from geoprobe.studies.probe.pipeline import ProbePipeline
from geoprobe.studies.probe.result import MethodResult, Pool, Run
from geoprobe.studies.probe.scoring.assessment import Assessor, compute_differences
from geoprobe.studies.probe.scoring.cached_scores import ProbeScores, get_cached_scores
from geoprobe.studies.probe.scoring.cost import OrdinaryText
from geoprobe.studies.probe.scoring.variation import measure_variation, split_with_other_seeds

_AFFINE_METHODS = [name for name in without("remainder") if name != "probe"]  # `inlp` equals it
_INNER_METHODS = ["pattern", "leace", "inlp", "rlace", "mean-difference", "random"]
_MIN_CONTEXTS, _MIN_GROUPS = 100, 30
_MAX_PERPLEXITY_RATIO = 1.5  # an erasure that multiplies the perplexity by more gets a warning


def _select_methods(pipeline: ProbePipeline) -> list[str]:
    methods = pipeline.options.methods
    if methods is None:
        return list(_AFFINE_METHODS if pipeline.is_affine else _INNER_METHODS)
    return check_methods(methods, without("remainder" if pipeline.is_affine else "head"))


def _read_ordinary_text(model: Model, options: ProbeOptions) -> list[str] | None:
    if options.ordinary_text is None:
        return None
    lines = read_text(options.ordinary_text, options.columns)
    if lines and model.masked:
        raise InputError(f"{model.name} is a masked model, which takes no --ordinary-text.")
    return lines


def _notify_limitations(pipeline: ProbePipeline, results: Mapping[str, MethodResult]) -> None:
    weights = pipeline.splits.test.weights.astype(float)
    effective_size = weights.sum() ** 2 / (weights @ weights)
    group_count = len(set(pipeline.splits.test.groups))
    if effective_size < _MIN_CONTEXTS or group_count < _MIN_GROUPS:
        notify(
            f"Warning: the test split is worth only {effective_size:.0f} contexts, from "
            f"{group_count} sentences or strings, so its scores are unreliable; give more examples "
            "or text, or raise --tokens."
        )
    first = next(iter(results.values()))
    subjects = {"the concept": first.scores, "the held-out lexemes": first.held_out.get("scores")}
    for subject, scores in subjects.items():
        if scores and scores["total"] < MIN_TOTAL_BITS:
            notify(
                f"Warning: the states hold only {scores['total']:.4f} bits about {subject}, "
                "so shares of that total mean little."
            )
    for name, result in results.items():
        if not result.converged:
            notify(f"Warning: the fit of {name} did not converge.")
        if result.held_out and not result.held_out["converged"]:
            notify(f"Warning: the fit of {name} on half the lexemes did not converge.")
        if result.subspace.rank != pipeline.rank:
            notify(f"{name} has its own rank of {result.subspace.rank}, not {pipeline.rank}.")
    before = first.cost["scores"]["perplexity"]
    after = {name: result.cost["scores"]["erased_perplexity"] for name, result in results.items()}
    max_perplexity = _MAX_PERPLEXITY_RATIO * before
    if costly := [
        f"{format_magnitude(n)} ({name})" for name, n in after.items() if n > max_perplexity
    ]:
        notify(
            f"Warning: erasure harms the model at large. On ordinary text it takes the perplexity "
            f"from {format_magnitude(before)} to {', '.join(costly)}."
        )
    counts = {name: condition["contexts"] for name, condition in first.conditions.items()}
    if small := [f"{name} ({count})" for name, count in counts.items() if count < _MIN_GROUPS]:
        notify(f"These conditions have too few test contexts to rely on: {', '.join(small)}.")


def _compute_scores(
    pipeline: ProbePipeline,
    names: Sequence[str],
    main_method: str,
    ordinary_lines: Sequence[str] | None,
    given: Subspace | None,
) -> ProbeScores:
    """Splits the corpus, fits and scores the methods `names`, and judges `main_method`."""
    max_rank = max(pipeline.rank, len(pipeline.concept.values) - 1, given.rank if given else 0)
    splits = pipeline.splits
    text = OrdinaryText.select(pipeline, ordinary_lines)
    other_splits = split_with_other_seeds(pipeline)
    assessor = Assessor(pipeline, splits, max_rank)
    trainer, held_out = pipeline.trainer, pipeline.held_out
    jobs = [functools.partial(assessor.assess_method, name, text) for name in names]
    outputs = side_by_side(jobs, "Fitting and scoring", at_once=pipeline.is_affine)
    assessments = dict(zip(names, outputs, strict=True))
    variations = measure_variation(pipeline, assessments, other_splits, max_rank)
    if given:
        fit = adopt(given, trainer.train.states, trainer.train.weights)
        assessments[GIVEN] = assessor.assess_fit(fit, text)
    verdict = decide_verdict(pipeline, assessor, main_method, assessments[main_method])
    results = {
        name: dataclasses.replace(
            assessment.result,
            differences=compute_differences(name, assessments),
            variation=variations.get(name, {}),
        )
        for name, assessment in assessments.items()
    }
    _notify_limitations(pipeline, results)
    pool = splits.pool
    return ProbeScores(
        methods=results,
        verdict=verdict,
        pool=Pool(states=pool.states, values=pool.values, weights=pool.weights.astype(np.float32)),
        examples=assessor.build_example_rows(assessments),
        pairing=assessor.build_pairing(assessments),
        settings={
            "ordinary_text": {"kind": text.kind, "tokens": len(text)},
            "contexts": {name: len(getattr(splits, name)) for name in ("train", "pool", "test")},
            "words_held_out": held_out.words if held_out and names else [],
        },
    )


def run_probe(model: Model, options: ProbeOptions) -> Run:
    """Runs the study. Every input is checked before the model runs."""
    pipeline = ProbePipeline(model, options)
    layer, concept = pipeline.layer, pipeline.concept
    names = _select_methods(pipeline)
    ordinary_lines = _read_ordinary_text(model, options)
    given = load_given_subspace(
        options.subspace, model, [layer], model.network.output_layer[0].shape[1]
    )
    rank = pipeline.rank
    # The main method is fixed beforehand, and never selected by its test score.
    main_method = GIVEN if given else "causal" if "causal" in names else names[0]
    compute = functools.partial(
        _compute_scores, pipeline, names, main_method, ordinary_lines, given
    )
    scores = get_cached_scores(pipeline, ordinary_lines, given, compute)

    text_files = None if ordinary_lines is None else list_text_files(options.ordinary_text)
    settings = options.to_settings(
        model,
        model_layers=model.layers,
        concept=concept.name,
        source=pipeline.corpus.source,
        layer=layer,
        methods=names,
        main_method=main_method,
        rank=rank,
        concept_flags=None if concept.flags is None else dict(concept.flags),
        columns=options.columns or {},
        chat=any(isinstance(e.context, Templated) for rows in pipeline.examples for e in rows),
        space={"asked": options.space, "usual": pipeline.partition.space},
        ordinary_text=scores.settings["ordinary_text"] | {"files": text_files},
        contexts=scores.settings["contexts"],
        words_scored=len(pipeline.partition.spelled),
        words_set_aside=pipeline.partition.set_aside,
        words_held_out=scores.settings["words_held_out"],
    )
    return Run(
        settings=settings,
        verdict=scores.verdict,
        concept=concept,
        methods=scores.methods,
        pool=scores.pool,
        examples=scores.examples,
        pairing=scores.pairing,
    )
