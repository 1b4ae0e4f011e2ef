import dataclasses
import json
import shutil
from pathlib import Path

import chex
import numpy as np
import pytest
import safetensors.numpy

import geoprobe as gp
from geoprobe.results.storage.envelope import write_record
from geoprobe.studies.probe.study import STUDY
from tests import reference

HERE = Path(__file__).parent


@pytest.fixture
def folder(saved_run, tmp_path):
    return Path(shutil.copytree(saved_run, tmp_path / "run"))


def test_a_run_reloads_whole(tiny_run, saved_run):
    run = gp.load_run(saved_run)
    assert (run.settings, run.notes, run.concept) == (
        tiny_run.settings,
        tiny_run.notes,
        tiny_run.concept,
    )
    assert (run.examples, run.to_rows(), repr(run)) == (
        tiny_run.examples,
        tiny_run.to_rows(),
        repr(tiny_run),
    )
    chex.assert_trees_all_equal(vars(run.pool), vars(tiny_run.pool))
    chex.assert_trees_all_equal(run.methods["leace"].subspace, tiny_run.methods["leace"].subspace)
    results = json.loads((saved_run / "results.json").read_text())
    assert results["format"] == 3 and {"scores", "intervals", "control"} <= set(
        results["methods"]["rlace"]
    )


@pytest.mark.quick
def test_a_run_of_format_1_opens(tmp_path):
    """The stored folder is never regenerated: users' runs of this format must always open."""
    run = gp.load_run(HERE / "format-1")
    assert run.concept.values == ("sg", "pl") and list(run.methods) == ["leace"]
    assert run.methods["leace"].subspace.rank == 1 and run.pool.states.shape[1] == 32
    assert run.verdict.supported is None and repr(run).startswith("Verdict: not assessed")
    run.save(tmp_path / "again")
    again = gp.load_run(tmp_path / "again")
    assert (again.to_rows(), again.verdict) == (run.to_rows(), run.verdict)
    old, new = (
        json.loads((f / "results.json").read_text())
        for f in (HERE / "format-1", tmp_path / "again")
    )
    assert old["methods"]["leace"].items() <= new["methods"]["leace"].items()
    assert old["concept"].items() <= new["concept"].items()


@pytest.mark.quick
def test_a_run_of_format_2_and_a_trace_of_format_1_open():
    run, trace = gp.load_run(HERE / "format-2"), gp.load_trace(HERE / "trace-format-1")
    assert run.verdict.supported and run.concept.markers == ("is", "are")
    assert len(run.to_rows(by_condition=True)) == 2 and run.methods["leace"].variation["seeds"] == [
        0,
        1,
    ]
    assert trace.verdict.checks["task"].passed and trace.subspace(0, 2, "pattern").rank == 1
    assert "turned to pl" in run.details() and "last word" in repr(trace)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("folder", "file"),
    [("format-2", "results"), ("trace-format-1", "trace"), ("trace-format-2", "trace")],
)
def test_a_stored_verdict_opens_as_it_was(folder, file):
    stored = json.loads((HERE / folder / f"{file}.json").read_text())["verdict"]
    verdict = (gp.load_trace if file == "trace" else gp.load_run)(HERE / folder).verdict
    assert stored.items() <= verdict.encode().items()
    assert verdict.outcome == ("supported" if stored["supported"] else "not supported")


@pytest.mark.quick
def test_a_run_of_format_3_opens():
    run = gp.load_run(HERE / "format-3")
    assert run.main_method == "given" and list(run.methods) == ["leace", "given"]
    assert run.methods["given"].cost["intervals"]["perplexity"] == [None, None]
    assert repr(run).startswith("Verdict: supported. The given direction holds")


@pytest.mark.quick
def test_a_run_that_a_release_resaved_without_the_newer_settings_opens(tmp_path):
    run = gp.load_run(HERE / "format-3")
    format_1_settings = json.loads((HERE / "format-1/results.json").read_text())["settings"]
    settings = {key: run.settings[key] for key in format_1_settings}
    write_record(dataclasses.replace(run, settings=settings), tmp_path, {})
    migrated = gp.load_run(tmp_path)
    assert migrated.settings.keys() == run.settings.keys()
    assert migrated.main_method == "leace"  # earlier formats judged a fitted method, not "given"
    assert "leace less each method" in migrated.details()


@pytest.mark.quick
@pytest.mark.parametrize(
    "settings",
    [
        {"concept_flags": None},
        {"source": {"kind": "examples", "files": []}},
        {"source": {"kind": "text", "files": []}},
        {"source": {"kind": "sampled", "test_files": []}},
        {"ordinary_text": {"files": []}},
        {"subspace": None},
    ],
)
def test_a_run_with_an_input_in_memory_has_no_repeat_command(settings):
    run = gp.load_run(HERE / "format-3")
    run.settings.update(subspace="direction.npy", ordinary_text={"files": ["news.txt"]})
    flags = set(STUDY.format_command(run).split())
    assert {"--examples=examples.tsv", "--max-examples=70", "--ordinary-text=news.txt"} <= flags
    assert STUDY.format_command(dataclasses.replace(run, settings=run.settings | settings)) is None


@pytest.mark.quick
def test_a_trace_of_format_2_opens():
    trace, stored = gp.load_trace(HERE / "trace-format-2"), HERE / "trace-format-2/trace.json"
    content = json.loads(stored.read_text())
    assert content["format"] == 2 and trace.ranks and trace.ranks == content["ranks"]
    assert trace.subspace(0, 2, "pattern").rank == 1
    assert repr(trace).startswith("Verdict: supported")
    assert trace.cells == content["cells"] and trace.main_method == "pattern"
    assert trace.sites.best == [(1, 2)] and trace.accuracy == content["accuracy"] | {"pairs": 24}
    assert "of the whole state's effect at the last word in layer 1" in " ".join(
        repr(trace).split()
    )


@pytest.mark.quick
def test_a_trace_of_format_3_opens():
    trace, stored = gp.load_trace(HERE / "trace-format-3"), HERE / "trace-format-3/trace.json"
    content = json.loads(stored.read_text())
    assert content["format"] == 3 and trace.cells == content["cells"]
    assert trace.sites.judged == (1, 2) and trace.accuracy["pairs"] == 120
    (cell,) = (c for c in trace.cells if (c["layer"], c["region"], c["method"]) == (1, 2, "whole"))
    interval = cell["log_odds_low"], cell["log_odds_high"]
    assert trace.estimate_log_odds((1, 2), "whole").interval() == pytest.approx(interval, abs=1e-3)
    assert not gp.compare(trace, HERE / "trace-format-2").to_rows()[1]["paired"]


@pytest.mark.quick
def test_a_circuit_of_format_1_opens():
    folder = HERE / "circuit-format-1"
    circuit, content = gp.load_circuit(folder), json.loads((folder / "circuit.json").read_text())
    assert content["format"] == 1 and circuit.to_rows() == content["components"]
    assert all(getattr(circuit, key) == content[key] for key in ("heads", "curve", "site"))
    assert repr(circuit).startswith("2 of 10 components carry 94% (")
    assert "picked on the test pairs" in " ".join(repr(circuit).split())
    sizes = [abs(row["log_odds"]) for row in circuit.list_largest()]
    assert sizes == sorted(sizes, reverse=True)
    assert len(sizes) == sum(row["exact"] for row in content["components"])


@pytest.mark.quick
def test_a_circuit_of_format_2_opens():
    folder = HERE / "circuit-format-2"
    circuit, content = gp.load_circuit(folder), json.loads((folder / "circuit.json").read_text())
    assert content["format"] == 2 and circuit.to_rows() == content["components"]
    assert all(getattr(circuit, key) == content[key] for key in ("heads", "curve", "site", "picks"))
    assert "picked on training pairs" in " ".join(repr(circuit).split())
    assert (
        not circuit.kept_curve
        and "not measured kept alone" in circuit.create_report().format_answer()
    )


@pytest.mark.quick
def test_a_circuit_of_format_3_opens():
    directory = HERE / "circuit-format-3"
    circuit = gp.load_circuit(directory)
    content = json.loads((directory / "circuit.json").read_text())
    assert content["format"] == 3 and circuit.to_rows() == content["components"]
    keys = ("heads", "curve", "kept_curve", "site", "picks")
    assert all(getattr(circuit, key) == content[key] for key in keys)
    assert "when kept alone with the rest corrupted" in circuit.create_report().format_answer()


@pytest.mark.quick
def test_a_new_field_of_a_class_does_not_change_the_format(tmp_path):
    stored = HERE / "format-2"
    run = gp.load_run(stored)
    for part in (run.methods["leace"], run.pool, run.concept):
        object.__setattr__(part, "new_field", np.zeros(1))
    run.save(tmp_path / "again")
    old, new = (json.loads((f / "results.json").read_text()) for f in (stored, tmp_path / "again"))
    assert (new["methods"], new["concept"]) == (old["methods"], old["concept"])
    pool = safetensors.numpy.load_file(tmp_path / "again/pools.safetensors")
    assert set(pool) == {"states", "values", "weights"}


@pytest.mark.parametrize(
    "name",
    [
        "results.json",
        "examples.json",
        "pools.safetensors",
        "influences.safetensors",
        "subspaces/leace.safetensors",
    ],
)
@pytest.mark.parametrize("damage", ["cut", "changed", "removed"])
def test_a_damaged_file_is_refused_by_name(folder, name, damage):
    content = bytearray((folder / name).read_bytes())
    content[content.index(b"0.") + 2 if name.endswith("json") else -3] ^= 1
    (folder / name).write_bytes(content if damage == "changed" else content[:-9])
    if damage == "removed":
        (folder / name).unlink()
    with pytest.raises(gp.InputError, match=Path(name).name):
        gp.load_run(folder)


def test_a_newer_format_is_refused(folder):
    (folder / "results.json").write_text('{"format": 4}')
    with pytest.raises(gp.InputError, match="format 4.*upgrade"):
        gp.load_run(folder)


@pytest.mark.quick
def test_subspaces_round_trip_even_from_arrays_that_are_not_contiguous(tmp_path):
    subspace = reference.problem(0, rank=2, oblique=True)[0]
    strided = gp.Subspace(np.asfortranarray(subspace.read), subspace.write, subspace.center)
    gp.save_subspace(tmp_path / "a.safetensors", strided)
    chex.assert_trees_all_equal(gp.load_subspace(tmp_path / "a.safetensors"), subspace)


def test_directions_from_elsewhere(tmp_path):
    vectors = np.random.default_rng(0).normal(size=(2, 6))
    np.save(tmp_path / "rows.npy", vectors)
    safetensors.numpy.save_file({"any": vectors.T.copy()}, tmp_path / "columns.safetensors")
    for name in ("rows.npy", "columns.safetensors"):
        found = gp.load_subspace(tmp_path / name)
        np.testing.assert_allclose(
            reference.projector(found.write), reference.projector(vectors.T), atol=1e-5
        )

    np.save(tmp_path / "pickled.npy", np.array([{}]), allow_pickle=True)
    safetensors.numpy.save_file({"a": vectors, "b": vectors}, tmp_path / "two.safetensors")
    safetensors.numpy.save_file(
        {"a": vectors}, tmp_path / "layer.safetensors", {"site": "attention head 3"}
    )
    for name, cause in {
        "pickled.npy": "numbers",
        "two.safetensors": "2 arrays",
        "layer.safetensors": "site",
    }.items():
        with pytest.raises(gp.InputError, match=f"{name}.*{cause}"):
            gp.load_subspace(tmp_path / name)
