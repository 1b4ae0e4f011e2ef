"""`score` reads the column and the chat form that the detector was fitted on."""

import csv
import io
import json

import pandas
import pytest

import geoprobe as gp
from geoprobe.cli.main import main
from geoprobe.core.errors import without_notices
from geoprobe.studies.detect.migrations import MIGRATIONS
from geoprobe.studies.detect.options import parse_set, parse_sets
from tests import tiny
from tests.studies.test_detect import TEMPLATE, make_subject_rows

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")

STORED = tiny.TRAINED.parent / "results/detector-format-2"  # fitted on the column `answer`
TEXTS = ["The old cats, by the river", "The kind dog in the town"]
SYSTEM = {"role": "system", "content": "The end"}


@pytest.fixture
def run_score(tiny_folder, tmp_path, capsys):
    def run(content, *flags):
        (tmp_path / "new.csv").write_text(content.format(*TEXTS))
        paths = [f"--detector={STORED}", f"--model={tiny_folder}", f"--texts={tmp_path}/new.csv"]
        exit_code = main(["score", *paths, *flags])
        output = capsys.readouterr()
        if exit_code:
            return output.err
        return [(int(row["row"]), row["text"]) for row in csv.DictReader(io.StringIO(output.out))]

    return run


@pytest.mark.parametrize(
    ("content", "expected_rows"),
    [
        ('question,answer\nWho is it?,"{}"\nAnd who else?,{}', [1, 2]),
        ('Entry No,Guest Opinion\n0,"{}"\n1,{}', [1, 2]),
        ('Timestamp,How was it?\n2025-03-01 09:00,"{}"\n2025-03-02 09:00,{}', [1, 2]),
        ('text\n"{}"\n""\n{}', [1, 3]),
    ],
)
def test_score_reads_the_text_column_and_numbers_its_rows(run_score, content, expected_rows):
    assert run_score(content) == list(zip(expected_rows, TEXTS, strict=True))


def test_a_first_line_of_one_word_is_scored(run_score):
    assert run_score("Superb\n{1}\nThe cat") == [(1, "Superb"), (2, TEXTS[1]), (3, "The cat")]


def test_the_columns_flag_overrides_the_fitted_column(run_score):
    content = 'question,answer\n"{}",Yes it is\n{},No it is not'
    assert run_score(content, "--columns=text=question") == list(enumerate(TEXTS, 1))
    assert "'nosuch'" in run_score(content, "--columns=text=nosuch")


@pytest.mark.quick
def test_format_1_keeps_the_column_that_the_user_named():
    content = {"settings": {"columns": {"text": "answer", "label": "stars"}}}
    MIGRATIONS[1](content)
    assert content["settings"]["text_columns"] == {"text": "answer"}


def test_a_table_is_refused_and_its_column_is_scored(tiny_model):
    detector, frame = gp.load_detector(STORED), pandas.DataFrame({"answer": TEXTS})
    with pytest.raises(gp.InputError, match="pass the table's text column"):
        detector.score(tiny_model, frame)
    assert [scored.value for scored in detector.score(tiny_model, frame["answer"])] == ["2", "1"]


def load_chat_model(directory, template):
    (directory / "chat_template.jinja").write_text(template)
    return gp.load_model(directory)


@pytest.fixture
def chat_directory(tmp_path):
    return tiny.save_trained(tmp_path / "chat", "agreement")


def compute_scores(detector, model, contents):
    with without_notices() as notices:
        return [scored.score for scored in detector.score(model, contents)], " ".join(notices)


def test_plain_texts_get_the_fitted_chat_form_and_template(chat_directory, tmp_path):
    def make_chat(text):
        return [SYSTEM, {"role": "user", "content": text}]

    model = load_chat_model(chat_directory, TEMPLATE)
    rows = [
        {"messages": make_chat(row["text"]), "label": row["label"]} for row in make_subject_rows()
    ]
    gp.detect(model, rows).save(tmp_path / "saved")
    detector = gp.load_detector(tmp_path / "saved")
    expected = compute_scores(detector, model, list(map(make_chat, TEXTS)))
    assert compute_scores(detector, model, TEXTS) == expected
    assert compute_scores(detector, model, [make_chat(text)[1:] for text in TEXTS]) != expected

    changed = load_chat_model(chat_directory, TEMPLATE.replace("}}\n{{", "}}: {{"))
    with pytest.raises(gp.InputError, match="restore that template, or fit on this model"):
        detector.score(changed, TEXTS)
    assert len(gp.detect(changed, rows).score(changed, TEXTS)) == 2
    assert compute_scores(detector, load_chat_model(chat_directory, TEMPLATE), TEXTS) == expected


def test_plain_replies_are_scored_without_their_prompts(chat_directory):
    def make_chats(prompt):
        return [[("user", prompt), ("assistant", text)] for text in TEXTS]

    model = load_chat_model(chat_directory, TEMPLATE)
    rows = [
        {"prompt": f"The {tiny.NOUNS[index % 5]}", "response": row["text"], "label": row["label"]}
        for index, row in enumerate(make_subject_rows())
    ]
    detector = gp.detect(model, rows, columns={"text": "prompt", "reply": "response"})
    assert detector.settings["text_columns"] == {"text": "prompt", "reply": "response"}
    scores, notices = compute_scores(detector, model, TEXTS)
    assert "pass chats to include the prompts" in notices
    assert scores == compute_scores(detector, model, make_chats(""))[0]
    with_prompts, notices = compute_scores(detector, model, make_chats("The cat"))
    assert with_prompts != scores and not notices


@pytest.mark.quick
def test_flags_take_one_file_per_label(tmp_path):
    (existing := tmp_path / "lang=en,v=2.csv").touch()
    assert parse_set(str(existing)) == str(existing)
    assert parse_set("a=x.json, b=k=v/y.json") == {"a": "x.json", "b": "k=v/y.json"}
    assert parse_sets(["t.csv", "a=1", "b=2", "a=3"]) == ["t.csv", {"a": "1", "b": "2"}, {"a": "3"}]
    for value in ("a=x.json,a=y.json", "a=x.json,y.json"):
        with pytest.raises(gp.InputError, match="as in harmless=a.json,harmful=b.json"):
            parse_set(value)


def test_the_command_fits_on_one_file_per_label(tiny_folder, tmp_path):
    for label in "12":
        texts = [row["text"] for row in make_subject_rows() if row["label"] == label]
        (tmp_path / f"{label}.json").write_text(json.dumps(texts))
    flag = f"--rows=one={tmp_path}/1.json,many={tmp_path}/2.json"
    assert main(["detect", f"--model={tiny_folder}", flag, f"--out={tmp_path}/out"]) == 0
    detector = gp.load_detector(tmp_path / "out")
    assert detector.values == ["many", "one"] and detector.chosen["accuracy"] == 1
    assert flag in (tmp_path / "out/report.html").read_text()
