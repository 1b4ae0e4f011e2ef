"""`stream_contents` finds the texts' column and keeps every row's index."""

import json

import pytest

import geoprobe as gp
from geoprobe.core.errors import without_notices
from geoprobe.data.tables.contents import stream_contents
from geoprobe.data.tables.passages import read_text
from tests.data.tables.advice import parse_advised_columns

TEXTS = ["Slow, but kind", "A fine day out", "Never again"]


def read_contents(source, columns=None, fitted_columns=None):
    with without_notices() as notices:
        contents = [item for _, item in stream_contents(source, columns or {}, fitted_columns)]
    return contents, " ".join(notices)


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Row ID,Guest Opinion\n", '{index},"{text}"'),
        ("Timestamp,How was it?\n", '2024-01-0{index} 10:00,"{text}"'),
        ("Timestamp;Describe your stay.\n", "2024-01-0{index} 10:00;{text}"),
        ("n, opinion\n", '{index}, "{text}"'),
        ("", '{index},"{text}"'),
        ("", '2024-01-0{index},"{text}"'),
        ("Timestamp, How was it?\n", '2024-01-0{index} 10:00, "{text}"'),
        ("Customer Feedback\n", '"{text}"'),
        ("", "{text}"),
    ],
)
def test_the_text_column_is_read_without_its_header(write, header, row):
    rows = [row.format(index=index, text=text) for index, text in enumerate(TEXTS, 1)]
    path = write("a.csv", header + "\n".join(rows))
    assert read_contents(path)[0] == TEXTS
    with pytest.raises(gp.InputError, match="the column 'nosuch'"):
        read_contents(path, {"text": "nosuch"})


@pytest.mark.parametrize(
    "content", ['text\nA b\n""\nC d', "id,text\n1,A b\n,\n3,C d", "A b\n\nC d"]
)
def test_a_blank_row_keeps_its_index(write, content):
    assert read_contents(write("a.csv", content))[0] == ["A b", "", "C d"]


def test_a_first_word_is_a_text_unless_the_user_names_it(write):
    path = write("a.csv", "Superb\nBad film\nGood film")
    contents, notices = read_contents(path)
    assert contents == ["Superb", "Bad film", "Good film"]
    assert read_contents(path, {"text": "superb"})[0] == contents[1:]
    assert parse_advised_columns(notices) == [{"text": "Superb"}]


def test_the_fitted_columns_are_read_unless_the_user_names_others():
    questions = ["Was it good?", "And then?", "Any more?"]
    rows = {"question": questions, "answer": TEXTS}
    assert read_contents(rows, None, {"text": "answer"})[0] == TEXTS
    assert read_contents(rows, {"text": "question"}, {"text": "answer"})[0] == questions
    chat_columns = {"text": "question", "reply": "answer"}
    chat = ("user", questions[0]), ("assistant", TEXTS[0])
    assert read_contents(rows, None, chat_columns)[0][0] == chat
    assert read_contents({"answer": TEXTS}, None, chat_columns) == (TEXTS, "")
    renamed = {"question": questions, "output": TEXTS}
    with pytest.raises(gp.InputError, match="lacks the column 'answer'") as error:
        read_contents(renamed, None, chat_columns)
    assert read_contents(renamed, {"reply": "output"}, chat_columns)[0][0] == chat
    assert (
        read_contents(renamed, parse_advised_columns(error.value)[1], chat_columns)[0] == questions
    )
    assert "lacks the detector's" in read_contents({"question": TEXTS}, None, {"text": "answer"})[1]


def test_a_key_that_first_appears_late_in_a_stream_is_named(write):
    rows = [{"text": "A b"}] * 1001 + [{"text": "A b", "late": "More text here"}]
    path = write("a.jsonl", "\n".join(map(json.dumps, rows)))
    assert "ignored the column(s) late," in read_contents(path, {"text": "text"})[1]


@pytest.mark.filterwarnings("ignore::geoprobe.Notice")
def test_advice_on_a_second_column_of_passages_is_right():
    rows = {"text": TEXTS, "summary": TEXTS[::-1]}
    with pytest.raises(gp.InputError, match="'summary' holds text") as error:
        read_text(rows)
    advised = parse_advised_columns(error.value)
    assert [read_text(rows, columns) for columns in advised] == [TEXTS[::-1], TEXTS]
