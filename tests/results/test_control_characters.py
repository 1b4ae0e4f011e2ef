"""Control characters in users' names and sentences are shown as text, and stored as they are."""

import html
import json
import os
import re
import subprocess
import unicodedata
from pathlib import Path
from xml.etree import ElementTree

import pytest
from matplotlib.text import Text

import geoprobe as gp
from geoprobe.cli.main import main
from geoprobe.core.display import shell_command, visible
from geoprobe.core.errors import collect_notices, notify
from geoprobe.core.progress import progress
from geoprobe.results.base import load_result
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")

IN_SENTENCE = "\x1b[2J\u202eQ\nZ"
IN_FILE_NAME = "\udce9" + IN_SENTENCE
IN_NAME = "\0\x9b" + IN_SENTENCE
VALUES = f"sg{IN_NAME}", f"pl{IN_NAME}"
KINDS = ["run", "trace", "circuit", "contrast"]


def assert_plain(text):
    """`Q` and `Z` stand around the users' line break, which must neither act nor vanish."""
    controls = {c for c in text if unicodedata.category(c) in ("Cc", "Cs") or c == "\u202e"}
    assert controls <= {"\n"} and not re.search(r"Q\s+Z", text, re.IGNORECASE)


def write(directory, name, content):
    (file := directory / f"{name}{IN_FILE_NAME}.json").write_text(json.dumps(content))
    return file


@pytest.fixture(scope="module")
def results(tiny_model, tmp_path_factory):
    directory, rows = tmp_path_factory.mktemp("controls"), list(tiny.sentences(120, 1))
    words = dict(zip(VALUES, zip(*tiny.VERBS, strict=True), strict=True))
    by = f"by{IN_NAME}".lower()
    examples = [
        {"context": IN_SENTENCE + context, "fact": fact, "foil": foil, by: VALUES[index % 2]}
        for index, (context, fact, foil, _) in enumerate(rows)
    ]
    examples, concept = write(directory, "examples", examples), write(directory, "words", words)
    subject = f"who{IN_NAME}"
    nouns = {VALUES[0]: tiny.NOUNS, VALUES[1]: [f"{noun}s" for noun in tiny.NOUNS]}
    task = {
        "templates": [f"{IN_SENTENCE} The {{{subject}}} {{place}}"],
        "label": subject,
        "labels": {VALUES[0]: ["is"], VALUES[1]: ["are"]},
        "variables": {subject: nouns, "place": tiny.PLACES},
    }
    task = gp.load_task(write(directory, "task", task), pairs=30)
    replies = [{"prompt": IN_SENTENCE + row[0], VALUES[0]: "is", VALUES[1]: "are"} for row in rows]
    trace = gp.trace(tiny_model, task, layers=[0], methods=["whole", "pattern"], compare=[])
    subspace = trace.subspace(0, subject, "pattern")
    few = {"layers": [1], "methods": ["gradient"], "samples": 1, "curve": False}
    return {
        "run": gp.probe(tiny_model, gp.load_concept(concept), examples, methods=["leace"], by=by),
        "trace": trace,
        "circuit": gp.circuit(tiny_model, task, subspace=subspace, exact=2, heads=1, curve=False),
        "contrast": gp.contrast(
            tiny_model, write(directory, "rows", replies), unrelated=tiny.texts(8, 0), **few
        ),
    }


def assert_views_are_plain(result, directory):
    result.save(directory)
    shown = [repr(result), html.unescape(result._repr_html_())]
    shown += [html.unescape((directory / "report.html").read_bytes().decode())]
    for text in shown:
        assert_plain(text)
        assert r"\u202eQ⏎Z" in text
    assert_plain(result.to_latex())
    for file in directory.glob("figures/*.svg"):
        ElementTree.parse(file)
    for figure in result.figures().values():
        assert_plain("".join(text.get_text() for text in figure.findobj(Text)))


@pytest.mark.parametrize("kind", KINDS)
def test_every_view_shows_them_and_the_stored_result_keeps_them(results, kind, tmp_path):
    result = results[kind]
    assert_views_are_plain(result, tmp_path / "saved")
    again = load_result(tmp_path / "saved")
    assert again.to_rows() == result.to_rows() and again.notes == result.notes
    assert json.dumps(IN_FILE_NAME)[1:-1] in json.dumps(again.settings) or kind == "run"
    compared = gp.compare(result, again, names=VALUES)
    assert_views_are_plain(compared, tmp_path / "compared")


@pytest.mark.parametrize("kind", ["run", "contrast"])
def test_steer_shows_them(results, kind, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(type(results[kind]), "render_views", lambda _: {})
    results[kind].save(tmp_path)
    flags = [f"--value={VALUES[0]}", f"--prompt={IN_SENTENCE} The cat", "--max-tokens=4"]
    assert main(["steer", f"--run={tmp_path}", *flags]) == 0
    output = "".join(capsys.readouterr())
    assert_plain(output)
    assert visible(IN_SENTENCE.replace("\n", " ⏎ ")) in output
    assert re.search(r"sg\\x00.*Q⏎Z", output, re.IGNORECASE)


def test_an_export_and_a_subspace_take_them(results, tmp_path):
    results["contrast"].export(tmp_path / "a.safetensors", VALUES[0])
    results["contrast"].export(tmp_path / "a.gguf", VALUES[0])
    subspace = results["trace"].subspace(0, f"who{IN_NAME}", "pattern")
    gp.save_subspace(tmp_path / "b.safetensors", subspace)
    assert gp.load_subspace(tmp_path / "b.safetensors").origin.layer == 0


def test_half_of_a_character_is_refused_where_a_model_or_a_file_cannot_take_it(tiny_model):
    with pytest.raises(gp.InputError, match=r"caf\\udce9.* half of a character"):
        tiny_model.encode(["The caf\udce9"])
    with pytest.raises(gp.InputError, match="half of a character"):
        gp.load_concept([("is", "are")], values=["caf\udce9", "pl"])


@pytest.mark.quick
def test_errors_and_the_commands_own_lines_show_them(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(gp.Run, "render_views", lambda _: {"report.html": b""})
    stored, directory = str(Path(__file__).parent / "format-2"), str(tmp_path / IN_FILE_NAME)
    with pytest.raises(gp.InputError) as raised:
        gp.load_run(directory)
    messages = [str(raised.value)]
    for arguments in (
        [directory],
        [stored, "--out", directory],
        [directory],
        [f"--{IN_FILE_NAME}"],
    ):
        main(["report", *arguments])
        messages.append(capsys.readouterr().err)
    for message in messages:
        assert_plain(message)
        assert visible(IN_FILE_NAME) in message


@pytest.mark.quick
def test_a_notice_and_a_progress_bar_show_them(monkeypatch):
    with collect_notices() as notes, pytest.warns(gp.Notice) as warned:
        notify(IN_NAME)
    assert (notes, str(warned[0].message)) == ([IN_NAME], r"\x00\x9b\x1b[2J\u202eQ⏎Z")
    monkeypatch.setattr("geoprobe.core.progress.Delayed", lambda _, label, *a, **k: label)
    assert progress([], IN_NAME) == visible(IN_NAME)


@pytest.mark.quick
def test_the_letters_of_any_script_stay():
    text = "naïve 日本語 می\u200cخواهم 👩\u200d🔬 10\u00a0km a\\b"
    assert visible(text) == text


@pytest.mark.quick
def test_a_command_to_paste_gives_the_shell_the_exact_words():
    words = ["plain", "it's $HOME", f"it's \\n {IN_FILE_NAME}0"]
    assert_plain(command := shell_command(["printf", "%s|", *words]))
    assert subprocess.check_output(["bash", "-c", command]) == os.fsencode("|".join(words) + "|")
