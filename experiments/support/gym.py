"""The flags and files of the binaries that run on CausalGym's tasks."""

from pathlib import Path
from typing import Any

from absl import flags

from geoprobe.cli import common_flags
from geoprobe.cli.shell import Flags
from geoprobe.core.errors import InputError
from geoprobe.data.tables.jsonfiles import read_json
from geoprobe.data.tasks.loading import load_task
from geoprobe.data.tasks.task import Task


def define_gym_flags(values: flags.FlagValues) -> None:
    """The model, the data and the tasks."""
    to: dict[str, Any] = {"flag_values": values}
    common_flags.define_model_flags(values, "EleutherAI/pythia-70m", "A hub name or a folder.")
    flags.DEFINE_string(
        "data", None, "The folder with train, dev and test.json, gzipped or not.", **to
    )
    flags.DEFINE_enum("split", "test", ["dev", "test"], "What is scored.", **to)
    flags.DEFINE_list("tasks", None, "By default all.", **to)
    flags.DEFINE_integer("seed", 0, "For fitting.", 0, **to)


def _file(options: Flags, split: str) -> Path:
    found = sorted(Path(options.data or "").expanduser().glob(f"{split}.json*"))
    if not options.data or not found:
        raise InputError(
            f"--data must name a folder with {split}.json, as CausalGym's data.py writes it."
        )
    return found[0]


def task_names(options: Flags) -> list[str]:
    """Those asked for, or else all."""
    return options.tasks or [
        *dict.fromkeys(r["task"] for r in read_json(_file(options, options.split))[0])
    ]


def read_task(options: Flags, name: str) -> tuple[Task, Task]:
    """The training pairs, and those to score."""
    return load_task(_file(options, "train"), name), load_task(_file(options, options.split), name)
