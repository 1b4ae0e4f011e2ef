import csv
import gzip
import io
import json
import unicodedata

import pytest

from geoprobe.core.errors import InputError, Notice
from geoprobe.data.concepts.loading import load_concept
from geoprobe.data.corpora.reading import read_examples

pytestmark = pytest.mark.filterwarnings("error::geoprobe.core.errors.Notice")

NUMBER = load_concept("verbal-number")
TEXT = "the keys to the door are here , too . <eos>\nthe dog has gone . <eos>\n"
GOLD = "5\tare\tis\t1\n2\tHas\tHave\t0\n"
FULL = "sentence\torig_sentence\tverb\tverb_pos\tverb_index\tn_diff_intervening\n"


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        content = text.encode()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return tmp_path / name

    return write


def parts(examples):
    return [(e.context, e.fact, e.value, e.foil, e.suffix) for e in examples]


def conllu(*rows):
    """Rows of ID, FORM, UPOS, FEATS, HEAD, DEPREL and MISC; an empty one ends a sentence."""
    layout = "{}\t{}\t_\t{}\t_\t{}\t{}\t{}\t_\t{}\n"
    return "# a comment\n" + "".join(layout.format(*r.split()) if r else "\n" for r in rows)


def test_linzen_filtered(write):
    text, gold = write("a.text", TEXT), write("a.gold", GOLD)
    examples = read_examples(text, NUMBER)
    assert parts(examples) == [
        ("the keys to the door", "are", 1, "is", " here , too ."),
        ("the dog", "has", 0, "have", " gone ."),
    ]
    assert [e.extra for e in examples] == [{"attractors": "1"}, {"attractors": "0"}]
    assert read_examples([gold, str(text)], NUMBER) == examples


@pytest.mark.parametrize(
    ("gold", "message"),
    [
        (None, "no a.gold beside it"),
        ("5\tare\tis\t1\n", "differ in their number of lines"),
        (GOLD.replace("2", "3"), "line 2: word 3 is not 'Has'"),
        (GOLD.replace("2", "99"), "line 2: word 99"),
        (GOLD.replace("2", "-1"), "a.gold, line 2: not a row"),
    ],
)
def test_linzen_files_must_match(write, gold, message):
    if gold:
        write("a.gold", gold)
    with pytest.raises(InputError, match=message):
        read_examples(write("a.text", TEXT), NUMBER)


def test_linzen_full(write):
    rows = [
        "the NNS are\tthe keys to the door are here\tare\tVBP\t6\t1",
        'x\t"the ""dog"" has gone"\thas\tVBZ\t3.0\t0',
        "x\tthe dog has gone\thas\tVBP\t3\t0",
        "x\tthe dog has gone\thas\tVBZ\t0\t0",
        "x\tthe dog yelps\tyelps\tVBZ\t3\t0",
    ]
    with pytest.warns(Notice) as notices:
        examples = read_examples(write("agr.tsv.gz", FULL + "\n".join(rows)), NUMBER)
    assert parts(examples) == [
        ("the keys to the door", "are", 1, "is", " here"),
        ('the "dog"', "has", 0, "have", " gone"),
    ]
    assert examples[0].extra == {"attractors": "1"}
    unused_notice, notice = notices
    assert "ignored the column(s) sentence," in str(unused_notice.message)
    for part in ("3 of 5", "1 whose tag contradicts", "1 whose verb is not", "1 whose fact is not"):
        assert part in str(notice.message)


def test_english_treebank(write):
    third = "Person=3|Tense=Pres|Number="
    text = conllu(
        "1 Dogs NOUN _ 5 nsubj SpaceAfter=No",
        "2 , PUNCT _ 1 punct _",
        "3-4 don't _ _ _ _ _",
        f"3 do AUX {third}Plur 5 aux _",
        "4 n't PART _ 5 advmod _",
        "4.1 is AUX _ _ _ _",
        "5 walk VERB VerbForm=Inf 0 root SpaceAfter=No",
        "6 . PUNCT _ 5 punct _",
        "",
        "1 I PRON _ 2 nsubj _",
        "2 have VERB Person=1|Tense=Pres|Number=Sing 0 root _",
        "3 ( PUNCT _ 2 punct SpaceAfter=No",
        f"4 is AUX {third}Sing 2 cop _",
    )
    with pytest.warns(Notice, match="1 with no space before"):
        examples = read_examples(write("en.conllu", text), NUMBER)
    assert parts(examples) == [("Dogs,", "don't", 1, "doesn't", " walk.")]


@pytest.mark.parametrize(("noun", "adjective"), [("", "Number=Plur"), ("|Number=Plur", "_")])
def test_french_treebank(write, noun, adjective):
    text = conllu(
        "1 L' DET _ 3 det SpaceAfter=No",
        "2 ancienne ADJ Gender=Fem 3 amod _",
        "3 école NOUN Gender=Fem 0 root _",
        "4 publique ADJ _ 3 amod Gender[ctxt]=Fem",
        "5-6 des _ _ _ _ _",
        "5 de ADP _ 7 case _",
        "6 les DET _ 7 det _",
        f"7 gens NOUN Gender=Masc{noun} 3 nmod _",
        f"8 heureux ADJ {adjective} 7 amod SpaceAfter=No",
        "9 . PUNCT _ 3 punct _",
    )
    path = write("fr.conllu", unicodedata.normalize("NFD", text).replace("\n", "\r\n"))
    examples = read_examples(path, load_concept("grammatical-gender"))
    assert parts(examples) == [
        ("L'ancienne école", "publique", 1, "public", " des gens heureux."),
        ("L'ancienne école publique des gens", "heureux", 0, "heureuses", "."),
    ]
    assert examples[0].group == examples[1].group


def test_a_treebank_serves_any_concept(write):
    path = write("a.conllu", conllu("1 So ADV _ 2 advmod _", "2 good ADJ _ 0 root _"))
    assert parts(read_examples(path, load_concept("sentiment"))) == [("So", "good", 1, None, "")]


def test_blimp(write):
    record = {
        "sentence_good": "The dog hasn't left.",
        "one_prefix_prefix": "The dog",
        "one_prefix_word_good": "hasn't",
        "one_prefix_word_bad": "haven't",
        "pairID": "7",
    }
    records = [record, {"two_prefix_word": "is"}, record | {"sentence_good": "Another one."}]
    with (
        pytest.warns(Notice, match="1 without one_prefix_prefix.*1 whose sentence_good"),
        pytest.warns(Notice, match=r"ignored the column\(s\) two_prefix_word"),
    ):
        examples = read_examples(write("a.jsonl", "\n\n".join(map(json.dumps, records))), NUMBER)
    assert parts(examples) == [("The dog", "hasn't", 0, "haven't", " left.")]
    assert examples[0].extra == {"pairid": "7"}


def test_plain_table(write):
    text = (
        "Fact\tContext\tFoil\tSuffix\tGroup\tSource\n"
        " walks\tHe \t\thome.\t\tNA\n"
        "Are\tThey\t\t, too\tg\n"
        "IS\tIt\t\t(mostly)\tg\n"
        'was\tIt\tare\t"fine"\n'
    )
    examples = read_examples(write("a.tsv", text), NUMBER)
    assert parts(examples) == [
        ("He", "walks", 0, "walk", " home."),
        ("They", "Are", 1, "Is", ", too"),
        ("It", "IS", 0, "ARE", " (mostly)"),
        ("It", "was", 0, "are", " fine"),
    ]
    assert examples[0].extra == {"source": "NA"}
    assert examples[1].group == examples[2].group == "g"


@pytest.mark.parametrize("delimiter", "\t,;")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_quoted_tables(write, delimiter, quoting):
    contexts = ['"Well," he; she', "Two\nlines", "A\ttab", "null"]
    text = io.StringIO()
    rows = [("context", "fact"), *((context, "is") for context in contexts)]
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows(rows)
    with pytest.warns(Notice, match="header is line 3"):
        examples = read_examples(write("a.csv", "\ufeffMy data, v2\n\n" + text.getvalue()), NUMBER)
    assert [e.context for e in examples] == contexts


@pytest.mark.parametrize("contexts", [['"Well," he', "It"], ['"The dog', "It", 'The cat"']])
def test_tab_separated_text_without_quoting_keeps_its_quotes(write, contexts):
    path = write("a.tsv", "context\tfact\n" + "".join(f"{c}\tis\n" for c in contexts))
    assert [e.context for e in read_examples(path, NUMBER)] == contexts


def test_three_values_get_no_foil(write):
    path = write("a.csv", "context,fact\nAnn saw,herself\n")
    (example,) = read_examples(path, load_concept("pronoun-gender"))
    assert (example.value, example.foil) == (1, None)


def test_a_sentence_has_one_group_in_any_file(write):
    write("a.gold", GOLD)
    table = write("b.csv", 'context,fact,suffix\nThe keys to the door,are,"here, too."\n')
    keys, dog, keys_again = read_examples([write("a.text", TEXT), table], NUMBER)
    assert keys.group == keys_again.group != dog.group


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "context,fact\nIt,yelps\n", "no example.*1 whose fact is not in the word list"),
        ("a.csv", "context,fact,foil\nIt,is,has\n", "1 whose foil has the fact's own value"),
        ("a.csv", "context,fact\n,is\n", "1 with no text before"),
        ("a.csv", "context,fact\nIt,is\nWell, it,is\n", "a.csv, line 3: more cells"),
        ("a.csv", 'context,fact\n"It,is\n', "a.csv, line 2: cannot split"),
        ("a.csv", "text,word\nIt,is\n", "no header with the columns context and fact"),
        ("a.tsv", FULL + "x\tit is\tis\tVBZ\ttwo\t0", "line 2: verb_index is 'two'"),
        ("a.jsonl", "\n[1]\n", "a.jsonl, line 2: not a JSON object"),
        ("a.jsonl", '{}\n{"context"', "a.jsonl, line 2: not valid JSON"),
        ("a.json", "[" * 65 + "]" * 65, "nested over 64"),
        ("a.json", '[{"context": "\\ud800", "fact": "is"}]', "half of an escaped"),
        (
            "a.json",
            json.dumps([{"context": "a" * 140_000, "fact": "is"}]),
            "item 1: a cell is over",
        ),
        ("a.json", '{"items": [{}], "predictions": ["(1;%a%) < (1;%b%)"]}', "no whole SyntaxGym"),
        ("a.csv", "prompt,prefix,target\nIt,It,is\n", "both prompt and prefix"),
        ("a.parquet", "PAR1", "Cannot read .* as Parquet"),
        ("a.xlsx", "PK", "Cannot read .* as a workbook"),
        ("a.ods", "PK", "a spreadsheet.*does not read here; give a table as CSV"),
        ("a.conllu", "# c\n1 It it PRON\n", "a.conllu, line 2: not a line of CoNLL-U"),
        ("a.conllu", conllu("1 a X _ 0 root _", "1 b X _ 0 root _"), "line 3: ID 1 where 2"),
    ],
    ids=lambda text: text[:30],
)
def test_bad_files_are_refused_in_one_line(write, name, text, message):
    with pytest.raises(InputError, match=message) as error:
        read_examples(write(name, text), NUMBER)
    assert "\n" not in str(error.value)


def test_bad_paths(tmp_path):
    for path, message in [("lnzen", "one of linzen"), (tmp_path, "a folder"), ([], "at least one")]:
        with pytest.raises(InputError, match=message):
            read_examples(path, NUMBER)
