"""Runs a trace: the site search, the swaps at every site, the verdict and the slower scores."""

import dataclasses
from collections.abc import Sequence

from geoprobe.core.errors import notify
from geoprobe.core.progress import progress
from geoprobe.finders.table import GIVEN
from geoprobe.models.model import Model
from geoprobe.models.readouts.runner import open_network
from geoprobe.studies.common.given_subspace import load_given_subspace
from geoprobe.studies.common.pairs.clusters import warn_of_single_clusters
from geoprobe.studies.common.pairs.selection import get_example_pair
from geoprobe.studies.common.text.spelling import check_spelling
from geoprobe.studies.trace import notices
from geoprobe.studies.trace.checks import judge_trace
from geoprobe.studies.trace.evidence import Evidence
from geoprobe.studies.trace.grid import Grid, build_grid
from geoprobe.studies.trace.isolation import IsolationScorer
from geoprobe.studies.trace.options import TraceOptions
from geoprobe.studies.trace.rank_curves import measure_rank_curves
from geoprobe.studies.trace.result import Trace
from geoprobe.studies.trace.site_search import search_sites
from geoprobe.studies.trace.sites import WHOLE, SiteIndex, get_site
from geoprobe.studies.trace.stages import ScoredCell, Stages

DEFAULT_METHODS = (WHOLE, "pattern")
_BASELINES = ("linear-das", "das", "mean-difference", "probe", "leace", "random")
_ANY_RANK_BASELINES = ("das", "random")  # the others need labels, and have a rank of their own


def _select_methods(grid: Grid) -> tuple[list[str], list[str]]:
    """Returns the methods to run at every site, and the others to run at the best sites."""
    options = grid.options
    baselines = _BASELINES if grid.train_task.values and grid.fitter.rank else _ANY_RANK_BASELINES
    mapped = list(DEFAULT_METHODS if options.methods is None else options.methods)
    compared = options.compare or []
    if options.methods is None and options.compare is None:
        compared = list(baselines)
    if options.subspace is not None:
        mapped.append(GIVEN)
    return mapped, [name for name in compared if name not in mapped]


def _select_main_method(methods: Sequence[str]) -> str | None:
    """Returns the given subspace, `pattern` or the first subspace method; never by its score."""
    order = (GIVEN, "pattern", *methods)
    return next((name for name in order if name in methods and name != WHOLE), None)


def _run_stages(
    stages: Stages,
    plan: Sequence[tuple[int, Sequence[int], str]],
    label: str,
    isolation: IsolationScorer | None,
) -> list[list[ScoredCell]]:
    """Runs and scores the swaps of each (layer, regions, method) in `plan`."""
    results = []
    for layer, regions, method in progress(plan, label):
        results.append(stages.run(layer, regions, method))
        if isolation:
            isolation.add_scores([scored.cell for scored in results[-1]])
    return results


def _add_information(
    stages: Stages, results: Sequence[list[ScoredCell]], best_sites: Sequence[SiteIndex]
) -> None:
    """Adds the information scores to the cells, and warns where they are missing or imprecise.

    If ranks are chosen by site, only `best_sites` are scored, since each then takes dozens of swaps
    of every context.
    """
    grid = stages.grid
    node_errors = list[float]()
    if grid.fitter.rank is None:
        results = [[one] for stage in results for one in stage if get_site(one.cell) in best_sites]
    for stage in progress(results if grid.test.contexts.has_concept else [], "Scoring"):
        node_errors += stages.add_information(stage)
    notices.warn_of_information(grid, [one.cell for stage in results for one in stage], node_errors)


def _sort_by_site(results: Sequence[list[ScoredCell]]) -> list[ScoredCell]:
    return sorted((one for stage in results for one in stage), key=lambda one: get_site(one.cell))


def run_trace(model: Model, options: TraceOptions) -> Trace:
    """Computes a trace, except for its notes."""
    width = open_network(model).width
    given = load_given_subspace(options.subspace, model, list(options.resolve_layers(model)), width)
    train, test = options.split(model, options.task, options.test_task)
    grid = build_grid(model, train, test, options, given)
    stages = Stages(grid)
    isolation = None if options.keep is None else IsolationScorer(stages, options.keep)
    evidence = Evidence(stages)
    accuracy = evidence.summarise_accuracy()
    check_spelling(
        model, stages.test_baseline["final"], sorted({p.base.answer for p in test.pairs})
    )
    notices.warn_of_few_groups(grid)
    warn_of_single_clusters(test, model.tokenizer.decode)

    sites = search_sites(stages)
    mapped, compared = _select_methods(grid)
    main_method = _select_main_method(mapped) or _select_main_method(compared)
    methods = dict.fromkeys([WHOLE, *mapped])
    plan = [(layer, grid.regions, method) for layer in grid.layers for method in methods]
    comparisons = [(n, [r], name) for n, r in sites.best for name in compared if name != WHOLE]
    # A method that runs only at the best sites may be the one that the verdict needs.
    plan += [step for step in comparisons if step[2] == main_method]
    results = _run_stages(stages, plan, "Tracing", isolation)
    ranks = measure_rank_curves(stages, sites.best if "pattern" in (main_method, *mapped) else [])
    cells = [scored.cell for scored in _sort_by_site(results)]
    members = grid.test.extent.members
    trace = Trace(
        settings=options.to_settings(
            model,
            model_layers=model.layers,
            pairs={"train": len(train.pairs), "test": len(test.pairs)},
            layers=grid.layers,
            regions=grid.regions,
            joined={str(index): list(each) for index, each in enumerate(members) if len(each) > 1},
            methods=mapped,
            compare=compared,
            rank=grid.fitter.rank,
            chat=train.templated,
        ),
        verdict=judge_trace(evidence, sites.judged, cells, main_method),
        pairing=evidence.build_pairing(),
        regions=grid.region_names,
        example=get_example_pair(test, members),
        accuracy=accuracy,
        cells=cells,
        sites=sites,
        main_method=main_method,
        ranks=ranks,
        subspaces={},
    )
    if options.preview:
        options.preview("\n\n".join(trace.create_report().render_text_header()))

    if compared and not sites.best:
        notify(f"No site has a clear effect, so {', '.join(compared)} were not compared.")
    remaining = [step for step in comparisons if step not in plan]
    results += _run_stages(stages, remaining, "Comparing", isolation)
    scored_cells = _sort_by_site(results)
    notices.warn_of_fits(grid, scored_cells)
    notices.warn_of_mispredictions(cells, sites.best)
    if options.information:
        _add_information(stages, results, sites.best)
    notices.warn_of_accuracy(trace)
    return dataclasses.replace(
        trace,
        pairing=evidence.build_pairing(),
        cells=[scored.cell for scored in scored_cells],
        subspaces={(*get_site(cell), cell["method"]): fit for cell, fit, _ in scored_cells if fit},
    )
