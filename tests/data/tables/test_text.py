import gzip

import pytest

from geoprobe.core.errors import InputError
from geoprobe.data.tables import text
from geoprobe.data.tables.passages import read_text


def test_lines_are_clean(tmp_path):
    path = tmp_path / "a.txt"
    path.write_bytes("\ufeff cafe\u0301 \r\n\r\n \nnull".encode())
    assert read_text(path) == ["café", "null"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", b"caf\xe9", "not UTF-8"),
        ("a.txt", b"a" * 1_000_001, "line 1: longer than the limit"),
        ("a.txt.gz", gzip.compress(b"some text")[:-9], "damaged gzip"),
        ("a.txt.gz", b"some text", "damaged gzip"),
        ("a.txt.gz", gzip.compress(b"\n" * 10_000_001), "limit of 10,000,000 lines"),
    ],
    ids=["empty", "latin-1", "long line", "cut short", "not gzip", "many lines"],
)
def test_refusals(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_text(tmp_path / name)


def test_the_size_limit_counts_unpacked_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 1000)
    (tmp_path / "a.gz").write_bytes(gzip.compress(b"word " * 1000))
    with pytest.raises(InputError, match="over the limit"):
        read_text(tmp_path / "a.gz")


def test_a_missing_file(tmp_path):
    with pytest.raises(InputError, match="Cannot read .*absent.txt"):
        read_text(tmp_path / "absent.txt")
