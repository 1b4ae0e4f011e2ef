"""Every column or key is used, insignificant, or named in a notice or an error."""

import pytest

import geoprobe as gp
from geoprobe.core.errors import without_notices
from geoprobe.data.tables.sources import Header, Source, as_items, read_table
from geoprobe.data.tables.unused import check_unused_columns

SENTENCES = [f"The {noun} was cold." for noun in ["soup", "tea", "room", "sea", "wind", "bed"]]


def collect_column_notices(name, cells, advice=None, call_count=1):
    rows = [{"text": text, name: cell} for text, cell in zip(SENTENCES, cells, strict=True)]
    table = read_table(Source("rows", rows), Header(()))
    with without_notices() as notices:
        for _ in range(call_count):
            check_unused_columns(table, table.rows, ["text"], advice)
    return notices


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("row id", range(6)),
        ("day", [f"2024-03-0{day}" for day in range(1, 7)]),
        ("lang", ["en"] * 6),
        ("blank", [None, "", " ", [], {}, float("nan")]),
    ],
)
def test_insignificant_column_gives_no_notice(name, cells):
    assert collect_column_notices(name, cells, str) == []


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("id", SENTENCES),
        ("notes", SENTENCES),
        ("score", [0.5, 1, 2, 3, 4, 5]),
        ("genre", ["science fiction", "film noir"] * 3),
        ("preamble", ["Answer in one word."] * 6),
    ],
)
def test_metadata_column_is_named_in_a_notice(name, cells):
    (notice,) = collect_column_notices(name, cells, str, call_count=2)
    assert f"ignored the column(s) {name}," in notice


@pytest.mark.parametrize(
    "cells",
    [
        SENTENCES,
        [{"body": [text]} for text in SENTENCES],
        [SENTENCES[0], *[""] * 5],
        [f"今天的汤太冷了{index}" for index in range(6)],
    ],
)
def test_free_text_column_raises_only_with_advice(cells):
    with pytest.raises(gp.InputError, match=r"'extra' holds text .*; pass EXTRA\."):
        collect_column_notices("extra", cells, lambda name: f"pass {name.upper()}")
    assert "extra" in collect_column_notices("extra", cells)[0]


def test_keys_beside_the_rows_are_named():
    rows = [{"text": text} for text in SENTENCES]
    with pytest.warns(gp.Notice, match=r"key\(s\) about,"):
        assert as_items({"about": "A small set.", "data": rows}, "rows") == rows
    with pytest.raises(gp.InputError, match="key 'questions' holds text"):
        as_items({"questions": SENTENCES, "data": rows}, "rows")
