import gzip
import json
import subprocess
import sys
import unicodedata

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from geoprobe.core.errors import InputError, Notice, without_notices
from geoprobe.data.concepts.concept import Concept
from geoprobe.data.concepts.lists import paired_concept
from geoprobe.data.concepts.loading import BUNDLED, load_concept
from geoprobe.data.concepts.tables import concept_table

pytestmark = pytest.mark.filterwarnings("error::geoprobe.core.errors.Notice")

CLEAN = "msc\tfem\nâgé\tâgée\nnull\tNA\ntrue\tnan\n"
LEXEMES = (("âgé", "âgée"), ("null", "NA"), ("true", "nan"))


def load(folder, content, name="words.tsv"):
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return load_concept(path)


def content_of(concept):
    return concept.values, dict(concept.words), concept.lexemes


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\t", ","),
        CLEAN.replace("\t", ";"),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\n" + CLEAN.replace("\n", "\n\t\n\n"),
        CLEAN.replace("\n", "\t\t\n"),
        CLEAN.replace("msc\tfem", "MSC\tFem"),
        CLEAN.replace("\t", " \t\u00a0"),
        '"' + CLEAN.strip().replace("\t", '", "').replace("\n", '"\n"') + '"',
        unicodedata.normalize("NFD", CLEAN),
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    concept = load(tmp_path, text)
    assert (concept.name, concept.values, concept.lexemes) == ("words", ("msc", "fem"), LEXEMES)


def test_gzip(tmp_path):
    concept = load(tmp_path, gzip.compress(CLEAN.encode()), "words.tsv.gz")
    assert (concept.name, concept.lexemes) == ("words", LEXEMES)


@pytest.mark.parametrize(
    ("text", "notice"),
    [
        ("Adjectives, by gender\n\n" + CLEAN, "header is line 3; skipped 1"),
        (f"{CLEAN}\ufeff{CLEAN}", "1 repeat.s. of the header, the first on line 5"),
        ("Adjectives\t2024\n" + CLEAN, "header is line 2"),
        ("msc,fem,n\nâgé,âgée,12\nnull,NA,0.5\ntrue,nan,\n", r"column\(s\) n,"),
        (CLEAN + "rouge\trouge\nâgée\tx\n", "set aside 2 of 5 rows.*rouge/rouge on line 5"),
        ("Exported:\ttoday\n" + CLEAN, "header is line 2"),
        (CLEAN.replace("fem\n", "fem\tNotes\n").replace("NA", "NA\tcheck"), r"column\(s\) notes"),
        ("\tmsc\tfem\n0\tâgé\tâgée\n1\tnull\tNA\n2\ttrue\tnan\n", "ignored 3 cells"),
    ],
)
def test_what_is_not_a_word_is_set_aside_aloud(tmp_path, text, notice):
    with pytest.warns(Notice, match=notice):
        assert load(tmp_path, text).lexemes == LEXEMES


def test_likely_slips_get_a_notice(tmp_path):
    with pytest.warns(Notice, match="put a header above"):
        load(tmp_path, "is\tare\nhas\thave\n")
    with pytest.warns(Notice, match="look like one more row"):
        load(tmp_path, "plum,plums\nox,oxen\nkite,kites\n")
    with pytest.warns(Notice, match="look like one more row"):
        load(tmp_path, "".join(f"{letter}a,{letter.upper()}\n" for letter in "abcdefghij"))
    with pytest.warns(Notice, match="'ngative'; is it misspelled"):
        load(tmp_path, "word,value\na,negative\nb,negative\nc,ngative\nd,positive\ne,positive")


def test_unpaired_words(tmp_path):
    with pytest.warns(Notice, match=r"ignored the column\(s\) why"):
        concept = load(tmp_path, "Value;Word;Why\nLow;bad;\nhigh;good;x\nlow;bad;\nlow;null;\n")
    assert content_of(concept) == (("low", "high"), {"bad": 0, "good": 1, "null": 0}, ())
    assert concept.forms_of("bad") is None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("word,value\nok,a\nno,b\nok,b\n", "'a' on line 2 and under 'b' on line 4"),
        ("sg\tpl\nput\tput\n", "only rows whose forms are equal"),
        ("sg\tpl\nis\n", "line 2: nothing under 'pl'"),
        ("sg,pl\nis,are,be\n", "line 2: more cells"),
        ('sg,pl\nis,are\n"has,have\n', "line 3: cannot split"),
        ('sg,pl\n"is,are\nhas",have\n', "line 2: the cell under 'sg' holds a tab or a line break"),
        ("sg\tSG\nis\tare\n", "2 columns are named 'sg'"),
        ("Verbs, by number\nsg,pl\nis,are\n", "line 1: this may be the header or a title"),
        ("word\tlabel\nbad\tlow\n", "needs a column named value"),
        ("word\tvalue\nbad\tlow\n", "second value"),
        ("sg\tpl\n", "no words"),
        ("is\nare\n", "no header"),
        ("", "no header"),
        (CLEAN.encode("latin-1"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("sg\tpl\nis\tare\n".encode("utf-16-le"), "not UTF-8"),
    ],
)
def test_bad_files_are_refused_in_one_line(tmp_path, content, message):
    with pytest.raises(InputError, match=message) as error:
        load(tmp_path, content)
    assert "words.tsv" in str(error.value) and "\n" not in str(error.value)


def test_an_unknown_name_lists_the_bundled_ones():
    with pytest.raises(InputError, match="verbal-number, grammatical-gender"):
        load_concept("verbal-numbers")


@pytest.mark.parametrize("name", BUNDLED)
def test_bundled_lists_survive_a_round_trip(tmp_path, name):
    concept = load_concept(name)
    assert load(tmp_path, concept_table(concept), f"{name}.tsv") == concept


@given(
    st.lists(
        st.text("aé'\",; #", min_size=1).map(str.strip).filter(bool), min_size=2, unique=True
    ).map(lambda words: list(zip(words[::2], words[1::2], strict=False)))
)
def test_any_words_survive_a_round_trip(tmp_path_factory, pairs):
    folder = tmp_path_factory.getbasetemp()
    paired = paired_concept("words", ("one", "two"), pairs)
    for concept in (paired, Concept(name="words", values=paired.values, words=paired.words)):
        assert load(folder, concept_table(concept)) == concept


def test_what_the_bundled_lists_hold():
    number = load_concept("verbal-number")
    assert number.values == ("sg", "pl") and len(number.lexemes) > 400
    assert number.unambiguous == ("is", "are", "was", "were")
    for singular, plural in [("is", "are"), ("was", "were"), ("has", "have"), ("does", "do")]:
        assert number.forms_of(plural.title()) == (singular, plural)
        assert number.forms_of(f"{singular}n't") == (f"{singular}n't", f"{plural}n't")
    gender = load_concept("grammatical-gender")
    assert gender.lexemes_of("heureux") == (("heureux", "heureuse"), ("heureux", "heureuses"))
    assert load_concept("tense").forms_of("goes") == ("goes", "went")
    assert load_concept("pronoun-gender").forms_of("She") == ("He", "She", "They")
    assert load_concept("sentiment").values == ("negative", "positive")


def test_importing_is_cheap():
    code = (
        "import sys, geoprobe.data.lexicon.building, geoprobe.data.corpora.reading;"
        "assert not {'spacy', 'pooch', 'conllu'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_labels_under_another_header_are_not_read_as_pairs(tmp_path):
    path = tmp_path / "words.csv"
    path.write_text("term,label\ngood,positive\nfine,positive\nbad,negative\nawful,negative\n")
    with pytest.raises(InputError, match="line 1: the column 'label'.*word and value"):
        load_concept(path)


@pytest.mark.parametrize("header", ["first person,third person", '"first person", "third person"'])
def test_values_may_have_several_words(tmp_path, header):
    concept = load(tmp_path, f"{header}\n" + ("am, is\n" if ", " in header else "am,is\n"))
    assert concept.values == ("first person", "third person")


@pytest.mark.parametrize("rows", ["he,she\nhim,her", "him,her\nhe,she"])
def test_words_may_equal_the_header(tmp_path, rows):
    assert set(load(tmp_path, f"he,she\n{rows}").lexemes) == {("he", "she"), ("him", "her")}


def test_a_list_without_a_header_and_columns_left_out(tmp_path):
    (tmp_path / "a.txt").write_text("Peru\tLima\nNew Spain\tMexico City\n")
    concept = load_concept(tmp_path / "a.txt", values=["country", "capital"])
    assert concept.describe() == "country (Peru), capital (Lima)" and len(concept.lexemes) == 2
    with pytest.raises(InputError, match="line 1: 2 words for 3 values"):
        load_concept(tmp_path / "a.txt", values=["a", "b", "c"])
    (tmp_path / "b.csv").write_text("sg,Kind,pl\nis,aux,are\nruns,main,run\n")
    assert load_concept(tmp_path / "b.csv", ignore=["kind"]).lexemes[1] == ("runs", "run")
    with pytest.warns(Notice, match=r"ignored the column\(s\) kind"):
        assert load_concept(tmp_path / "b.csv", values=["sg", "pl"]).lexemes[1] == ("runs", "run")


PAIRS = [("is", "are"), ("has", "have")]
COLUMNS = {"sg": ["is", "has"], "pl": ["are", "have"]}


@pytest.mark.parametrize("source", [PAIRS, COLUMNS, [dict(sg=a, pl=b) for a, b in PAIRS]])
def test_objects_and_their_json(tmp_path, source):
    (tmp_path / "a.json").write_text(json.dumps(source))
    for word_list in (source, tmp_path / "a.json", pandas.DataFrame(source)):
        concept = load_concept(word_list, values=["sg", "pl"])
        assert (concept.values, concept.lexemes) == (("sg", "pl"), tuple(PAIRS))


def test_lists_are_paired_if_of_one_length_unless_told_otherwise():
    for concept in (load_concept(COLUMNS, paired=False), load_concept(COLUMNS | {"pl": ["are"]})):
        assert not concept.lexemes and concept.words["has"] == 0 and concept.words["are"] == 1
    with pytest.warns(Notice, match=r"first \(is\), second \(are\)"):
        load_concept(PAIRS)
    with pytest.raises(InputError, match="one length"):
        load_concept(COLUMNS | {"pl": ["are"]}, paired=True)


@pytest.mark.parametrize(
    ("source", "ignore"),
    [
        ([{"Pl": "are", "Sg": "is"}], ()),
        ([["sg", "pl"], ["is", "are"]], ()),
        ([("is", "Sg"), ("are", "Pl")], ()),
        ({"Word": ["is", "are"], "Value": ["sg", "pl"]}, ()),
        ("word,value\nis,sg\nare,pl\n", ()),
        ("a,b,gloss\nis,are,be\n", ["gloss"]),
    ],
)
def test_values_never_turn_a_header_or_labels_into_words(tmp_path, source, ignore):
    if isinstance(source, str):
        (path := tmp_path / "list.csv").write_text(source)
        source = path
    with without_notices():
        found = load_concept(source, values=["Sg", "Pl"], ignore=ignore)
    assert {w: found.values[v].lower() for w, v in found.words.items()} == {"is": "sg", "are": "pl"}
    with pytest.raises(InputError, match="its own values"):
        load_concept("verbal-number", values=["one", "many"])


@pytest.mark.parametrize(
    "extra",
    [
        {"name": "number"},
        {"about": "Two English verbs."},
        {"meta": {"language": "en"}},
        {"notes": ["irregular", "checked"]},
    ],
)
def test_a_key_that_describes_the_list_is_no_value(extra):
    with pytest.warns(Notice, match=rf"ignored the key\(s\) {next(iter(extra))}"):
        concept = load_concept(extra | COLUMNS)
    assert (concept.values, concept.lexemes) == (("sg", "pl"), tuple(PAIRS))
