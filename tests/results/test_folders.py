"""Saving never loses a file that is not provably geoprobe's."""

import dataclasses
import errno
import json
import os
import shlex
import shutil
import stat
import tempfile
from pathlib import Path

import pytest

import geoprobe as gp
from geoprobe.cli.main import main
from geoprobe.results.base import load_result
from geoprobe.results.storage import directories as folders
from geoprobe.results.storage import ownership
from geoprobe.results.storage.envelope import write_record

pytestmark = pytest.mark.quick

HERE = Path(__file__).parent
RUN = gp.load_run(HERE / "format-2")
VIEWS = {"report.html": b"page", "figures/a.svg": b"figure"}


def save(directory, overwrite=True, views=VIEWS, run=RUN):
    folders.write_directory(directory, "run", lambda new: write_record(run, new, views), overwrite)


@pytest.fixture
def directory(tmp_path):
    save(tmp_path / "run")
    return tmp_path / "run"


def read_contents(directory):
    return {p.relative_to(directory): p.read_bytes() for p in directory.rglob("*") if p.is_file()}


@pytest.mark.filterwarnings("error::geoprobe.Notice")
def test_an_earlier_run_is_replaced_only_when_asked_and_keeps_its_modes(directory):
    with pytest.raises(gp.InputError, match="overwrite"):
        save(directory, overwrite=False)
    modes = {directory: 0o700, directory / "subspaces": 0o750, directory / "results.json": 0o600}
    for path, mode in modes.items():
        path.chmod(mode)
    (directory / ".DS_Store").write_text("the Finder's")
    before = set(directory.parent.rglob("*"))
    save(directory)
    assert {path: stat.S_IMODE(path.stat().st_mode) for path in modes} == modes
    assert set(directory.parent.rglob("*")) == before
    save(directory, views={})
    assert (
        not (directory / "figures").exists() and gp.load_run(directory).to_rows() == RUN.to_rows()
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda directory: (directory / "subspaces/mine.safetensors").write_text("keep"),
        lambda directory: (directory / "figures/mine.pdf").write_text("keep"),
        lambda directory: (directory / "mine").symlink_to(HERE),
        lambda directory: (directory / "mine").symlink_to("nowhere"),
        lambda directory: (directory / "mine").mkdir(),
    ],
)
@pytest.mark.filterwarnings("error::geoprobe.Notice")
def test_anything_of_the_users_stays_where_it_is(directory, make):
    make(directory)
    (user_file,) = directory.rglob("mine*")
    before = user_file.lstat()
    save(directory)
    assert user_file.lstat() == before


@pytest.mark.parametrize("name", ["report.html", "figures"])
@pytest.mark.parametrize("is_link", [True, False])
def test_what_is_in_the_way_is_moved_and_no_link_is_followed(tmp_path, name, is_link):
    save(directory := tmp_path / "run", views={})
    user_file = tmp_path / "paper" if is_link else directory / name
    if is_link == (name == "figures"):  # a link to what the result needs, or else what it does not
        folders.write_files(user_file, {"a.svg": b"mine"})
    else:
        user_file.write_bytes(b"mine")
    if is_link:
        (directory / name).symlink_to(user_file)
    with pytest.warns(gp.Notice, match="kept in"):
        save(directory)
    assert (directory / "replaced-1" / name).exists() and b"mine" in read_contents(
        tmp_path
    ).values()
    assert {name: (directory / name).read_bytes() for name in VIEWS} == VIEWS


def test_a_manifest_that_names_files_elsewhere_removes_none(directory, tmp_path):
    (user_file := tmp_path / "mine").write_text("keep")
    (directory / "link").symlink_to(tmp_path)
    hashes = dict.fromkeys(["../mine", "link/mine", str(user_file)], ownership.hash_file(user_file))
    hashes |= ownership.read_manifest(directory)
    (directory / ".geoprobe.json").write_text(json.dumps({"geoprobe_sha256": hashes}))
    save(directory)
    assert user_file.read_text() == "keep"


@pytest.mark.parametrize("by", ["name", "link", "."])
def test_the_directory_itself_stays_as_a_shell_or_a_mount_needs(directory, monkeypatch, by):
    (directory.parent / "link").symlink_to(directory)
    monkeypatch.chdir(directory if by == "." else directory.parent)
    identity = directory.stat().st_ino
    save("run" if by == "name" else by, views={"report.html": b"new"})
    assert (
        directory / "report.html"
    ).read_bytes() == b"new" and directory.stat().st_ino == identity
    assert (directory.parent / "link").is_symlink()


STORED = {"run": "format-1"} | {k: f"{k}-format-1" for k in ("trace", "circuit", "contrast")}


@pytest.mark.parametrize("old", [*STORED, "comparison"])
def test_a_result_replaces_only_its_own_kind_and_says_so_first(tmp_path, capsys, old):
    directory = tmp_path / "old"
    if old == "comparison":
        gp.compare(RUN, RUN).save(directory)
    else:
        shutil.copytree(HERE / STORED[old], directory)
    commands = {kind: [kind, "--model=./unread"] for kind in ("trace", "circuit", "contrast")}
    commands |= {"run": ["probe", "--model=./unread"], "comparison": ["compare", "unread", "b"]}
    before = read_contents(directory)
    for kind, command in commands.items():
        assert (
            main([*command, f"--out={directory}", "--overwrite", *["--nocache"] * (kind in STORED)])
            == 2
        )
        assert ("unread" if kind == old else f"holds a {old}, and") in capsys.readouterr().err
    for kind in STORED.keys() - {old}:
        assert main(["report", str(HERE / STORED[kind]), f"--out={directory}", "--overwrite"]) == 2
        with pytest.raises(gp.InputError, match=f"holds a {old}, and a {kind} replaces only"):
            load_result(HERE / STORED[kind]).save(directory, overwrite=True)
    assert read_contents(directory) == before


def test_an_export_inside_its_result_can_be_repeated(tmp_path, monkeypatch):
    actual = gp.load_contrast(HERE / "contrast-format-1")
    monkeypatch.setattr("geoprobe.studies.common.command.open_model", lambda *_: None)
    monkeypatch.setattr("geoprobe.studies.contrast.study.ContrastCommand.run", lambda *_: actual)
    monkeypatch.setattr(gp.Contrast, "render_views", lambda _: VIEWS)
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": f"The {n} cats", "one": "is", "many": "are"} for n in range(20)]
    Path("rows.json").write_text(json.dumps(rows))
    command = "contrast --rows rows.json --nocache --out r --export r/v.gguf --value many"
    assert [main(f"{command} --overwrite".split()) for _ in range(2)] == [0, 0]
    assert Path("r/v.gguf").exists() and not Path("r/replaced-1").exists()


def test_a_listing_of_the_users_own_proves_nothing(tmp_path):
    (tmp_path / "results.json").write_text(json.dumps({"format": 1, "files": ["report.html"]}))
    (tmp_path / "report.html").write_text("mine")
    before = read_contents(tmp_path)
    with pytest.raises(gp.InputError, match="holds something else"):
        save(tmp_path)
    assert read_contents(tmp_path) == before


@pytest.mark.parametrize("name", ["results.json", "report.html", ".geoprobe.json"])
def test_a_damaged_or_edited_file_is_replaced_and_kept(directory, name):
    (directory / name).write_text("changed")
    with pytest.warns(gp.Notice, match="kept in"):
        save(directory)
    save(directory)
    assert (directory / "replaced-1" / name).read_text() == "changed"
    assert gp.load_run(directory).to_rows() == RUN.to_rows()


def test_a_run_that_lost_its_subspaces_can_be_replaced(directory):
    (directory / "subspaces/leace.safetensors").unlink()
    save(directory)
    assert gp.load_run(directory).verdict


def test_a_run_of_format_1_can_be_replaced(tmp_path):
    old = Path(shutil.copytree(HERE / "format-1", tmp_path / "old"))
    with pytest.warns(gp.Notice, match="earlier release"):
        save(old)
    assert gp.load_run(old).verdict.supported
    assert read_contents(old / "replaced-1") == read_contents(HERE / "format-1")


@pytest.mark.parametrize("name", ["", "subspaces", "results.json"])
def test_a_write_protected_run_stays(directory, name):
    (directory / name).chmod(0o555)
    with pytest.raises(gp.InputError, match="write-protected"):
        save(directory)


def test_an_empty_directory_needs_no_right_to_its_parent(tmp_path, monkeypatch):
    (tmp_path / "own").mkdir()
    changed, access = tmp_path.stat().st_mtime_ns, os.access
    monkeypatch.setattr(os, "access", lambda path, mode: path != tmp_path and access(path, mode))
    save(tmp_path / "own", overwrite=False)
    assert gp.load_run(tmp_path / "own").verdict and tmp_path.stat().st_mtime_ns == changed


@pytest.fixture
def unsaved(tmp_path, monkeypatch):
    """Where a failed save leaves its copy. The figures, which are slow, are not drawn."""
    monkeypatch.setenv("GEOPROBE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(gp.Run, "render_views", lambda run: VIEWS)
    return tmp_path / "cache/unsaved"


def test_two_runs_that_race_for_one_directory_both_survive(
    directory, tmp_path, unsaved, monkeypatch
):
    def create_views(_run):
        shutil.copytree(directory, tmp_path / "race")
        return VIEWS

    monkeypatch.setattr(gp.Run, "render_views", create_views)
    with pytest.raises(gp.InputError, match="(?s)holds a run already.*The run is kept in"):
        RUN.save(tmp_path / "race")
    saved = [tmp_path / "race", *unsaved.iterdir()]
    assert [gp.load_run(path).to_rows() for path in saved] == [RUN.to_rows()] * 2


def test_a_result_outlives_a_figure_that_cannot_be_drawn(tmp_path, unsaved, monkeypatch):
    monkeypatch.setattr(gp.Run, "render_views", lambda run: 1 / 0)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError, match="The run is kept in"):
            RUN.save(tmp_path / "run")
    (copy,) = unsaved.iterdir()
    assert gp.load_run(copy).to_rows() == RUN.to_rows() and os.listdir(tmp_path) == ["cache"]


@pytest.mark.parametrize(
    ("full", "copy_path"),
    [(["disk"], "cache"), (["disk", "cache"], "temp"), (["disk", "cache", "temp"], None)],
)
def test_a_disk_that_fills_up(directory, tmp_path, unsaved, monkeypatch, capsys, full, copy_path):
    def write_little(path, content, write=Path.write_bytes):
        if len(content) > 100 and any(path.is_relative_to(tmp_path / name) for name in full):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, content)

    (tmp_path / "disk").mkdir()
    monkeypatch.setattr(Path, "write_bytes", write_little)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    assert main(["report", str(directory), f"--out={tmp_path}/disk/run"]) == 2
    output = capsys.readouterr()
    assert output.out.strip() == repr(RUN) and not os.listdir(tmp_path / "disk")
    if copy_path is None:
        assert "No copy" in output.err
        return
    _, *advice, _ = shlex.split(output.err.split("`")[1])
    assert Path(advice[1]).is_relative_to(tmp_path / copy_path)
    assert main([*advice, str(tmp_path / "again")]) == 0
    assert read_contents(tmp_path / "again").keys() == read_contents(directory).keys()
    assert gp.load_run(tmp_path / "again").to_rows() == RUN.to_rows()


INVALID_PATHS = ["file/below", "loop/below", "new/" + "n" * 300, "~no-such-user/run", "nul\0", ""]


@pytest.mark.parametrize(
    "destination", INVALID_PATHS, ids=lambda destination: repr(destination[:9])
)
def test_a_bad_place_is_refused_before_any_work(tmp_path, monkeypatch, capsys, destination):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    Path("loop").symlink_to("loop")
    commands = [[name, "--model=./unread"] for name in ("probe", "trace", "circuit", "contrast")]
    commands += [["compare", "unread", "unread"], ["report", "unread"]]
    for command in [*commands, ["lexicon", "--corpus=unread"]]:
        assert main([*command, f"--out={destination}"]) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert "unread" not in line and (destination[:3] or "--out") in line
    with pytest.raises(gp.InputError):
        gp.save_subspace(destination, RUN.methods["leace"].subspace)
    assert sorted(os.listdir()) == ["file", "loop"]


def test_a_disk_that_is_full_already_is_refused(tmp_path, monkeypatch):
    def full(_path, _content):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(Path, "write_bytes", full)
    for destination in (tmp_path, tmp_path / "new/run"):
        with pytest.raises(gp.InputError, match="No space left"):
            folders.check_destination(destination, "run", overwrite=False)
    assert not os.listdir(tmp_path)


def test_long_names_and_names_that_are_not_utf8_are_saved(tmp_path, unsaved):
    run = dataclasses.replace(RUN, notes=[os.fsdecode(b"caf\xe9.tsv")])
    run.save(tmp_path / ("é" * 125))
    assert gp.load_run(tmp_path / ("é" * 125)).notes == run.notes


@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        ("--export=.", "is a folder"),
        ("--export=v.gguf --methods=do", "adds a vector"),
        ("--export=v.gguf --layers=0", "layer 0"),
        ("--export=a --out=a/b", "needs the path"),
        ("--export=a/directions.safetensors --out=a", "needs the path"),
        ("--export=a/v.safetensors --out=a --layers=0", "./unread"),
    ],
)
def test_an_export_is_checked_before_the_model(
    tmp_path, monkeypatch, capsys, flags, expected_message
):
    monkeypatch.chdir(tmp_path)
    assert main(["contrast", "--model=./unread", "--value=negative", *flags.split()]) == 2
    assert expected_message in capsys.readouterr().err and not os.listdir()
