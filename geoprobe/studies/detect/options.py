"""The options of `detect`."""

import dataclasses
import os
from typing import Any

from geoprobe.core.errors import InputError
from geoprobe.studies.common.option_types import COLUMNS, COUNT, LAYERS, StudyOptions
from geoprobe.studies.common.options import Flags, FlagValues, NotRepeatableError, Option, option


def _is_labelled_file(item: str) -> bool:
    """Whether `item` has the form LABEL=FILE, and is not itself an existing path."""
    return "=" in item and not os.path.exists(os.path.expanduser(item))


def parse_sets(items: list[str], flags: Flags | None = None) -> list[str | dict[str, str]]:
    """Parses a list of paths and LABEL=FILE items into sets of labelled texts.

    Consecutive LABEL=FILE items form one dict, and a repeated label starts the next.
    """
    sets: list[str | dict[str, str]] = []
    for item in items:
        label, _, path = (part.strip() for part in item.partition("="))
        if not _is_labelled_file(item):
            sets.append(item)
        elif sets and isinstance(sets[-1], dict) and label not in sets[-1]:
            sets[-1][label] = path
        else:
            sets.append({label: path})
    return sets


def parse_set(value: str, flags: Flags | None = None) -> str | dict[str, str]:
    """Parses the `value` of `--rows` or `--test-rows`: a path, or LABEL=FILE,LABEL=FILE."""
    if "," not in value or not _is_labelled_file(value):
        return value
    first, *others = parse_sets(value.split(","))
    if others:
        raise InputError(
            "--rows and --test-rows take one table, or one file per label as in "
            f"harmless=a.json,harmful=b.json, not {value!r:.200}."
        )
    return first


def _parse_answers(items: list[str], flags: Flags) -> list[str] | dict[str, str]:
    """Returns a dict from value to word if every item is VALUE=WORD, and otherwise `items`."""
    if items and all("=" in item for item in items):
        return dict(item.rsplit("=", 1) for item in items)
    return items


def _repeat_sources(detector: Any, name: str) -> FlagValues:
    stored = detector.settings[name] or []
    sources = [each["source"] for each in (stored if isinstance(stored, list) else [stored])]
    if None in sources:
        raise NotRepeatableError
    return {name: sources or None}


def _repeat_use_field(detector: Any, name: str) -> FlagValues:
    return {name: detector.use[name]} if detector.use else {}


_LABELLED_SET = Option("string", parse=parse_set, store=None, repeat=_repeat_sources)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DetectOptions(StudyOptions):
    """The arguments of `detect`."""

    rows: Any = option(
        dataclasses.MISSING,
        _LABELLED_SET,
        'Labelled texts or chats: a file, a table in memory, the bundled "reviews", or one file '
        "per label (a dict; as a flag, LABEL=FILE,LABEL=FILE).",
        flag_default="reviews",
    )
    test_rows: Any = option(None, _LABELLED_SET, "The test set, in place of a fifth of the rows.")
    transfer: Any = option(
        None,
        Option("list", parse=parse_sets, store=None, repeat=_repeat_sources),
        "Further sets that are only scored: one, a list of them, or a dict by name.",
    )
    layers: list[int] | None = option(None, LAYERS, "The blocks to read; by default all.")
    question: str | None = option(
        None,
        Option("string", store=None, repeat=_repeat_use_field),
        "A text with {text} in it, whose next word is the model's own answer. It adds the test of "
        "whether the model uses the direction, and needs a model in Flax.",
    )
    answers: Any = option(
        None,
        Option("list", parse=_parse_answers, store=None, repeat=_repeat_use_field),
        "The question's answer for each value: by value (a dict; as a flag, neg=bad,pos=good), or "
        "in the order of the sorted labels.",
    )
    columns: dict[str, str] | None = option(
        None,
        COLUMNS,
        "Your columns' names for text, label and group, and for a chat's reply, system and tools; "
        "as a flag, text=review,label=stars.",
    )
    max_examples: int = option(20_000, COUNT, "A larger set is sampled down to this many rows.")
    max_tokens: int = option(
        4096, COUNT, "A longer text keeps its end, as does one that is longer than the window."
    )
