"""The detect study: at which layer a concept can be read in text, and what that reading shows."""

import dataclasses
import math
from typing import cast

import numpy as np

from geoprobe.core.errors import InputError, notify
from geoprobe.core.place import EMBEDDING, Place
from geoprobe.data.labelled.loading import LabelledText, words_in
from geoprobe.data.labelled.splitting import LabelledSplits
from geoprobe.models.model import Model
from geoprobe.models.readouts.runner import open_network
from geoprobe.models.text.spans import spans_of
from geoprobe.results.pairing import Pairing
from geoprobe.scores.intervals import as_columns
from geoprobe.studies.detect import metrics
from geoprobe.studies.detect.checks import compute_verdict
from geoprobe.studies.detect.controls import fit_bag_of_words, fit_length_control
from geoprobe.studies.detect.dataset import load_dataset
from geoprobe.studies.detect.options import DetectOptions
from geoprobe.studies.detect.pooling import PooledStates
from geoprobe.studies.detect.result import ClassifierRow, Detector, MistakeRow, UseRow
from geoprobe.studies.detect.selection import ClassifierSelection, select_classifier
from geoprobe.studies.detect.shift_effect import ShiftEffect, check_question, measure_shift_effect


def _resolve_layers(model: Model, options: DetectOptions) -> tuple[list[int], list[int]]:
    """Returns the layers to read, and those among them that cross-validation may select."""
    layers = model.check_layers(range(model.layers) if options.layers is None else options.layers)
    selectable = [layer for layer in layers if not options.question or layer < model.layers - 1]
    if not selectable:
        raise InputError(
            "After the last block, a text's tokens no longer reach the answer to a question; "
            "choose an earlier layer, or leave the question out."
        )
    return layers, selectable


def _build_rows(selection: ClassifierSelection, dataset: LabelledSplits) -> list[ClassifierRow]:
    return [
        {
            "layer": site.layer,
            "pooling": site.pooling,
            "method": site.method,
            **metrics.compute_metrics(candidate, dataset, dataset.test),
            "strength": candidate.strength,
            "validation_loss": math.exp(candidate.loss),
            "chosen": site == selection.site,
        }
        for site, candidate in selection.candidates.items()
    ]


def _build_use_row(effect: ShiftEffect) -> UseRow:
    question, answers = effect.question
    row = {"question": question, "answers": answers, "texts": effect.text_count}
    estimates = {"gap": effect.gap, "turned": effect.turned, "random": effect.random}
    return cast(UseRow, row | as_columns(estimates))


def _score_mistakes(model: Model, detector: Detector, rows: list[LabelledText]) -> list[MistakeRow]:
    scored_texts = detector.score_unchecked(model, [row.content for row in rows])
    return [
        cast(MistakeRow, dataclasses.asdict(scored) | {"label": row.label})
        for scored, row in zip(scored_texts, rows, strict=True)
    ]


def run_detect(model: Model, options: DetectOptions) -> Detector:
    """Selects a classifier, fits the controls, and evaluates all of them on the test split."""
    seed, chat, max_tokens = options.seed, options.chat, options.max_tokens
    dataset, input_settings = load_dataset(options)
    question = check_question(options, dataset.values)
    layers, selectable_layers = _resolve_layers(model, options)
    if question:  # refuses a torch model or an unusable answer before the forward pass
        open_network(model)
        model.tokenizer.answers([f" {word}" for word in question.answers])
    contents = [row.content for row in dataset.rows]
    spans = spans_of(model, contents, chat, max_tokens)
    if truncated_count := sum(span.is_cut for span in spans):
        limit = min(max_tokens, model.tokenizer.window)
        notify(
            f"{truncated_count:,} of {len(spans):,} texts are over {limit:,} tokens; their ends "
            "were kept."
        )

    states = PooledStates(model, spans, [EMBEDDING, *map(Place, layers)])
    selection = select_classifier(states, layers, selectable_layers, dataset, seed)
    site, selected = selection.site, selection.candidates[selection.site]
    weight, bias, subspace = selection.compute_weights()
    controls = {
        "embedding": selection.embedding_control,
        "bag of words": fit_bag_of_words([span.tokens for span in spans], dataset, seed),
        "length": fit_length_control([len(span.positions) for span in spans], dataset, seed),
    }
    effect = None
    if question:
        place, value_means = Place(site.layer), selection.fit.value_means
        effect = measure_shift_effect(model, dataset, question, place, value_means, options)

    sets = {"test": dataset.test} | {f"transfer: {k}": v for k, v in dataset.transfer.items()}
    splits = {"training": dataset.train, "validation": dataset.validation, "test": dataset.test}
    uses_template = chat or not all(isinstance(contents[index], str) for index in dataset.fitted)
    detector = Detector(
        settings=options.to_settings(
            model,
            **input_settings,
            texts={name: len(indices) for name, indices in splits.items()},
            fold_count=len(np.unique(dataset.assign_folds(seed))),
            layers=layers,
            template_fingerprint=model.template_fingerprint if uses_template else None,
        ),
        verdict=compute_verdict(selection, controls, effect, dataset),
        pairing=Pairing.from_estimates(
            [[words_in(contents[index]), dataset.rows[index].label] for index in dataset.test],
            dataset.group_ids[dataset.test],
            metrics.estimate_metrics(selected, dataset, dataset.test),
        ),
        values=dataset.values,
        shares=dataset.value_fractions.tolist(),
        rows=_build_rows(selection, dataset),
        controls=[
            {"control": name, "set": set_name, **metrics.compute_metrics(control, dataset, indices)}
            for name, control in controls.items()
            for set_name, indices in sets.items()
        ],
        sets=[metrics.evaluate_set(name, selected, dataset, sets[name]) for name in sets],
        use=_build_use_row(effect) if effect else None,
        histogram=metrics.compute_histogram(selected, dataset),
        mistakes=[],
        weight=weight,
        bias=bias,
        unplaced_subspace=subspace,
    )
    mistakes = [dataset.rows[index] for index in metrics.find_mistakes(selected, dataset)]
    return dataclasses.replace(detector, mistakes=_score_mistakes(model, detector, mistakes))
