"""Draws pairs from a template that takes a table of samples, such as cities and their countries."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from geoprobe.core.errors import InputError, notify
from geoprobe.data.splits import text_key
from geoprobe.data.tables.columns import pick_columns
from geoprobe.data.tables.sources import Header, has_numbered_rows, open_source, read_table
from geoprobe.data.tables.table import Table
from geoprobe.data.tables.unused import check_unused_columns
from geoprobe.data.tasks import frames
from geoprobe.data.tasks.answers import as_answer
from geoprobe.data.tasks.sources import with_other_subjects
from geoprobe.data.tasks.task import Task, paired_task


def _table(samples: Any, subject: str, folder: Path) -> Table:
    """Reads a template's samples as a table with the column `subject`.

    They are a file, rows, or a mapping of each subject to its answer or to its attributes.
    """
    file = folder / Path(samples).expanduser() if isinstance(samples, str | Path) else None
    source = open_source(file or samples, "'samples'")
    content = source.content
    if isinstance(content, Mapping):
        names = {str(key).lower() for key in content}
        if has_numbered_rows(content):
            names |= {str(key).lower() for row in content.values() for key in row}
        if not (subject in names or {"0", "1"} <= names or {"columns", "data"} <= names):
            rows = [
                {**(part if isinstance(part, Mapping) else {"answer": part}), subject: key}
                for key, part in content.items()
            ]
            source = source._replace(content=rows)
    table = read_table(source, Header([subject]))
    if not table.has([subject]):
        raise InputError(f"{table.name} has no column {subject!r}, which the templates ask for.")
    return table


def _answers(
    entry: Mapping[str, Any], subject: str, folder: Path
) -> tuple[dict[str, str], dict[str, str]]:
    """Reads a template's samples as two mappings: of subjects to answers, and to groups.

    An answer has no leading space yet, and is "" if the subject has none.
    """
    table = _table(entry["samples"], subject, folder)
    rows = list(table.rows)
    column = str(entry.get("answer") or "").lower()
    others = [name for name in table.columns if name != subject]
    if not column and len(others) == 1:
        (column,) = others
    elif not column:
        (column,) = pick_columns(
            table, rows, [subject, "group"], what="answers", flag="'answer'", count=1, words=False
        )
    if column not in others:
        raise InputError(f"'answer' must name one of the samples' columns: {', '.join(others)}.")
    check_unused_columns(table, rows, [subject, column, "group"])
    words: dict[str, dict[str, None]] = {}
    groups = {}
    separator = entry.get("separator")
    repeated = set()
    for row in rows:
        name = row.text(subject, required=True).strip()
        texts = row.texts(column)
        parts = [part for text in texts for part in text.split(str(separator or "\0"))]
        new = dict.fromkeys(filter(None, map(str.strip, parts)))
        if new and words.get(name) and new.keys() != words[name].keys():
            repeated.add(name)
        words.setdefault(name, {}).update(new)
        groups[name] = row.text("group").strip() if column != "group" else ""
    if repeated:
        notify(
            f"{table.name}: {len(repeated):,} subjects, such as {min(repeated)!r}, have other "
            "answers in other rows; any of those counts."
        )
    answers = {name: as_answer(list(listed)) if listed else "" for name, listed in words.items()}
    return answers, groups


def _subject_variable(entry: Mapping[str, Any], used: Sequence[frames.Frame]) -> str:
    """The name of the template's variable that the samples fill: the only one without a list."""
    free = [name for name in frames.variables_of(used) if name not in entry.get("variables", {})]
    if len(free) != 1 or not all(free[0] in frames.variables_of([frame]) for frame in used):
        raise InputError(
            "the samples fill one variable, which every template must have and 'variables' must "
            f"not list; without a list are: {', '.join(free) or 'none'}."
        )
    return free[0]


def _subjects(name: str, answers: Mapping[str, str], most: int, seed: int) -> list[str]:
    """Draws at most `most` subjects, and keeps those that have an answer.

    The draw does not depend on the answers, so tasks on two attributes share their subjects.
    """
    drawn = sorted(answers, key=lambda subject: text_key(f"draw {seed}:{subject}"))[:most]
    if len(drawn) < len(answers):
        notify(f"The task {name!r} uses {most:,} of {len(answers):,} samples; --pairs sets that.")
    subjects = [subject for subject in drawn if answers[subject]]
    if unanswered := [subject for subject in drawn if not answers[subject]]:
        notify(
            f"The task {name!r} left out {len(unanswered):,} samples that have no answer, such as "
            f"{unanswered[0]!r:.40}."
        )
    return subjects


def draw_task(name: str, entry: Mapping[str, Any], folder: Path, count: int, seed: int) -> Task:
    """Draws a task from a template with samples. Each pair has its own answers, and no values.

    There are up to twice `count` pairs, as many as a template with values gives. A file of samples
    is sought in `folder`.
    """
    used = list(map(frames.read_frame, frames.as_texts(entry["templates"], "'templates'")))
    layouts = frames.lay_out(used)
    if not isinstance(entry.get("variables", {}), Mapping):
        raise InputError("'variables' must be an object with a list for each variable.")
    variable = _subject_variable(entry, used)
    space = frames.answer_spacing(entry)
    options = {
        other: frames.as_texts(entry["variables"][other], f"The variable {other!r}")
        for other in frames.variables_of(used)
        if other != variable
    }
    frames.check_bundles(options)
    answers, groups = _answers(entry, variable.lower(), folder)
    random = np.random.default_rng(seed)

    subjects = _subjects(name, answers, 2 * count, seed)
    bases = []
    for subject in itertools.islice(itertools.cycle(subjects), 2 * count):
        draws = {frames.bundle(other): random.random() for other in options}
        texts = {
            other: frames.pick(choices, draws[frames.bundle(other)])
            for other, choices in options.items()
        }
        layout = layouts[random.integers(len(layouts))]
        base = frames.fill(layout, texts | {variable: subject}, answers[subject], space)
        bases.append(base._replace(subject=subject, group=groups[subject]))
    carriers = frames.regions_of(layouts, [variable])
    pairs = with_other_subjects(bases, carriers, random)
    if not pairs:
        raise InputError("the samples need two or more different answers.")
    rows = [(f"the sample {pair.base.subject!r}", pair.base, pair.sentences[1]) for pair in pairs]
    task = paired_task(name, rows, frames.region_names(layouts), opens=True, carriers=carriers)
    about = f"the {entry['answer']}".lower() if entry.get("answer") else ""
    return dataclasses.replace(task, drawn=True, about=about)
