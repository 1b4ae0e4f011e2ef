"""The options of `probe`."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from geoprobe.core.checks import as_spillover_weight
from geoprobe.core.errors import InputError
from geoprobe.data.concepts.concept import Concept, as_concept
from geoprobe.data.concepts.loading import BUNDLED, load_concept
from geoprobe.data.corpora.reading import (
    Source,
    as_source,
    check_source,
    concept_or_number,
    names_in,
)
from geoprobe.data.tables.columns import Columns
from geoprobe.finders.causal import SPILLOVER_WEIGHT
from geoprobe.finders.table import FINDERS, GIVEN
from geoprobe.models.model import as_texts
from geoprobe.models.sampling import TOP_P
from geoprobe.studies.common.given_subspace import SUBSPACE, SubspaceSource, check_subspace_file
from geoprobe.studies.common.option_types import (
    BOOLEAN,
    CACHE,
    COLUMNS,
    COUNT,
    STRING,
    StudyOptions,
    create_methods_type,
    get_path,
)
from geoprobe.studies.common.options import Flags, FlagValues, NotRepeatableError, Option, option
from geoprobe.studies.common.pairs.options import open_concept
from geoprobe.studies.probe.result import Run

TOKENS = 18_432
MAX_EXAMPLES = 10_000

Text = str | os.PathLike[str] | Sequence[str]
"""A text file, or its passages as a list or a table."""


def _check_examples(source: Source, name: str) -> Source:
    items = as_source(source)
    for file in names_in(items):
        check_source(file)
    return items


def _check_text_path(text: Text, name: str) -> Text:
    if (path := get_path(text)) is not None and not Path(path).expanduser().exists():
        raise InputError(f"There is no text file {path!r:.200}; check its path.")
    return text


def _check_text(text: Any, name: str) -> Text:
    return as_texts(text, name) if get_path(text) is None else _check_text_path(text, name)


def _repeat_concept(run: Run, name: str) -> FlagValues:
    if run.settings["concept_flags"] is None:
        raise NotRepeatableError
    return run.settings["concept_flags"]


def _repeat_files(run: Run, name: str) -> FlagValues:
    source = run.settings["source"]
    files = {
        source["kind"]: source.get("files"),
        "test_examples": source.get("test_files"),
        "ordinary_text": run.settings["ordinary_text"]["files"],
    }.get(name)
    if files == []:  # the data were in memory
        raise NotRepeatableError
    return {name: files}


def _repeat_subspace(run: Run, name: str) -> FlagValues:
    if GIVEN in run.methods and not run.settings[name]:
        raise NotRepeatableError
    return {name: run.settings[name]}


_CONCEPT = Option(
    "string",
    check=lambda concept, name: as_concept(concept),
    parse=lambda source, flags: open_concept(flags),
    store=None,
    repeat=_repeat_concept,
)
_EXAMPLES = Option("multi_string", check=_check_examples, store=None, repeat=_repeat_files)
_TEXT = Option("string", check=_check_text, store=None, repeat=_repeat_files)
_IN_SOURCE: dict[str, Any] = {
    "store": None,
    "repeat": lambda run, name: {name: run.settings["source"].get(name)},
}
"""The overrides for an option that is stored in the setting `source`, and only if it applied."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProbeOptions(StudyOptions):
    """The arguments of `probe`."""

    concept: Concept | None = option(
        None,
        _CONCEPT,
        f"From `load_concept`; as a flag, a word list or one of {', '.join(BUNDLED)}. It may be "
        "omitted if the examples' own words give the values.",
    )
    examples: Source | None = option(
        None, _EXAMPLES, "Files, datasets or rows. Without them or `text`, contexts are sampled."
    )
    test_examples: Source | None = option(
        None, _EXAMPLES, "Examples to score on, in place of a test split."
    )
    text: Text | None = option(None, _TEXT, "A plain text file, or strings, to take contexts from.")
    columns: Columns | None = option(
        None, COLUMNS, "Your columns' names for ours, as in fact=verb; `text` is the texts'."
    )
    space: bool | None = option(
        None,
        BOOLEAN,
        "Force a space before the words, or none. By default each context decides.",
        repeat=lambda run, name: {name: run.settings[name]["asked"]},
    )
    methods: Sequence[str] | None = option(
        None,
        create_methods_type(FINDERS),
        f"Some of {', '.join(FINDERS)}. By default all that suit the site, except DAS.",
    )
    layer: int | None = option(
        None, Option("integer"), "Probe this block's output, from 0, in place of the final state."
    )
    by: str | None = option(None, STRING, "Also score each condition in this column of examples.")
    seeds: int = option(1, COUNT, "How many times to split and fit, to show the variation.")
    ordinary_text: Text | None = option(
        None, _TEXT, "A file or strings on which to measure erasure's cost.", check=_check_text_path
    )
    subspace: SubspaceSource = option(
        None,
        SUBSPACE,
        'A subspace or its file, scored as "given". The verdict then judges it.',
        repeat=_repeat_subspace,
    )
    rank: int | None = option(
        None, COUNT, "By default the number of values minus one, which closed forms always keep."
    )
    spillover_weight: float = option(
        SPILLOVER_WEIGHT,
        Option("float", check=lambda weight, name: as_spillover_weight(weight)),
        "How much the causal methods penalise changes to other words.",
    )
    tokens: int = option(TOKENS, COUNT, "How many to sample, or to take from `text`.", **_IN_SOURCE)
    top_p: float = option(
        TOP_P, Option("float"), "The nucleus to sample from; 1 is ancestral sampling.", **_IN_SOURCE
    )
    max_examples: int = option(
        MAX_EXAMPLES, COUNT, "A larger dataset is sampled down to this size.", **_IN_SOURCE
    )
    cache: bool = option(True, CACHE, "Keep states, fits and scores on disk.")

    def __post_init__(self) -> None:
        if self.examples is not None and self.text is not None:
            raise InputError("Contexts come from either --examples or --text; pass only one.")
        super().__post_init__()
        if self.chat and self.examples is None and self.test_examples is None:
            raise InputError("--chat wraps the contexts of examples; pass --examples.")
        if self.methods == [] and self.seeds > 1:
            raise InputError(
                "--seeds refits the methods, and a given subspace has no fit; name one."
            )
        if self.methods == [] and self.subspace is None:
            raise InputError("There is nothing to score; name a method or pass a subspace.")

    @classmethod
    def from_flags(cls, flags: Flags) -> Self:
        """Builds the options. Unlike the function, the command falls back on a bundled concept."""
        options = super().from_flags(flags)
        concept = options.concept or open_concept(flags)  # refuses --values without --concept
        if concept is None and options.examples:
            concept = concept_or_number(options.examples, options.columns)
        return dataclasses.replace(options, concept=concept or load_concept(BUNDLED[0]))

    def check_inputs(self) -> None:
        check_subspace_file(self.subspace)
