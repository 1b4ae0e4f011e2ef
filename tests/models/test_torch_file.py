"""Our reader of torch's files, against what torch saved."""

import collections
import zipfile

import numpy as np
import pytest
import torch

import geoprobe as gp
from geoprobe.models.weight_files import open_tensors

FORMATS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before torch 1.6"])


def save(folder, saved, zipped=True):
    path = folder / "pytorch_model.bin"
    torch.save(saved, path, _use_new_zipfile_serialization=zipped)
    return path


@FORMATS
def test_every_type_and_every_view_of_a_storage(tmp_path, zipped):
    matrix = 9 * torch.rand(5, 6, generator=torch.Generator().manual_seed(0))
    types = ["float64", "float32", "float16", "bfloat16", "bool"]
    types += ["int64", "int32", "int16", "int8", "uint8"]
    tensors = collections.OrderedDict({name: matrix.to(getattr(torch, name)) for name in types})
    tensors |= {"transposed": matrix.T, "part": matrix[2:, 1::2], "scalar": matrix[4, 5]}
    tensors |= {"repeated": matrix[1].expand(3, 6), "empty": torch.zeros(0, 3)}
    tensors |= {"parameter": torch.nn.Parameter(matrix + 1)}

    found = open_tensors(save(tmp_path, tensors | {"step": 3}, zipped))
    assert found.keys() == tensors.keys()
    for name, tensor in tensors.items():
        array = found[name]()
        assert f"torch.{array.dtype}" == str(tensor.dtype)
        expected = tensor.detach().double().numpy()
        np.testing.assert_array_equal(array.astype(float), expected, strict=True)


@FORMATS
@pytest.mark.parametrize("kept", [0, 0.01, 0.5, 0.999])
def test_a_file_that_is_cut_short(tmp_path, zipped, kept):
    path = save(tmp_path, {"weight": torch.ones(40, 40)}, zipped)
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(gp.InputError, match="damaged"):
        open_tensors(path)


@FORMATS
def test_a_whole_module_is_refused_by_name(tmp_path, zipped):
    with pytest.raises(gp.InputError, match="more than weights .*torch.nn.modules.linear.Linear"):
        open_tensors(save(tmp_path, torch.nn.Linear(2, 2), zipped))


@pytest.mark.parametrize(
    ("changes", "compression", "cause"),
    [
        ({}, zipfile.ZIP_DEFLATED, "compressed"),
        ({"0": b"1234"}, zipfile.ZIP_STORED, "too short"),
        ({"byteorder": b"big"}, zipfile.ZIP_STORED, "big-endian"),
    ],
)
def test_an_archive_whose_bytes_are_not_the_numbers(tmp_path, changes, compression, cause):
    path = save(tmp_path, {"weight": torch.ones(4, 4)})
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, changes.get(name.rpartition("/")[2], content))
    with pytest.raises(gp.InputError, match=cause):
        open_tensors(path)
