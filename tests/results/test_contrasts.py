"""The fixtures are never regenerated: users' contrasts of these formats must always open."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import geoprobe as gp

DIRECTORY = Path(__file__).parent / "contrast-format-1"


@pytest.mark.quick
def test_a_contrast_of_format_1_opens_steers_and_exports(tmp_path):
    contrast = gp.load_contrast(DIRECTORY)
    assert (contrast.values, contrast.verdict.outcome) == (["one", "many"], "not enough data")
    row, (layer, edit) = contrast.row_of("many"), contrast.build_edit("many")
    assert (row["method"], layer, row["shift"]) == ("gradient", 1, pytest.approx(1.4821554))
    np.testing.assert_allclose(edit.shift[0, :2], [0.22468904, 0.6455693], rtol=1e-6)
    contrast.export(tmp_path / "many.safetensors", "many")
    vector = safetensors.numpy.load_file(tmp_path / "many.safetensors")["direction.1"]
    np.testing.assert_allclose(vector, edit.shift[0])  # after the last block the two doses are one
    assert "gradient (chosen)" in repr(contrast) and "gradient" in contrast.to_latex()
    assert gp.compare(contrast, DIRECTORY, method="do").to_rows()[1]["shift_difference"] == 0


@pytest.mark.filterwarnings("error::geoprobe.Notice")
@pytest.mark.parametrize("name", ["contrast-format-1", "contrast-format-1-layer-0"])
def test_format_1_steers_at_its_dose_for_every_token_and_keeps_its_scores(name, tmp_path):
    """The first chose `do`, which no export holds. In the second, the prompt changes the dose."""
    stored = json.loads((DIRECTORY.parent / name / "contrast.json").read_text())
    gp.load_contrast(DIRECTORY.parent / name).save(tmp_path / "again")
    for contrast in map(gp.load_contrast, (DIRECTORY.parent / name, tmp_path / "again")):
        for key in ("rows", "overall", "layers", "curve", "exports", "samples", "notes"):
            assert getattr(contrast, key) == stored[key]
        for row in stored["exports"]:
            layer, edit = contrast.build_edit(row["value"], 2)
            vector = contrast.directions[row["method"], row["layer"], row["value"]].vector
            assert layer == row["layer"]
            np.testing.assert_allclose(edit.shift[0], 2 * row["dose"] * vector, rtol=1e-6)
        assert [row["dose"] for row in contrast.exports] != [
            row["dose"] for row in contrast.rows[:2]
        ]
        assert "edits of the reply alone" in " ".join(repr(contrast).split())


def test_another_method_of_format_1_has_its_dose_scaled_as_the_exports_was():
    contrast = gp.load_contrast(DIRECTORY.parent / "contrast-format-1-layer-0")
    with pytest.warns(gp.Notice, match="its dose for all tokens is an estimate"):
        row = contrast.get_steering_row("many", "mean-difference")
    assert row["dose"] == pytest.approx(4.6276 * 3.7502 / 3.6172, rel=0.015)


@pytest.mark.quick
@pytest.mark.filterwarnings("error::geoprobe.Notice")
def test_a_contrast_of_format_2_opens_steers_and_exports(tmp_path):
    directory = DIRECTORY.parent / "contrast-format-2"
    contrast = gp.load_contrast(directory)
    row, (layer, edit) = contrast.row_of("many"), contrast.build_edit("many")
    assert (row["method"], layer, row["dose"]) == ("gradient", 0, pytest.approx(3.6604664))
    vector = row["dose"] * contrast.directions["gradient", 0, "many"].vector
    contrast.export(tmp_path / "many.safetensors", "many")
    exported = safetensors.numpy.load_file(tmp_path / "many.safetensors")["direction.0"]
    np.testing.assert_allclose([edit.shift[0], exported], [vector, vector], rtol=1e-6)
    assert contrast.get_steering_row("many", "do") == contrast.row_of("many", "do")
    assert "reply alone" not in " ".join(repr(contrast).split())
    assert gp.compare(contrast, directory).to_rows()[1]["paired"]


@pytest.mark.parametrize("name", ["contrast-format-1", "contrast-format-2"])
def test_missing_settings_are_filled_in_on_loading(name):
    settings = gp.load_contrast(DIRECTORY.parent / name).settings
    assert (settings["favoured_layer"], settings["behaviour"]["roles"]) == (None, {})


def test_the_directions_of_another_contrast_are_refused(tmp_path):
    directory = Path(shutil.copytree(DIRECTORY, tmp_path / "copy"))
    shutil.copy(directory / "influences.safetensors", directory / "directions.safetensors")
    with pytest.raises(gp.InputError, match="not this contrast's"):
        gp.load_contrast(directory)
