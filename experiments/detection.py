"""`detect` on public labelled sets, and against the usual pipeline of torch and scikit-learn.

That pipeline takes every layer's mean and last state from transformers, fits a cross-validated
logistic regression to each, and reports the one with the best cross-validated score.

The part `selection` measures the choice of layer alone. It encodes 1,500 rows of each of three sets
once. For each of five seeds, `detect` gets 600 of them, logistic regressions get the rows that it
fitted on, and all are scored on the other 900. The reference is the layer and pooling at which
logistic regression has the best mean accuracy on those scored rows.

The folder has sst2-train.csv, sst2-test.csv, customer-reviews.csv, trec-train.csv, trec-test.csv,
cities.csv and neg_cities.csv.

Example:
  python experiments/detection.py --labelled labelled/ --rows 2000
"""

import functools
import itertools
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from absl import flags
from matplotlib.figure import Figure

import geoprobe as gp
from benchmarks import timing
from geoprobe.cli import common_flags
from geoprobe.cli.shell import Flags
from geoprobe.core.errors import InputError, without_notices
from geoprobe.core.place import EMBEDDING, Place
from geoprobe.data.labelled.loading import LabelledText, load_labelled
from geoprobe.data.labelled.splitting import LabelledSplits
from geoprobe.models.model import Model
from geoprobe.models.text.spans import spans_of
from geoprobe.studies.common.command import open_model
from geoprobe.studies.detect.dataset import load_dataset
from geoprobe.studies.detect.options import DetectOptions
from geoprobe.studies.detect.pooling import POOLINGS, PooledStates
from geoprobe.studies.detect.selection import select_classifier
from support.drawing import COLOURS, panels
from support.launch import launch

_STUDIES = {
    "sst2": ("sst2-train.csv", "sst2-test.csv", "customer-reviews.csv", {}),
    "trec": ("trec-train.csv", "trec-test.csv", None, {}),
    "cities": ("cities.csv", None, "neg_cities.csv", {"group": "city"}),
}
_QUESTIONS: dict[str, dict[str, Any]] = {
    "sst2": {"question": "{text} Overall it was", "answers": ["bad", "good"]},
    "cities": {"question": "{text} This statement is", "answers": ["false", "true"]},
}
_PARTS = (*_STUDIES, "random", "scaling", "selection")
_BATCH, _LABELLINGS, _FEW_ROWS = 32, 20, 100
_SELECTION_FILES = "sst2-train.csv", "trec-train.csv", "customer-reviews.csv"
_POOL_SIZE, _SAMPLE_SIZE, _SEED_COUNT = 1500, 600, 5
_MIN_ROWS_PER_LABEL = 12  # in a sample; `detect` needs ten distinct texts of each label


def define(values: flags.FlagValues) -> None:
    to: dict[str, Any] = {"flag_values": values}
    common_flags.define_model_flags(values, "openai-community/gpt2", "A hub name or a folder.")
    flags.DEFINE_string("labelled", None, "The folder with the labelled sets.", **to)
    flags.DEFINE_list("only", list(_PARTS), f"Some of {', '.join(_PARTS)}.", **to)
    flags.DEFINE_integer("rows", 2000, "The most rows of each set.", 1, **to)
    flags.DEFINE_list("pipeline", ["trec"], "The studies to run scikit-learn on too.", **to)


def _torch_states(torch_model: Any, sequences: list[list[int]], opening: int) -> np.ndarray:
    """(layers · 2, n, d): each layer's mean after the opening, and its last state."""
    import torch

    order, found = np.argsort(list(map(len, sequences))), []
    for rows in np.array_split(order, -(-len(order) // _BATCH)):
        tokens = [torch.tensor(sequences[row]) for row in rows]
        padded, lengths = (
            torch.nn.utils.rnn.pad_sequence(tokens, True),
            torch.tensor([*map(len, tokens)]),
        )
        mask = torch.arange(padded.shape[1])[None] < lengths[:, None]
        with torch.inference_mode():
            output = torch_model(padded, attention_mask=mask, output_hidden_states=True)
        states, mask = torch.stack(output.hidden_states[1:])[:, :, opening:], mask[:, opening:]
        means = (states * mask[None, :, :, None]).sum(2) / mask.sum(1)[None, :, None]
        last = states[:, torch.arange(len(rows)), lengths - 1 - opening]
        found.append(torch.cat([means, last]).numpy())
    return np.concatenate(found, 1)[:, np.argsort(order)]


def _fit_logistic_regression(
    states: np.ndarray, dataset: LabelledSplits
) -> tuple[float, np.ndarray]:
    """Returns scikit-learn's cross-validated score, and its predictions for all rows."""
    from sklearn import linear_model, pipeline, preprocessing

    regression = linear_model.LogisticRegressionCV(
        Cs=[0.001, 0.01, 0.1, 1], cv=3, class_weight="balanced", scoring="balanced_accuracy"
    )
    fit = pipeline.make_pipeline(preprocessing.StandardScaler(), regression)
    with warnings.catch_warnings(action="ignore"):  # of its iteration limit, and of new options
        fit.fit(states[dataset.fitted], dataset.labels[dataset.fitted])
    return regression.scores_.mean(0).max(), fit.predict(states)


def _pipeline(model: Model, torch_model: Any, dataset: LabelledSplits) -> float:
    """The balanced test accuracy of the usual pipeline."""
    from sklearn import metrics

    sequences = model.tokenizer.prompts([str(row.content) for row in dataset.rows])
    by_site = _torch_states(torch_model, sequences, len(model.tokenizer.opening))
    fits = [_fit_logistic_regression(states, dataset) for states in by_site]
    predicted = max(fits, key=lambda fit: fit[0])[1]
    return float(
        metrics.balanced_accuracy_score(dataset.labels[dataset.test], predicted[dataset.test])
    )


def _draw_sample(pool: list[LabelledText], seed: int) -> LabelledSplits:
    """Samples the rows for `detect` from `pool`. The remaining rows are its transfer set."""
    order = np.random.default_rng(seed).permutation(len(pool))
    labels = np.array([pool[index].label for index in order])
    is_reserved = np.zeros(len(pool), bool)
    for label in np.unique(labels):
        is_reserved[np.flatnonzero(labels == label)[:_MIN_ROWS_PER_LABEL]] = True
    order = np.concatenate([order[is_reserved], order[~is_reserved]])
    rows = [{"text": pool[index].content, "label": pool[index].label} for index in order]
    with without_notices():
        sample, others = rows[:_SAMPLE_SIZE], rows[_SAMPLE_SIZE:]
        return load_dataset(DetectOptions(rows=sample, transfer=others, seed=seed))[0]


def _compare_on_sample(
    pool: list[LabelledText], pooled: Any, layers: range, seed: int
) -> dict[str, Any]:
    """Returns the balanced accuracies of `detect` and of scikit-learn outside one sample."""
    from sklearn import metrics

    dataset = _draw_sample(pool, seed)
    index_of_text = {row.content: index for index, row in enumerate(pool)}
    indices = [index_of_text[row.content] for row in dataset.rows]
    keys = itertools.product([EMBEDDING, *map(Place, layers)], POOLINGS)
    states = {key: np.asarray(pooled[key])[indices] for key in keys}
    (scored,) = dataset.transfer.values()

    def compute_accuracy(predicted: np.ndarray) -> float:
        return float(metrics.balanced_accuracy_score(dataset.labels[scored], predicted[scored]))

    selection = select_classifier(states, layers, layers, dataset, seed)
    fits = {
        f"{layer}, {pooling}": _fit_logistic_regression(states[Place(layer), pooling], dataset)
        for layer, pooling in itertools.product(layers, POOLINGS)
    }
    return {
        "site": selection.site._asdict(),
        "detect": compute_accuracy(selection.candidates[selection.site].predict_labels(dataset)),
        "cross_validated": compute_accuracy(max(fits.values(), key=lambda fit: fit[0])[1]),
        "by_site": {site: compute_accuracy(predicted) for site, (_, predicted) in fits.items()},
    }


def _compare_on_pool(pool: list[LabelledText], pooled: Any, layers: range) -> dict[str, Any]:
    """Averages `_compare_on_sample` over the seeds, and finds scikit-learn's best site."""
    runs = [_compare_on_sample(pool, pooled, layers, seed) for seed in range(_SEED_COUNT)]
    by_site = {site: np.mean([run["by_site"][site] for run in runs]) for site in runs[0]["by_site"]}
    best_site = max(by_site, key=by_site.__getitem__)
    means = {key: np.mean([run[key] for run in runs]) for key in ("detect", "cross_validated")}
    print(
        f"detect: {means['detect']:.1%}. scikit-learn: {by_site[best_site]:.1%} at its best site "
        f"(layer {best_site}), and {means['cross_validated']:.1%} at its cross-validated one.",
        flush=True,
    )
    return means | {"best_site": best_site, "best": by_site[best_site], "runs": runs}


def _measure_selection(model: Model, options: Flags) -> dict[str, Any]:
    """Compares `detect` with scikit-learn on each of `_SELECTION_FILES`."""
    layers, results = range(model.layers), {}
    for file in _SELECTION_FILES:
        rows = load_labelled(Path(options.labelled, file), "rows", {}).rows
        order = np.random.default_rng(0).permutation(len(rows))
        pool = [rows[index] for index in order[:_POOL_SIZE].tolist()]
        spans = spans_of(model, [row.content for row in pool], False, DetectOptions.max_tokens)
        pooled = PooledStates(model, spans, [EMBEDDING, *map(Place, layers)])
        print(file)
        results[file] = _compare_on_pool(pool, pooled, layers)
    return results


def _study(model: Model, name: str, options: Flags) -> dict[str, Any]:
    *files, columns = _STUDIES[name]
    rows, test_rows, transfer = (file and Path(options.labelled, file) for file in files)
    asked: Any = {"test_rows": test_rows, "transfer": transfer, "columns": columns}
    asked |= {"max_examples": options.rows, **_QUESTIONS.get(name, {})}
    found: list[Any] = []
    ours = timing.measure(lambda: found.append(gp.detect(model, rows, **asked)), repeats=1)
    print(detector := found[0], flush=True)
    result = {key: getattr(detector, key) for key in ("rows", "controls", "sets", "use")}
    result |= {"verdict": detector.verdict.encode(), "seconds": ours.run}
    if name in options.pipeline:
        import transformers

        torch_model = transformers.AutoModel.from_pretrained(model.checkpoint.folder)
        with without_notices():
            dataset, _ = load_dataset(DetectOptions(rows=rows, **asked))
        theirs = timing.measure(lambda: found.append(_pipeline(model, torch_model, dataset)), 1)
        result["pipeline"] = {"accuracy": found[1], "seconds": theirs.run}
        print(f"The pipeline: {found[1]:.1%} in {theirs.run:.0f} s, against our {ours.run:.0f} s.")
    return result


def _sentences(options: Flags, count: int) -> list[Any]:
    path = Path(options.labelled, "sst2-train.csv")
    with without_notices():
        return load_dataset(DetectOptions(rows=path, max_examples=count))[0].rows


def _random_labellings(model: Model, options: Flags) -> dict[str, Any]:
    """Labels that are random, and labels that one added word gives away."""
    texts, counts = (
        [row.content for row in _sentences(options, _FEW_ROWS)],
        {"random": 0, "word": 0},
    )
    for seed in range(_LABELLINGS):
        labels = np.random.default_rng(seed).integers(2, size=len(texts))
        found = gp.detect(model, {"text": texts, "label": labels}, seed=seed)
        counts["random"] += found.verdict.outcome == "supported"
        if seed % 4 == 0:
            marked = [
                f"{text} indeed" if label else text
                for text, label in zip(texts, labels, strict=True)
            ]
            found = gp.detect(model, {"text": marked, "label": labels}, seed=seed)
            counts["word"] += bool(found.verdict.checks["words"].passed)
    print(f"Supported: {counts['random']} of {_LABELLINGS} random labellings.")
    print(f"More than the words: {counts['word']} of {_LABELLINGS // 4} that one word gives away.")
    return counts


def _scaling(model: Model, options: Flags) -> dict[str, Any]:
    """The study's time on `--rows` and on a tenth of them, and that of the encoding alone."""
    seconds = {}
    for count in (options.rows // 10, options.rows):
        rows = [row._asdict() | {"text": row.content} for row in _sentences(options, count)]
        work = functools.partial(gp.detect, model, rows, columns={"text": "text"})
        seconds[f"{count} rows"] = timing.measure(work, repeats=1).run
    encode = functools.partial(model.encode, [row["text"] for row in rows])
    seconds["encoding alone"] = timing.measure(encode, repeats=1).run
    print(seconds)
    return seconds


def run(options: Flags) -> dict[str, Any]:
    if not options.labelled or set(options.only) - set(_PARTS):
        raise InputError(f"Name the folder with --labelled; --only takes {', '.join(_PARTS)}.")
    model, others = open_model(options, options.model), {}
    studies = {name: _study(model, name, options) for name in options.only if name in _STUDIES}
    parts = {"random": _random_labellings, "scaling": _scaling, "selection": _measure_selection}
    for name, part in parts.items():
        if name in options.only:
            others[name] = part(model, options)
    return {"model": model.identity(), "studies": studies, **others}


def draw(result: dict[str, Any]) -> Figure:
    count = max(len(result["studies"]), 1)
    figure, grid = panels(1, count, (4 * count, 3.2))
    for axes, (name, study) in zip(grid.flat, result["studies"].items(), strict=False):
        for pooling, colour in zip(("mean", "last"), COLOURS, strict=False):
            rows = [
                r for r in study["rows"] if (r["pooling"], r["method"]) == (pooling, "classifier")
            ]
            accuracies = [100 * row["accuracy"] for row in rows]
            axes.plot([row["layer"] for row in rows], accuracies, "o-", color=colour, label=pooling)
        embedding = 100 * study["controls"][0]["accuracy"]
        axes.axhline(embedding, color=COLOURS[-1], linestyle="--", label="embedding")
        axes.set(xlabel="layer", ylabel="balanced accuracy, %")
        axes.set_title(name, loc="left")
        axes.legend(frameon=False)
    return figure


if __name__ == "__main__":
    launch("detection", __doc__, run, draw, shared=define)
