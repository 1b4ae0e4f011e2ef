"""What `--trace` takes from a saved trace: a subspace, a task and a split."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from geoprobe.core.errors import InputError, notify, without_notices
from geoprobe.core.subspace import Subspace
from geoprobe.data.tasks.splitting import units
from geoprobe.data.tasks.task import Pair, Task
from geoprobe.models.model import Model
from geoprobe.results.pairing import Pairing
from geoprobe.studies.common.command import Command, reopen_model
from geoprobe.studies.common.options import Flags, NotRepeatableError
from geoprobe.studies.common.pairs.options import TASK_FLAGS, PairOptions, open_task, repeat_tasks
from geoprobe.studies.common.pairs.selection import PairSelection, describe_task
from geoprobe.studies.trace.result import Trace, load_trace


def select_subspace(trace: Trace, site: tuple[int, Any] | None) -> Subspace:
    """Returns the subspace that the trace's main method found at `site`, a (layer, region).

    Without a site, it takes the latest of the trace's best sites, or else of all sites with a clear
    effect. The model's last layer does not count, since no head or MLP comes after it to read the
    subspace.
    """
    method = trace.main_method
    if not method:
        raise InputError("The trace swapped only whole states, so it has no subspace to split.")
    if site:
        return trace.subspace(*site, method)
    clear = [(layer, run.region) for run in trace.sites.stretches for layer in run.layers]
    for layer, region in [*reversed(trace.sites.best), *reversed(clear)]:
        subspace = trace.subspaces.get((layer, region, method))
        if subspace and subspace.rank and layer < trace.settings["model_layers"] - 1:
            return trace.subspace(layer, region, method)
    raise InputError(
        "The trace has no subspace with a clear effect below the last layer, where heads and MLPs "
        "could read it (joined regions store none); name a site with --site."
    )


def _get_selection_flags(trace: Trace) -> dict[str, Any]:
    """Returns the values of the flags that selected and split the trace's pairs."""
    return {
        name: trace.settings[name]
        for name in PairSelection.get_declarations().keys() & trace.settings
    }


def _get_task_flags(trace: Trace) -> dict[str, Any]:
    """Returns the values of the flags that load the trace's tasks again."""
    try:
        flags = dict(repeat_tasks(trace))
    except NotRepeatableError:
        raise InputError(
            "The trace's tasks were in memory, or were read in different ways; name them with "
            "--task and --test-task."
        ) from None
    for name, declaration in TASK_FLAGS.items():
        flags.setdefault(name, declaration.default)
        if declaration.flag_type == "list" and flags[name]:
            flags[name] = flags[name].split(",")
    return flags


def _list_texts(pairs: Sequence[Pair]) -> list[list[str]]:
    return [[sentence.text for sentence in pair.sentences] for pair in pairs]


def _rebuild_pairing(trace: Trace, task: Task, names: Iterable[str]) -> Pairing:
    """Returns a pairing with the hash that the trace's estimates `names` would have on `task`."""
    estimates = {}
    for name in names:
        if estimate := trace.pairing.get_estimate(name, 0):
            group_ids = np.arange(len(estimate.influence))
            estimates[name] = dataclasses.replace(estimate, groups=group_ids)
    return Pairing.from_estimates(_list_texts(task.pairs), units(task), estimates)


def _has_same_split(trace: Trace, model: Model, task: Task, test_task: Task | None) -> bool:
    """Returns whether the trace's flags split these tasks into the pairs that the trace records.

    It records the number of training pairs, a hash of the test sentences, and the answers of one
    pair. If its task has a digest, the hash also covers the pairs that count for the accuracy.
    """
    with without_notices():  # the study splits the tasks too, and gives the notices then
        train, test = PairSelection(**_get_selection_flags(trace)).split(model, task, test_task)
    if trace.settings["task"]["digest"]:
        swaps = [name for name in trace.pairing.influences if name.count("/") == 2]
        counted = test if test_task else dataclasses.replace(test, pairs=train.pairs + test.pairs)
        pairing = _rebuild_pairing(trace, test, swaps)
        pairing |= _rebuild_pairing(trace, counted, ["accuracy"])
    else:
        pairing = _rebuild_pairing(trace, test, [])
    answers = trace.example["base_answer"], trace.example["source_answer"]
    return (
        len(train.pairs) == trace.settings["pairs"]["train"]
        and pairing.rows == trace.pairing.rows
        and tuple(map(str, test.pairs[0].answers)) == answers
    )


def _match_digests(trace: Trace, task: Task, test_task: Task | None) -> bool | None:
    """Returns whether these are the trace's tasks; None if it has no digests to compare."""
    digests = [each["digest"] for each in map(trace.settings.get, ("task", "test_task")) if each]
    if None in digests:
        return None
    return digests == [describe_task(each)["digest"] for each in (task, test_task) if each]


def check_split(trace: Trace, model: Model, task: Task, test_task: Task | None) -> None:
    """Raises `InputError` if these are the trace's tasks, but their split is not the trace's.

    The trace's subspace may then have been fitted on pairs that are test pairs now. Without a
    digest the tasks cannot be recognised, so a notice reports any difference.
    """
    is_same_task = _match_digests(trace, task, test_task)
    if is_same_task is False or _has_same_split(trace, model, task, test_task):
        return
    if is_same_task:
        raise InputError(
            f"The trace split {task.name!r} otherwise than this version of geoprobe does, so its "
            "subspace may have been fitted on today's test pairs. Trace the task again."
        )
    notify("The pairs or their split differ from the trace's, which may have seen test pairs.")


def check_unchanged(trace: Trace, model: Model) -> None:
    """Refuses a trace whose tasks, read by its own flags, no longer have the sentences it saw."""
    flags = Flags(**_get_task_flags(trace))
    with without_notices():  # the study reads the tasks too, and gives the notices then
        task = open_task(flags.task, flags)
        test_task = open_task(flags.test_task, flags) if flags.test_task else None
        is_same = _match_digests(trace, task, test_task)
        if is_same is None:
            is_same = _has_same_split(trace, model, task, test_task)
    if not is_same:
        names = filter(None, (flags.task, flags.test_task))
        raise InputError(
            f"{' or '.join(map(repr, names))} has changed since the trace was made, so the trace "
            "is of other sentences or another split. Trace the task again, or name it with --task "
            "to go on with today's sentences."
        )


class SavedTraceCommand(Command):
    """The base class of a command with `--trace`, whose other flags default to that trace's.

    With `--task`, only the flags of the split come from the trace.

    Attributes:
        REUSES_SPLIT: Whether the study tests on the trace's test pairs, which must be unchanged.
    """

    REUSES_SPLIT = True

    def __init__(self, flags: Flags) -> None:
        self.trace = load_trace(flags.trace) if flags.trace else None
        inherited = _get_selection_flags(self.trace) if self.trace else {}
        if self.trace and "task" not in flags.given:
            inherited |= _get_task_flags(self.trace)
        defaults = {name: value for name, value in inherited.items() if name not in flags.given}
        super().__init__(Flags(**vars(flags) | defaults))

    def load_model(self) -> Model:
        return reopen_model(self.flags, self.trace) if self.trace else super().load_model()

    def run(self, execute: Callable[..., Any], model: Model, options: PairOptions) -> Any:
        if self.trace:
            if "task" not in self.flags.given:
                check_unchanged(self.trace, model)
            if self.REUSES_SPLIT:
                check_split(self.trace, model, options.task, options.test_task)
        return execute(model, options)
