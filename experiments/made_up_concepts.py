"""How often the verdict supports a concept that is made up: random pairs of common words.

The contexts are the model's own samples, where it does any "task" above chance. So only the null
and the new words stand between such a concept and a yes.
"""

import functools
from typing import Any

import numpy as np
from absl import flags
from matplotlib.figure import Figure

import geoprobe as gp
from geoprobe.cli.shell import Flags
from geoprobe.core.errors import without_notices
from geoprobe.core.progress import progress
from geoprobe.data.concepts.lists import paired_concept
from geoprobe.models.sampling import TOP_P
from geoprobe.results.verdict import MIN_TRANSFER_FRACTION
from geoprobe.studies.common.text import sequences as strings
from support.drawing import COLOURS, legend_below, panels
from support.experiment import Experiment, point
from support.launch import experiment_from, launch

_WORDS = 400


def _common_words(experiment: Experiment) -> list[str]:
    model, options = experiment.model, experiment.options
    text = strings.sample_strings(model, options.tokens, TOP_P, options.seed, True)
    counts = np.bincount(np.concatenate(text.tokens))
    tokens = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts), None]
    texts = model.tokenizer.decode_after_word(tokens.tolist())
    return [t[1:] for t in texts if t[:1] == " " and t[1:].isalpha() and t.islower()][:_WORDS]


def _judge(experiment: Experiment, words: list[str], method: str) -> dict[str, Any]:
    concept = paired_concept("made-up", ("a", "b"), zip(words[::2], words[1::2], strict=True))
    options = experiment.options
    with without_notices():
        run = gp.probe(
            experiment.model, concept, methods=[method], tokens=options.tokens, seed=options.seed
        )
    (row,) = run.to_rows()
    return {
        "words": words,
        "held": row["subspace_info_share"],
        "new words": row.get("held_out_subspace_info_share"),
        **run.verdict.encode(),
    }


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_list("pairs", "1,2,4,8,20,50", "The sizes of the lists.", flag_values=values)
    flags.DEFINE_integer("each", 4, "How many lists of each size.", 1, flag_values=values)
    flags.DEFINE_string("method", "causal", "The one that is judged.", flag_values=values)


def run(options: Flags) -> dict[str, Any]:
    experiment, concepts = experiment_from(options), []
    if not all(size.isdecimal() and int(size) for size in options.pairs):
        raise gp.InputError("--pairs takes positive numbers, such as 1,4,20.")
    common, model = _common_words(experiment), experiment.model
    if 2 * max(map(int, options.pairs)) > len(common):
        raise gp.InputError(f"The text has only {len(common)} words; lower --pairs.")
    plan = [(int(size), index) for size in options.pairs for index in range(options.each)]
    for size, index in progress(plan, "Concepts"):
        random = np.random.default_rng([options.seed, size, index])
        words = random.choice(common, 2 * size, replace=False).tolist()
        key = [model.identity(), words, options.method, options.tokens, options.seed]
        concepts.append(point(key, functools.partial(_judge, experiment, words, options.method)))
        print(size, "pairs:", *concepts[-1]["reasons"], flush=True)
    supported = sum(concept["supported"] for concept in concepts)
    print(f"{supported} of {len(concepts)} made-up concepts are supported.")
    return {"settings": {"model": model.identity(), "method": options.method}, "concepts": concepts}


def draw(results: dict[str, Any]) -> Figure:
    """What each list's direction holds, on its own words and on new ones."""
    figure, ((axes,),) = panels(1, 1, (7, 4))
    for field, label, colour in zip(
        ("held", "new words"), ("held", "held, new words"), COLOURS, strict=False
    ):
        measured = [concept for concept in results["concepts"] if concept[field] is not None]
        sizes = [len(concept["words"]) / 2 for concept in measured]
        axes.plot(
            sizes, [100 * c[field] for c in measured], "o", color=colour, alpha=0.7, label=label
        )
    axes.axhline(
        100 * MIN_TRANSFER_FRACTION, color="#555555", linestyle=":", label="needed on new words"
    )
    sizes = sorted({len(concept["words"]) // 2 for concept in results["concepts"]})
    axes.set(xscale="log", xlabel="pairs of random words", ylabel="% of total")
    axes.set_xticks(sizes, list(map(str, sizes)))
    axes.minorticks_off()
    legend_below(figure, axes)
    return figure


if __name__ == "__main__":
    launch("made_up_concepts", __doc__, run, draw, define)
