"""What the file of a subspace records of its site and its model. Stored folders never change."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import geoprobe as gp
from geoprobe.core.origin import Origin

HERE = Path(__file__).parent
DIRECTION = gp.Subspace.from_basis(np.arange(32.0))


def save_and_load(subspace, directory):
    gp.save_subspace(directory / "saved.safetensors", subspace, overwrite=True)
    return gp.load_subspace(directory / "saved.safetensors")


def test_a_file_records_a_site_or_none(tiny_folder, tmp_path):
    assert save_and_load(DIRECTION, tmp_path).origin is None
    assert save_and_load(DIRECTION.with_site("final"), tmp_path).origin == Origin(layer=None)
    assert save_and_load(DIRECTION.with_site(0), tmp_path).origin == Origin(layer=0)
    model = gp.load_model(tiny_folder, opening="")
    origin = save_and_load(DIRECTION.with_site(1, model), tmp_path).origin
    assert (origin.site, origin.fingerprint) == ("layer 1", model.fingerprint)
    assert (origin.model_type, origin.model_layers, origin.opening_length) == ("gpt2", 2, 0)
    for arguments, expected_message in (
        ((2, model), "no layer 2"),
        ((None,), "layer"),
        ((0, "x"), "model"),
    ):
        with pytest.raises(gp.InputError, match=expected_message):
            DIRECTION.with_site(*arguments)


@pytest.mark.quick
def test_files_of_each_format_open():
    for version in (1, 2):  # format 1 wrote "final" for want of a site
        loaded = gp.load_subspace(HERE / f"subspace-format-{version}/no-site.safetensors")
        np.testing.assert_allclose(loaded.matrix(), DIRECTION.matrix(), atol=1e-6)
        assert loaded.origin is None
    for run in ("format-1", "format-2"):
        assert gp.load_subspace(HERE / run / "subspaces/leace.safetensors").origin.site == "final"
    origin = gp.load_subspace(HERE / "subspace-format-2/layer-1.safetensors").origin
    assert (origin.layer, origin.region, origin.opening_length) == (1, "subject", 3)
    assert (origin.model_type, origin.model_layers) == ("gpt2", 2)


@pytest.mark.quick
def test_the_subspaces_of_stored_results_know_their_models_depth():
    in_run = gp.load_run(HERE / "format-2").methods["leace"].subspace
    trace = gp.load_trace(HERE / "trace-format-2")
    in_trace = trace.subspace(*next(iter(trace.subspaces)))
    assert in_run.origin.model_layers == in_trace.origin.model_layers == 2


@pytest.mark.quick
@pytest.mark.parametrize("suffix", ["safetensors", "gguf"])
def test_a_vector_is_taken_for_a_subspace_only_with_a_notice(suffix):
    with pytest.warns(gp.Notice, match="a vector to add"):
        loaded = gp.load_subspace(HERE / f"vector-format-1/many.{suffix}")
    assert (loaded.rank, loaded.origin.layer) == (1, 1)


@pytest.mark.quick
def test_a_damaged_count_is_refused(tmp_path):
    metadata = {"site": "final", "opening_length": "-1"}
    safetensors.numpy.save_file({"any": np.ones(3)}, tmp_path / "a.safetensors", metadata)
    with pytest.raises(gp.InputError, match="a.safetensors.*opening_length"):
        gp.load_subspace(tmp_path / "a.safetensors")
