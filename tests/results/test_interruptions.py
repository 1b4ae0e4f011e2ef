"""A save that is stopped before or after any one of its file operations loses nothing."""

import builtins
import contextlib
import dataclasses
import io
import itertools
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

import geoprobe as gp
from geoprobe.results.base import load_result
from geoprobe.results.storage import directories as folders
from geoprobe.results.storage import ownership
from tests.results.test_folders import HERE, RUN, read_contents, save

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore::geoprobe.Notice")]

OLD = dataclasses.replace(RUN, notes=["old"])
NEW = dataclasses.replace(
    RUN, notes=["new"], examples=RUN.examples[1:], methods={"inlp": RUN.methods["leace"]}
)
OLD_VIEWS = {"report.html": b"old page", "table.tex": b"old table", "figures/old.svg": b"old"}
NEW_VIEWS = {"report.html": b"new page", "table.tex": b"new table", "figures/new.svg": b"new"}
USERS_FILES = {"notes.txt": b"my notes", "figures/mine.pdf": b"my plot", "table.tex": b"my edit"}
CHANGES = [(os, name) for name in ("rename", "replace", "unlink", "rmdir", "mkdir", "chmod")]
OPENINGS = [(io, "open"), (builtins, "open")]


@contextlib.contextmanager
def around_every_operation(action):
    """Calls `action` just before and just after each call that changes the file system."""
    acting = False

    def act():
        nonlocal acting
        if not acting:
            acting = True
            try:
                action()
            finally:
                acting = False

    def watched(operation, opens):
        def call(*arguments, **options):
            if opens and "wb" not in arguments[1:2]:
                return operation(*arguments, **options)
            act()
            result = operation(*arguments, **options)
            with contextlib.ExitStack() as on_error:
                if opens:
                    on_error.enter_context(result)
                act()
                on_error.pop_all()
            return result

        return call

    with pytest.MonkeyPatch.context() as patch:
        for module, name in CHANGES + OPENINGS:
            patch.setattr(module, name, watched(getattr(module, name), name == "open"))
        yield


def after_each_interrupt(start, work):
    """Yields a copy of the folder `start` for each point at which Ctrl-C can stop `work` on it."""
    for point in itertools.count():
        place, points = shutil.copytree(start, f"{start}-{point}"), itertools.count()

        def interrupt(point=point, points=points):
            if next(points) == point:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt), around_every_operation(interrupt):
            work(Path(place))
        if next(points) <= point:
            return
        yield Path(place)


def after_each_kill(start, work):
    """Copies of the folder `start` as it is at each point of `work`, since a kill runs no code."""
    copies, states = [], []

    def copy():
        if (state := (read_contents(start), set(start.rglob("*")))) not in states:
            states.append(state)
            copies.append(shutil.copytree(start, Path(f"{start}-{len(copies)}")))

    with around_every_operation(copy):
        work(start)
    return copies


def visible(directory):
    """The files but for scratch ones, in a form that two saves of one result share."""
    actual = {
        Path(re.sub(r"replaced-\d+", "replaced-N", str(path))): data
        for path, data in read_contents(directory).items()
        if ".partial" not in str(path)
    }
    for path, data in actual.items():
        if path.suffix == ".safetensors":  # its metadata comes in any order
            actual[path] = bytes(sorted(data))
        elif path.name == ownership.MANIFEST:
            place = directory / path.parent
            hashes = ownership.read_manifest(place).items()
            actual[path] = str(
                [(n, ownership.hash_file(place / n) == expected) for n, expected in hashes]
            )
    return actual


def save_new(place):
    save(place / "run", run=NEW, views=NEW_VIEWS)


@pytest.fixture
def start(tmp_path):
    """A folder with the old run, to which its user has added files, and of which one is edited."""
    save(tmp_path / "start/run", run=OLD, views=OLD_VIEWS)
    folders.write_files(tmp_path / "start/run", USERS_FILES)
    return tmp_path / "start"


@pytest.fixture
def finished(start, tmp_path):
    """What that folder holds after a save that nothing stops."""
    save_new(shutil.copytree(start, tmp_path / "finished"))
    actual = visible(tmp_path / "finished")
    assert set(USERS_FILES.values()) < set(actual.values()) and b"old" not in actual.values()
    return actual


def test_after_ctrl_c_the_directory_holds_exactly_the_old_result_or_the_new(start, finished):
    old, outcomes = visible(start), set()
    for place in after_each_interrupt(start, save_new):
        assert visible(place) in (old, finished)
        outcomes.update(load_result(place / "run").notes)
    assert outcomes == {"old", "new"}


def test_after_a_kill_a_load_finds_one_whole_result_and_a_save_finishes(start, finished):
    outcomes = []
    for place in after_each_kill(start, save_new):
        before, actual = read_contents(place), load_result(place / "run")
        expected = NEW if actual.notes == NEW.notes else OLD
        assert (actual.to_rows(), actual.examples) == (expected.to_rows(), expected.examples)
        assert read_contents(place) == before  # so it also loads where it is read-only
        with pytest.raises(gp.InputError, match="holds a run already"):
            save(place / "run", overwrite=False)
        save_new(place)
        assert visible(place) == finished
        outcomes += actual.notes
    assert (outcomes[0], outcomes[-1]) == ("old", "new") and outcomes == sorted(outcomes)[::-1]


@pytest.mark.parametrize("exists", [False, True])
def test_a_first_save_that_is_killed_leaves_the_result_or_a_free_place(tmp_path, exists):
    (tmp_path / "start" / ("run" if exists else "")).mkdir(parents=True)
    for place in after_each_kill(tmp_path / "start", save_new):
        try:
            assert gp.load_run(place / "run").to_rows() == NEW.to_rows()
        except gp.InputError:
            save(place / "run", overwrite=False)


def test_a_redrawing_that_is_killed_keeps_the_result_and_the_users_files(start):
    for place in after_each_kill(start, lambda at: folders.replace_views(at / "run", NEW_VIEWS)):
        assert gp.load_run(place / "run").notes == ["old"]
        assert set(USERS_FILES.values()) < set(read_contents(place).values())


@pytest.mark.parametrize("stopped", [after_each_interrupt, after_each_kill])
def test_a_single_file_is_the_old_one_or_the_new(tmp_path, stopped):
    def save_plane(place):
        gp.save_subspace(place / "s.safetensors", plane, overwrite=True)

    line, plane = (gp.Subspace.from_basis(basis) for basis in ([1, 0], [[1, 0], [0, 1], [0, 0]]))
    gp.save_subspace(tmp_path / "start/s.safetensors", line)
    places = stopped(tmp_path / "start", save_plane)
    assert {gp.load_subspace(place / "s.safetensors").rank for place in places} == {1, 2}


@pytest.mark.parametrize("moved", ["results.json", "pools.safetensors"])
def test_what_an_earlier_release_left_is_named_and_never_removed(tmp_path, moved):
    """It moved the old files to a hidden folder one by one, and then moved the new ones in."""
    directory = shutil.copytree(HERE / "format-2", tmp_path / "my run")
    (hidden := directory / ".old.0123.partial").mkdir()
    (directory / moved).rename(hidden / moved)
    with pytest.raises(gp.InputError, match="A save was interrupted") as raised:
        load_result(directory)
    subprocess.run(shlex.split(raised.value.__notes__[0].split("`")[1]), check=True)
    assert load_result(directory).to_rows() == RUN.to_rows()
    save(directory)
    assert (hidden / moved).exists()
