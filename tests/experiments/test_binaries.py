import json
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

import erasure_rivals
import fig3_ranks
import geoprobe as gp
import known_circuits
from benchmarks import timing
from geoprobe.scores.intervals import Estimate
from support.launch import launch as launch_binary
from tests import hooked, tiny

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


@pytest.fixture
def launch(tiny_folder, inputs, tmp_path, monkeypatch):
    words = [f"--concept={inputs}/number.tsv", f"--examples={inputs}/examples.tsv"]

    def launch(name, *flags, status=0, start=None, data=words, model=(f"--model={tiny_folder}",)):
        arguments = [name, f"--out={tmp_path}", "--overwrite", *model, *data, *flags]
        monkeypatch.setattr(sys, "argv", arguments)
        with pytest.raises(SystemExit) as ending:
            start() if start else runpy.run_path(f"{EXPERIMENTS}/{name}.py", run_name="__main__")
        assert ending.value.code == status
        if status == 0:
            assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")
            return json.loads((tmp_path / f"{name}.json").read_text())

    return launch


@pytest.mark.quick
def test_outputs_are_replaced_only_when_asked_and_before_the_work(tmp_path, monkeypatch):
    runs = []

    def status(*flags):
        monkeypatch.setattr(sys, "argv", ["toy", f"--out={tmp_path}", *flags])
        with pytest.raises(SystemExit) as ending:
            launch_binary("toy", "", lambda _: runs.append(1) or {"a": 1}, lambda _: Figure())
        return ending.value.code

    assert [status(), status(), status("--overwrite")] == [0, 2, 0]
    (tmp_path / "toy.json").write_text('{"mine": 1}')
    assert status("--overwrite") == 2 and len(runs) == 2


@pytest.mark.slow
def test_a_traces_coverage_is_measured_at_each_size(launch, tmp_path):
    (tmp_path / "nouns.json").write_text(json.dumps(hooked.NUMBER))
    flags = [f"--tasks={tmp_path}/nouns.json", "--layers=0,1", "--trials=20"]
    (shares,) = launch("trace_coverage", *flags, data=[])["tasks"].values()
    assert list(shares) == ["a fifth", "all"] and list(shares["all"]) == ["6", "10", "20"]
    scores = [found for sizes in shares.values() for found in sizes.values()]
    for name in ("layer 1, place: whole log odds", "layer 1, place: subspace_info", "accuracy"):
        assert np.mean([found[name] for found in scores]) >= 0.9


def test_toy(launch):
    found = launch("toy", data=[], model=[])
    assert round(found["correlational_erasure"], 2) == 0.88 and found["scores"]["erasure"] < 1e-3


@pytest.mark.slow
def test_fig3_resumes_and_runs_from_nothing_held_to_everything(launch, monkeypatch):
    fit, done, flags = fig3_ranks._fit, [], ("--seeds=1", "--tokens=2400")

    def start():  # the imported module, since running the file anew would undo the patches
        launch_binary("fig3_ranks", "", fig3_ranks.run, fig3_ranks.draw, fig3_ranks.define)

    def interrupted_once(setup, *cell):
        done.append(cell)
        if len(done) == 4:
            raise KeyboardInterrupt
        return fit(setup, *cell)

    monkeypatch.setattr(fig3_ranks, "_fit", interrupted_once)
    monkeypatch.setattr(fig3_ranks, "_CAUSAL_RANKS", (1,))
    monkeypatch.setattr(fig3_ranks, "_MOST_CONTEXTS", 140)
    launch("fig3_ranks", *flags, start=start, status=130)
    results = launch("fig3_ranks", *flags, start=start)
    assert len(done) == len(results["points"]) + 1 and len(results["sources"]) == 3
    first, last = (results["points"][end]["natural text"] for end in (0, -1))
    assert (first["subspace_info"], last["erasure"]) == pytest.approx((0, 0), abs=1e-4)
    assert (first["erasure"], last["subspace_info"]) == pytest.approx(
        [first["total"]] * 2, abs=1e-4
    )


def test_fig4_and_the_constant_hypothesis(launch):
    control = launch("fig4_control")
    causal = next(row for row in control["methods"] if row["method"] == "causal")
    assert (
        min(causal["do_opposite_pl"], causal["constant_opposite_pl"], causal["explained_variance"])
        > 0.8
    )
    rows = {row["method"]: row for row in launch("constant_subspace")["methods"]}
    # One vector for each value steers as well as the pool only where the value explains h∥.
    assert rows["causal"]["constant_opposite_pl"] == pytest.approx(
        causal["do_opposite_pl"], abs=0.1
    )
    assert 0.8 < rows["causal"]["explained_variance"] <= 1


@pytest.mark.slow
def test_tradeoff(launch):
    points = [
        point for point in launch("spillover_tradeoff")["points"] if point["method"] == "causal"
    ]
    assert points[-1]["spillover"] < points[0]["spillover"]


@pytest.mark.slow
def test_coverage_is_near_95_percent_and_falls_with_narrow_intervals(launch, monkeypatch):
    def mean_coverage(trials):
        fields = launch("interval_coverage", f"--trials={trials}")["fields"]
        return np.mean([row["coverage"] for name, row in fields.items() if "_info" in name])

    assert 0.9 <= mean_coverage(40) < 1
    interval = Estimate.interval
    monkeypatch.setattr(
        Estimate, "interval", lambda e: [e.value + (end - e.value) / 5 for end in interval(e)]
    )
    assert mean_coverage(10) < 0.6


def test_free_text(launch):
    plain, *steered = launch("free_text", "--count=30")["points"]
    assert 0 < plain["tallies"]["pl"]["hits"] < plain["tallies"]["pl"]["words"]
    tallies = [point["tallies"][point["value"]] for point in steered]
    assert all(tally["hits"] > 0.8 * tally["words"] for tally in tallies)


def test_the_benchmark_gives_our_time_over_theirs(launch, monkeypatch, capsys):
    """The work is real and the clock is not: ours three times, torch twice, `generate` twice."""
    seconds = iter([2.0, 4.0, 3.0, 7.0, 6.0, 5.0, 12.0])

    def measure(work, repeats):
        work()
        return timing.Time(next(seconds))

    monkeypatch.setattr("benchmarks.model.measure", measure)
    rows = launch("benchmark", "--only=model", "--contexts=20")["rows"]
    jax.config.update("jax_enable_compilation_cache", True)
    assert [(row["against"], row["ratio"]) for row in rows] == [
        ("torch", 1 / 3),
        ("generate", 0.8),
        ("generate with a hook", 0.25),
    ]
    encoding, sampling, *_ = capsys.readouterr().out.splitlines()
    assert encoding.endswith("Ratio 0.333.") and sampling.endswith("Ratio 0.8.")


@pytest.fixture
def gym(tmp_path):
    """A folder like CausalGym's, with one task."""
    rows = [row | {"task": "toy"} for row in hooked.write_pairs(tmp_path / "all.json", 60, 0)]
    for split, part in (("train", rows[24:]), ("test", rows[:24])):
        (tmp_path / f"{split}.json").write_text(json.dumps(part))
    return [f"--data={tmp_path}"]


@pytest.mark.filterwarnings("ignore::geoprobe.Notice")
def test_causalgyms_figure_is_the_mean_of_each_layers_best_region(
    launch, gym, tiny_model, tmp_path
):
    found = launch("causalgym", "--methods=pattern", data=gym)["all tasks"]
    train, test = (gp.load_task(tmp_path / f"{split}.json") for split in ("train", "test"))
    rows = gp.trace(tiny_model, train, test_task=test, compare=[], information=False).to_rows()
    for method in ("whole", "pattern"):
        table = np.reshape([row["log_odds"] for row in rows if row["method"] == method], (2, 3))
        assert found[method]["overall"] == pytest.approx(table.max(1).mean(), abs=1e-3)
        assert found[method]["selectivity"] > 0.5 * found[method]["overall"]


@pytest.mark.filterwarnings("ignore::geoprobe.Notice")
def test_names_and_facts_gives_the_traces_own_map(launch, tiny_model, inputs):
    found = launch("names_and_facts", data=[f"--ioi={inputs}/pairs.json"])["studies"]["IOI"]
    options = {"methods": ["whole"], "information": False}
    rows = gp.trace(tiny_model, gp.load_task(inputs / "pairs.json"), **options).to_rows()
    assert np.ravel(found["maps"][0]["log_odds"]).tolist() == [row["log_odds"] for row in rows]
    launch("names_and_facts", status=2, data=[])


@pytest.mark.filterwarnings("ignore::geoprobe.Notice")
def test_a_published_component_is_found_only_if_it_is_measured_and_clear(tiny_model, inputs):
    found = gp.circuit(tiny_model, gp.load_task(inputs / "pairs.json"), exact="all", heads=0)
    first, *_, last = found.list_largest()
    published = {"listed": [(row["layer"], row["head"]) for row in (first, last)]}
    results = known_circuits.beside(found, published)
    assert [row["found"] for row in results["classes"]["listed"]] == [True, False]
    assert first["component"] not in [row["component"] for row in results["classes"]["not listed"]]
    assert known_circuits.draw({"tasks": {"toy": results}}).axes[0].get_title() == "toy"


def test_made_up_concepts_are_not_supported(launch):
    flags = "--pairs=6", "--each=2", "--tokens=2400", "--method=unembedding"
    found = launch("made_up_concepts", *flags)["concepts"]
    assert [(len(c["words"]), c["outcome"]) for c in found] == [(12, "not supported")] * 2


def test_made_up_tasks_are_not_supported_and_a_real_one_is(launch, tmp_path):
    (tmp_path / "templates.json").write_text(json.dumps({"toy": hooked.NUMBER}))
    flags = "--sets=", "--seeds=2", f"--templates={tmp_path}/templates.json"
    found = launch("trace_verdicts", *flags, data=[])
    assert found["table"] == {"templates": {"tasks": 1, "supported": 1, "stable": 1}}
    assert len(found["tasks"][0]["verdicts"]) == 2
    flags = "--sets=made-up", "--seeds=1", "--each=1", "--pairs=10"
    outcomes = [task["outcome"] for task in launch("trace_verdicts", *flags, data=[])["tasks"]]
    assert outcomes == ["not supported"] * 6


def test_the_rivals_of_erase_are_measured_on_its_own_pairs(launch, monkeypatch):
    monkeypatch.setattr(gp, "load_task", lambda _, load=gp.load_task: load(hooked.NUMBER))
    study = launch("erasure_rivals", "--studies=number", "--tokens=600", "--steps=2", data=[])[
        "studies"
    ]["number"]
    rows = {row["method"]: row for row in study["rows"]}
    assert list(rows) == ["trained", "pattern", "whitened", "mean-difference", "random", "leace"]
    assert rows["leace"]["side_effect"] > 0
    # Here the task that is measured as kept is the erased one, by another path through the model.
    assert rows["pattern"]["kept"] == pytest.approx(rows["pattern"]["signed"], abs=1e-3)


def test_leace_in_turn_leaves_both_values_one_mean_in_every_layer(tiny_model):
    task = gp.load_task(hooked.NUMBER, pairs=12)
    subspaces = erasure_rivals.fit_leace_in_turn(tiny_model, task)
    sentences = [sentence for pair in task.pairs for sentence in pair.sentences]
    batch = tiny_model.tokenize([sentence.text for sentence in sentences])
    from_cue = np.repeat((batch.tokens[::2] != batch.tokens[1::2]).cumsum(1) > 0, 2, axis=0)
    is_first = np.array([sentence.value == task.values[0] for sentence in sentences])[:, None]

    def distances(edits):
        out = gp.forward(tiny_model, batch, edits, list(subspaces), None)
        sides = [from_cue & batch.mask & side for side in (is_first, ~is_first)]
        means = [[np.asarray(out[place])[side].mean(0) for side in sides] for place in subspaces]
        return np.array([np.linalg.norm(first - second) for first, second in means])

    erased = distances(erasure_rivals.erasing(subspaces, batch))
    assert len(erased) == tiny_model.layers and (erased < 1e-3 * distances({})).all()


def test_detect_is_as_accurate_as_the_usual_pipeline(launch, tmp_path):
    for name, seed in (("trec-train.csv", 0), ("trec-test.csv", 1)):
        rows = [f"{text},{fact[-1] == 's'}" for text, fact, *_ in tiny.sentences(90, seed)]
        (tmp_path / name).write_text("\n".join(["text,label", *rows]))
    study = launch("detection", "--only=trec", data=[f"--labelled={tmp_path}"])["studies"]["trec"]
    assert study["sets"][0]["accuracy"] == study["pipeline"]["accuracy"] == 1
