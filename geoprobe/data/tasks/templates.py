"""Draws pairs from a template, in the format of CausalGym (Arora et al. 2024)."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from geoprobe.core.errors import InputError, notify
from geoprobe.data.tables.unused import iterate_strings
from geoprobe.data.tasks import frames, samples
from geoprobe.data.tasks.frames import as_texts, bundle, pick
from geoprobe.data.tasks.task import Sentence, Task, paired_task

_TRIES = 30  # for each pair wanted
_KEYS = {"templates", "variables", "result_prepend_space", "source"}  # CausalGym credits a source
_KEYS_OF_VALUES, _KEYS_OF_SAMPLES = {"label", "labels"}, {"samples", "answer", "separator"}


class _Template:
    """A checked entry of a template file."""

    def __init__(self, entry: Mapping[str, Any]) -> None:
        if not all(isinstance(entry.get(part), Mapping) for part in ("labels", "variables")):
            raise InputError(
                "it needs 'templates', and then 'samples', or else 'label' and the objects "
                "'labels' and 'variables'."
            )
        self.frames = list(map(frames.read_frame, as_texts(entry.get("templates"), "'templates'")))
        self.space = frames.answer_spacing(entry)
        self.answers = {
            value: as_texts(words, f"The label {value!r}")
            for value, words in entry["labels"].items()
        }
        if len(self.answers) < 2:
            raise InputError("'labels' needs two or more values.")
        self.carriers = as_texts(entry.get("label"), "'label'")
        for frame in self.frames:
            if absent := set(self.carriers) - set(frames.variables_of([frame])):
                raise InputError(f"the label {min(absent)!r} is in no braces of a template.")
        self.options = {
            name: self._options(name, entry["variables"].get(name))
            for name in frames.variables_of(self.frames)
        }
        for value in self.answers:
            frames.check_bundles({name: by_value[value] for name, by_value in self.options.items()})
        frames.check_lengths(self.frames)
        self.layouts = frames.lay_out(self.frames)

    def _options(self, name: str, found: Any) -> dict[str, list[str]]:
        """The texts that a variable can take under each value."""
        if name not in self.carriers:
            return dict.fromkeys(self.answers, as_texts(found, f"The variable {name!r}"))
        by_value = found if isinstance(found, Mapping) else {}
        if unanswered := set(by_value) - set(self.answers):
            raise InputError(
                f"the variable {name!r} has the value {min(unanswered)!r}, and 'labels' has no "
                "answer for it; add one there, or delete the value."
            )
        return {
            v: as_texts(by_value.get(v), f"The variable {name!r} for {v!r}") for v in self.answers
        }

    def draw(self, random: np.random.Generator) -> list[Sentence]:
        """A base and a source, which differ only in the variables that carry the value."""
        layout = self.layouts[random.integers(len(self.layouts))]
        bundles = dict.fromkeys(map(bundle, self.options))
        shared = {each: random.random() for each in bundles}
        answer_draw = random.random()
        pair = []
        for value in random.choice(list(self.answers), 2, replace=False).tolist():
            draws = shared | {name: random.random() for name in self.carriers if "." not in name}
            texts = {
                name: pick(by_value[value], draws[bundle(name)])
                for name, by_value in self.options.items()
            }
            answer = pick(self.answers[value], answer_draw)
            pair.append(frames.fill(layout, texts, answer, self.space)._replace(value=value))
        return pair


def in_both_directions(
    name: str, draw: Callable[[np.random.Generator], Sequence[Sentence]], count: int, seed: int
) -> list[tuple[str, Sentence, Sentence]]:
    """Draws `count` pairs of sentences, and returns each as two rows for `paired_task`.

    The second row exchanges the base and the source. No sentence is in two of the drawn pairs.
    """
    random = np.random.default_rng(seed)
    used: set[str] = set()
    rows = []
    for _ in range(_TRIES * count):
        base, source = draw(random)
        if used.isdisjoint((base.text, source.text)):
            used |= {base.text, source.text}
            rows += [(repr(base.text), base, source), (repr(source.text), source, base)]
        if len(rows) == 2 * count:
            break
    else:
        notify(
            f"The template {name!r} gave only {len(rows) // 2} of {count} pairs with sentences of "
            "their own; add words to its variables."
        )
    return rows


def _draw_task(name: str, entry: Mapping[str, Any], count: int, seed: int) -> Task:
    template = _Template(entry)
    names = frames.region_names(template.layouts)
    rows = in_both_directions(name, template.draw, count, seed)
    carriers = frames.regions_of(template.layouts, template.carriers)
    task = paired_task(name, rows, names, opens=True, carriers=carriers)
    # In the template's order and not the draw's, since a coordinate's sign follows the values.
    return dataclasses.replace(task, values=tuple(v for v in template.answers if v in task.values))


def _check_keys(where: str, entry: Mapping[str, Any]) -> None:
    """Names the entry's unused keys and variables; refuses template sentences under another key."""
    known_keys = _KEYS | (_KEYS_OF_SAMPLES if "samples" in entry else _KEYS_OF_VALUES)
    used_frames = list(map(frames.read_frame, as_texts(entry["templates"], "'templates'")))
    variables = frames.variables_of(used_frames)
    for key, value in entry.items():
        if key not in known_keys and isinstance(value, list):
            text = "\n".join(iterate_strings(value))
            if any(f"{{{variable}}}" in text for variable in variables):
                raise InputError(
                    f"the key {key!r} holds template sentences that would not be read; move them "
                    "to 'templates', or delete the key."
                )
    if unknown := [key for key in entry if key not in known_keys]:
        notify(f"{where}: ignored {', '.join(sorted(map(repr, unknown)))}.")
    listed = entry.get("variables")
    if isinstance(listed, Mapping) and (unused := [v for v in listed if v not in variables]):
        notify(
            f"{where}: ignored the variable(s) {', '.join(map(repr, unused))}, which no template "
            "has in braces."
        )


def draw_task(
    name: str, entry: Mapping[str, Any], where: str, directory: Path, count: int, seed: int
) -> Task:
    """Draws a task from `entry`, a template with either values or samples.

    The path of a file of samples is relative to `directory`.
    """
    where = f"{where}, task {name!r}"
    try:
        if "samples" in entry:
            task = samples.draw_task(name, entry, directory, count, seed)
        else:
            task = _draw_task(name, entry, count, seed)
        _check_keys(where, entry)
        return task
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
