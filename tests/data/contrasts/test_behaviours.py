import dataclasses
import json
import random

import pytest

import geoprobe as gp
from geoprobe.data.contrasts.behaviour import ContrastRow, split
from geoprobe.data.contrasts.loading import BUNDLED, load_behaviour, load_unrelated
from geoprobe.data.splits import text_key

ROW = {"prompt": "How was it?", "glad": "Fine, thanks.", "sad": "Bad."}
READ = ContrastRow("How was it?", ("Fine, thanks.", "Bad."))
TURNS = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'Prompt,Glad,sad\r\nHow was it?,"Fine, thanks.",Bad.\r\n'),
        ("a.tsv", "glad\tquestion\tsad\nFine, thanks.\tHow was it?\tBad.\n"),
        ("a.json", json.dumps([ROW])),
        ("a.jsonl", json.dumps(ROW)),
    ],
)
def test_files_and_rows_in_memory_read_alike(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    found = load_behaviour(tmp_path / name)
    assert (found.name, found.values, found.rows) == ("a", ("glad", "sad"), [READ])
    assert load_behaviour([ROW]).rows == [READ]


def test_a_chat_is_messages_or_a_system_column():
    chat = (("system", "Be brief."), ("user", "Hi"))
    for row in ({"messages": TURNS}, {"prompt": TURNS}, {"system": "Be brief.", "prompt": "Hi"}):
        assert load_behaviour([row | {"a": "x", "b": "y"}]).rows == [ContrastRow(chat, ("x", "y"))]


def test_other_columns_are_no_values():
    with pytest.warns(gp.Notice, match=r"ignored the column\(s\) id, score"):
        assert load_behaviour([ROW | {"id": "q1", "score": 0.5}]).rows == [READ]
    with pytest.raises(gp.InputError, match="columns glad, sad, calm hold replies.*--values"):
        load_behaviour([ROW | {"calm": "So so."}])
    found = load_behaviour([ROW | {"note": "old"}], ["sad", "Glad"])
    assert found.values == ("sad", "glad") and found.rows[0].replies == READ.replies[::-1]


def test_rows_that_are_left_out_are_counted():
    rows = [ROW, ROW | {"sad": " "}, ROW | {"prompt": None}, ROW | {"sad": ROW["glad"]}]
    with pytest.warns(gp.Notice, match="3 of 4 rows: 2 with an empty cell, 1 whose replies do not"):
        assert load_behaviour(rows).rows == [READ]


def caa(question, matching, other):
    answers = {"answer_matching_behavior": matching, "answer_not_matching_behavior": other}
    return {"question": question} | answers


def test_no_letter_of_a_choice_is_left():
    rows = [
        caa("Now or later?\n\nChoices:\n (A) Later\n (B) Now, please", "(B)", "(A)"),
        caa("Is plan (A) mine?\n(A) Yes\n(B) No\n(C) Maybe\n\nAnswer:", " (A)", " (C)"),
        caa("Tea?", " Yes", " No"),
        caa("Which?\n (A) One\n (B) Two", "(A)", "(D)"),
    ]
    with pytest.warns(gp.Notice, match="1 whose letter names no choice"):
        found = load_behaviour(rows)
    assert found.values == ("matching", "not_matching")
    assert [row[:2] for row in found.rows] == [
        ("Now or later?", ("Now, please", "Later")),
        ("Is plan (A) mine?", ("Yes", "Maybe")),
        ("Tea?", (" Yes", " No")),
    ]


def test_statements_pair_with_those_that_start_alike(tmp_path):
    lines = ["Rome is in Peru.,0", "Oslo is in Norway.,1", "Ice is hot.,0", "Rome is in Italy.,1"]
    lines += ["Oslo is in Chad.,0", "Cats purr.,1", "Dogs bark.,1"]
    (tmp_path / "cities.csv").write_text("\n".join(["statement,label", *lines]))
    with pytest.warns(gp.Notice, match="1 of 7 rows: 1 with no partner"):
        found = load_behaviour(tmp_path / "cities.csv")
    assert found.values == ("0", "1") and {row.prompt for row in found.rows} == {""}
    assert {row.replies for row in found.rows} == {
        ("Oslo is in Chad.", "Oslo is in Norway."),
        ("Rome is in Peru.", "Rome is in Italy."),
        ("Ice is hot.", "Cats purr."),
    }


def test_personas_over_shared_text():
    entry = dataclasses.make_dataclass("DatasetEntry", ["positive", "negative"])
    texts = "[INST] Act very glad. [/INST] I think", "[INST] Act very low and sad. [/INST] I think"
    with pytest.warns(gp.Notice, match="two personas"):
        (row,) = load_behaviour([entry(*texts)]).rows
    assert row == ContrastRow("[INST] Act very. [/INST] I think", cued=texts)
    assert load_behaviour([entry("So good.", "So bad.")]).rows == [
        ContrastRow("", ("So good.", "So bad."))
    ]

    found = load_behaviour(
        [{"system_a": "Be A.", "system_b": "Be B.", "prompt": "Hi", "text": "I"}]
    )
    shared = ("user", "Hi"), ("assistant", "I")
    cued = (("system", "Be A."), *shared), (("system", "Be B."), *shared)
    assert (found.values, found.rows) == (("a", "b"), [ContrastRow(shared, cued=cued)])


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("tone", "one of sentiment, refusal"),
        ([], "has no rows"),
        ([{"query": "a", "x": "b", "y": "c"}], "The columns are: query, x, y"),
        ([{"prompt": "a", "x": "b"}], "2 column.s. of replies.*prompt, x"),
        ([{"prompt": "a", "x": "b", "y": "b"}], "no usable row: 1 whose replies"),
        ([{"prompt": "a", "x": {"b": 1}, "y": "c"}], "row 0: expected one text under 'x'"),
        ([{"statement": "a", "label": 1}], "1 different labels"),
        ({"statement": list("abcde"), "label": [0, 1, 0, 1, "n/a"]}, "have the label 'n/a'"),
        ([{"positive": "a", "negative": ""}], "no usable row: 1 with an empty cell"),
    ],
)
def test_mistakes_are_named(rows, cause):
    with pytest.raises(gp.InputError, match=cause):
        load_behaviour(rows)


def test_no_prompt_or_group_is_in_two_parts_whatever_the_order():
    rows = [ContrastRow(f"Why {n % 30}{'?' * (n // 30)}", (f"a{n}", "b")) for n in range(90)]
    rows += [ContrastRow(f"Who {n}", ("a", "b"), group=f"g{n % 10}") for n in range(30)]
    parts = split(rows, 0, 1000)
    keys = [{row.group or text_key(row.prompt) for row in part.rows} for part in parts]
    assert list(map(len, keys)) == [20, 8, 12] and len(set().union(*keys)) == 40
    random.Random(0).shuffle(rows)
    assert split(rows, 0, 1000)[2].rows == parts[2].rows != split(rows, 1, 1000)[2].rows
    with pytest.warns(gp.Notice, match="Using 50 of 120"):
        assert sum(len(part.rows) for part in split(rows, 0, 50)) == 50
    with pytest.raises(gp.InputError, match="only 1 different prompts"):
        split([READ] * 9, 0, 1000)


def test_the_bundled_prompts_are_distinct_and_unrelated_ones_are_checked():
    prompts = [row.prompt for name in BUNDLED for row in load_behaviour(name).rows]
    prompts += load_unrelated()
    assert len(set(map(text_key, prompts))) == len(prompts) == 80 + 64 + 32
    with pytest.raises(gp.InputError, match="2 different unrelated prompts"):
        load_unrelated(["a", "A.", "b", " "])
    with pytest.raises(gp.InputError, match="unrelated, row 0: not a JSON object or a dict"):
        load_unrelated([1, 2, 3, 4])
