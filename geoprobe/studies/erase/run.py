"""Runs `erase`: fits edits on the training split, chooses one on validation, audits it on test."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

from geoprobe.core.errors import InputError
from geoprobe.core.progress import Delayed
from geoprobe.data.tables.passages import read_text
from geoprobe.models.model import Model
from geoprobe.models.readouts.runner import open_network
from geoprobe.results.pairing import Pairing
from geoprobe.results.rendering.columns import to_interval_fields
from geoprobe.studies.common.option_types import get_path
from geoprobe.studies.common.pairs.selection import describe_task, get_example_pair
from geoprobe.studies.erase.audit import (
    EditAudit,
    EditAuditor,
    build_audit_rows,
    build_kept_rows,
    build_word_rows,
    sample_continuations,
)
from geoprobe.studies.erase.checks import audit_other_answers, compute_verdict
from geoprobe.studies.erase.fitting import EditFitter
from geoprobe.studies.erase.frames import FrameSet
from geoprobe.studies.erase.neighbours import WordIndex
from geoprobe.studies.erase.options import EraseOptions
from geoprobe.studies.erase.other_answers import (
    OtherAnswers,
    choose_other_answers,
    hold_out_answers,
)
from geoprobe.studies.erase.probing import run_probe
from geoprobe.studies.erase.reference_text import load_related_text, split_ordinary_text
from geoprobe.studies.erase.relearning import measure_relearning
from geoprobe.studies.erase.result import METHODS, TRAINED, Erasure
from geoprobe.studies.erase.rows import AddedWordsRow, BestEditRow, EditTrialRow, MatrixRow
from geoprobe.studies.erase.search import EditSearch, EditTrial
from geoprobe.studies.erase.splitting import (
    SPLIT_NAMES,
    TaskSplits,
    drop_pairs_with_test_words,
    split_task,
)
from geoprobe.studies.erase.task_scores import TaskScores
from geoprobe.studies.erase.training import ErasureTrainer
from geoprobe.studies.erase.widening import widen_tasks


def _build_pairing(test_scores: TaskScores, test_trials: Mapping[str, EditTrial]) -> Pairing:
    texts = [[sentence.text for sentence in pair.sentences] for pair in test_scores.task.pairs]
    estimates = {
        f"{method}/{field}": trial.estimates[field]
        for method, trial in test_trials.items()
        for field in ("left", "signed")
    }
    return Pairing.from_estimates(texts, test_scores.draws.groups[:, 0], estimates)


def _describe_text(options: EraseOptions, name: str, sampled_kind: str, tokens: Any) -> dict:
    """Returns the setting of the option `name`, which is "ordinary_text" or "related_text"."""
    source = getattr(options, name)
    return {
        "kind": sampled_kind if source is None else f"your {name.replace('_', ' ')}",
        "file": get_path(source),
        "column": (options.columns or {}).get("text"),
        "tokens": tokens,
    }


def _build_added_rows(
    model: Model,
    all_splits: Sequence[TaskSplits],
    frame_sets: Sequence[FrameSet],
    other_answers: OtherAnswers,
) -> list[AddedWordsRow]:
    """Returns a row for the task to erase, which is first in `all_splits`, and each kept task."""
    return [
        AddedWordsRow(
            task=splits.train.name,
            is_kept=splits is not all_splits[0],
            words=[model.tokenizer.decode(word).strip() for word in frames.added],
            answers=[[answer.strip() for answer in forms.values()] for forms in answers],
        )
        for splits, frames, answers in zip(
            all_splits, frame_sets, other_answers.training, strict=True
        )
    ]


def _build_best_row(audit: EditAudit, is_chosen: bool) -> BestEditRow:
    """Returns the row of `audit`, with None for each score that was not measured."""
    row = audit.to_row()
    for field in ("other_left", "other_signed", "kept"):
        if field not in row:
            row |= to_interval_fields(field, [None] * 3)
    return cast(BestEditRow, row | {"chosen": is_chosen})


def run_erase(model: Model, options: EraseOptions) -> Erasure:
    """Computes the result of `erase`."""
    width = open_network(model).width
    if options.rank and options.rank >= width:
        raise InputError(f"rank must be under the model's width, {width}, not {options.rank}.")
    ordinary_lines, related_lines = (
        None if source is None else read_text(source, options.columns)
        for source in (options.ordinary_text, options.related_text)
    )
    methods, kept_tasks = list(options.methods or METHODS), options.keep or []
    splits = hold_out_answers(split_task(model, options.task, options.test_task, options))
    kept_splits = [
        drop_pairs_with_test_words(
            split_task(model, task, None, options), splits, model.tokenizer.decode
        )
        for task in kept_tasks
    ]
    texts = train_text, validation_text, test_text = split_ordinary_text(
        model, ordinary_lines, options.tokens, options.seed, options.cache
    )
    related_text = load_related_text(model, related_lines, splits.test, options)

    word_index = WordIndex(model)
    other_answers = choose_other_answers(model, word_index, splits, kept_splits)
    fitter = EditFitter(model, splits.train, train_text, options.rank)
    trained_rank = options.rank or fitter.rank + 1
    trainer, added_rows = None, []
    if TRAINED in methods:
        all_splits = [splits, *kept_splits]
        frame_sets = widen_tasks(model, word_index, all_splits, other_answers.training)
        added_rows = _build_added_rows(model, all_splits, frame_sets, other_answers)
        trainer = ErasureTrainer(model, frame_sets, train_text, trained_rank, options)
    baseline, *kept_baselines = (
        TaskScores.measure_baseline(model, each.validation) for each in (splits, *kept_splits)
    )
    with Delayed(desc="Trying edits", bar_format="{desc}: {n} in {elapsed}") as bar:
        search = EditSearch(
            model,
            fitter,
            trainer,
            baseline,
            kept_baselines,
            validation_text,
            options.budget,
            bar.update,
        )
        best_trials, chosen_method = search.run_methods(methods, options.seed)

    auditor = EditAuditor(
        model, splits, kept_splits, test_text, related_text, other_answers.audit_task
    )
    audits = {
        method: auditor.audit_edit(method, trial.edit) for method, trial in best_trials.items()
    }
    chosen = audits[chosen_method]
    auditor.note_rounding(chosen)
    probe = run_probe(model, chosen.erased_model, splits, kept_splits, chosen.scores.draws)

    verdict = compute_verdict(chosen, splits, kept_splits, search.trials, options.budget)
    relearning = None
    if verdict.checks["effect"].passed:
        relearning = measure_relearning(
            chosen.erased_model, splits.train, chosen.scores, trained_rank, options.seed
        )

    token_counts = {name: len(text.states) for name, text in zip(SPLIT_NAMES, texts, strict=True)}
    settings = options.to_settings(
        model,
        keep=list(map(describe_task, kept_tasks)),
        pairs={name: len(task.pairs) for name, task in zip(SPLIT_NAMES, splits[:3], strict=True)},
        holds_out=splits.holds_out,
        ordinary_text=_describe_text(options, "ordinary_text", "sampled text", token_counts),
        related_text=_describe_text(
            options, "related_text", "sampled continuations", len(related_text.states)
        ),
        methods=methods,
        chat=splits.train.templated,
    )
    return Erasure(
        settings=settings,
        verdict=verdict,
        pairing=_build_pairing(chosen.scores, audits),
        example=get_example_pair(splits.test),
        rows=[_build_best_row(audit, audit is chosen) for audit in audits.values()],
        audit=build_audit_rows(chosen, probe),
        probe=probe,
        kept=build_kept_rows(chosen),
        other_answers=audit_other_answers(chosen, other_answers.source),
        changes=related_text.list_changes(chosen.related_cost),
        relearning=relearning,
        added=added_rows,
        curve=[
            cast(EditTrialRow, trial.to_row() | {"best": trial is best_trials[trial.method]})
            for trial in search.trials
        ],
        words=build_word_rows(chosen, model.tokenizer.decode),
        matrices=[
            MatrixRow(
                layer=place.layer,
                kind=place.kind.value,
                effect=fitter.effects.get(place, 0.0),
                edited=place in chosen.edit.changes,
                stored=matrix._asdict(),
            )
            for place, matrix in auditor.stored_matrices.items()
        ],
        samples=sample_continuations(model, chosen.erased_model, splits.test, options.seed),
        edits={method: trial.edit for method, trial in best_trials.items()},
        source=model.checkpoint,
    )
