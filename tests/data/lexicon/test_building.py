import dataclasses
import shutil
from pathlib import Path

import pytest

from geoprobe.core.errors import InputError, Notice
from geoprobe.data.corpora.treebank import Word
from geoprobe.data.lexicon.alignment import align_adjectives, align_verbs
from geoprobe.data.lexicon.building import build_lexicon

VERBS = [("walks", "walk", "VBZ"), ("walk", "walk", "VBP"), ("tries", "try", "VBZ")]
VERBS += [("tried", "try", "VBD"), ("walked", "walk", "VBD")]


def verbs(*entries):
    return [Word(form=form, lemma=lemma, upos="VERB", xpos=tag) for form, lemma, tag in entries]


def adjectives(*entries):
    return [
        Word(form=form, lemma=lemma, upos="ADJ", features={"Gender": gender})
        for form, lemma, gender in entries
    ]


@pytest.fixture(scope="module")
def pipeline(tmp_path_factory):
    import spacy

    nlp = spacy.blank("en")
    ruler = nlp.add_pipe("attribute_ruler")
    for form, lemma, tag in VERBS:
        ruler.add([[{"ORTH": form}]], {"LEMMA": lemma, "POS": "VERB", "TAG": tag})
    folder = tmp_path_factory.mktemp("pipeline")
    nlp.to_disk(folder)
    return str(folder)


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "corpus.txt"
    path.write_text("She walks and they walk.\n\nHe tries what we tried as we walked.\n")
    return path


def test_text_and_treebank_give_the_same_list(tmp_path, text, pipeline):
    treebank = tmp_path / "corpus.conllu"
    treebank.write_text(
        "".join(f"1\t{f}\t{x}\tVERB\t{t}\t_\t0\troot\t_\t_\n\n" for f, x, t in VERBS)
    )
    concept = build_lexicon("verbal-number", [text], pipeline=pipeline)
    assert concept.values == ("sg", "pl")
    assert concept.lexemes == (("walks", "walk"), ("tries", "try"))
    assert build_lexicon("verbal-number", [treebank], pipeline="never_loaded") == concept


def test_irregular_verbs_come_with_their_negations():
    pairs, _ = align_verbs(verbs(("is", "be", "VBZ"), ("be", "be", "VB"), ("bes", "be", "VBZ")))
    assert pairs == [("is", "are"), ("isn't", "aren't")]


def test_junk_verbs_are_left_out():
    junk = verbs(("wallks", "walk", "VBZ"), ("pilots", "pilot", "VBZ"))
    junk += verbs(("rankings", "ranking", "VBZ"), ("states", "state", "VBZ")) * 2
    junk += [Word(form="states", lemma="state", upos="NOUN")] * 20
    pairs, unpaired = align_verbs(verbs(*VERBS) + junk)
    assert pairs == [("walks", "walk"), ("tries", "try")]
    assert unpaired == {"wallks", "pilots", "rankings", "states"}


def test_adjectives_pair_within_a_number():
    pairs, unpaired = align_adjectives(
        adjectives(
            ("belles", "beau", "Fem"),
            ("heureuse", "heureux", "Fem"),
            ("locale", "local", "Fem"),
            ("locaux", "local", "Masc"),
            ("navale", "naval", "Fem"),
            ("toute", "tout", "Fem"),
            ("rouge", "rouge", "Fem"),
            ("vertte", "vert", "Fem"),
        )
    )
    assert {" ".join(pair) for pair in pairs} == {
        *("beau belle", "beaux belles", "heureux heureuse", "heureux heureuses"),
        *("local locale", "locaux locales", "naval navale", "tout toute", "tous toutes"),
    }
    assert unpaired == {"rouge", "vertte"}


def test_a_taggers_lemma_must_occur_in_the_corpus():
    words = adjectives(
        ("boxeuse", "boxeus", "Fem"), ("verte", "vert", "Fem"), ("verts", "vert", "Masc")
    )
    pairs, _ = align_adjectives(dataclasses.replace(word, guessed=True) for word in words)
    assert pairs == [("vert", "verte"), ("verts", "vertes")]


def test_words_left_out_are_counted(tmp_path):
    path = tmp_path / "fr.conllu"
    path.write_text(
        "1\tverte\tvert\tADJ\t_\tGender=Fem\t0\troot\t_\t_\n"
        "2\trouge\trouge\tADJ\t_\t_\t1\tconj\t_\tGender[ctxt]=Fem\n"
    )
    with pytest.warns(Notice, match="Left out 1 tagged"):
        concept = build_lexicon("grammatical-gender", [path])
    assert concept.lexemes == (("vert", "verte"), ("verts", "vertes"))


def test_mistakes_get_one_clear_line(tmp_path, text, pipeline):
    nouns = tmp_path / "nouns.txt"
    nouns.write_text("Cats.")
    config = Path(shutil.copytree(pipeline, tmp_path / "plugin"), "config.cfg")
    config.write_text(config.read_text().replace('factory = "attribute_ruler"', 'factory = "x"'))
    for name, corpora, tagger, message in [
        ("verbal-number", [text], "en_absent", "python -m spacy download en_absent$"),
        ("verbal-number", [text], str(tmp_path), "not a spaCy pipeline"),
        ("grammatical-gender", [text], pipeline, "is for the language 'en'"),
        ("verbal-number", [text], str(config.parent), "may need a plugin"),
        ("sentiment", [text], pipeline, "choose verbal-number or grammatical-gender"),
        ("verbal-number", [], pipeline, "No corpus"),
        ("verbal-number", [text, tmp_path / "absent.txt"], "en_absent", "absent.txt"),
        ("verbal-number", [nouns], pipeline, "no word pair"),
    ]:
        with pytest.raises(InputError, match=message):
            build_lexicon(name, corpora, pipeline=tagger)
