"""The options of `erase`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from geoprobe.core.errors import InputError, notify, without_notices
from geoprobe.data.tables.cells import listed
from geoprobe.data.tables.columns import MissingColumnError
from geoprobe.data.tables.passages import read_text
from geoprobe.data.tasks.loading import load_task
from geoprobe.data.tasks.task import Task
from geoprobe.studies.common.option_types import (
    BUDGET,
    COLUMNS,
    COUNT,
    SOURCE,
    parse_columns,
    split_names,
)
from geoprobe.studies.common.options import Flags, FlagValues, NotRepeatableError, Option, option
from geoprobe.studies.common.pairs.options import (
    PairOptions,
    declare_task_option,
    open_task,
    repeat_tasks,
)
from geoprobe.studies.common.pairs.selection import as_task
from geoprobe.studies.erase.result import METHODS, RANDOM, Erasure


def _check_methods(value: Any, name: str) -> list[str]:
    """Returns the named methods in the order of `METHODS`. One must be other than the control."""
    methods = split_names(value)
    if unknown := [method for method in methods if method not in METHODS]:
        raise InputError(
            f"There is no method {unknown[0]!r:.40}; choose from {', '.join(METHODS)}."
        )
    if not set(methods) - {RANDOM}:
        raise InputError("The random edit is only a control; name another method, such as pattern.")
    return [method for method in METHODS if method in methods]


def _load_kept_task(source: str, flags: Flags) -> Task:
    """Loads one task of `--keep`. `--columns` is ignored if it describes only `--task`'s table."""
    try:
        return load_task(source, pairs=flags.pairs, columns=parse_columns(flags.columns))
    except MissingColumnError:
        with without_notices():
            if open_task(flags.task, flags).carriers:  # a template, which has no columns
                raise
    notify(f"{source} lacks a column that --columns names, so it is read by its own header.")
    return load_task(source, pairs=flags.pairs)


def _repeat_kept_tasks(erasure: Erasure, name: str) -> FlagValues:
    """Returns `--keep`, whose tasks share `--pairs` and `--columns` with `--task`."""
    shared_flags = {key: repeat_tasks(erasure)[key] for key in ("pairs", "columns")}
    kept_flags = [task["flags"] for task in erasure.settings[name]]
    for flags in kept_flags:
        if not flags or any(
            value not in (None, shared_flags.get(key)) and key != "task"
            for key, value in flags.items()
        ):
            raise NotRepeatableError
    return {name: [flags["task"] for flags in kept_flags]}


def _repeat_text(erasure: Erasure, name: str) -> FlagValues:
    text = erasure.settings[name]
    if not text or text["kind"].startswith("sampled"):
        return {}
    if not text["file"] or text["column"]:
        raise NotRepeatableError
    return {name: text["file"]}


_TEXT = dataclasses.replace(SOURCE, repeat=_repeat_text)
_KEPT_TASKS = Option(
    "list",
    check=lambda tasks, name: list(map(as_task, listed(tasks))),
    parse=lambda sources, flags: [_load_kept_task(source, flags) for source in sources],
    store=None,
    repeat=_repeat_kept_tasks,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EraseOptions(PairOptions):
    """The arguments of `erase`."""

    task: Task = declare_task_option("occupations")
    keep: Sequence[Task] | None = option(
        None, _KEPT_TASKS, "Tasks of which an edit must keep 90%. Training preserves them."
    )
    budget: float = option(
        0.05, BUDGET, "The maximum side effect on ordinary text, in bits a token."
    )
    ordinary_text: Any = option(None, _TEXT, "The budget's text; by default the model's samples.")
    related_text: Any = option(
        None, _TEXT, "Text about the concept; by default continuations of the test sentences."
    )
    columns: Mapping[str, str] | None = option(
        None, COLUMNS, "Your columns' names for ours, as in text=body."
    )
    tokens: int = option(3456, COUNT, "The number of tokens of ordinary text; limits related text.")
    methods: Sequence[str] | None = option(
        None, Option("list", check=_check_methods), f"Some of {', '.join(METHODS)}; by default all."
    )
    rank: int | None = option(
        None,
        COUNT,
        "Of each matrix's edit; by default the values less one; trained adds one.",
    )
    steps: int = option(128, COUNT, "The most steps of training.")

    def check_inputs(self) -> None:
        for source in (self.ordinary_text, self.related_text):
            if source is not None:
                read_text(source, self.columns)
