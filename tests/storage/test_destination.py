"""A single file is replaced only when asked, only by its own kind, and never when read-only."""

import shutil
import stat
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.numpy

import geoprobe as gp
from geoprobe.cli.main import main
from geoprobe.storage.destination import writing
from geoprobe.storage.file_kinds import SUBSPACE

pytestmark = pytest.mark.quick

STORED = Path(__file__).parents[1] / "results"
CONTRAST = gp.load_contrast(STORED / "contrast-format-1")


def export(path, size=1, **options):
    CONTRAST.export(path, "many", strength=size, **options)


def save_subspace(path, size=1, **options):
    gp.save_subspace(path, gp.Subspace.from_basis([1, size]), **options)


WRITERS = [(export, "a.gguf"), (export, "a.safetensors"), (save_subspace, "a.safetensors")]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GEOPROBE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def write_other(kind, file):
    if kind == "weights":
        safetensors.numpy.save_file({"direction.1": np.ones(2), "read": np.ones(2)}, file)
    elif kind == "gguf weights":
        writer = gguf.GGUFWriter(file, "llama")
        writer.add_name("controlvector")
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
    elif kind == "a result's arrays":
        shutil.copyfile(STORED / "contrast-format-1/directions.safetensors", file)
    else:
        file.write_text(kind)


@pytest.mark.parametrize(("write", "name"), WRITERS)
def test_its_own_kind_is_replaced_only_when_asked_and_not_read_only(write, name):
    write(file := Path(name))
    first = file.read_bytes()
    with pytest.raises(gp.InputError, match="already.*--overwrite"):
        write(file, 2)
    file.chmod(0o444)
    with pytest.raises(gp.InputError, match="write-protected"):
        write(file, 2, overwrite=True)
    assert file.read_bytes() == first
    file.chmod(0o600)
    write(file, 2, overwrite=True)
    assert file.read_bytes() != first and stat.S_IMODE(file.stat().st_mode) == 0o600


@pytest.mark.parametrize("other", ["weights", "gguf weights", "a result's arrays", "text", ""])
@pytest.mark.parametrize(("write", "name"), WRITERS)
def test_another_kind_is_never_replaced(write, name, other):
    write_other(other, file := Path(name))
    before = file.read_bytes()
    for overwrite in (False, True):
        with pytest.raises(gp.InputError, match="holds something else"):
            write(file, overwrite=overwrite)
    assert file.read_bytes() == before


@pytest.mark.parametrize(("first", "second"), [(export, save_subspace), (save_subspace, export)])
def test_a_vector_and_a_subspace_do_not_replace_each_other(first, second):
    first("a.safetensors")
    with pytest.raises(gp.InputError, match="replaces only"):
        second("a.safetensors", overwrite=True)


def test_the_files_of_earlier_releases_are_known():
    shutil.copyfile(STORED / "format-1/subspaces/leace.safetensors", "subspace.safetensors")
    save_subspace("subspace.safetensors", overwrite=True)
    about = {"value": "many", "site": "layer 1", "model": "tiny", "sha256": "0"}
    safetensors.numpy.save_file({"direction.1": np.ones(2, "f4")}, "vector.safetensors", about)
    export("vector.safetensors", overwrite=True)


@pytest.mark.parametrize("name", ["a.npy", "a.pt", "a.BIN", "a.json"])
@pytest.mark.parametrize("write", [export, save_subspace])
def test_a_name_of_another_format_is_refused(write, name):
    with pytest.raises(gp.InputError, match=r"end the name .* in .*\.safetensors"):
        write(name)
    assert not Path(name).exists()


def test_a_link_is_judged_and_written_as_the_file_that_it_names():
    Path("link.safetensors").symlink_to("blob")
    save_subspace("link.safetensors")
    save_subspace("link.safetensors", 2, overwrite=True)
    assert Path("link.safetensors").is_symlink() and gp.load_subspace("blob").rank == 1
    write_other("weights", Path("blob"))
    with pytest.raises(gp.InputError, match="holds something else"):
        save_subspace("link.safetensors", overwrite=True)


def test_a_file_that_appears_during_the_writing_stays():
    with pytest.raises(gp.InputError, match="something else"), writing("a", SUBSPACE, True) as file:
        file.write_text("ours")
        Path("a").write_text("theirs")
    assert [path.read_text() for path in Path().iterdir()] == ["theirs"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--export=model.safetensors", "holds something else"),
        ("--export=model.safetensors --overwrite", "holds something else"),
        ("--export=v.gguf", "--overwrite"),
        ("--export=v.npy", "not written as .npy"),
        ("--export=v.gguf --overwrite", "./unread"),
    ],
)
def test_the_command_refuses_before_it_loads_the_model(capsys, flags, cause):
    write_other("weights", Path("model.safetensors"))
    export("v.gguf")
    assert main(["contrast", "--model=./unread", "--value=negative", *flags.split()]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "cause"),
    [("The cat walks.\n", "holds something else"), ("# markers: is\nsg\tpl\nis\tare\n", "unread")],
)
def test_a_word_list_replaces_only_a_word_list(capsys, content, cause):
    Path("words.txt").write_text(content)
    assert main(["lexicon", "--corpus=unread", "--out=words.txt", "--overwrite"]) == 2
    assert cause in capsys.readouterr().err and Path("words.txt").read_text() == content
