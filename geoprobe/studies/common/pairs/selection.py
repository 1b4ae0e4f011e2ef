"""Selects the training and the test pairs of a study from the user's tasks."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from geoprobe.core.errors import InputError, notify, without_notices
from geoprobe.data.tasks.answers import members_of
from geoprobe.data.tasks.splitting import split
from geoprobe.data.tasks.task import Pair, Task
from geoprobe.models.model import Model
from geoprobe.results.storage.format import compute_checksum
from geoprobe.scores.interchange import margins
from geoprobe.storage.cache import cached
from geoprobe.studies.common.option_types import BOOLEAN, CACHE, COUNT, StudyOptions
from geoprobe.studies.common.options import option
from geoprobe.studies.common.pairs.contexts import build_paired_contexts
from geoprobe.studies.common.text.formatting import format_task

MAX_EXAMPLES = 1000
_DIGEST_LENGTH = 16


def as_task(task: object) -> Task:
    """Returns `task`; raises `InputError` for a task's name or anything else."""
    if not isinstance(task, Task):
        raise InputError(f"Expected a task, not {task!r:.40}; use load_task.")
    return task


def _compute_digest(task: Task) -> str:
    """Returns a hash of the task's regions, sentences and answers, to detect a changed file."""
    rows: list[Any] = [task.regions]
    for pair in task.pairs:
        rows.append({value: members_of(form) for value, form in pair.forms.items()})
        for s in pair.sentences:
            rows.append([s.written, s.value, members_of(s.answer), s.group, s.messages])
    return compute_checksum(rows)[:_DIGEST_LENGTH]


def describe_task(task: Task) -> dict[str, Any]:
    """Returns the settings that a result records of its task."""
    return {
        "name": task.name,
        "about": task.about,
        "values": list(task.values),
        "named_regions": task.named_regions,
        "flags": None if task.flags is None else dict(task.flags),
        "digest": _compute_digest(task),
    }


def compute_baseline_margins(model: Model, task: Task, cache: bool) -> np.ndarray:
    """Returns each pair's unpatched log odds of the source's answer against the base's.

    They are read after the base, so a negative value means that the model is correct.
    """
    with without_notices():  # the study gives these notices later, for the pairs that stay
        contexts = build_paired_contexts(model, task, {}, [])

    def compute() -> dict[str, np.ndarray]:
        return {
            "": margins(contexts.remainder.baseline.words[contexts.pairs.bases], contexts.pairs)
        }

    key = [model.fingerprint, model.dtype, contexts.identity]
    return cached("margins", key, compute, enabled=cache)[""]


def get_example_pair(task: Task, members: Sequence[Sequence[int]] | None = None) -> dict[str, Any]:
    """Returns the first pair, as a result stores it.

    `members` lists, for each region shown, the regions of the task whose words it joins.
    """
    example: dict[str, Any] = {}
    pair = task.pairs[0]
    members = members or [[region] for region in range(len(task.regions))]
    for role, sentence, answer in zip(
        ("base", "source"), pair.sentences, pair.answers, strict=True
    ):
        example[role] = [" +".join(sentence.spans[m] for m in joined) for joined in members]
        example[f"{role}_answer"] = str(answer)
    if pair.base.order:
        example["order"] = list(pair.base.regions_in_text)
        example["last_regions"] = sorted({other.base.regions_in_text[-1] for other in task.pairs})
    return example


def swap_base_and_source(task: Task) -> Task:
    """Returns `task` with each base and its source swapped. The same two answers compete."""
    pairs = []
    for pair in task.pairs:
        base, source = pair.sentences
        answer, alternative = pair.answers
        pairs.append(Pair(source._replace(answer=alternative), base._replace(answer=answer), {}))
    return dataclasses.replace(task, pairs=tuple(pairs))


def filter_correct_pairs(model: Model, task: Task, name: str, cache: bool) -> Task:
    """Returns `task` with only the pairs in which the model prefers each sentence's answer.

    A notice counts the rest, and calls them `name` pairs, such as "test".
    """
    both_directions = dataclasses.replace(task, pairs=task.pairs + swap_base_and_source(task).pairs)
    is_correct = np.logical_and(
        *(compute_baseline_margins(model, both_directions, cache) < 0).reshape(2, -1)
    )
    if not is_correct.any():
        raise InputError(f"The model gets none of the {len(is_correct):,} {name} pairs right.")
    if not is_correct.all():
        counts = f"{(~is_correct).sum():,} of {len(is_correct):,}"
        notify(f"Left out {counts} {name} pairs, which the model gets wrong.")
    return dataclasses.replace(task, pairs=tuple(itertools.compress(task.pairs, is_correct)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairSelection(StudyOptions):
    """The options that select a study's pairs, and say how the model sees them."""

    space: bool | None = option(None, BOOLEAN, "Force a space before the answers, or none.")
    max_examples: int = option(MAX_EXAMPLES, COUNT, "A larger task is sampled down to this size.")
    only_correct: bool = option(False, BOOLEAN, "Keep only the pairs that the model gets right.")
    cache: bool = option(True, CACHE, "Keep finished stages on disk, so that a run can resume.")

    def split(self, model: Model, task: Task, test_task: Task | None = None) -> tuple[Task, Task]:
        """Returns the formatted training and test pairs. If one task is a chat, both are."""
        tasks = [as_task(task)]
        if test_task is not None:
            tasks.append(as_task(test_task))
        chat = self.chat or any(pair.base.messages for each in tasks for pair in each.pairs)
        task, *test_tasks = (format_task(model, each, chat, self.space) for each in tasks)
        train, test = split(task, next(iter(test_tasks), None), self.max_examples, self.seed)
        if not self.only_correct:
            return train, test
        train = filter_correct_pairs(model, train, "training", self.cache)
        test = filter_correct_pairs(model, test, "test", self.cache)
        return train, test
