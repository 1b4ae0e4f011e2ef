"""From a bundled name, a file or Python objects to a task."""

import dataclasses
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from geoprobe.core.checks import as_count
from geoprobe.core.errors import InputError
from geoprobe.data.concepts.concept import Concept
from geoprobe.data.concepts.loading import load_concept
from geoprobe.data.corpora import downloads, reading, treebank
from geoprobe.data.corpora.example import Example
from geoprobe.data.spacing import space_after, with_space
from geoprobe.data.tables.columns import Columns, as_columns, names_of
from geoprobe.data.tables.sources import Header, Source, open_source, read_table
from geoprobe.data.tables.table import Row, Table
from geoprobe.data.tables.text import format_suffix, stem
from geoprobe.data.tables.unused import check_unused_keys
from geoprobe.data.tasks import causalgym, facts, headers, plain, relations, templates
from geoprobe.data.tasks.names import draw_names
from geoprobe.data.tasks.task import Pair, Sentence, Task

BUNDLED = (
    "number",
    "pronoun-gender",
    "reflexive",
    "occupations",
    "stated-gender",
    "names",
    "facts",
)
_ABOUT = {
    "number": "grammatical number",
    "pronoun-gender": "gender",
    "reflexive": "the choice of reflexive",
    "occupations": "the gender stereotype of an occupation",
    "stated-gender": "stated gender",
    "names": "the name",
    "facts": "the country",
}
PAIRS = 150
_TEMPLATES = Path(__file__).parent / "bundled.json"


def _choose(names: Collection[str], name: str | None, where: object) -> str:
    if name is None and len(names) == 1:
        return next(iter(names))
    if not isinstance(name, str) or name not in names:
        cause = f"has {len(names)} tasks" if name is None else f"has no task {name!r}"
        raise InputError(f"{where} {cause}; choose with --name from {', '.join(map(str, names))}.")
    return name


def _from_examples(examples: Sequence[Example], concept: Concept) -> Task:
    """Builds a task in which each example is a base sentence of one region, without a source.

    The forms of the example's own word compete, so the choice of lemma plays no part.
    """
    pairs = []
    for example in examples:
        space = example.space
        if space is None:
            space = space_after(example.context, example.fact)
        forms = zip(concept.values, example.forms(concept) or (), strict=False)
        value = concept.values[example.value]
        answer = with_space(example.fact, space)
        base = Sentence((example.context,), value, answer, example.group, tuple(example.messages))
        pairs.append(
            Pair(base, None, {name: with_space(form, space) for name, form in forms if form})
        )
    return Task(
        name=concept.name,
        values=concept.values,
        regions=("last word",),
        pairs=tuple(pairs),
        words={with_space(word): concept.values[value] for word, value in concept.words.items()},
        concept=concept,
    )


@dataclasses.dataclass(frozen=True)
class _Reader:
    """Reads a task with the options of `load_task`.

    Each `from_*` method returns None if the data are examples, and not pairs or templates.
    """

    stem: str
    folder: Path
    name: str | None
    concept: Concept | None
    columns: Columns
    pairs: int
    seed: int

    def _refuse_word_list(self, where: str) -> None:
        if self.concept:
            raise InputError(f"{where} has its own values and answers; leave the word list out.")

    def from_table(self, table: Table) -> Task | None:
        roles = headers.pair_roles(table, self.columns)
        if not (roles["base"] and roles["source"]):
            if self.concept or self.name:
                return None
            return facts.read_facts(self.stem, table, self.columns, self.pairs, self.seed)
        if not (completed := headers.complete_answers(table, roles)):
            if "fact" in self.columns or not {*reading.KNOWN["fact"]}.isdisjoint(table.columns):
                return None
            raise headers.build_missing_answers_error(table, roles)
        table, roles = completed
        tasks: dict[str, list[Row]] = {}
        for row in table.rows:
            tasks.setdefault(row.text(roles["task"]) or self.stem, []).append(row)
        name = _choose(tasks or [self.stem], self.name, table.name)
        rows = tasks.get(name, [])
        headers.check_pair_columns(table, rows, roles, self.columns)
        if rows and any(isinstance(rows[0].cell(roles[r]), list) for r in ("base", "source")):
            self._refuse_word_list(table.name)
            return causalgym.read_pairs(name, rows, roles)
        ids = [
            role
            for role in headers.ANSWERS
            if f"{role}_idx" in self.columns or headers.ID_COLUMN.fullmatch(roles[role])
        ]
        return plain.read_pairs(self.name or self.stem, table.name, rows, roles, ids, self.concept)

    def from_source(self, source: Source) -> Task | None:
        content, where = source.content, source.name
        if isinstance(content, Mapping):
            if "prompt_templates" in content and "samples" in content:
                content = relations.relation_entry(content, where)
            candidates = {self.stem: content} if "templates" in content else content
            entries = {
                key: entry
                for key, entry in candidates.items()
                if isinstance(entry, Mapping) and "templates" in entry
            }
            if entries:
                self._refuse_word_list(where)
                check_unused_keys(where, candidates, entries)
                name = _choose(entries, self.name, where)
                return templates.draw_task(
                    name, entries[name], where, self.folder, self.pairs, self.seed
                )
            if {"items", "predictions"} <= content.keys():
                return None
        known = names_of(headers.KNOWN | reading.KNOWN, self.columns)
        return self.from_table(read_table(source, Header(known)))

    def from_file(self, source: str) -> Task | None:
        path = _TEMPLATES if source in BUNDLED else Path(source).expanduser()
        if not os.path.exists(path) and source not in downloads.DATASETS:
            raise InputError(
                f"No task or file is named {source!r:.200}; give the path of a file, or one of "
                f"{', '.join([*BUNDLED, *downloads.DATASETS])}."
            )
        if source == "names":
            self._refuse_word_list(source)
            _choose([source], self.name, source)
            return draw_names(self.pairs, self.seed)
        if ravel := relations.ravel_entry(path, lambda names: _choose(names, self.name, source)):
            return self.from_source(Source(source, ravel))
        if not path.exists() or format_suffix(path) in (".text", ".gold", *treebank.SUFFIXES):
            return None
        opened = open_source(path, source)
        if source in BUNDLED:
            opened = Source(source, {source: opened.content[source]})
        return self.from_source(opened)


def load_task(
    source: Any,
    name: str | None = None,
    *,
    concept: Any = None,
    pairs: int = PAIRS,
    seed: int = 0,
    columns: Columns | None = None,
) -> Task:
    """Reads a task for `trace`. docs/tasks.md describes the files.

    Args:
        source: A bundled name, or templates, pairs or examples: in a file, or as dicts, a pandas
            frame or a Hugging Face dataset.
        name: Picks one of several tasks.
        concept: The word list of examples or of a table's answers, if those do not tell the values.
        pairs: How many to draw from a template. Each is used in both directions, and samples fill
            twice as many sentences.
        seed: The seed for drawing pairs from a template.
        columns: The data's names for our columns, such as `{"base": "clean"}`.

    >>> load_task("number").regions
    ('The', 'subject', 'preposition', 'distractor')
    """
    pairs = as_count(pairs, "pairs")
    seed = as_count(seed, "seed", 0)
    columns = as_columns(columns)
    if not isinstance(concept, Concept | None):
        concept = load_concept(concept, columns=columns)
    file = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    folder = Path(file or "").expanduser().parent
    reader = _Reader(stem(file or "task"), folder, name, concept, columns, pairs, seed)
    task = None
    if file is not None:
        task = reader.from_file(file)
    else:
        source = source if isinstance(source, Mapping) else reading.as_source(source)
        if isinstance(source, Mapping) or not (
            reading.names_in(source) or isinstance(source[0], Example)
        ):
            task = reader.from_source(Source("The task", source))
    if task is None:
        if name is not None:
            raise InputError("Examples are one task, so there is none to pick; leave the name out.")
        try:
            word_list = concept or reading.concept_or_number(source, columns)
            examples = reading.read_examples(source, word_list, columns=columns)
            task = _from_examples(examples, word_list)
        except InputError as error:
            message = str(error)
            if "context and fact" in message:
                message += " Pairs need the columns base, source, base_answer and source_answer."
            raise InputError(message) from None
    if file in _ABOUT:
        task = dataclasses.replace(task, about=_ABOUT[file])
    words = {} if concept is None else concept.flags
    if file is None or seed or words is None:
        return task
    mapping = ",".join(map("=".join, columns.items())) or None
    flags = {"task": file, "name": name, **words, "columns": mapping, "pairs": pairs}
    return dataclasses.replace(task, flags=flags)
