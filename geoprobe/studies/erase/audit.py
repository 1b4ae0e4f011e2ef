"""Measures edits on the test pairs and text, with the weights rounded as an export has them."""

import collections
import dataclasses
import operator
from collections.abc import Sequence
from typing import cast

import jax
import numpy as np

from geoprobe.core.errors import notify, without_notices
from geoprobe.core.weight_edit import WeightEdit
from geoprobe.data.tasks.task import Task
from geoprobe.models.model import Model
from geoprobe.models.readouts.runner import open_network
from geoprobe.models.sampling import TOP_P
from geoprobe.models.text.chat import Templated
from geoprobe.results.rendering.columns import get_value_and_interval, to_interval_fields
from geoprobe.scores.intervals import Estimate, as_columns
from geoprobe.studies.common.pairs.clusters import Decode
from geoprobe.studies.common.pairs.cue_words import find_cues, get_frame, list_labellings
from geoprobe.studies.common.text.cost import compute_perplexity
from geoprobe.studies.erase import rows
from geoprobe.studies.erase.reference_text import ReferenceText, TextCost
from geoprobe.studies.erase.result import PROBE_SITES
from geoprobe.studies.erase.search import EditTrial
from geoprobe.studies.erase.splitting import TaskSplits
from geoprobe.studies.erase.task_scores import TaskScores, collect_estimates

_SAMPLED_PAIR_COUNT, _EMPTY_PROMPT_COUNT, _SAMPLE_LENGTH = 2, 2, 20
_MAX_ANSWER_ROWS = 6
_NOTABLE_FRACTION, _NOTABLE_BITS = 0.005, 0.0005  # changes by rounding that would show in a report


@dataclasses.dataclass(frozen=True, eq=False)
class EditAudit(EditTrial):
    """An edit, measured on the test split. `cost` is that on the ordinary text."""

    erased_model: Model
    scores: TaskScores
    train_scores: TaskScores
    kept_scores: list[TaskScores]
    other_scores: TaskScores | None
    cost: TextCost
    related_cost: TextCost


class EditAuditor:
    """Holds the baseline's scores, against which each edit is measured."""

    def __init__(
        self,
        model: Model,
        splits: TaskSplits,
        kept_splits: Sequence[TaskSplits],
        ordinary_text: ReferenceText,
        related_text: ReferenceText,
        other_task: Task | None = None,
    ) -> None:
        self._model, self._ordinary_text, self._related_text = model, ordinary_text, related_text
        network = open_network(model)
        self.stored_matrices = {place: network.stored_matrix(place) for place in network.writers}
        self._dtypes = {place: matrix.dtype for place, matrix in self.stored_matrices.items()}
        tasks = splits.test, splits.train, *(each.test for each in kept_splits)
        self._baselines = [TaskScores.measure_baseline(model, task) for task in tasks]
        self._other_baseline = (
            TaskScores.measure_baseline(model, other_task) if other_task else None
        )

    def audit_edit(self, method: str, edit: WeightEdit, rounded: bool = True) -> EditAudit:
        """Applies and scores `edit`. With `rounded`, its weights get the checkpoint's dtype."""
        network = open_network(self._model).erased(edit, self._dtypes if rounded else None)
        erased_model = self._model.with_network(network)
        scores, train_scores, *kept_scores = (
            baseline.measure_erased(erased_model) for baseline in self._baselines
        )
        cost = self._ordinary_text.measure_cost(erased_model)
        related_cost = self._related_text.measure_cost(erased_model)
        estimates = collect_estimates(
            scores,
            kept_scores,
            seen_left=train_scores.absolute_ratio,
            seen_signed=train_scores.signed_ratio,
            side_effect=cost.side_effect,
            related_side_effect=related_cost.side_effect,
        )
        other_scores = None
        if self._other_baseline:
            other_scores = self._other_baseline.measure_erased(erased_model)
            estimates["other_left"] = other_scores.absolute_ratio
            estimates["other_signed"] = other_scores.signed_ratio
        return EditAudit(
            method,
            edit,
            estimates,
            erased_model,
            scores,
            train_scores,
            kept_scores,
            other_scores,
            cost,
            related_cost,
        )

    def note_rounding(self, audit: EditAudit) -> None:
        """Reports whether rounding the weights to the checkpoint's dtype changed the scores."""
        dtypes = {self._dtypes[place] for place in audit.edit.changes} - {"float32", "float64"}
        if not dtypes or self._model.dtype != "float32":
            return
        exact = self.audit_edit(audit.method, audit.edit, rounded=False).estimates
        changes = [
            f"{label} from {exact[field].value:{spec}} to {audit.estimates[field].value:{spec}}"
            for field, label, spec, threshold in (
                ("left", "what is left", ".1%", _NOTABLE_FRACTION),
                ("kept", "what is kept", ".1%", _NOTABLE_FRACTION),
                ("side_effect", "the side effect in bits", ".4f", _NOTABLE_BITS),
            )
            if field in exact and abs(exact[field].value - audit.estimates[field].value) > threshold
        ]
        notify(
            f"The scores are of weights rounded to {min(dtypes)}, as in an exported checkpoint. "
            + (
                f"That changes {' and '.join(changes)}; an adapter and attach do not round."
                if changes
                else f"That moves no share by {100 * _NOTABLE_FRACTION:g} points, and the side "
                f"effect by under {_NOTABLE_BITS:g} bits."
            )
        )


def _build_audit_row(
    scores: TaskScores, surprisal: Estimate, layer_rows: Sequence[rows.ProbeLayerRow]
) -> rows.AuditRow:
    """Returns one model's row, with the probe's best layer at each site; the last one on a tie."""
    row = as_columns({"gap": scores.logit_difference, "accuracy": scores.accuracy})
    for site in PROBE_SITES:
        best = max(layer_rows, key=operator.itemgetter(site, "layer"), default=None)
        row |= to_interval_fields(site, get_value_and_interval(best, site) if best else [None] * 3)
        row[f"{site}_layer"] = best["layer"] if best else None
    return cast(
        rows.AuditRow, row | to_interval_fields("perplexity", compute_perplexity(surprisal))
    )


def build_audit_rows(audit: EditAudit, probe: rows.ProbeAudit) -> dict[str, rows.AuditRow]:
    """Returns the result's field `audit`."""
    return {
        "before": _build_audit_row(audit.scores.baseline, audit.cost.surprisal, probe["before"]),
        "after": _build_audit_row(audit.scores, audit.cost.erased_surprisal, probe["after"]),
    }


def build_kept_rows(audit: EditAudit) -> list[rows.KeptTaskRow]:
    """Returns a row for each kept task."""
    kept_rows = []
    for scores in audit.kept_scores:
        estimates = {
            "gap": scores.baseline.logit_difference,
            "kept": scores.signed_ratio,
            "accuracy_before": scores.baseline.accuracy,
            "accuracy_after": scores.accuracy,
        }
        row = {"task": scores.task.name, "pairs": len(scores.task.pairs)} | as_columns(estimates)
        kept_rows.append(cast(rows.KeptTaskRow, row))
    return kept_rows


def build_other_answer_rows(scores: TaskScores) -> list[rows.OtherAnswersRow]:
    """Returns a row for each of the most frequent pairs of answers in `scores`."""
    indices_by_answers = collections.defaultdict(list)
    for index, pair in enumerate(scores.task.pairs):
        by_value = sorted(zip((s.value for s in pair.sentences), pair.answers, strict=True))
        indices_by_answers[tuple(answer.strip() for _, answer in by_value)].append(index)
    groups = sorted(indices_by_answers.items(), key=lambda group: -len(group[1]))
    answer_rows = []
    for answers, indices in groups[:_MAX_ANSWER_ROWS]:
        subset = scores.take(np.array(indices))
        estimates = collect_estimates(subset, [], gap=subset.baseline.logit_difference)
        row = {"answers": list(answers), "pairs": len(indices)} | as_columns(estimates)
        answer_rows.append(cast(rows.OtherAnswersRow, row))
    return answer_rows


def _center_log_odds(scores: TaskScores, values: Sequence[str]) -> np.ndarray:
    """(pairs, 2): with two `values`, returns the log odds of the second one's answer.

    The mean of the sentence's frame (its text around the cue word) is subtracted, since a frame has
    its own bias. With any other number of values, it returns `scores.log_odds`.
    """
    if len(values) != 2:
        return scores.log_odds
    pairs = scores.task.pairs
    signs = [[1 if s.value == values[1] else -1 for s in pair.sentences] for pair in pairs]
    log_odds = np.array(signs) * scores.log_odds
    frame_ids = np.unique(list(map(get_frame, pairs)), return_inverse=True)[1]
    frame_means = np.bincount(frame_ids, log_odds.mean(1)) / np.bincount(frame_ids)
    return log_odds - frame_means[frame_ids, None]


def build_word_rows(audit: EditAudit, decode: Decode) -> list[rows.CueWordRow]:
    """Returns a row for each cue word of the test and the training split."""
    word_rows = []
    task_values = audit.train_scores.task.values
    for is_test, scores in ((True, audit.scores), (False, audit.train_scores)):
        values = list_labellings(scores.task.pairs, decode)[0]
        words = find_cues(scores.task.pairs, values, from_examples=bool(scores.task.concept)).texts
        log_odds = np.stack(
            [_center_log_odds(s, task_values) for s in (scores.baseline, scores)], -1
        )
        log_odds_by_word = collections.defaultdict(list)
        for pair, sentence in np.ndindex(words.shape):
            key = values[pair][sentence], words[pair, sentence]
            log_odds_by_word[key].append(log_odds[pair, sentence])
        for (value, word), word_log_odds in sorted(log_odds_by_word.items()):
            before, after = np.mean(word_log_odds, 0).tolist()
            word_rows.append(
                rows.CueWordRow(word=word, value=value, new=is_test, before=before, after=after)
            )
    return word_rows


def sample_continuations(
    model: Model, erased_model: Model, task: Task, seed: int
) -> list[rows.ContinuationRow]:
    """Continues a few sentences of `task`, and empty prompts if possible, with both models."""
    texts = [s.text for pair in task.pairs[:_SAMPLED_PAIR_COUNT] for s in pair.sentences]
    prompts = list(map(Templated, texts)) if task.templated else texts
    if model.tokenizer.opening or model.tokenizer.special.boundary:
        prompts += [""] * _EMPTY_PROMPT_COUNT
    continuations = []
    for each in (model, erased_model):
        with without_notices():
            samples = each.generate(jax.random.key(seed), prompts, _SAMPLE_LENGTH, TOP_P)
        continuations.append(model.tokenizer.decode_after_word([s.tokens for s in samples]))
    return [
        rows.ContinuationRow(prompt=str(prompt), plain=plain, erased=erased)
        for prompt, plain, erased in zip(prompts, *continuations, strict=True)
    ]
