"""Builds a word list from a corpus, which spaCy tags unless it is a treebank already."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from geoprobe.core.errors import InputError, notify
from geoprobe.core.progress import progress
from geoprobe.data.concepts.concept import Concept
from geoprobe.data.concepts.lists import paired_concept
from geoprobe.data.concepts.loading import load_concept
from geoprobe.data.corpora import treebank
from geoprobe.data.corpora.treebank import Word
from geoprobe.data.lexicon.alignment import Pair, align_adjectives, align_verbs
from geoprobe.data.tables.passages import read_text
from geoprobe.data.tables.text import format_suffix, read_lines


@dataclasses.dataclass(frozen=True)
class _Recipe:
    values: tuple[str, str]
    language: str
    pipeline: str
    align: Callable[[Iterable[Word]], tuple[list[Pair], set[str]]]


_RECIPES = {
    "verbal-number": _Recipe(("sg", "pl"), "en", "en_core_web_sm", align_verbs),
    "grammatical-gender": _Recipe(("msc", "fem"), "fr", "fr_core_news_sm", align_adjectives),
}
BUILDABLE = tuple(_RECIPES)

# WikiText writes "well-known" as "well @-@ known".
_WIKITEXT_JOINT = re.compile(r" @([-,.])@ ")


def build_lexicon(
    concept_name: str, corpora: Sequence[str | os.PathLike[str]], *, pipeline: str | None = None
) -> Concept:
    """Finds the word pairs of English `verbal-number` or French `grammatical-gender`.

    Args:
        concept_name: One of `BUILDABLE`.
        corpora: CoNLL-U files, whose tags are used, and plain text files, which spaCy tags.
        pipeline: The name or folder of a spaCy pipeline; by default the language's small one.
    """
    if concept_name not in _RECIPES:
        raise InputError(
            f"Cannot build a word list for {concept_name!r}; choose {' or '.join(BUILDABLE)}, "
            "or write the list as a table."
        )
    recipe = _RECIPES[concept_name]
    corpora = [corpora] if isinstance(corpora, str | os.PathLike) else corpora
    paths = [Path(corpus).expanduser() for corpus in corpora]
    if not paths:
        raise InputError("No corpus was given; name at least one text or CoNLL-U file.")
    for path in paths:  # A wrong path should not wait for the files before it to be tagged.
        next(read_lines(path), None)

    tagger = functools.cache(lambda: _load_pipeline(pipeline or recipe.pipeline, recipe.language))
    pairs, unpaired = recipe.align(word for path in paths for word in _words(path, tagger))
    if not pairs:
        raise InputError(
            f"{', '.join(map(str, paths))}: no word pair of {concept_name}; give more text, in "
            f"the language {recipe.language!r}."
        )
    if unpaired:
        notify(
            f"Left out {len(unpaired):,} tagged word(s): too rare, mostly another part of speech, "
            "or without a distinct and regularly spelled partner."
        )
    bundled = load_concept(concept_name)
    built = paired_concept(concept_name, recipe.values, pairs)
    return dataclasses.replace(built, markers=bundled.markers, not_after=bundled.not_after)


def _words(path: Path, tagger: Callable[[], Any]) -> Iterator[Word]:
    if format_suffix(path) in treebank.SUFFIXES:
        for _, words in treebank.read_sentences(path):
            yield from words
        return
    lines = [_WIKITEXT_JOINT.sub(r"\1", line) for line in read_text(path)]
    documents = tagger().pipe(lines, batch_size=32)
    for document in progress(documents, f"Tagging {path.name}", len(lines)):
        for token in document:
            yield Word(
                form=token.text,
                lemma=token.lemma_,
                upos=token.pos_,
                xpos=token.tag_,
                features=token.morph.to_dict(),
                guessed=True,
            )


def _load_pipeline(name: str, language: str) -> Any:
    import spacy

    try:
        nlp = spacy.load(name, exclude=["parser", "ner"])
    except OSError:
        if os.sep in name or os.path.exists(name):
            raise InputError(
                f"{name} is not a spaCy pipeline; give the folder that holds its config.cfg."
            ) from None
        raise InputError(
            f"The spaCy pipeline {name} is not installed; run: python -m spacy download {name}"
        ) from None
    except Exception as error:  # spaCy has no one error for a plugin or a version that it lacks
        cause = " ".join(str(error).split())[:200]
        raise InputError(
            f"The spaCy pipeline {name} cannot be loaded; it may need a plugin, such as "
            f"spacy-transformers, that is not installed ({cause})."
        ) from error
    if nlp.lang != language:
        raise InputError(
            f"The spaCy pipeline {name} is for the language {nlp.lang!r}; give one for "
            f"{language!r}."
        )
    return nlp
