import concurrent.futures
import itertools
import time
from pathlib import Path

import numpy as np
import pytest

import geoprobe as gp
from geoprobe.cli.main import main
from geoprobe.storage import cache
from geoprobe.storage.cache import cached


@pytest.fixture
def stage(tmp_path, monkeypatch):
    """Gives the number of the call that computed its result."""
    monkeypatch.setenv("GEOPROBE_CACHE", str(tmp_path))
    calls = itertools.count()

    def call(settings, **options):
        return cached("states", settings, lambda: {"a": np.full(9000, next(calls))}, **options)[
            "a"
        ][0]

    return call


def test_the_key_covers_settings_and_arrays(stage):
    found = [stage(1), stage(2), stage(1, inputs={"x": [1]}), stage(1, inputs={"x": [2]}), stage(1)]
    assert found == [0, 1, 2, 3, 0] and stage(1, enabled=False) == 4


@pytest.mark.parametrize("damage", [lambda b: b[:100], lambda b: b[:-1] + b"x", lambda b: b""])
def test_a_damaged_entry_is_rebuilt(stage, tmp_path, damage):
    stage(1)
    (entry,) = tmp_path.glob("states/*")
    entry.write_bytes(damage(entry.read_bytes()))
    with pytest.warns(gp.Notice, match="rebuilt"):
        assert stage(1) == 1
    assert stage(1) == 1


@pytest.mark.filterwarnings("error::geoprobe.Notice")
def test_writers_at_once_never_show_a_reader_half_an_entry(stage, tmp_path):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(stage, np.repeat(range(20), 8).tolist()))
    assert len(list(tmp_path.glob("states/*"))) == 20


def test_an_unwritable_cache_costs_nothing_but_a_notice(stage, tmp_path):
    (tmp_path / "states").touch()
    with pytest.warns(gp.Notice, match="cannot be written"):
        assert stage(1) == 0


def test_the_key_follows_the_code_and_not_where_it_lies(tmp_path):
    (tmp_path / "deep/er").mkdir(parents=True)
    (tmp_path / "a.py").write_text("a = 1")
    (tmp_path / "b.py").write_text("b = 1")
    before = cache.code_digest(tmp_path)
    moved = (tmp_path / "a.py").rename(tmp_path / "deep/er/z.py")
    assert cache.code_digest(tmp_path) == before
    moved.write_text("a = 2")
    assert cache.code_digest(tmp_path) != before


@pytest.mark.parametrize("library", ["jax", "flax", "torch", "transformers"])
def test_another_version_of_a_library_is_another_key(stage, monkeypatch, library):
    assert [stage(1), stage(1)] == [0, 0]
    version = cache._version
    monkeypatch.setattr(cache, "_version", lambda name: "0" if name == library else version(name))
    monkeypatch.setattr(cache, "_environment", cache._environment.__wrapped__)
    assert stage(1) == 1


def test_the_least_recently_used_entry_goes_first(stage, monkeypatch):
    monkeypatch.setenv("GEOPROBE_CACHE_GIB", str(2.5 * 72_000 / 2**30))
    found = []
    for settings in (1, 2, 1, 3, 1, 2):
        found.append(stage(settings))
        time.sleep(0.02)  # a file system's clock is coarse
    assert found == [0, 1, 0, 2, 0, 3]
    monkeypatch.setenv("GEOPROBE_CACHE_GIB", "10 GB")
    with pytest.raises(gp.InputError, match="GEOPROBE_CACHE_GIB"):
        stage(1)


def test_clearing_spares_what_is_not_ours(stage, tmp_path, capsys):
    stage(1)
    mine = [tmp_path / "states/mine.safetensors", tmp_path / "notes.txt"]
    for path in mine:
        path.touch()
    assert main(["cache"]) == 0 and "states  1 files  0.1 MiB" in capsys.readouterr().out
    assert main(["cache", "--clear"]) == 0
    assert set(filter(Path.is_file, tmp_path.rglob("*"))) == set(mine)
