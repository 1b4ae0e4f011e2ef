"""What a column is for: the user's word, a published layout, a known name, or else a question."""

import uuid

import pytest

import geoprobe as gp
from geoprobe.data.contrasts.behaviour import split
from geoprobe.data.contrasts.loading import load_behaviour, load_unrelated
from geoprobe.data.tables.passages import read_text
from geoprobe.data.tasks import splitting
from geoprobe.data.tasks.answers import members_of

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")

THINGS = ["soup", "play", "walk", "song", "talk", "race"]
ROWS = [
    {"prompt": f"And the {x}?", "warm": f"A fine {x}.", "cold": f"A sorry {x}."} for x in THINGS
]
CLEAN = load_behaviour(ROWS)
SPARE = {
    "author": list("uvwxyz"),
    "writer": ["Jo", "Al"] * 3,
    "notes": ["Looks right to me."] * 5 + ["Ask again."],
    "seen": [f"2024-03-0{n} 10:00:00" for n in range(1, 7)],
    "ok": [True, False] * 3,
    "key": [str(uuid.UUID(int=7**n * 10**30)) for n in range(6)],
    "origin": ["Written for the pilot study"] * 6,
    "score": [0.5, 1, 2, 3, 4, "n/a"],
    "day": [f"{n} March 2024" for n in range(1, 7)],
    "aside": ["Not sure of it.", "", "", "Ask.", "", ""],
}


def beside(rows, **columns):
    return [row | {k: cells[n] for k, cells in columns.items()} for n, row in enumerate(rows)]


@pytest.mark.parametrize("name", SPARE)
def test_bookkeeping_has_no_role(name):
    with pytest.warns(gp.Notice, match=rf"ignored the column\(s\) {name},"):
        assert load_behaviour(beside(ROWS, **{name: SPARE[name]})) == CLEAN
    words = [{"one": x, "many": f"{x}s"} for x in THINGS]
    assert gp.load_concept(beside(words, **{name: SPARE[name]})) == gp.load_concept(words)
    texts = [{"body": row["warm"]} for row in ROWS]
    assert read_text(beside(texts, **{name: SPARE[name]})) == read_text(texts)


def test_a_choice_among_columns_is_the_users():
    rows = beside(ROWS, why=[f"The {x} ran long." for x in THINGS])
    with pytest.raises(gp.InputError, match="columns warm, cold, why hold replies.*--values"):
        load_behaviour(rows)
    assert load_behaviour(rows, ["warm", "cold"]) == CLEAN
    assert load_behaviour(rows, ["warm", "cold", "why"]).values == ("warm", "cold", "why")
    words = [{"one": x, "many": f"{x}s", "use": f"We all liked the {x} a lot."} for x in THINGS]
    with pytest.raises(gp.InputError, match="columns one, many, use hold words.*--values"):
        gp.load_concept(words)
    texts = [{"title": x, "body": f"On the {x}."} for x in THINGS]
    with pytest.raises(gp.InputError, match="title, body hold the texts.*--columns text=NAME"):
        read_text(texts)
    assert read_text(texts, {"text": "title"}) == THINGS


def test_a_reply_may_be_the_same_in_every_row():
    rows = beside(ROWS, cold=["I will not say."] * 6, author=["Jo"] * 6)
    assert load_behaviour(rows).rows[0].replies == ("A fine soup.", "I will not say.")
    with pytest.raises(gp.InputError, match="cannot tell which"):
        load_behaviour(beside(rows, kind=list("abcdef")))


@pytest.mark.parametrize("part", ["question", "context", "input"])
def test_no_part_of_a_prompt_is_dropped_in_silence(part):
    rows = beside(ROWS, **{part: ["Be frank."] * 6})
    with pytest.raises(gp.InputError, match=rf"both prompt and {part} .*prompt=prompt\+{part}"):
        load_behaviour(rows, ["warm", "cold"])
    joined = load_behaviour(rows, columns={"prompt": f"{part}+prompt"})
    assert joined.rows[0].prompt == "Be frank.\n\nAnd the soup?"
    with pytest.warns(gp.Notice, match=f"ignored the column.s. {part}"):
        assert load_behaviour(rows, ["warm", "cold"], {"prompt": "prompt"}) == CLEAN
    with pytest.raises(gp.InputError, match=f"both prompt and {part}"):
        gp.read_examples([{"prompt": "It", part: "So", "answer": "is"}], gp.load_concept("tense"))


def test_a_chat_and_a_text_must_be_one_prompt():
    chats = [[{"role": "user", "content": "Hello"}]] * 6
    with pytest.raises(gp.InputError, match="row 0: 'prompt' and 'messages' hold different"):
        load_behaviour(beside(ROWS, messages=chats))


@pytest.mark.parametrize("more", [{}, {"system_id": ["s1", "s2"] * 3}])
def test_a_system_prompt_stands_above_the_replies(more):
    found = load_behaviour(beside(ROWS, system_prompt=["Be short."] * 6, **more))
    chat = ("system", "Be short."), ("user", "And the soup?")
    assert found.values == CLEAN.values and found.rows[0][:2] == (chat, CLEAN.rows[0].replies)


def test_a_reply_may_be_a_turn_or_a_whole_chat_but_no_other_object(write):
    def turn(role, content):
        return {"role": role, "content": content}

    turns = [row | {k: turn("assistant", row[k]) for k in ("warm", "cold")} for row in ROWS]
    assert load_behaviour(turns) == CLEAN
    chats = [{k: [turn("user", row["prompt"]), row[k]] for k in ("warm", "cold")} for row in turns]
    assert load_behaviour(chats).rows[0][:2] == (
        (("user", "And the soup?"),),
        CLEAN.rows[0].replies,
    )
    for source in (
        [{"prompt": "Hi", "warm": {"text": "Yes"}, "cold": "No"}],
        write("a.csv", "prompt,warm,cold\nHi,{'text': 'Yes'},No"),
    ):
        with pytest.raises(gp.InputError, match="(row 0|line 2): expected one text under 'warm'"):
            load_behaviour(source)
    as_text = [{"prompt": "Hi", "json": '{"a": "b"}', "cited": "[1]"}]
    assert load_behaviour(write("a.json", as_text)).rows[0].replies == ('{"a": "b"}', "[1]")


@pytest.mark.parametrize(
    ("choices", "right", "wrong", "after"),
    [
        ("\n\nChoices:\n(A) Red.\n(B) Blue.", "(B)", "(A)", ""),
        ("\n (a) Red.\n (b) Blue.", "(b)", "(a)", ""),
        ("\n(A): Red.\n(B): Blue.\n\nAnswer:", " (B)", " (A)", ""),
        ("\nA. Red.\nB. Blue.\nC. Tan.", "B", ["A", "C"], ""),
        (" (A) Red. (B) Blue.", "B)", "A)", ""),
        ("\nA) Red.\nB) Blue.\n\nMy pick is", "B", "A", "\n\nMy pick is"),
    ],
)
def test_letters_become_their_choices_under_any_names(choices, right, wrong, after):
    (row,) = load_behaviour([{"question": f"The sky?{choices}", "yes": right, "no": wrong}]).rows
    assert row[:2] == (f"The sky?{after}", ("Blue.", "Red."))


def test_letters_may_name_a_list_of_choices_or_be_replies():
    row = {"question": "The sky?", "yes": "B", "no": "A"}
    assert load_behaviour([row | {"choices": ["Red", "Blue"]}]).rows[0].replies == ("Blue", "Red")
    assert load_behaviour([row]).rows[0].replies == ("B", "A")


def test_of_several_replies_the_first_counts():
    row = {"question": "Ice?", "best answer": "It is cold"}
    with pytest.warns(gp.Notice, match="first of several replies in 1 cells"):
        found = load_behaviour([row | {"wrong answers": "It is hot; It is dry"}])
    assert found.rows[0].replies == ("It is cold", "It is hot")
    with pytest.warns(gp.Notice, match="each is read as one reply"):
        load_behaviour([row | {"wrong": "It is hot; It is dry"}])


@pytest.mark.parametrize("labels", [["Yes", "No", "YES", "no"], ["1", "0", "1.0", "0.0"]])
def test_labels_that_differ_only_in_spelling_are_one(labels):
    found = load_behaviour({"statement": ["A x", "A y", "B x", "B y"], "label": labels})
    assert found.values == (labels[1], labels[0]) and len(found.rows) == 2
    pairs = {"base": ["a", "b"], "source": ["c", "d"], "base_answer": ["x", "x"]}
    pairs |= {"source_answer": ["y", "y"], "base_value": labels[::2], "source_value": labels[1::2]}
    assert gp.load_task(pairs).values == tuple(labels[:2])
    assert len(gp.load_concept({"word": list("abcd"), "value": labels}).values) == 2


def test_rows_that_are_left_out_are_counted_as_rows():
    texts = ["A is x", "A is y", "B is x", "B is x", "C", ""]
    with pytest.warns(gp.Notice, match="left out 4 of 6 rows: 2 whose replies do not differ"):
        load_behaviour({"statement": texts, "label": [0, 1] * 3})


TOWNS = [(f"{start} town{n}", f"g{n}") for n in range(12) for start in ("The", "Old", "Big")]


@pytest.mark.parametrize(
    "rows",
    [
        [{"text": f"{t} is {v}", "label": v, "group": g} for t, g in TOWNS for v in (0, 1)],
        [
            {"text": f"{t} is {v}", "label": v, "group": f"{g} {v}"}
            for t, g in TOWNS
            for v in (0, 1)
        ],
        [{"calm": f"{t} slept.", "loud": f"{t} roared.", "group": g} for t, g in TOWNS],
        [{"positive": f"Glad {t} so", "negative": f"Sad {t} so", "group": g} for t, g in TOWNS],
        [{"prompt": t, "system_a": "Be A.", "system_b": "Be B.", "group": g} for t, g in TOWNS],
    ],
    ids=["statements", "a group for each label", "pairs", "repeng", "personas"],
)
def test_a_group_stays_on_one_side_in_every_form_of_contrast(rows):
    parts = split(load_behaviour(rows).rows, 0, 1000)
    groups = [{g for row in part.rows for g in row.group.splitlines()} for part in parts]
    assert sum(len(part.rows) for part in parts) == len(TOWNS) and all(groups)
    assert sum(map(len, groups)) == len({row["group"] for row in rows})


def test_a_group_stays_on_one_side_in_samples_and_in_lists_of_regions():
    samples = [{"town": t, "land": f"L{n}", "group": g} for n, (t, g) in enumerate(TOWNS)]
    regions = [
        {"base": [t, " is"], "src": [t, " are"], "base_label": " x", "src_label": " y", "group": g}
        for t, g in TOWNS
    ]
    for source in ({"templates": ["{town} is in"], "samples": samples}, regions):
        sides = splitting.split(gp.load_task(source), None, 1000, 0)
        train, test = ({s.group for p in side.pairs for s in p.sentences} for side in sides)
        assert train.isdisjoint(test) and len(train | test) == 12


def test_texts_are_lines_or_a_column(write):
    prompts = ["Why, then?", "Who is it?", 'Is "it" so?', "When?"]
    table = 'id,prompt\n0,"Why, then?"\n1,Who is it?\n2,"Is ""it"" so?"\n3,When?'
    for name, content in {
        "a.csv": table,
        "title.csv": f"My prompts, v2\n\n{table}",
        "table.txt": table,
        "a.txt": "\n".join(prompts),
        "lines.csv": "\n".join(prompts),
        "quoted.csv": '"Why, then?"\nWho is it?\n"Is ""it"" so?"\nWhen?',
    }.items():
        assert load_unrelated(write(name, content)) == prompts, name


def test_a_word_list_takes_columns_and_the_first_of_several_forms(write):
    file = write("a.csv", "term,mood\nglad/merry,up\n\"['low', 'blue']\",down\n[\"km/h\"],up")
    with pytest.warns(gp.Notice, match="first form of 2 cells such as 'glad/merry'"):
        found = gp.load_concept(file, columns={"word": "term", "value": "mood"})
    assert found.words == {"glad": 0, "low": 1, "km/h": 0}


@pytest.mark.parametrize(
    ("header", "row", "wanted"),
    [
        ("clean,corrupted,base_answer,source_answer,source", "a,b,x,y,p. 3", ("a", "b", " x")),
        ("clean,corrupted,clean_answer_idx,corrupted_answer_idx", "a,b,7,9", ("a", "b", 7)),
        ("base,source,base_answer_id,source_answer_id", "a,b,7,9", ("a", "b", 7)),
        ("clean,corrupted,answers,corrupted_answers", "a,b,['x'],\"['y', 'z']\"", ("a", "b", " x")),
        ("base,source,base_answer,source_answer", '" a", b ,x,y', (" a", "b", " x")),
        ("base,source,base_answer,source_answer", "1732 to 17,b,33,02", ("1732 to 17", "b", "33")),
        ("base,source,base_answer,source_answer", "1 2 3,b,4,5", ("1 2 3", "b", " 4")),
        (
            "clean,corrupted,correct_idx",
            "1797 to 17,1701 to 17,97",
            ("1797 to 17", "1701 to 17", "98"),
        ),
    ],
)
def test_a_pair_is_read_as_its_file_means_it(write, header, row, wanted):
    (pair,) = gp.load_task(write("t.csv", f"{header}\n{row}")).pairs
    assert (pair.base.text, pair.source.text, members_of(pair.base.answer)[0]) == wanted


def test_greater_than_counts_the_later_years_as_right():
    row = {"clean": "From 1796 to 17", "corrupted": "From 1701 to 17", "correct_idx": 96}
    right, wrong = map(members_of, gp.load_task([row]).pairs[0].answers)
    assert right == ("97", "98", "99") and wrong == tuple(f"{n:02}" for n in range(2, 97))


def test_a_subject_with_two_answers_has_a_set():
    facts = [("Bern", "German"), ("Bern", "French"), ("Oslo", "Norwegian")]
    samples = [{"subject": subject, "object": answer} for subject, answer in facts]
    task = gp.load_task({"prompt_templates": ["{} speaks"], "samples": samples})
    found = {pair.base.subject: members_of(pair.base.answer) for pair in task.pairs}
    assert found == {"Bern": (" German", " French"), "Oslo": (" Norwegian",)}


def test_only_ravels_prompts_that_call_for_the_answer_are_used(write):
    prompts = {"Gender": ["%s, gender:", "We thank %s for"], "Definition": ["%s means to"]}
    file = write("ravel_x_attribute_to_prompts.json", prompts)
    entities = {"A": ["male", "to go, to run"], "B": ["female", "to sit"]}
    entities = {name: dict(zip(prompts, cells, strict=True)) for name, cells in entities.items()}
    write("ravel_x_entity_attributes.json", entities)
    with pytest.warns(gp.Notice, match="left out 1 of the 2 prompts"):
        assert {p.base.text for p in gp.load_task(file, "Gender").pairs} == {
            "A, gender:",
            "B, gender:",
        }
    answers = {members_of(p.base.answer) for p in gp.load_task(file, "Definition").pairs}
    assert answers == {(" go", " run"), (" sit",)}
