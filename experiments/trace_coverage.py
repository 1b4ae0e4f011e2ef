"""How often a trace's 95% intervals cover the true values, when its words and frames are redrawn.

A pool has every cue word of a template against every word of another value, in every frame. It is
swapped once and serves as the population. Each trial draws words and frames from it with
replacement, and pairs them as a template does.

Example:
  python experiments/trace_coverage.py --tasks number,syntaxgym.json::agr_gender
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from absl import flags
from matplotlib.figure import Figure

from geoprobe.cli import common_flags
from geoprobe.cli.shell import Flags
from geoprobe.core.errors import InputError, without_notices
from geoprobe.data.tasks.loading import load_task
from geoprobe.data.tasks.task import Sentence, Task, pair_of
from geoprobe.models.model import Model
from geoprobe.scores.draws import Draws
from geoprobe.scores.inner.estimates import estimate_scores
from geoprobe.scores.inner.sweeps import Request as SweepRequest
from geoprobe.scores.inner.sweeps import Sweep, sweep_all
from geoprobe.scores.interchange import FEWEST_GROUPS, as_divergence, margins, needing_groups
from geoprobe.scores.intervals import Estimate, proportion
from geoprobe.studies.common.command import open_model
from geoprobe.studies.trace.grid import Grid, build_grid
from geoprobe.studies.trace.options import TraceOptions
from geoprobe.studies.trace.scoring import SwapScorer
from geoprobe.studies.trace.swaps import SwapRequest
from support.drawing import legend_below, panels
from support.launch import launch

_POOL_WORDS, _POOL_FRAMES = 14, 6  # of each value, and in all
_FRAMES = 12  # of a trial
_WORDS = (6, 10, 20)  # of each value in a trial
_TEST_SHARES = {"a fifth": 0.16, "all": 0.8}  # of the sentences; a template's draws leave some out
_INFORMATION = ("total", "subspace_info", "erasure")
_ROUNDING = 1e-5


class Pool(NamedTuple):
    """A population of pairs with two values.

    Attributes:
        rows: (first value's words, second value's, frames, 2): each pair, in both directions.
        means, hits: By score, the pairs' numbers: those that are averaged, and those counted.
        shares: By name, the two of `means` whose ratio it is.
        sweeps: By site, what the information scores need.
        contexts: (pairs,): each base's number in a sweep.
    """

    rows: np.ndarray
    means: dict[str, np.ndarray]
    hits: dict[str, np.ndarray]
    shares: dict[str, tuple[str, str]]
    sweeps: dict[str, Sweep]
    contexts: np.ndarray


def _crossed(task: Task) -> tuple[Task, Task, np.ndarray]:
    """The pairs of other frames to fit on, the pool's pairs, and their `Pool.rows`."""
    if len(task.values) != 2 or len(task.carriers) != 1:
        raise InputError(f"The task {task.name!r} needs two values and one variable as its label.")
    (cue,) = task.carriers
    pairs = [pair for pair in task.pairs if pair.base.value == task.values[0]]

    def with_cue(sentence: Sentence, word: str) -> Sentence:
        return sentence._replace(spans=(*sentence.spans[:cue], word, *sentence.spans[cue + 1 :]))

    frames = {with_cue(pair.base, "").spans: pair for pair in pairs}
    frames = dict(itertools.islice(frames.items(), _POOL_FRAMES))
    words = [
        list(dict.fromkeys(pair.sentences[side].spans[cue] for pair in pairs))[:_POOL_WORDS]
        for side in (0, 1)
    ]
    pool = []
    for first, second, frame in itertools.product(words[0], words[1], frames.values()):
        base, source = map(with_cue, frame.sentences, (first, second))
        pool += [pair_of(base, source), pair_of(source, base)]
    train = tuple(pair for pair in task.pairs if with_cue(pair.base, "").spans not in frames)
    rows = np.arange(len(pool)).reshape(*map(len, words), len(frames), 2)
    return (
        dataclasses.replace(task, pairs=train),
        dataclasses.replace(task, pairs=tuple(pool)),
        rows,
    )


def _add_site(pool: Pool, grid: Grid, layer: int, region: int) -> None:
    """Swaps the whole state and `pattern` there."""
    test, name = grid.test, f"layer {layer}, {grid.region_names[region]}"
    pattern, scorer = grid.fitter.create_lookup("pattern"), SwapScorer(grid.test)
    for method, subspaces in {"whole": None, "pattern": pattern}.items():
        (outputs,) = test.run(layer, [SwapRequest(region, subspaces)])
        after = margins(outputs.words, test.contexts.pairs)
        ((distances, is_top),) = scorer.score_next_tokens([outputs])
        pool.means[f"{name}: {method} log odds"] = after - test.baseline_margins
        pool.means[f"{name}: {method} KL"] = distances
        pool.hits[f"{name}: {method} wins"] = after > 0
        pool.hits[f"{name}: {method} top"] = is_top
    pool.shares[f"{name}: share"] = f"{name}: pattern log odds", f"{name}: whole log odds"
    side = test.contexts
    request = SweepRequest(
        side.site(layer, region), pattern(layer, region), side.weights, side.values
    )
    (pool.sweeps[name],) = sweep_all([request])


def swap_pool(model: Model, task: Task, layers: list[int], seed: int) -> Pool:
    """At the cue in the first of the `layers`, and at the last word in the second."""
    train, test, rows = _crossed(task)
    regions = [task.carriers[0], len(task.regions) - 1]
    options = TraceOptions(task=train, layers=layers, regions=regions, seed=seed, cache=False)
    grid = build_grid(model, train, test, options)
    hits = {"accuracy": grid.test.baseline_margins < 0}
    pool = Pool(rows, {}, hits, {}, {}, grid.test.contexts.pairs.bases)
    for layer, region in zip(layers, regions, strict=True):
        _add_site(pool, grid, layer, region)
    return pool


def _draw(
    pool: Pool, words: int, groups: int, random: np.random.Generator
) -> tuple[np.ndarray, Draws]:
    """A test set's rows of the pool. No sentence is in two groups."""
    first, second, frames = (
        random.integers(size, size=count)
        for size, count in zip(pool.rows.shape, (words, words, _FRAMES), strict=False)
    )
    partners = np.array([random.permutation(words) for _ in range(_FRAMES)])
    frame, word = np.divmod(random.permutation(_FRAMES * words)[:groups], words)
    partner = partners[frame, word]
    rows = pool.rows[first[word], second[partner], frames[frame]].ravel()
    cues = np.column_stack([word, words + partner, words + partner, word]).reshape(-1, 2)
    return rows, Draws.of(np.arange(groups).repeat(4).reshape(-1, 2), cues, frame.repeat(2))


def _information(sweep: Sweep, contexts: np.ndarray, groups: np.ndarray) -> dict[str, Estimate]:
    site = sweep.request.site
    site = dataclasses.replace(
        site, contexts=site.contexts[contexts], positions=site.positions[contexts]
    )
    request = sweep.request._replace(site=site, weights=np.ones(len(contexts)))
    subset = dataclasses.replace(
        sweep, request=request, words=sweep.words[contexts], coordinates=sweep.coordinates[contexts]
    )
    (found,) = estimate_scores([subset], groups)
    return {field: found[field] for field in _INFORMATION}


def _estimates(pool: Pool, rows: np.ndarray, draws: Draws) -> dict[str, Estimate]:
    found = {name: needing_groups(draws.average(one[rows])) for name, one in pool.means.items()}
    found |= {name: as_divergence(one) for name, one in found.items() if name.endswith("KL")}
    found |= {name: draws.average(one[rows], proportion) for name, one in pool.hits.items()}
    found |= {
        name: found[part].share_of(found[whole]) for name, (part, whole) in pool.shares.items()
    }
    for name, sweep in pool.sweeps.items():
        for field, estimate in _information(sweep, pool.contexts[rows], draws.groups[:, 0]).items():
            found[f"{name}: {field}"] = as_divergence(draws.widened(estimate))
    return found


def _truth(pool: Pool) -> dict[str, float]:
    truth = {name: float(numbers.mean()) for name, numbers in (pool.means | pool.hits).items()}
    truth |= {name: truth[part] / truth[whole] for name, (part, whole) in pool.shares.items()}
    everything = np.unique(pool.contexts)
    for name, sweep in pool.sweeps.items():
        for field, estimate in _information(sweep, everything, everything).items():
            truth[f"{name}: {field}"] = estimate.value
    return truth


def coverage(
    pool: Pool,
    words: int,
    groups: int,
    trials: int,
    seed: int,
    measure: Callable[[Pool, np.ndarray, Draws], dict[str, Estimate]] = _estimates,
) -> dict[str, float]:
    """For each score, the share of its intervals that hold the pool's value."""
    random, truth = np.random.default_rng(seed), _truth(pool)
    covered = collections.defaultdict(list)
    for _ in range(trials):
        for name, estimate in measure(pool, *_draw(pool, words, groups, random)).items():
            if estimate.has_interval:
                low, high = estimate.interval()
                covered[name].append(low - _ROUNDING <= truth[name] <= high + _ROUNDING)
    return {name: float(np.mean(hits)) for name, hits in covered.items()}


def draw(results: dict[str, Any]) -> Figure:
    """Each task's lowest coverage against the number of words."""
    figure, (row,) = panels(1, len(_TEST_SHARES), (9, 4))
    for axes, share in zip(row, _TEST_SHARES, strict=True):
        for name, shares in results["tasks"].items():
            lowest = [100 * min(scores.values()) for scores in shares[share].values()]
            axes.plot(list(map(int, shares[share])), lowest, "o-", label=name)
        axes.axhline(90, color="#999999")
        axes.set(xlabel="cue words for each value", title=f"testing on {share} of the pairs")
    row[0].set(ylabel="lowest coverage of a score, %")
    legend_below(figure, row[0])
    return figure


def define(values: flags.FlagValues) -> None:
    to: dict[str, Any] = {"flag_values": values}
    common_flags.define_model_flags(values, "EleutherAI/pythia-70m", "A hub name or a folder.")
    flags.DEFINE_list("tasks", "number", "Templates, each as NAME or as FILE::NAME.", **to)
    flags.DEFINE_list("layers", "1,4", "That of the cue, and that of the last word.", **to)
    flags.DEFINE_integer("trials", 400, "Test sets of each size.", 1, **to)
    flags.DEFINE_integer("seed", 0, "For the fits and the trials.", 0, **to)


def run(options: Flags) -> dict[str, Any]:
    model, found = open_model(options, options.model), {}
    for name in options.tasks:
        with without_notices():
            task = load_task(*name.split("::"))
            pool = swap_pool(model, task, list(map(int, options.layers)), options.seed)
        found[task.name] = {share: dict[int, Any]() for share in _TEST_SHARES}
        for (share, part), words in itertools.product(_TEST_SHARES.items(), _WORDS):
            groups = max(round(part * words * _FRAMES), FEWEST_GROUPS)
            scores = coverage(pool, words, groups, options.trials, options.seed)
            found[task.name][share][words] = scores
            lowest, median = min(scores, key=scores.__getitem__), np.median([*scores.values()])
            print(
                f"{task.name}, {words} words, {share} of the pairs: median {median:.1%}, "
                f"lowest {scores[lowest]:.1%} ({lowest})",
                flush=True,
            )
    return {"model": model.name, "trials": options.trials, "tasks": found}


if __name__ == "__main__":
    launch("trace_coverage", __doc__, run, draw, shared=define)
