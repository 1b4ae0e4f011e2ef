"""What `geoprobe circuit --trace` takes from a saved trace."""

import dataclasses
import json
from pathlib import Path

import pytest

import geoprobe as gp
from geoprobe.cli.main import main
from geoprobe.data.tasks import splitting
from geoprobe.studies.trace import reuse
from geoprobe.studies.trace.sites import Stretch
from tests import hooked, tiny

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")
FIXTURES = Path(__file__).parent.parent / "results"
FAST_FLAGS = ["--nocurve", "--exact=0", "--heads=0"]


@pytest.fixture
def rows(tmp_path, monkeypatch):
    """Those of pairs.json, on which the stored traces were made, in the working directory."""
    monkeypatch.chdir(tmp_path)
    return hooked.write_pairs(tmp_path / "pairs.json", 60, 0)


def save_trace(model, task, **options):
    trace = gp.trace(model, task, methods=["pattern"], information=False, **options)
    trace.save("trace")
    return trace


def replace_answers(rows):
    verbs = {" is": " was", " are": " were", " has": " runs", " have": " run"}
    return [row | {key: verbs[row[key]] for key in ("base_label", "src_label")} for row in rows]


def replace_words(rows):
    return json.loads(json.dumps(rows).replace("river", "door"))


def drop_rows(rows):
    return rows[:-2]


@pytest.mark.parametrize("change", [replace_answers, replace_words, drop_rows])
@pytest.mark.parametrize("stored", [None, "trace-format-1", "trace-format-2"])
def test_a_changed_file_is_refused_unless_it_is_named(
    tiny_model, tiny_folder, rows, stored, change, capsys
):
    if not stored:
        save_trace(tiny_model, gp.load_task("pairs.json"))
    directory = FIXTURES / stored if stored else "trace"
    command = ["circuit", f"--trace={directory}", f"--model={tiny_folder}", *FAST_FLAGS]
    Path("pairs.json").write_text(json.dumps(rows, indent=1))  # other bytes, and the same pairs
    reuse.check_unchanged(gp.load_trace(directory), tiny_model)
    Path("pairs.json").write_text(json.dumps(change(rows)))
    assert main(command) == 2 and "'pairs.json' has changed" in capsys.readouterr().err
    if change is replace_words:
        assert main([*command, "--task=pairs.json"]) == 0


def test_a_changed_test_task_is_refused(tiny_model, rows):
    tested = hooked.write_pairs(Path("test.json"), 12, 1)
    trace = save_trace(tiny_model, gp.load_task("pairs.json"), test_task=gp.load_task("test.json"))
    reuse.check_unchanged(trace, tiny_model)
    reuse.check_split(trace, tiny_model, *map(gp.load_task, ("pairs.json", "test.json")))
    Path("test.json").write_text(json.dumps(replace_words(tested)))
    with pytest.raises(gp.InputError, match="'test.json' has changed"):
        reuse.check_unchanged(trace, tiny_model)


def test_the_default_site_has_readers(tiny_model, rows):
    trace = save_trace(tiny_model, gp.load_task("pairs.json"))

    def select_layer(best, stretches):
        sites = dataclasses.replace(trace.sites, best=best, stretches=stretches)
        return reuse.select_subspace(dataclasses.replace(trace, sites=sites), None).origin.layer

    assert select_layer([(0, 1), (1, 2)], [Stretch(1, [0]), Stretch(2, [1])]) == 0
    assert select_layer([(1, 2)], [Stretch(2, [0, 1])]) == 0
    with pytest.raises(gp.InputError, match="below the last layer.*--site"):
        select_layer([(1, 2)], [Stretch(2, [1])])
    assert reuse.select_subspace(trace, (1, "2")).origin.layer == 1


@pytest.mark.parametrize(("flags", "expected"), [([], 40), (["--pairs=150"], 150)])
def test_the_users_number_of_pairs_wins_even_if_it_is_the_default(
    tiny_model, rows, flags, expected
):
    nouns = {"sg": tiny.NOUNS, "pl": [f"{noun}s" for noun in tiny.NOUNS]}
    task = {"templates": ["The {adjective} {noun} {place}"], "label": "noun"}
    task["labels"] = {"sg": ["is"], "pl": ["are"]}
    task["variables"] = {"adjective": tiny.ADJECTIVES, "noun": nouns, "place": tiny.PLACES}
    Path("toy.json").write_text(json.dumps(task))
    save_trace(tiny_model, gp.load_task("toy.json", pairs=40), layers=[0])
    assert main(["circuit", "--trace=trace", *FAST_FLAGS, *flags, "--out=circuit"]) == 0
    assert gp.load_circuit("circuit").settings["task"]["flags"]["pairs"] == expected


@pytest.mark.parametrize("flags", [[], ["--task=pairs.json"]])
def test_a_trace_with_another_split_is_refused(
    tiny_model, tiny_folder, rows, flags, monkeypatch, capsys
):
    directory = FIXTURES / "trace-format-3"
    reuse.check_split(gp.load_trace(directory), tiny_model, gp.load_task("pairs.json"), None)
    assign = splitting._assign_by_sentence
    monkeypatch.setattr(splitting, "_assign_by_sentence", lambda *args: assign(*args)[::-1])
    assert main(["circuit", f"--trace={directory}", f"--model={tiny_folder}", *flags]) == 2
    assert "Trace the task again" in capsys.readouterr().err
