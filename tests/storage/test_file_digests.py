"""A file's digest is cached, and is never stale."""

import hashlib
import os
import time

import pytest

from geoprobe.storage import eviction, file_digests
from geoprobe.storage.file_digests import hash_files


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("GEOPROBE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(file_digests, "MIN_CACHED_BYTES", 0)
    (tmp_path / "weights").write_bytes(b"old")
    return tmp_path / "weights"


def test_digests_are_in_order_and_a_new_file_is_not_cached(path):
    path.with_name("other").write_bytes(b"other")
    expected = [hashlib.sha256(content).digest() for content in (b"old", b"other")]
    assert hash_files([path, path.with_name("other")]) == expected
    assert not eviction.entries()


def test_an_unchanged_file_is_read_once_also_through_a_link(path, monkeypatch):
    monkeypatch.setattr(file_digests, "MIN_CACHED_AGE_SECONDS", 0)
    expected = hash_files([path])
    path.with_name("link").symlink_to(path)
    monkeypatch.delattr(hashlib, "file_digest")
    assert hash_files([path, path.with_name("link")]) == 2 * expected
    assert len(eviction.entries()) == 1


def test_a_rewrite_with_the_same_size_inode_and_mtime_is_hashed_again(path, monkeypatch):
    monkeypatch.setattr(file_digests, "MIN_CACHED_AGE_SECONDS", 0.02)
    time.sleep(0.05)
    status = path.stat()
    hash_files([path])
    assert eviction.entries()
    path.write_bytes(b"new")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    time.sleep(0.05)
    assert hash_files([path]) == [hashlib.sha256(b"new").digest()]
