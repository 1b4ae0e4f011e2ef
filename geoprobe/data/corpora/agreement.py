"""Picks from a treebank the words that make examples of a concept."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from geoprobe.data.concepts.concept import Concept
from geoprobe.data.corpora.example import Occurrence
from geoprobe.data.corpora.treebank import Word, read_sentences
from geoprobe.data.spacing import with_space

_NUMBERS = {"Sing": "sg", "Plur": "pl"}
_PENN_NUMBERS = {"VBZ": "sg", "VBP": "pl"}
_GENDERS = {"Masc": "msc", "Fem": "fem"}


def read_treebank(path: Path, concept: Concept) -> Iterator[Occurrence]:
    """Reads the words of a CoNLL-U file that bear on `concept`.

    For the values sg and pl these are the third-person present verbs. For msc and fem they are
    the adjectives that follow the noun they modify, since only then is the cue in the context.
    For any other concept they are all the words of its list.
    """
    values = set(concept.values)
    for text, words in read_sentences(path):
        taken = None
        for index, word in enumerate(words):
            start, end = word.span
            fact, foil = text[start:end], ""
            if values == {"sg", "pl"}:
                tag = _verb_number(word)
            elif values == {"msc", "fem"}:
                tag = _adjective_gender(words, index)
                if tag is not None:
                    foil = _foil_of_same_number(concept, fact, word, words[word.head])
            else:
                tag = None if concept.value_of(fact) is None else ""
            if tag is None or word.span == taken:
                continue
            taken = word.span
            attached = start > 0 and text[start - 1] != " "
            unspaced = attached and with_space(fact) == fact
            yield Occurrence(
                context=text[:start].rstrip(),
                fact=fact,
                foil=foil,
                suffix=text[end:],
                space=not attached,
                tag=tag,
                flaw="with no space before the word" if attached and not unspaced else "",
            )


def _verb_number(word: Word) -> str | None:
    """The number, "sg" or "pl", of a third-person present verb; None for other words.

    It is "" for such a verb whose number is not tagged.
    """
    features = word.features
    third_person = features.get("Person") == "3" or word.xpos == "VBZ"
    present = features.get("Tense") == "Pres" or word.xpos in _PENN_NUMBERS
    if not (word.upos in ("VERB", "AUX") and third_person and present):
        return None
    return _NUMBERS.get(features.get("Number", "")) or _PENN_NUMBERS.get(word.xpos, "")


def _adjective_gender(words: Sequence[Word], index: int) -> str | None:
    """The gender, "msc" or "fem", of `words[index]` if it is an adjective after its noun.

    It is "" if neither of the two is tagged with a gender, and None for any other word.
    """
    word = words[index]
    if not (word.upos == "ADJ" and word.relation.startswith("amod") and 0 <= word.head < index):
        return None
    noun = words[word.head]
    if noun.upos != "NOUN":
        return None
    return _GENDERS.get(word.features.get("Gender") or noun.features.get("Gender", ""), "")


def _foil_of_same_number(concept: Concept, fact: str, word: Word, noun: Word) -> str:
    """Picks the feminine foil of a masculine adjective whose singular and plural are alike.

    The foil of *heureux* is *heureuse* or *heureuses*, by the tagged number. Other words get "".
    """
    lexemes = concept.lexemes_of(fact)
    if len(lexemes) < 2 or concept.value_of(fact) != concept.values.index("msc"):
        return ""
    plural = (word.features.get("Number") or noun.features.get("Number")) == "Plur"
    feminines = (forms[concept.values.index("fem")] for forms in lexemes)
    return next((concept.cased_like(fact, f) for f in feminines if f.endswith("s") == plural), "")
