"""Runs a contrast: fits directions, scales them, chooses one for each value, and tests it."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from geoprobe.core.errors import notify
from geoprobe.core.progress import progress
from geoprobe.data.contrasts.behaviour import Asked, ContrastRow, split, words_in
from geoprobe.data.contrasts.loading import load_behaviour, load_unrelated
from geoprobe.data.splits import text_key
from geoprobe.finders.directions import ERASURE
from geoprobe.models.model import Model
from geoprobe.models.readouts.runner import open_network
from geoprobe.results.pairing import Pairing
from geoprobe.scores.intervals import as_columns
from geoprobe.studies.common.option_types import get_path
from geoprobe.studies.contrast import result
from geoprobe.studies.contrast.cached_model import CachedReplies, ReplyGenerator
from geoprobe.studies.contrast.checks import compute_verdict
from geoprobe.studies.contrast.contrast_split import ContrastSplit
from geoprobe.studies.contrast.options import ContrastOptions
from geoprobe.studies.contrast.scoring import SteeringScorer
from geoprobe.studies.contrast.trial import SteeringTrial
from geoprobe.studies.contrast.tuning import SteeringTuner

_DEFAULT_DEPTHS = (0.4, 0.53, 0.66)
"""The default layers' outputs, as fractions of the model's depth. The last is favoured.

Given replies shift about as far at any middle layer, but free ones followed best at two thirds of
the depth. Earlier, a chat model more often only apologised; later, it kept to neutral statements.
"""
_CURVE_FACTORS = (0.5, 1.0, 1.5)  # of the coefficient at the budget
_SAMPLE_TOKEN_COUNT = 32


def _resolve_layers(model: Model, layers: Sequence[int] | None) -> tuple[list[int], int | None]:
    """Returns the layers to try, and the favoured one, which only the default layers have."""
    if layers is not None:
        return model.check_layers(layers), None
    min_layer = min(1, model.layers - 1)  # llama.cpp cannot add at layer 0
    layers = sorted({max(round(depth * model.layers) - 1, min_layer) for depth in _DEFAULT_DEPTHS})
    return layers, layers[-1]


def _resolve_chat(model: Model, rows: Sequence[ContrastRow], chat: bool | None) -> bool:
    """Returns whether plain prompts go into the chat template. If any row is a chat, they do.

    With `chat=None` they do, except for texts that are already complete: statements, personas over
    shared text, and prompts that contain the template.
    """
    if any(not isinstance(row.prompt, str) for row in rows):
        return True
    if chat is not None:
        return chat
    if not model.has_template or any(row.cued or not row.prompt for row in rows):
        return False
    suffix = model.prompt((("user", "Hello"),)).ending.strip()
    return not (suffix and all(suffix in row.prompt for row in rows))


def _notify_of_repeated_phrasings(test: ContrastSplit) -> None:
    phrasing_count, row_count = int(test.phrasing_ids.max(0).min()) + 1, len(test.rows)
    if 2 * phrasing_count > row_count:
        return
    if phrasing_count == 1:
        notify(
            "All test replies of a value have one phrasing, so the intervals say nothing of other "
            "phrasings; word the replies in more ways."
        )
    else:
        notify(
            f"The {row_count:,} test replies of a value repeat {phrasing_count} phrasings, which "
            "widens the intervals. Phrasings that are not in training may move less; word the "
            "replies in more ways."
        )


def _build_curve(
    scorer: SteeringScorer, trials: Sequence[SteeringTrial], options: ContrastOptions
) -> list[result.SteeringScoreRow]:
    factors = _CURVE_FACTORS if options.curve else [1.0]
    points = [trial.scale(factor) for trial in trials for factor in factors]
    points = [point for point in points if point.method != ERASURE or point.coefficient <= 1]
    return list(map(scorer.build_score_row, progress(points, "Other coefficients")))


def _generate_samples(
    generator: ReplyGenerator,
    chosen: Sequence[SteeringTrial],
    test: ContrastSplit,
    unrelated_prompts: Sequence[Asked],
    options: ContrastOptions,
) -> list[result.SteeringSample]:
    """Generates replies to up to `options.samples` prompts, of which a third are unrelated."""
    if not options.samples:
        return []
    unrelated_prompts = unrelated_prompts[: options.samples // 3]
    first_of_groups = np.unique(test.group_ids, return_index=True)[1]
    indices = first_of_groups[: options.samples - len(unrelated_prompts)]
    prompts = [*(test.rows[index].prompt for index in indices), *unrelated_prompts]
    baseline, *steered = (
        generator.model.tokenizer.decode_after_word(
            generator.generate_replies(prompts, options.seed, _SAMPLE_TOKEN_COUNT, trial)
        )
        for trial in [None, *chosen]
    )
    return [
        {
            "prompt": words_in(prompt),
            "plain": baseline[index],
            "steered": [replies[index] for replies in steered],
            "unrelated": index >= len(indices),
        }
        for index, prompt in enumerate(prompts)
    ]


def run_contrast(model: Model, options: ContrastOptions) -> result.Contrast:
    """Computes the result of `contrast`."""
    open_network(model)
    layers, favoured_layer = _resolve_layers(model, options.layers)
    methods, seed = list(options.methods or result.METHODS), options.seed
    behaviour = load_behaviour(options.rows, options.values, options.columns)
    values = list(behaviour.values)
    unrelated = load_unrelated(options.unrelated, options.columns)
    splits = split(behaviour.rows, seed, options.max_examples)
    chat = _resolve_chat(model, behaviour.rows, options.chat)
    generator = ReplyGenerator(model, layers, chat, options.cache)
    train, validation, test = (ContrastSplit(generator, each, len(values), seed) for each in splits)
    _notify_of_repeated_phrasings(test)

    # The unrelated prompts at even indices set the coefficients, and the others test them.
    unrelated.sort(key=lambda prompt: text_key(f"{seed} ", words_in(prompt)))
    prompts = generator.tokenize_prompts(unrelated)
    replies = generator.generate_replies(unrelated, seed)
    validation_scorer, test_scorer = (
        SteeringScorer(values, each, CachedReplies(generator, prompts[start::2], replies[start::2]))
        for start, each in enumerate([validation, test])
    )

    tuner = SteeringTuner(train, validation_scorer, options, favoured_layer)
    chosen = tuner.choose_trials()
    by_method = {name: [tuner.select_baseline(name, trial) for trial in chosen] for name in methods}
    baselines = [trial for trials in by_method.values() for trial in trials]
    curve = _build_curve(validation_scorer, baselines, options)
    rows = [
        test_scorer.build_score_row(trial) | {"chosen": trial in chosen}
        for trial in progress(list(dict.fromkeys(chosen + baselines)), "Testing")
    ]
    overall = {
        name: test_scorer.estimate_scores(trials)
        for name, trials in {result.CHOSEN: chosen, **by_method}.items()
    }
    paired = {f"{name}/{key}": overall[name][key] for name in overall for key in ("shift", "gain")}
    settings = options.to_settings(
        model,
        model_layers=model.layers,
        model_type=model.checkpoint.read_settings("config.json").get("model_type", ""),
        behaviour={
            "name": behaviour.name,
            "source": behaviour.source,
            "columns": values if options.values else None,
            "roles": options.columns or {},
        },
        unrelated={
            "source": get_path(options.unrelated),
            "in_memory": options.unrelated is not None and not get_path(options.unrelated),
            "prompts": len(unrelated),
        },
        contrasts={
            "train": len(train.rows),
            "validation": len(validation.rows),
            "test": len(test.rows),
        },
        layers=layers,
        favoured_layer=favoured_layer,
        methods=methods,
        scored="after the opening",
        chat=chat,
    )
    return result.Contrast(
        settings=settings,
        verdict=compute_verdict(model, tuner, test_scorer, chosen),
        pairing=Pairing.from_estimates([[repr(row)] for row in test.rows], test.group_ids, paired),
        values=values,
        example={"prompt": test.prompt_texts[0], "replies": test.reply_texts[0]},
        rows=rows,
        overall={name: cast(result.ContrastScores, as_columns(overall[name])) for name in overall},
        layers=list(map(validation_scorer.build_score_row, tuner.trials)),
        curve=curve,
        exports=[
            {
                **validation_scorer.build_steering_row(trial),
                "side_effect": validation_scorer.compute_side_effect(trial),
            }
            for trial in chosen
            if trial.method in result.ADDITIVE_METHODS
        ],
        samples=_generate_samples(generator, chosen, test, unrelated[1::2], options),
        directions={(t.method, t.layer, values[t.value_index]): t.direction for t in tuner.trials},
    )
