"""CoNLL-U files as sentences of tagged words, each placed in the surface text."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from geoprobe.core.errors import InputError
from geoprobe.data.tables.text import read_lines

SUFFIXES = (".conllu", ".conll")


@dataclasses.dataclass(frozen=True, kw_only=True, slots=True)
class Word:
    """A syntactic word with its Universal Dependencies tags.

    Attributes:
        head: The index of the word's head in its sentence; -1 for the root or without a parse.
        span: Where the token that holds the word lies in the text. The words of a multiword
            token (*du* = *de* + *le*) share one span.
        guessed: Whether the tags and the lemma are a tagger's, not a treebank's.
    """

    form: str
    lemma: str
    upos: str
    xpos: str = ""
    features: Mapping[str, str] = dataclasses.field(default_factory=dict)
    head: int = -1
    relation: str = ""
    span: tuple[int, int] = (0, 0)
    guessed: bool = False


def read_sentences(path: Path) -> Iterator[tuple[str, list[Word]]]:
    """Each sentence's surface text and its words, without the empty nodes."""
    numbered = ((number, line.strip()) for number, line in enumerate(read_lines(path), 1))
    for filled, lines in itertools.groupby(numbered, key=lambda item: bool(item[1])):
        if filled:
            text, words = _sentence(path, lines)
            if words:
                yield text, words


def _sentence(path: Path, lines: Iterable[tuple[int, str]]) -> tuple[str, list[Word]]:
    from conllu.exceptions import ParseException
    from conllu.parser import parse_dict_value, parse_id_value, parse_int_value

    text = ""
    span = (0, 0)
    token_end = 0
    words: list[Word] = []
    for number, line in lines:
        if line.startswith("#"):
            continue
        try:
            id_, form, lemma, upos, xpos, feats, head, relation, _, misc = map(
                str.strip, line.split("\t")
            )
            position, head_position = parse_id_value(id_), parse_int_value(head)
        except (ValueError, ParseException):
            raise InputError(
                f"{path}, line {number}: not a line of CoNLL-U; give ten tab-separated fields, "
                "with numbers for ID and HEAD."
            ) from None
        if isinstance(position, tuple) and position[1] == ".":
            continue
        first, last = position[::2] if isinstance(position, tuple) else (position, position)
        if first != len(words) + 1:
            raise InputError(
                f"{path}, line {number}: ID {id_} where {len(words) + 1} should come; number the "
                "words in order, with an empty line between sentences and none inside one."
            )
        notes = parse_dict_value(misc) or {}
        if len(words) >= token_end:
            span = (len(text), len(text) + len(form))
            token_end = int(last or 0)
            text += form if notes.get("SpaceAfter") == "No" else f"{form} "
        if isinstance(position, int):
            # Some treebanks keep features that the spelling or sound does not show in MISC,
            # as Gender[ctxt] or Gender[lex].
            layered = {key.partition("[")[0]: v for key, v in notes.items() if "[" in key}
            features = layered | (parse_dict_value(feats) or {})
            words.append(
                Word(
                    form=form,
                    lemma=lemma,
                    upos=upos,
                    xpos=xpos,
                    features={key: value for key, value in features.items() if value},
                    head=(head_position or 0) - 1,
                    relation=relation,
                    span=span,
                )
            )
    return text.rstrip(), words
