"""The labelled reader uses, names or refuses every column, and its advice gives the right rows."""

import json
import random

import pandas
import pytest

import geoprobe as gp
from geoprobe.core.errors import without_notices
from geoprobe.data.labelled.loading import load_labelled, load_sets, with_same_labels
from geoprobe.data.messages import ChatForm, get_fields
from tests.data.tables.advice import parse_advised_columns

NOUNS = ["soup", "play", "walk", "song", "talk", "race"]
PROMPTS = [f"How was the {noun}?" for noun in NOUNS]
TEXTS = [f"The {noun} was fine, I think." for noun in NOUNS]
LABELS = ["question", "statement"] * 3
EXPECTED = list(zip(TEXTS, LABELS, strict=True))


def read_pairs(source, columns=None):
    with without_notices() as notices:
        labelled = load_labelled(source, "rows", columns or {})
    return [row[:2] for row in labelled.rows], " ".join(notices)


def capture_error(source, columns=None):
    with pytest.raises(gp.InputError) as error:
        read_pairs(source, columns)
    return str(error.value)


def write_csv(path, columns, **options):
    pandas.DataFrame(columns).to_csv(path, index=False, **options)
    return path


@pytest.mark.parametrize(
    ("prompt", "reply", "label"),
    [
        ("prompt", "response", "label"),
        ("input", "output", "category"),
        ("text", "reply, as typed", "my label"),
    ],
)
def test_each_advised_reading_of_a_prompt_and_a_reply_is_right(tmp_path, prompt, reply, label):
    path = write_csv(tmp_path / "a.csv", {prompt: PROMPTS, reply: TEXTS, label: LABELS})
    advised = parse_advised_columns(capture_error(path))
    assert [read_pairs(path, columns)[0][1] for columns in advised] == [
        ((("user", PROMPTS[1]), ("assistant", TEXTS[1])), LABELS[1]),
        (f"{PROMPTS[1]}\n\n{TEXTS[1]}", LABELS[1]),
        (TEXTS[1], LABELS[1]),
        (PROMPTS[1], LABELS[1]),
    ]
    assert f"ignored the column(s) {reply}," in read_pairs(path, advised[-1])[1]
    labelled = load_labelled(path, "rows", advised[0])
    assert labelled.text_columns == {"text": prompt, "reply": reply}
    assert labelled.chat_form == ChatForm((), "assistant")


def test_system_prompts_and_tools_join_a_chat():
    rows = {"system": PROMPTS, "text": TEXTS, "label": LABELS}
    advised = parse_advised_columns(capture_error(rows))[0]
    assert read_pairs(rows, advised)[0][0][0] == (("system", PROMPTS[0]), ("user", TEXTS[0]))
    tools = [{"name": "search"}]
    chats = [[{"from": "human", "value": text}] for text in TEXTS]
    rows = {"system": ["Be brief."] * 6, "tools": [json.dumps(tools)] * 6, "conversations": chats}
    labelled = load_labelled(rows | {"label": LABELS}, "rows", {})
    form = ChatForm.from_json(json.loads(json.dumps(labelled.chat_form.to_json())))
    assert form.wrap(TEXTS[2]) == labelled.rows[2].content
    assert form.prefix[0][1] == "Be brief." and get_fields(form.prefix[0]) == {"tools": tools}


def test_advice_on_two_known_text_columns_is_right():
    rows = {"instruction": PROMPTS, "input": TEXTS, "label": LABELS}
    message = capture_error(rows)
    assert read_pairs(rows, parse_advised_columns(message)[0])[0][0][0] == PROMPTS[0]
    assert "text=instruction+input" in message
    assert read_pairs(rows, {"text": "instruction+input"})[0][0][0] == f"{PROMPTS[0]}\n\n{TEXTS[0]}"


def test_ambiguous_columns_are_the_users_choice():
    rows = {"text": TEXTS, "is_toxic": [True, False] * 3, "lang": ["en", "en", "de"] * 2}
    assert "is_toxic, lang hold the labels; name one with --columns label=" in capture_error(rows)
    assert [label for _, label in read_pairs(rows, {"label": "is_toxic"})[0]] == [
        "True",
        "False",
    ] * 3
    rows = {"title": PROMPTS, "body": TEXTS, "label": LABELS}
    assert "title, body hold the texts; name one with --columns text=" in capture_error(rows)
    assert read_pairs(rows, {"text": "body"})[0] == EXPECTED


@pytest.mark.parametrize("has_header", [True, False])
@pytest.mark.parametrize("reverse_rows", [True, False])
@pytest.mark.parametrize(
    "columns",
    [
        {"utterance": TEXTS, "act": LABELS},
        {"act": LABELS, "Say what you think.": TEXTS},
        {"comment": TEXTS, "label": LABELS},
        {"id": range(6), "comment": TEXTS, "category": LABELS},
        {0: TEXTS, 1: LABELS},
    ],
)
def test_a_data_row_never_becomes_the_header(tmp_path, columns, reverse_rows, has_header):
    step = -1 if reverse_rows else 1
    columns = {name: cells[::step] for name, cells in columns.items()}
    path = write_csv(tmp_path / "a.csv", columns, header=has_header)
    assert read_pairs(path)[0] == EXPECTED[::step]


def test_rows_without_a_label_are_left_out_and_counted(tmp_path):
    columns = {"text": [*TEXTS, "One more.", "And more."], "label": [*LABELS, "#N/A", None]}
    pandas.DataFrame(columns).to_excel(tmp_path / "a.xlsx", index=False)
    for path in (tmp_path / "a.xlsx", write_csv(tmp_path / "a.csv", columns)):
        pairs, notices = read_pairs(path)
        assert pairs == EXPECTED
        assert "1 cells with an error" in notices and "2 rows that have no label" in notices
    assert "has no label under 'label'" in capture_error({"text": TEXTS, "label": [None] * 6})


def test_spellings_of_a_label_are_one_label():
    labels = ["neg", "NEG", " neg ", "neg.", "\uff4e\uff45\uff47", "pos"]
    (labelled,) = with_same_labels([load_labelled({"text": TEXTS, "label": labels}, "rows", {})])
    assert [row.label for row in labelled.rows] == ["neg"] * 5 + ["pos"]


def test_one_file_a_label_is_read_as_advised(write):
    first = write("a.json", [{"instruction": text, "category": None} for text in TEXTS])
    second = write("b.txt", "\n".join(PROMPTS))
    assert "rows={LABEL: FILE" in capture_error(first)
    expected = [(text, "statement") for text in TEXTS] + [(text, "question") for text in PROMPTS]
    files = {"statement": first, "question": str(second)}
    assert read_pairs(files) == read_pairs(files, {"text": "instruction"}) == (expected, "")
    assert load_labelled(files, "rows", {}).source == f"statement={first},question={second}"
    assert [len(one.rows) for one in load_sets({"both": files}, {})] == [12]
    lists = {"calm": TEXTS, "curious": PROMPTS[:4]}
    for source in (lists, write("lists.json", lists)):
        assert [label for _, label in read_pairs(source)[0]] == ["calm"] * 6 + ["curious"] * 4
    assert len(read_pairs(write("paths.json", {"a": str(second), "b": str(first)}))[0]) == 1


ACCEPTED_TABLES = [
    {"text": TEXTS, "label": LABELS},
    {"utterance": TEXTS, "act": LABELS},
    {"id": list(range(6)), "comment": TEXTS, "label": LABELS, "group": list("aabbcc")},
    {"messages": [[{"role": "user", "content": text}] for text in TEXTS], "label": LABELS},
]
EXTRA_NAMES = "response context system id notes source reply tools date Free_form class".split()  # noqa: SIM905
WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "json": lambda frame, path: frame.to_json(path),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
}


@pytest.mark.parametrize("seed", range(5))
def test_an_added_column_of_text_is_used_named_or_refused(tmp_path, seed):
    rng = random.Random(seed)
    distinct = [f"A zebra saw the {noun}" for noun in NOUNS]
    fills = [distinct, distinct[:1] * 6, distinct[:2] * 3, [None] * 5 + distinct[:1]]
    fills += [[f"zebra{noun}" for noun in NOUNS], [{"body": text} for text in distinct]]
    for index in range(40):
        name, suffix = rng.choice(EXTRA_NAMES), rng.choice(list(WRITERS))
        table = rng.choice(ACCEPTED_TABLES)
        cells = distinct if name == "id" else rng.choice(fills)
        items = [item for item in table.items() if item[0] != name]
        items.insert(rng.randint(0, len(items)), (name, cells))
        path = tmp_path / f"{index}.{suffix}"
        WRITERS[suffix](pandas.DataFrame(dict(items)), path)
        try:
            pairs, message = read_pairs(path)
        except gp.InputError as error:
            pairs, message = [], str(error)
        message = message.replace(str(path), "")
        assert "zebra" in str(pairs) or name.lower() in message, (path, items, message)


@pytest.mark.parametrize("value", ["A zebra ran", ["A zebra ran", "It sat"], {"a": "A zebra ran"}])
def test_an_added_key_beside_the_rows_is_named_or_refused(write, value):
    rows = [{"text": text, "label": label} for text, label in EXPECTED]
    path = write("a.json", {"data": rows, "extra": value})
    if isinstance(value, list):
        assert "'extra' holds text that would not be read; copy it into each" in capture_error(path)
        path = write("a.json", {"data": [row | {"extra": value[0]} for row in rows]})
        assert read_pairs(path, {"text": "extra+text"})[0][0][0] == f"{value[0]}\n\n{TEXTS[0]}"
    else:
        pairs, notices = read_pairs(path)
        assert pairs == EXPECTED and "ignored the key(s) extra" in notices
