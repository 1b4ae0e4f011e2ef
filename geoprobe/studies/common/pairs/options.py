"""The options and flags of the studies that take a task."""

import dataclasses
import sys
from typing import Any

from geoprobe.core.errors import InputError
from geoprobe.core.progress import print_message
from geoprobe.data.concepts.concept import Concept
from geoprobe.data.concepts.loading import load_concept
from geoprobe.data.tasks.loading import BUNDLED, PAIRS, load_task
from geoprobe.data.tasks.task import Task
from geoprobe.studies.common.option_types import COLUMNS, COUNT, NAMES, STRING, parse_columns
from geoprobe.studies.common.options import (
    Flags,
    FlagValues,
    NotRepeatableError,
    Option,
    flag,
    option,
)
from geoprobe.studies.common.pairs.selection import PairSelection, as_task, describe_task

WORD_LIST_FLAGS = {
    "values": flag(None, NAMES, "The word list's columns, or names for them."),
    "ignore": flag(None, NAMES, "Columns of the word list to leave out."),
}
TASK_FLAGS = {
    "name": flag(None, STRING, "Selects one of a file's tasks."),
    "pairs": flag(PAIRS, COUNT, "How many pairs to draw from a template."),
    "concept": flag(None, STRING, "The word list, if the task is examples."),
    **WORD_LIST_FLAGS,
    "columns": flag(None, COLUMNS, "Your columns' names for ours, as in fact=verb."),
}
"""The flags that say how `open_task` reads a file."""


def open_concept(flags: Flags) -> Concept | None:
    """Loads the word list that `--concept` names; None without that flag.

    For a user's file, it prints the concept's values on standard error, if that is a terminal.
    """
    if flags.concept is None:
        if flags.values or flags.ignore:
            raise InputError("--values and --ignore describe a word list; name it with --concept.")
        return None
    columns = parse_columns(flags.columns)
    concept = load_concept(
        flags.concept, values=flags.values, ignore=flags.ignore or [], columns=columns
    )
    if concept.file and sys.stderr.isatty():
        print_message(f"The values of {concept.name} are {concept.describe()}.")
    return concept


def open_task(source: str, flags: Flags) -> Task:
    """Loads the task `source`, a file or a bundled name, as the `TASK_FLAGS` say."""
    concept, columns = open_concept(flags), parse_columns(flags.columns)
    return load_task(source, flags.name, concept=concept, pairs=flags.pairs, columns=columns)


def repeat_tasks(result: Any, name: str = "task") -> FlagValues:
    """Returns the flags that load a result's task and test task again."""
    task_flags = result.settings["task"]["flags"]
    test_flags = (result.settings["test_task"] or {"flags": {"task": None}})["flags"]
    if not (task_flags and test_flags):
        raise NotRepeatableError
    reading = {k: value for k, value in test_flags.items() if k != "task" and value is not None}
    if not reading.items() <= task_flags.items():  # the command reads both tasks alike
        raise NotRepeatableError
    return {**task_flags, "test_task": test_flags["task"]}


TASK = Option(
    "string",
    check=lambda task, name: as_task(task),
    parse=open_task,
    store=describe_task,
    repeat=None,
)


def declare_task_option(default_task: str) -> Any:
    """Declares the option `task`, whose flag defaults to the bundled `default_task`."""
    text = f"From `load_task`; as a flag, a file or one of {', '.join(BUNDLED)}."
    return option(dataclasses.MISSING, TASK, text, flag_default=default_task, repeat=repeat_tasks)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PairOptions(PairSelection):
    """The base class of such a study's options. A subclass redeclares `task`."""

    task: Task = declare_task_option(BUNDLED[0])
    test_task: Task | None = option(None, TASK, "A task to test on, in place of a test split.")
