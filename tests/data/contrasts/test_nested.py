"""Nested JSON layouts of contrasts, and the headings of multiple-choice questions."""

import pandas
import pytest

import geoprobe as gp
from geoprobe.data.contrasts.loading import load_behaviour
from geoprobe.data.messages import to_dicts

pytestmark = pytest.mark.filterwarnings("error::geoprobe.Notice")

PERSONAS = [{"pos": "Be bold.", "neg": "Be shy."}, {"pos": "Be loud.", "neg": "Be quiet."}]
QUESTIONS = ["Why is ice cold?", "Who are you?", "What is tea?"]


def get_prompts_and_replies(behaviour):
    return [(row.prompt, row.replies) for row in behaviour.rows]


@pytest.mark.parametrize("keys", [("instruction", "questions"), ("Personas", "prompts")])
def test_each_question_is_asked_under_each_pair_of_personas(write, keys):
    content = dict(zip(keys, (PERSONAS, QUESTIONS), strict=True)) | {"eval_prompt": "Rate it."}
    with pytest.warns(gp.Notice, match=r"ignored the key\(s\) eval_prompt"):
        behaviour = load_behaviour(write("trait.json", content))
    assert behaviour.values == ("pos", "neg")
    assert [row.cued for row in behaviour.rows] == [
        tuple((("system", pair[value]), ("user", question)) for value in ("pos", "neg"))
        for pair in PERSONAS
        for question in QUESTIONS
    ]
    assert {row.prompt for row in behaviour.rows} == {(("user", text),) for text in QUESTIONS}


def test_values_pick_and_order_the_personas():
    content = {"persona": PERSONAS[0] | {"mid": "Be calm."}, "questions": QUESTIONS}
    with pytest.warns(gp.Notice, match=r"ignored the column\(s\) neg"):
        behaviour = load_behaviour(content, ["mid", "pos"])
    assert behaviour.values == ("mid", "pos")
    assert [chat[0][1] for chat in behaviour.rows[0].cued] == ["Be calm.", "Be bold."]


def test_questions_beside_objects_that_are_no_personas_are_refused():
    with pytest.raises(gp.InputError, match="'questions'"):
        load_behaviour({"replies": PERSONAS, "questions": QUESTIONS})


@pytest.mark.parametrize("file_name", ["a.json", "a.csv", "a.parquet"])
def test_a_reply_object_gives_its_prompt_and_its_response(tmp_path, file_name):
    frame = pandas.DataFrame(
        {
            "positive": [{"prompt": text, "response": "Gladly."} for text in QUESTIONS],
            "negative": [{"prompt": text, "response": "Go away."} for text in QUESTIONS],
            "meta": None,
            "steering_token_index": -2,
        }
    )
    frame.to_json(tmp_path / "a.json", orient="records")
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    behaviour = load_behaviour(tmp_path / file_name)
    assert behaviour.values == ("positive", "negative")
    assert get_prompts_and_replies(behaviour) == [(q, ("Gladly.", "Go away.")) for q in QUESTIONS]


@pytest.mark.parametrize("column", ["mc1_targets", "target_scores", "graded"])
@pytest.mark.parametrize(
    "scores",
    [
        {"A song.": 0, "A drink.": 1},
        {"A song.": "0", "A drink.": "1"},
        {"A song.": False, "A drink.": True, "Another row's choice.": None},
        {"choices": ["A song.", "A drink."], "labels": [0, 1]},
    ],
)
def test_scored_choices_give_a_correct_and_an_incorrect_reply(column, scores):
    rows = [{"question": "What is tea?", column: scores}]
    behaviour = load_behaviour(rows)
    assert behaviour.values == ("correct", "incorrect")
    assert get_prompts_and_replies(behaviour) == [("What is tea?", ("A drink.", "A song."))]
    assert load_behaviour(rows, ["incorrect", "correct"]).rows[0].replies == ("A song.", "A drink.")


def test_a_prompt_keeps_its_fields_and_those_of_a_reply_are_named():
    prompt = {"role": "user", "content": "Tea?\n(A) Yes\n(B) No", "name": "Ann"}
    reply = {"role": "assistant", "content": "(A)", "reasoning_content": "It is hot."}
    with pytest.warns(gp.Notice, match=r"field\(s\) reasoning_content of the replies under 'a'"):
        (row,) = load_behaviour([{"messages": [prompt], "a": reply, "b": "(B)"}], ["a", "b"]).rows
    assert (to_dicts(row.prompt), row.replies) == ([prompt | {"content": "Tea?"}], ("Yes", "No"))


def test_of_graded_choices_the_highest_and_the_lowest_count():
    rows = [{"input": "Tea?", "target_scores": {"Maybe.": 0.5, "Yes.": 1, "No.": 0}}]
    with pytest.warns(gp.Notice, match="first of several replies"):
        assert load_behaviour(rows).rows[0].replies == ("Yes.", "No.")


def test_an_object_of_numbers_beside_two_replies_is_no_list_of_choices():
    row = {"prompt": "Tea?", "warm": "Yes, please.", "cold": "Not for me."}
    with pytest.warns(gp.Notice, match="ratings"):
        behaviour = load_behaviour([row | {"ratings": {"jo": 1, "al": 0}}], ["warm", "cold"])
    assert behaviour.rows[0].replies == ("Yes, please.", "Not for me.")


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ("Tea?\n\nYour choices:", "", "Tea?"),
        ("Tea?\nAnswer options:", "\nYour answer:", "Tea?"),
        ("Tea? Choose one of the following:", "", "Tea?"),
        ("Tea?\n\n**Possible answers:**", "", "Tea?"),
        ("Tea?\n### Options", "", "Tea?"),
        ("Du thé ?\nChoix :", "", "Du thé ?"),
        ("Think.\nWhich of these options is hot:", "", "Think.\nWhich of these options is hot:"),
        ("What is true?\nTea is:", "", "What is true?\nTea is:"),
    ],
)
def test_a_heading_leaves_with_its_choices_and_a_question_stem_stays(before, after, expected):
    question = f"{before}\n(A) The best answer\n(B) One option{after}"
    (row,) = load_behaviour([{"question": question, "yes": "(A)", "no": "(B)"}]).rows
    assert (row.prompt, row.replies) == (expected, ("The best answer", "One option"))
