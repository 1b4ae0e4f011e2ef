"""A trace's numbers against swaps through transformers."""

import dataclasses

import numpy as np
import pytest
import torch

import geoprobe as gp
from geoprobe.core.place import FINAL, Place
from geoprobe.scores.inner import sweeps
from geoprobe.scores.inner.estimates import estimate_scores, estimate_spillover
from geoprobe.studies.trace.scoring import score_information
from tests import hooked, reference, tiny, torch_places
from tests.grids import build_uncached_grid

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")
WORDS = {" is": 0, " are": 1, " has": 0, " have": 1}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.save_random(tmp_path_factory.mktemp("deep"), "GPTNeoX", num_hidden_layers=3)


def tasks(folder, count=10, **options):
    rows = hooked.write_pairs(folder / "test.json", count, 1, **options)
    hooked.write_pairs(folder / "train.json", 30, 0, **options)
    return rows, gp.load_task(folder / "train.json"), gp.load_task(folder / "test.json")


def assert_row(row, expected, tolerance):
    assert {key: row[key] for key in expected} == pytest.approx(expected, abs=tolerance), row
    assert all(
        row[f"{key}_low"] - 1e-6 <= row[key] <= row[f"{key}_high"] + 1e-6 for key in expected
    )


@pytest.mark.parametrize("kind", tiny.mark_slow_except(tiny.UNLIKE, "GPTNeoX", "Gemma3Text"))
def test_interchanges_in_unlike_families(tmp_path, kind):
    folder = tiny.save_random(tmp_path / "model", kind, **tiny.FAMILIES[kind])
    rows, train, test = tasks(tmp_path)
    methods = ["whole", "mean-difference"]
    result = gp.trace(
        gp.load_model(folder), train, test_task=test, methods=methods, information=False
    )
    assert len(result.to_rows()) == result.settings["model_layers"] * 3 * 2
    assert "erasure" not in result.to_rows()[1]
    for row in result.to_rows()[2:6]:
        site = row["layer"], row["region"]
        subspace = None if row["method"] == "whole" else result.subspace(*site, row["method"])
        assert_row(
            row, hooked.interchange(hooked.at_region(folder, rows, *site), rows, subspace), 1e-3
        )


@pytest.mark.parametrize(
    ("verbs", "words"),
    [
        ((("is", "are"), ("has", "have")), WORDS),
        ((("is", "are"), ("walkzs", "zing")), {" is": 0, " are": 1, " walkzs": 0, " zing": 1}),
    ],
    ids=["one token", "several tokens"],
)
def test_all_scores_equal_those_of_all_swaps(deep, tmp_path, verbs, words):
    rows, train, test = tasks(tmp_path, 12, verbs=verbs)
    result = gp.trace(
        gp.load_model(deep), train, test_task=test, methods=["pattern"], regions=[1, 2]
    )
    for row in result.to_rows():
        site = row["layer"], row["region"]
        theirs, subspace = hooked.at_region(deep, rows, *site), result.subspace(*site, "pattern")
        assert_row(row, theirs.information(subspace, words), 2e-3)
        assert_row(row, hooked.interchange(theirs, rows, subspace), 1e-3)
    assert max(row["subspace_info"] for row in result.to_rows()) > 0.02


def test_a_trained_model_with_a_pool_larger_than_its_nodes(
    tiny_folder, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(sweeps, "_POINTS", 65)
    rows, train, test = tasks(tmp_path, 35)
    grid = build_uncached_grid(tiny_model, train, test, layers=[0])
    (found,) = grid.fitter.fit(0, [2], "pattern")
    (row,) = score_information(grid, 0, [2], [found.subspace])
    assert row["subspace_info"] > 0.5 and row["settled"]
    assert_row(
        row, hooked.at_region(tiny_folder, rows, 0, 2).information(found.subspace, WORDS), 2e-3
    )


def test_three_values_and_regions_of_unequal_length(deep, tmp_path):
    options = {"values": ("sg", "pl", "dual"), "verbs": (("is", "are", "was"),)}
    rows, train, test = tasks(tmp_path, **options)
    result = gp.trace(
        gp.load_model(deep), train, test_task=test, methods=["pattern"], layers=[0], regions=[1]
    )
    (row,), subspace = result.to_rows(), result.subspace(0, 1, "pattern")
    theirs = hooked.at_region(deep, rows, 0, 1)
    assert subspace.rank == 2
    assert_row(row, theirs.information(subspace, {" is": 0, " are": 1, " was": 2}), 1e-3)
    assert_row(row, hooked.interchange(theirs, rows, subspace), 1e-3)


def test_an_answer_that_starts_another_must_end(deep, tmp_path):
    rows, train, test = tasks(tmp_path, verbs=(tiny.LONG_VERB,))
    result = gp.trace(
        gp.load_model(deep), train, test_task=test, methods=["whole"], layers=[0], regions=[1]
    )
    theirs = hooked.at_region(deep, rows, 0, 1)
    long, short = (theirs.tokens(f" {word}") for word in tiny.LONG_VERB)
    texts = [theirs.tokenizer.decode([token]) for token in range(len(theirs.tokenizer))]
    ends = np.array([not (text[0].isalnum() or text[0] == "\ufffd") for text in texts])

    def for_the_longer(i, states):
        after = theirs.run(i, states, short)[1][0, -1]
        return after[long[-1]] - np.logaddexp.reduce(after[ends])

    odds = [
        (for_the_longer(i, theirs.states[i ^ 1][None]) - for_the_longer(i, None))
        * (1 if row["src_type"] == "sg" else -1)
        for i, row in enumerate(rows)
    ]
    assert result.to_rows()[0]["log_odds"] == pytest.approx(np.mean(odds), abs=1e-3)


@pytest.mark.parametrize("layer", [0, 2])
def test_pattern_balances_the_gradients_on_the_way_against_the_differences(deep, tmp_path, layer):
    _, train, _ = tasks(tmp_path)
    rows = hooked.write_pairs(tmp_path / "train.json", 30, 0)
    grid = build_uncached_grid(gp.load_model(deep), train, train, layers=[0, 1, 2])
    subspace = grid.fitter.fit(layer, [2], "pattern")[0].subspace
    theirs, gradients = hooked.at_region(deep, rows, layer, 2), []
    parts = (np.random.default_rng(0).permutation(len(rows)) + 0.5) / len(rows)
    for i, (row, part) in enumerate(zip(rows, parts, strict=True)):
        source, seen = (
            torch.tensor(tiny.torch_states(theirs.model, theirs.contexts[i ^ 1])[0][0]),
            [],
        )
        with (
            torch_places.editing(
                theirs.model, Place(0), lambda h, s=source, a=part: h + a * (s - h)
            ),
            torch_places.editing(theirs.model, Place(layer), lambda h, s=seen: s.append(h) or h),
        ):
            logits = theirs.model(torch.tensor([theirs.contexts[i]])).logits[0, -1]
        base_logit, other = (
            logits[theirs.tokens(row[key])[0]] for key in ("base_label", "src_label")
        )
        gradients.append(torch.autograd.grad(other - base_logit, seen[0])[0][-1].numpy())
    changes = theirs.states[np.arange(len(rows)) ^ 1] - theirs.states
    left, singular, right = np.linalg.svd(np.array(gradients) @ changes.T)
    expected = np.outer(left[:, 0] @ gradients, right[0] @ changes) / singular[0]
    found = np.asarray(subspace.read) @ np.asarray(subspace.write).T
    np.testing.assert_allclose(found, expected, atol=2e-3 * np.abs(expected).max())


def final_site(model, task):
    """After the last block and its norm."""
    side = build_uncached_grid(model, task, task, layers=[0]).test.contexts
    return side, dataclasses.replace(side.site(0, 2), place=FINAL)


@pytest.mark.parametrize("rank", [1, 2])
def test_at_the_final_state_it_agrees_with_the_exact_engine(tiny_model, tmp_path, rank):
    from geoprobe.scores.affine import estimates

    side, site = final_site(tiny_model, tasks(tmp_path)[2])
    values = np.full(len(tiny_model.network.output_layer[1]), -1)
    values[np.ravel(tiny_model.tokenizer.words(list(WORDS)))] = list(WORDS.values())
    head = gp.Head.from_arrays(tiny_model.network.output_layer[0], values)
    write = gp.fit_mean_difference(site.states, side.values).subspace.write
    subspace = gp.Subspace.from_basis(write + np.random.default_rng(0).normal(size=(32, rank)) / 8)
    weights = np.linspace(1, 2, len(side.values))
    (sweep,) = sweeps.sweep_all([sweeps.Request(site, subspace, weights, side.values)])

    arguments = subspace, site.states, head, weights, side.groups
    exact = estimates.estimate_scores(*arguments) | {
        "spillover": estimates.estimate_spillover(*arguments)
    }
    (found,) = estimate_scores([sweep], side.groups)
    (found["spillover"],) = estimate_spillover([sweep], values >= 0, side.groups)
    reference.assert_scores(
        gp.evaluate(*arguments[:3], weights=weights), {"erasure": found["erasure"].value}
    )
    for field, expected in exact.items():
        assert found[field].value == pytest.approx(expected.value, abs=1e-3), field
        assert found[field].interval() == pytest.approx(expected.interval(), abs=2e-3), field


def test_above_rank_one_the_interval_of_a_drawn_pool_holds_the_exact_sum(
    tiny_model, tmp_path, monkeypatch
):
    side, site = final_site(tiny_model, tasks(tmp_path, 50)[2])
    write = gp.fit_mean_difference(site.states, side.values).subspace.write
    subspace = gp.Subspace.from_basis(write + np.random.default_rng(0).normal(size=(32, 2)) / 3)

    def scores():
        (sweep,) = sweeps.sweep_all([sweeps.Request(site, subspace, side.weights, side.values)])
        return sweep.count, estimate_scores([sweep], side.groups)[0]

    count, drawn = scores()
    monkeypatch.setattr(sweeps, "DRAWS", 100)
    everything, exact = scores()
    assert (count, everything) == (24, 100)
    for field in ("subspace_info", "erasure", "containment", "stability"):
        low, high = drawn[field].interval()
        assert low <= exact[field].value <= high, field
    assert np.ptp(drawn["subspace_info"].interval()) > np.ptp(exact["subspace_info"].interval())
