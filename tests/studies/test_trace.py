"""The trace as users call it, on the toy language."""

import html
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas
import pytest
import safetensors

import geoprobe as gp
from geoprobe.cli.main import main
from geoprobe.scores.interchange import overshoots
from geoprobe.scores.intervals import mean
from geoprobe.studies.trace import run, swaps
from geoprobe.studies.trace.answer import format_answer
from geoprobe.studies.trace.options import METHODS
from geoprobe.studies.trace.rows import Cell, RankPoint
from tests import hooked, tiny

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("task") / "number.json"
    hooked.write_pairs(path, 60, 0)
    return path


@pytest.fixture(scope="module")
def task(file):
    return gp.load_task(file)


@pytest.fixture(scope="module")
def result(tiny_model, task):
    return gp.trace(tiny_model, task, compare=METHODS)


def cell(trace, layer, region, method):
    (row,) = (
        r
        for r in trace.to_rows()
        if (r["layer"], r["region"], r["method"]) == (layer, region, method)
    )
    return row


def test_one_direction_carries_the_whole_effect_and_a_random_one_does_not(result):
    assert result.accuracy["value"] == 1 and "chance" not in " ".join(result.notes)
    ((layer, region),) = result.sites.best
    whole = cell(result, layer, region, "whole")
    assert whole["log_odds"] > 5 and "erasure" not in whole
    for method in ("pattern", "causal", "das", "linear-das", "mean-difference"):
        row = cell(result, layer, region, method)
        assert row["log_odds"] > 0.7 * whole["log_odds"] and row["subspace_info"] > 0.6, method
    assert not cell(result, layer, region, "pattern")["overshoots"]
    assert not cell(result, layer, region, "causal")["overshoots"]
    assert cell(result, layer, region, "random")["log_odds"] < 0.3 * whole["log_odds"]
    assert "between “pl” and “sg” is at the last word" in " ".join(repr(result).split())


def test_nothing_is_found_before_the_cue_or_past_the_last_block(result):
    for layer, region in ((0, 0), (1, 1)):
        assert cell(result, layer, region, "whole")["log_odds"] == 0
        assert cell(result, layer, region, "pattern")["subspace_info"] < 1e-3
    assert result.subspace(1, 1, "pattern").rank == 0 and "No direction" in " ".join(result.notes)
    frame = pandas.DataFrame(result.to_rows())
    assert not frame[frame.method != "whole"].isna().any().any()


def test_overshooting_needs_a_margin_and_a_paired_interval():
    def estimate(numbers):
        return mean(np.array(numbers, float), np.ones(40), np.arange(40))

    whole = np.random.default_rng(0).normal(3, 5, 40)
    assert overshoots(estimate(whole + 0.6), estimate(whole))
    assert not overshoots(estimate(whole + 0.4), estimate(whole))
    assert not overshoots(estimate(whole + np.resize([9, -7], 40)), estimate(whole))


def test_a_subspace_that_overshoots_is_marked_and_not_credited(result):
    cells = [row | {"overshoots": row["method"] == "pattern"} for row in result.cells]
    forced = gp.Trace(**vars(result) | {"cells": cells})
    assert "carries" in format_answer(result) and ' over"' not in result._repr_html_()
    assert "carries" not in format_answer(forced) and ' over"' in forced._repr_html_()
    assert "pattern overshoots at" in format_answer(forced) and "pattern *" in repr(forced)


def test_an_untrained_model_is_near_chance_and_can_be_forced_all_the_same(tmp_path):
    hooked.write_pairs(tmp_path / "pairs.json", 130, 0)
    task = gp.load_task(tmp_path / "pairs.json")
    model = gp.load_model(tiny.save_random(tmp_path, "GPT2"))
    options = {"layers": [1], "regions": [2], "information": False}
    found = gp.trace(model, task, methods=["pattern", "leace"], **options)
    assert "near or below chance" in " ".join(found.notes) and "says little" in repr(found)

    # It reads the subject's number, and writes it where the answer is read.
    leace, embeddings = found.subspace(1, 2, "leace"), model.network.output_layer[0]
    words = embeddings[np.ravel(model.tokenizer.words(["is", "has", "are", "have"]))]
    slope = (np.array([-1, -1, 1, 1], "f4") @ words)[:, None]
    push = slope - leace.read * (leace.read.T @ slope) / (leace.read.T @ leace.read)
    marks = []
    for scale in (30, -30):
        given = gp.Subspace(leace.read, leace.write + scale * push, leace.center)
        (row,) = gp.trace(model, task, methods=[], subspace=given, **options).to_rows()
        marks.append((row["log_odds"] > 0, row["overshoots"]))
    assert sorted(marks) == [(False, False), (True, True)]


def test_examples_have_one_region_and_drawn_sources(tiny_model, number, inputs):
    task = gp.load_task(inputs / "examples.tsv", concept=number)
    found = gp.trace(tiny_model, task, methods=["whole", "pattern"], layers=[1], max_examples=120)
    whole, pattern = found.to_rows()
    assert whole["region_name"] == "last word" and whole["interchange_accuracy"] == 1
    assert whole["kl"] < 1e-4 and pattern["subspace_info"] > 0.8 * pattern["total"]


def test_an_interrupted_trace_resumes(tiny_model, task, tmp_path, monkeypatch):
    monkeypatch.setenv("GEOPROBE_CACHE", str(tmp_path))
    uninterrupted = gp.trace(tiny_model, task, compare=[], cache=False).to_rows()
    interchange, layers = swaps.Swaps.run, []

    def interrupted_once(self, layer, *rest):
        layers.append(layer)
        if len(layers) == 5:
            raise KeyboardInterrupt
        return interchange(self, layer, *rest)

    monkeypatch.setattr(swaps.Swaps, "run", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        gp.trace(tiny_model, task, compare=[])
    rows = gp.trace(tiny_model, task, compare=[]).to_rows()
    assert layers[:2] == [0, 1]  # of the training pairs, which choose the sites
    assert layers[2:7] == [0, 0, 1, 1, 1]  # then come the ranks' and the verdict's swaps
    assert layers.count(0) == 3
    assert rows == uninterrupted


def test_a_trace_reloads_whole_and_damage_is_refused(result, tmp_path):
    result.save(tmp_path / "trace")
    again = gp.load_trace(tmp_path / "trace")
    assert (again.to_rows(), repr(again)) == (result.to_rows(), repr(result))
    assert again.subspaces.keys() == result.subspaces.keys()
    np.testing.assert_array_equal(
        again.subspace(0, 2, "pattern").read, result.subspace(0, 2, "pattern").read
    )
    table = pandas.read_csv(tmp_path / "trace/cells.csv")
    np.testing.assert_allclose(table.log_odds, [row["log_odds"] for row in result.to_rows()])
    again.save(tmp_path / "trace", overwrite=True)

    listing = tmp_path / "trace/trace.json"
    content = json.loads(listing.read_text())
    for change, cause in (({"format": 4}, "upgrade"), ({"notes": []}, "damaged")):
        listing.write_text(json.dumps(content | change))
        with pytest.raises(gp.InputError, match=cause):
            gp.load_trace(tmp_path / "trace")


def test_a_subspace_knows_its_site_and_its_model(result, tiny_model, tiny_folder, task, tmp_path):
    path = tmp_path / "found.safetensors"
    gp.save_subspace(path, result.subspace(0, 2, "pattern"))
    with safetensors.safe_open(path, "numpy") as stored:
        assert (stored.metadata()["site"], stored.metadata()["model"]) == (
            "layer 0",
            str(tiny_folder),
        )
    options = {"methods": [], "subspace": path, "regions": [2], "information": False}
    same = gp.trace(tiny_model, task, layers=[0], **options)
    assert same.to_rows()[0]["log_odds"] == pytest.approx(
        cell(result, 0, 2, "pattern")["log_odds"], abs=1e-4
    )
    assert "given subspace" not in " ".join(same.notes)
    other = gp.load_model(tiny.save_random(tmp_path / "other", "GPT2"))
    notes = " ".join(gp.trace(other, task, layers=[1], **options).notes)
    assert "another model" in notes and "site 'layer 0', and is scored at layer 1" in notes


def test_the_command_and_the_one_in_its_report(result, tiny_folder, file, tmp_path, capsys):
    flags = [f"--model={tiny_folder}", f"--task={file}", "--layers=0-1", "--compare="]
    assert main(["trace", *flags, f"--out={tmp_path}/a"]) == 0
    output = capsys.readouterr().out
    assert "between “pl” and “sg” is at" in output
    assert output == f"{gp.load_trace(tmp_path / 'a')}\n"  # the preview is not printed twice
    command = html.unescape(
        re.search("<pre>(.*)</pre>", (tmp_path / "a/report.html").read_text())[1]
    )
    assert main([*shlex.split(command)[1:], f"--out={tmp_path}/b"]) == 0
    first, second = (gp.load_trace(tmp_path / name).to_rows() for name in "ab")
    assert (
        first == second == [row for row in result.to_rows() if row["method"] in run.DEFAULT_METHODS]
    )


def test_a_users_words_are_escaped(result):
    hostile = gp.Trace(**vars(result) | {"example": result.example | {"base": ["<script>"] * 3}})
    assert "<script>" not in hostile._repr_html_() and "&lt;script&gt;" in hostile._repr_html_()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layers": [2]}, "no layer 2"),
        ({"layers": []}, "name a layer"),
        ({"regions": ["verb"]}, "no region 'verb'"),
        ({"regions": [-1]}, "no region -1"),
        ({"methods": ["lace"]}, "no method 'lace'"),
        ({"methods": ["unembedding"]}, "needs the final state"),
        ({"rank": 33}, "above the states' width"),
        ({"test_task": "number"}, "use load_task"),
        ({"test_task": gp.load_task("number")}, "must match"),
        ({"subspace": gp.Subspace.from_basis([1, 0])}, "width 2"),
        ({"compare": ["lace"]}, "no method 'lace'"),
        ({"methods": []}, "nothing to score"),
        ({"chat": True}, "no chat template"),
    ],
)
def test_mistakes_are_found_before_the_model_runs(idle_model, task, options, cause):
    with pytest.raises(gp.InputError, match=cause):
        gp.trace(idle_model, task, **options)


def test_without_a_mistake_the_model_runs(idle_model, task):
    with pytest.raises(ZeroDivisionError):
        gp.trace(idle_model, task)


def test_a_model_of_the_torch_fallback_is_refused_with_the_families(tmp_path, task, number):
    model = gp.load_model(tiny.save_random(tmp_path, "Phi"))
    for call in (lambda: gp.trace(model, task), lambda: gp.probe(model, number, layer=0)):
        with pytest.raises(gp.InputError, match="GPT-2, GPT-NeoX .*Gemma 3"):
            call()


def test_the_preview_has_the_verdict_and_the_map_and_comes_before_the_costly_scores(
    tiny_model, task, monkeypatch
):
    events = []
    monkeypatch.setattr(run, "_add_information", lambda *_: events.append("information"))
    found = gp.trace(tiny_model, task, preview=events.append)
    preview, later = events
    assert later == "information"
    assert preview.startswith("Verdict: ") and "Log odds in nats" in preview
    assert repr(found).startswith(preview)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_migrated_trace_has_every_setting_and_survives_a_round_trip(result, version, tmp_path):
    trace = gp.load_trace(Path(__file__).parents[1] / f"results/trace-format-{version}")
    assert trace.settings.keys() >= result.settings.keys()
    assert trace.settings["task"].keys() == result.settings["task"].keys()
    assert (trace.settings["task"]["digest"] is None) == (version < 3)
    trace.save(tmp_path / "trace")
    reloaded = gp.load_trace(tmp_path / "trace")
    assert (reloaded.settings, repr(reloaded)) == (trace.settings, repr(trace))


def test_the_row_types_declare_every_field(result):
    for row_type, rows in ((Cell, result.cells), (RankPoint, result.ranks)):
        assert rows and all(
            row_type.__required_keys__ <= row.keys() <= row_type.__annotations__.keys()
            for row in rows
        )
