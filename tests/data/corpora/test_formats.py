"""The field's own files, and data in memory."""

import json

import pandas
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import geoprobe as gp
from geoprobe.data.corpora.reading import find_concept
from geoprobe.data.tables.passages import read_text

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")

NUMBER = gp.load_concept("verbal-number")
EXPECTED = [("The key", "is", "are"), ("The old keys", "have", "has")]
ROWS = [dict(prompt=c, target=f, distractor=o, n=n) for n, (c, f, o) in enumerate(EXPECTED)]
SENTENCES = [(f"{c} {fact} gone.", f"{c} {foil} gone.") for c, fact, foil in EXPECTED]


def parts(examples):
    return [(e.context, e.fact, e.foil) for e in examples]


class Dataset:
    """As much of Hugging Face's as we use."""

    column_names = list(ROWS[0])

    def __iter__(self):
        return iter(ROWS)


def test_rows_give_the_same_from_objects_and_from_every_file(tmp_path):
    frame = pandas.DataFrame(ROWS)
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_json(tmp_path / "a.jsonl.gz", orient="records", lines=True)
    frame.to_json(tmp_path / "lines.json", orient="records", lines=True)
    frame.to_json(tmp_path / "records.json", orient="records")
    frame.to_json(tmp_path / "list.jsonl", orient="records", indent=1)
    frame.to_json(tmp_path / "columns.json")
    for source in (ROWS, iter(ROWS), frame, Dataset(), frame.to_dict("list"), *tmp_path.iterdir()):
        examples = gp.read_examples(source, NUMBER)
        assert parts(examples) == EXPECTED and examples[1].extra == {"n": "1"}
    assert gp.load_task(frame).pairs[1].forms == {"sg": " has", "pl": " have"}
    with pytest.raises(gp.InputError, match="splits train, test"):
        gp.read_examples({"train": Dataset(), "test": Dataset()}, NUMBER)


def test_other_columns_are_mapped_and_a_missing_cell_is_empty():
    frame = pandas.DataFrame(
        {"Q": ["It", "They"], "verb": ["is", "are"], "fact": [1, 2], "foil": ["were", None]}
    )
    examples = gp.read_examples(frame, NUMBER, columns={"context": "q", "fact": "verb"})
    assert parts(examples) == [("It", "is", "were"), ("They", "are", "is")]
    assert examples[0].extra == {"input_fact": "1"}


def test_a_context_keeps_its_quoted_spaces_and_a_quote_may_span_cells(tmp_path):
    (tmp_path / "a.csv").write_bytes(b'context,fact\r\n" It\r\n ",is\r\n')
    (tmp_path / "a.tsv").write_text('context\tfact\tsuffix\n"It\tis\there."\nThey\tare\there\n')
    examples = gp.read_examples([tmp_path / "a.csv", tmp_path / "a.tsv"], NUMBER)
    assert [e.context for e in examples] == [" It\n ", '"It', "They"]


@pytest.mark.parametrize(
    "names", [("grammatical", "ungrammatical"), ("sentence_good", "sentence_bad")]
)
def test_sentence_pairs_are_split_where_they_differ(names):
    rows = [dict(zip(names, pair, strict=True)) for pair in [*SENTENCES, ("It is", "They are")]]
    with pytest.warns(gp.Notice, match="1 whose sentences do not differ in one word"):
        examples = gp.read_examples(rows, NUMBER)
    assert parts(examples) == EXPECTED and examples[0].suffix == " gone."


def test_gulordavas_file_needs_no_word_list(tmp_path):
    lines = ["pattern\tconstr_id\tsent_id\tcorrect_number\tform\tclass\tprefix\tn_attr\tsent"]
    for sent, (number, prefix, *forms) in enumerate(
        [("sing", "A zib", "glorps", "glorp"), ("plur", "Zibs", "wug", "wugs")]
    ):
        for form, kind in zip(forms, ("correct", "wrong"), strict=True):
            lines.append(
                f"N_V\t0\t{sent}\t{number}\t{form}\t{kind}\t{prefix}\t1\t{prefix} x on . <eos>"
            )
    (tmp_path / "generated.tab").write_text("\n".join(lines))
    concept, (first, second) = (
        find_concept(tmp_path / "generated.tab"),
        gp.read_examples(tmp_path / "generated.tab"),
    )
    assert (concept.values, concept.lexemes) == (
        ("sg", "pl"),
        (("glorps", "glorp"), ("wugs", "wug")),
    )
    assert (second.value, second.suffix, second.extra["attractors"]) == (1, " on .", "1")
    assert first.group == second.group and find_concept([first, second]).lexemes == concept.lexemes


def test_a_syntaxgym_suite(tmp_path):
    texts = {
        "sg": "The key|is|gone",
        "sg*": "The key|are|gone",
        "pl": "The old keys|have|.",
        "pl*": "The old keys|has|.",
    }
    conditions = [
        {
            "condition_name": name,
            "regions": [
                {"region_number": n, "content": c} for n, c in enumerate(text.split("|"), 1)
            ],
        }
        for name, text in texts.items()
    ]
    formulas = ["[(2;%sg%) < (2;%sg*%)] & [(2;%pl*%) > (2;%pl%)]", "(1;%sg%) + (2;%sg%) < (2;%pl%)"]
    suite = {
        "items": [{"conditions": conditions}],
        "predictions": [{"formula": f} for f in formulas],
    }
    (tmp_path / "suite.json").write_text(json.dumps(suite))
    with pytest.warns(gp.Notice, match="1 whose prediction is no comparison"):
        examples = gp.read_examples(tmp_path / "suite.json")
    assert parts(examples) == EXPECTED and [e.suffix for e in examples] == [" gone", "."]


def test_values_come_from_words_that_all_meet_and_doubt_is_named():
    def rows(*pairs):
        return [dict(context="So", fact=fact, foil=foil) for fact, foil in pairs]

    assert find_concept(rows(("Oui", "Non"), ("Non", "Oui"))).lexemes == (("Non", "Oui"),)
    with pytest.raises(gp.InputError, match="cannot tell which of the 2 facts share a value"):
        find_concept(rows(("oui", "non"), ("ja", "nein")))


def test_text_from_json(tmp_path):
    (tmp_path / "a.json").write_text('["Caf\\u0065\\u0301 \\"A\\"", "", "B\\nC"]')
    (tmp_path / "a.jsonl").write_text('{"text": "Café \\"A\\""}\n\n"B\\nC"')
    assert read_text(tmp_path / "a.json") == read_text(tmp_path / "a.jsonl") == ['Café "A"', "B\nC"]


KEYS = st.sampled_from(
    [
        "context",
        "fact",
        "foil",
        "messages",
        "role",
        "base",
        "source",
        "base_answer",
        "source_answer",
        "src",
        "base_label",
        "src_label",
        "templates",
        "word",
        "value",
        "good",
        "bad",
        "sg",
    ]
)
ANYTHING = st.recursive(
    st.sampled_from([None, True, 0, 1.5, float("nan"), b"x", "is", "are", "", object()]),
    lambda parts: (
        st.lists(parts, max_size=3) | st.dictionaries(KEYS | st.just(1), parts, max_size=5)
    ),
    max_leaves=10,
)


@settings(max_examples=150)
@given(ANYTHING)
def test_any_object_is_read_or_refused_by_name(source):
    for read in (
        gp.load_concept,
        gp.load_task,
        gp.read_examples,
        lambda s: gp.read_examples(ROWS, s),
    ):
        try:
            assert read(source)
        except gp.InputError as error:
            assert "\n" not in str(error)


def test_a_good_and_a_bad_word_after_a_prompt_are_its_fact_and_foil():
    rows = [{"prompt": context, "good": fact, "bad": foil} for context, fact, foil in EXPECTED]
    assert parts(gp.read_examples(rows, NUMBER)) == EXPECTED


def test_a_full_sentence_and_condition_names_are_kept_without_a_question():
    rows = [
        row | {"full": f"{row['prompt']} was seen by all of us", "case": "subject with a long tail"}
        for row in ROWS
    ]
    rows = [*rows, *rows, *(row | {"case": "subject with a short tail"} for row in rows)]
    assert gp.read_examples(rows, NUMBER)[0].extra.keys() == {"n", "full", "case"}
