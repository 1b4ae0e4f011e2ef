import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
import scipy.stats

import geoprobe as gp
from geoprobe.cli.main import main
from geoprobe.results.pairing import Pairing
from geoprobe.results.rendering.columns import to_interval_fields
from geoprobe.scores.intervals import mean
from tests import reference

HERE = Path(__file__).parent


def only(run, method):
    settings = run.settings | {"main_method": method}
    return dataclasses.replace(run, methods={method: run.methods[method]}, settings=settings)


def test_differences_on_the_same_rows_are_those_within_one_run(tiny_run, saved_run):
    one, other = only(tiny_run, "inlp"), only(gp.load_run(saved_run), "causal")
    result = gp.compare(one, other, names=["one", "other"])
    row, within = result.to_rows()[1], tiny_run.methods["causal"].differences["inlp"]
    assert row["paired"] and row["method"] == "causal"
    assert result.settings == {"main_method": ["inlp", "causal"]}
    for field in ("subspace_info_share", "held_out_subspace_info_share", "do_turned_pl"):
        ends = [row[f"{field}_difference{end}"] for end in ("", "_low", "_high")]
        assert ends == pytest.approx(within[field], abs=1e-5)
    a, b = (np.ravel(tiny_run.methods[name].subspace.write) for name in ("inlp", "causal"))
    assert result.angles[0]["angle"] == pytest.approx(np.degrees(np.arccos(abs(a @ b))), abs=0.01)


def create_entry(*subspaces):
    run = gp.load_run(HERE / "format-2")
    methods = [dataclasses.replace(run.methods["leace"], subspace=each) for each in subspaces]
    runs = [dataclasses.replace(run, methods={"leace": method}) for method in methods]
    return gp.compare(runs, names=["one", "other"])


@pytest.mark.quick
def test_subspaces_that_read_alike_overlap_however_far_apart_they_write():
    read, across = np.eye(32, dtype="f4")[:2, :, None]
    one, other = (gp.Subspace(read, read + tilt * across, np.zeros(32)) for tilt in (1, -1))
    result = create_entry(one, other)
    expected = {"read_angle": 0, "write_angle": 90, "angle": 90, "overlap": 1}
    assert {key: result.angles[0][key] for key in expected} == pytest.approx(expected, abs=1e-3)
    assert "100% (large)" in repr(result) and "100% <small>(large)" in result._repr_html_()
    apart = create_entry(*map(gp.Subspace.from_basis, (read, across)))
    assert "0% (small)" in repr(apart) and apart.angles[0]["read_angle"] == pytest.approx(90)


@pytest.mark.quick
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_overlap_is_what_erasing_one_takes_from_a_change_in_the_other(rank):
    small = reference.problem(0, d=32, rank=min(rank, 2), oblique=True)[0]
    large = reference.problem(1, d=32, rank=rank, oblique=True)[0]
    (row,) = create_entry(large, small).angles
    before, after = (large.erase(small.center[None] + steps * small.write.T) for steps in (0, 1))
    kept = np.diag(small.coordinates(after) - small.coordinates(before))
    assert row["overlap"] == pytest.approx(1 - kept.mean(), abs=1e-4)
    for part in ("read", "write"):
        angles = scipy.linalg.subspace_angles(getattr(small, part), getattr(large, part))
        assert row[f"{part}_angle"] == pytest.approx(np.degrees(angles.max()), abs=0.01)


@pytest.mark.quick
@pytest.mark.parametrize(("rank", "oblique"), [(1, False), (3, True)])
def test_the_random_overlap_is_that_of_rotated_subspaces(rank, oblique):
    first = reference.problem(0, d=32, rank=1, oblique=oblique)[0]
    second = reference.problem(1, d=32, rank=rank, oblique=oblique)[0]
    comparison = create_entry(first, second)
    (row,) = comparison.angles
    first_matrix, second_matrix = (
        np.asarray(s.write) @ np.asarray(s.read).T for s in (first, second)
    )
    rotations = scipy.stats.ortho_group.rvs(32, 2000, random_state=0)
    overlaps = np.array([np.trace(first_matrix @ q @ second_matrix @ q.T) for q in rotations])
    assert row["random_overlap"] == pytest.approx(
        overlaps.mean(), abs=4 * scipy.stats.sem(overlaps)
    )
    # A quantile of 400 rotations has a standard error of 0.8 points.
    assert np.mean(overlaps < row["random_overlap_low"]) == pytest.approx(0.025, abs=0.02)
    assert np.mean(overlaps > row["random_overlap_high"]) == pytest.approx(0.025, abs=0.02)
    assert f"{rank / 32:.1%} (" in repr(comparison)


def plant_effects(effects, best_sites):
    """Returns a trace with log odds `effects[site]`, whose subspace at (l, r) is axis 3 l + r."""
    trace = gp.load_trace(HERE / "trace-format-3")
    cells = []
    for cell in trace.cells:
        effect = effects.get((cell["layer"], cell["region"]), 0.0)
        cells.append(cell | to_interval_fields("log_odds", [effect, effect - 0.1, effect + 0.1]))
    subspaces = {
        (layer, region, method): gp.Subspace.from_basis(np.eye(32)[3 * layer + region])
        for layer, region, method in trace.subspaces
    }
    sites = dataclasses.replace(trace.sites, best=sorted(best_sites), judged=best_sites[0])
    return dataclasses.replace(trace, cells=cells, subspaces=subspaces, sites=sites)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("second_effects", "expected_sites"),
    [
        ({(1, 1): 4, (0, 2): 1, (0, 1): 3}, [(0, 2), (0, 2)]),
        ({(1, 1): 4, (1, 2): 1, (0, 1): 3}, [(0, 1), (0, 1)]),
        ({(1, 1): 4, (0, 2): 0.2}, [(0, 2), (1, 1)]),
    ],
    ids=["a best site of both", "the strongest common site", "each one's own site"],
)
def test_traces_overlap_only_at_sites_with_an_effect(second_effects, expected_sites):
    first = plant_effects({(0, 2): 5, (0, 1): 2, (1, 2): 4}, [(0, 2)])
    comparison = gp.compare(first, plant_effects(second_effects, [(1, 1)]), names=["a", "b"])
    (row,) = comparison.angles
    region_names = {1: first.regions[1], 2: "the last word"}
    expected_names = [f"layer {layer}, {region_names[region]}" for layer, region in expected_sites]
    assert [row["site"], row["second_site"]] == expected_names
    assert row["overlap"] == pytest.approx(float(expected_sites[0] == expected_sites[1]))
    assert all(name in repr(comparison) for name in expected_names)


@pytest.mark.quick
@pytest.mark.parametrize("directory", ["trace-format-2", "contrast-format-1"])
def test_each_kind_overlaps_wholly_with_itself(directory):
    rows = gp.compare(HERE / directory, HERE / directory).angles
    assert rows
    for row in rows:
        geometry = row["overlap"], row["read_angle"], row["write_angle"]
        assert geometry == pytest.approx((1, 0, 0), abs=1e-3)


@pytest.mark.quick
def test_pairing_ignores_the_order_of_rows_and_the_groups_numbers():
    random = np.random.default_rng(0)
    texts, groups, numbers = [[str(i)] for i in range(12)], np.arange(12) // 3, random.random(12)

    def pairing(rows, groups):
        estimate = mean(numbers[rows][:-4], np.ones(8), groups[:-4])
        return Pairing.from_estimates([texts[row] for row in rows], groups, {"x": estimate})

    order = np.r_[random.permutation(8), 8:12]
    one, other = pairing(np.arange(12), groups), pairing(order, 50 - groups[order])
    assert one.rows == other.rows != pairing(np.arange(12), groups // 2).rows
    np.testing.assert_allclose(one.influences["x"], other.influences["x"], atol=1e-7)


@pytest.mark.quick
def test_other_rows_are_not_paired_and_other_models_have_no_angle():
    new, old = gp.load_run(HERE / "format-2"), gp.load_run(HERE / "format-1")
    old.settings["model"] |= {"fingerprint": "another", "name": "org/another"}
    result = gp.compare(new, old)
    first, row = result.to_rows()
    assert not row["paired"] and not result.angles and row["name"] == "another"
    assert result.settings["seeds"] == [2, 1] and "Settings that differ" in repr(result)
    sides = row["total"] - row["total_low"], first["total_high"] - first["total"]
    assert row["total_difference"] - row["total_difference_low"] == pytest.approx(np.hypot(*sides))


@pytest.mark.quick
def test_runs_at_several_layers_form_one_line_over_relative_depth():
    run = gp.load_run(HERE / "format-2")
    runs = [
        dataclasses.replace(run, settings=run.settings | {"layer": layer, "model_layers": 4})
        for layer in (2, 0, None)
    ]
    result = gp.compare(runs)
    assert [row["name"] for row in result.to_rows()] == ["layer 2", "layer 0", "final"]
    assert list(result.figures()["comparison"].axes[0].lines[0].get_xdata()) == [0.25, 0.75, 1]


def test_the_command_compares_traces(tmp_path, capsys):
    directory, trace = str(HERE / "trace-format-1"), gp.load_trace(HERE / "trace-format-1")
    assert main(["compare", directory, directory, "--names=a_1,b", f"--out={tmp_path}/both"]) == 0
    assert "Less a_1" in capsys.readouterr().out
    assert r"a\_1 & pattern" in (tmp_path / "both/table.tex").read_text()
    assert (tmp_path / "both/figures/comparison.pdf").exists()
    first, second = gp.compare(trace, directory).to_rows()
    whole = [[c for c in trace.cells if (c["method"], c["layer"]) == ("whole", i)] for i in (0, 1)]
    best = [max(cell["log_odds"] for cell in cells) for cells in whole]
    assert first["overall_whole"] == pytest.approx(np.mean(best))
    assert second["paired"] and second["overall_difference_high"] == 0


@pytest.mark.quick
def test_mistakes(tmp_path):
    run, trace = HERE / "format-2", HERE / "trace-format-1"
    shutil.copytree(run, tmp_path, dirs_exist_ok=True)
    for call, expected_message in {
        lambda: gp.compare(run): "two or more",
        lambda: gp.compare(run, trace): "of one kind",
        lambda: gp.compare(run, 3): "Expected a run",
        lambda: gp.compare(run, run, names=["a", "a"]): "2 different",
        lambda: gp.compare(run, run, method="das"): "they share leace",
        lambda: gp.compare(run, run).save(tmp_path, overwrite=True): "holds a run",
    }.items():
        with pytest.raises(gp.InputError, match=expected_message):
            call()
