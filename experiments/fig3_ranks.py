"""Fig. 3: the scores against the subspace's dimension, on sampled and on natural text."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from absl import flags
from matplotlib.figure import Figure

from geoprobe.cli.shell import Flags
from geoprobe.core.errors import InputError
from geoprobe.core.progress import progress
from geoprobe.core.subspace import Subspace
from geoprobe.data.tables.passages import read_text
from geoprobe.finders.causal import fit_causal
from geoprobe.finders.fit import Fit
from geoprobe.finders.rlace import fit_rlace
from geoprobe.models.sampling import TOP_P
from geoprobe.results.rendering import columns as names
from geoprobe.scores.affine.sums import evaluate
from geoprobe.storage.tensors import digest
from geoprobe.studies.common.text import sequences as strings
from geoprobe.studies.common.text.weighted_contexts import WeightedContexts
from geoprobe.studies.probe.contexts.running_text import find_concept_contexts
from support.drawing import COLOURS, legend_below, panels
from support.experiment import Experiment
from support.launch import experiment_from, launch

_CAUSAL_RANKS = (1, 2, 4, 8)
_STEP_CAP = 1000
_MOST_CONTEXTS = 2000
_STYLES = {"rlace": "-", "causal": "--", "padded mean difference": ":"}


def _sources(experiment: Experiment, natural: list[str] | None) -> dict[str, WeightedContexts]:
    """Positions before a concept word, at 1/T of their string. A masked model has no such text."""
    if experiment.options.examples is None:
        raise InputError(
            "Fig. 3 fits on curated examples and samples its own text; drop --sampled."
        )
    model, tokens, seed, test = (
        experiment.model,
        experiment.options.tokens,
        experiment.options.seed,
        experiment.splits.test,
    )
    if model.masked:
        return {"test examples": test.subsample(_MOST_CONTEXTS, seed)}
    lines = natural or list(dict.fromkeys(f"{e.context} {e.fact}{e.suffix}" for e in test.examples))
    texts = {
        "ancestral sampling": strings.sample_strings(model, tokens, 1.0, seed, True),
        "nucleus sampling": strings.sample_strings(model, tokens, TOP_P, seed, True),
        "natural text": strings.encode_lines(model, lines, tokens, seed, True),
    }
    # As in the paper, a listed word counts wherever it stands, if it is one token.
    everywhere = dataclasses.replace(experiment.concept, markers=(), not_after=())
    single = model.partition(everywhere, long_words=False)
    return {
        name: find_concept_contexts(model, everywhere, single, text, seed, True)[0].subsample(
            _MOST_CONTEXTS, seed
        )
        for name, text in texts.items()
    }


def _grid(width: int, seeds: int) -> Iterator[tuple[str, int, int]]:
    for rank in [0, *(2**power for power in range((width - 1).bit_length())), width]:
        for seed in range(seeds):
            yield from (("rlace", rank, seed), ("padded mean difference", rank, seed))
        if rank in _CAUSAL_RANKS:
            yield "causal", rank, 0


def _fit(experiment: Experiment, method: str, rank: int, seed: int) -> Fit:
    train, key = experiment.splits.train, jax.random.key(seed)
    width = train.states.shape[1]
    if rank in (0, width):
        return Fit(subspace=Subspace.from_basis(np.eye(width)[:, :rank]))
    if method == "rlace":
        return fit_rlace(key, train.states, train.values, rank=rank, steps=_STEP_CAP)
    if method == "causal":
        return fit_causal(key, train.states, experiment.head, rank=rank)
    means = experiment.trainer.fit("mean-difference").subspace.write
    padding = np.random.default_rng(seed).normal(size=(width, rank))
    return Fit(subspace=Subspace.from_basis(np.hstack([means, padding])[:, :rank]))


def sweep(experiment: Experiment, seeds: int, natural: list[str] | None) -> dict[str, Any]:
    """Fits on the curated training split, as the paper does, and scores on each source."""
    sources = _sources(experiment, natural)
    identity = digest({name: contexts.states for name, contexts in sources.items()})

    def measure(method: str, rank: int, seed: int) -> dict[str, Any]:
        fit, scores = _fit(experiment, method, rank, seed), {}
        for name, contexts in sources.items():
            found = evaluate(
                fit.subspace, contexts.states, experiment.head, weights=contexts.weights
            )
            scores[name] = {field: float(value) for field, value in vars(found).items()}
        return {"method": method, "rank": rank, "seed": seed, "converged": fit.converged, **scores}

    grid = list(_grid(experiment.head.embeddings.shape[1], seeds))
    return {
        "settings": experiment.describe() | {"step_cap": _STEP_CAP},
        "sources": {name: len(contexts) for name, contexts in sources.items()},
        "points": [
            experiment.point(["ranks", identity, *cell], functools.partial(measure, *cell))
            for cell in progress(grid, "Sweeping ranks")
        ],
    }


def _curve(
    axes: Any, points: list[dict], source: str, field: str, share: bool, colour: str
) -> None:
    """Each method's mean over seeds, with R-LACE's range; a cross marks a fit at its step cap."""
    for method, style in _STYLES.items():
        of_method = [point for point in points if point["method"] == method]
        ranks = sorted({point["rank"] for point in of_method})
        table = [[point for point in of_method if point["rank"] == rank] for rank in ranks]
        values = np.array([[point[source][field] for point in row] for row in table])
        values = values * (100 / of_method[0][source]["total"] if share else 1)
        label = names.get_column(field).label if method == "rlace" else None
        axes.plot(
            ranks, values.mean(1), style, color=colour, label=label, marker="." * (style == "--")
        )
        if method == "rlace":
            axes.fill_between(ranks, values.min(1), values.max(1), color=colour, alpha=0.15, lw=0)
        capped = np.array([not all(point["converged"] for point in row) for row in table])
        if capped.any():
            axes.plot(np.array(ranks)[capped], values.mean(1)[capped], "kx", label="not converged")


def draw(results: dict[str, Any]) -> Figure:
    """The paper's three rows, with a column for each source."""
    sources, points = results["sources"], results["points"]
    figure, grid = panels(3, len(sources), (max(8, 4 * len(sources)), 9), sharex=True, sharey="row")
    concept = ("subspace_info", "erasure", "encapsulation", "reconstructed")
    for column, (source, count) in zip(grid.T, sources.items(), strict=True):
        for field, colour in zip(concept, COLOURS, strict=False):
            _curve(column[0], points, source, field, False, colour)
            _curve(column[1], points, source, field, True, colour)
        for field, colour in zip(("containment", "stability"), COLOURS[4:], strict=False):
            _curve(column[2], points, source, field, False, colour)
        column[0].axhline(points[0][source]["total"], color="k", lw=0.8, label="total")
        column[0].set_title(f"{source} ({count:,} contexts)", loc="left", fontsize=11)
        column[2].set_xscale("symlog", linthresh=1, linscale=0.4)
        ticks = sorted({point["rank"] for point in points})
        ticks = [0, *ticks[1:-2:2], ticks[-1]]
        column[2].set_xticks(ticks, list(map(str, ticks)))
        column[2].set(xlabel="dimension of the concept subspace", xlim=(0, ticks[-1]))
    for axes, label in zip(grid[:, 0], ("bits", "% of total", "bits"), strict=True):
        axes.set_ylabel(label)
    for method, style in _STYLES.items():
        grid[2, 0].plot([], [], style, color="k", label=method)
    figure.suptitle(f"{results['settings']['concept']} in {results['settings']['model']}")
    legend_below(figure, grid[0, 0], grid[2, 0])
    return figure


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_integer("seeds", 3, "R-LACE's fits at each rank.", 1, flag_values=values)
    flags.DEFINE_string("text", None, "Natural text; by default the test sentences.", values)


def run(options: Flags) -> dict[str, Any]:
    natural = read_text(options.text) if options.text else None
    return sweep(experiment_from(options), options.seeds, natural)


if __name__ == "__main__":
    launch("fig3_ranks", __doc__, run, draw, define)
