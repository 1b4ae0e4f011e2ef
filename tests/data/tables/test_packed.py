"""Parquet files, their shards and workbooks give the cells' own values."""

import json
import types

import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

import geoprobe as gp
from geoprobe.data.labelled.loading import load_labelled
from geoprobe.data.tables import packed
from geoprobe.data.tables.passages import read_text

TEXTS = ["x = 1\r\ny = 2", "Plain words", "A _x0041_ b"]


def write_parquet(path, columns, metadata=None):
    path.parent.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), path)
    return path


def test_carriage_returns_are_kept(tmp_path):
    assert read_text(write_parquet(tmp_path / "a.parquet.gzip", {"text": TEXTS})) == TEXTS
    workbook = openpyxl.Workbook()
    for text in ["text", *TEXTS]:
        workbook.active.append([text.replace("\r", "_x000D_")])
    workbook.save(tmp_path / "a.xlsx")
    assert read_text(tmp_path / "a.xlsx") == TEXTS


def test_class_labels_get_their_names(tmp_path):
    class Dataset(list):
        features = types.MappingProxyType({"label": types.SimpleNamespace(names=["neg", "pos"])})

    features = {"label": {"names": ["neg", "pos"], "_type": "ClassLabel"}, "tags": [{}]}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    path = write_parquet(tmp_path / "a.parquet", {"text": TEXTS, "label": [1, -1, 0]}, metadata)
    table = pyarrow.parquet.read_table(path)
    for source in (path, table, Dataset(table.to_pylist())):
        with pytest.warns(gp.Notice, match="left out 1 rows that have no label"):
            assert [row.label for row in load_labelled(source, "rows", {}).rows] == ["pos", "neg"]


def test_shards_are_read_in_order_and_splits_are_never_mixed(tmp_path):
    for index, text in zip((1, 2, 10), TEXTS, strict=True):
        write_parquet(tmp_path / f"train-{index}.parquet", {"text": [text]})
    (tmp_path / "_SUCCESS").touch()
    test_path = write_parquet(tmp_path / "test-1.parquet", {"text": ["Held out"]})
    with pytest.raises(gp.InputError, match=r"several tables \(test, train\); pass one file"):
        read_text(tmp_path)
    assert read_text(test_path) == ["Held out"]
    test_path.rename(tmp_path / "extra.csv")
    with pytest.warns(gp.Notice, match="ignored extra.csv"):
        assert read_text(tmp_path) == TEXTS


def test_columns_of_arrays_and_bytes_are_not_unpacked(tmp_path, monkeypatch):
    chats = [[{"role": "user", "content": text}] for text in TEXTS]
    columns = {"messages": chats, "label": list("aba"), "vector": list(np.ones((3, 400)))}
    columns |= {"input_ids": list(np.ones((3, 400), int)), "image": [b"\xff"] * 3}
    path = write_parquet(tmp_path / "a.parquet", columns)
    monkeypatch.setattr(packed, "MAX_CELLS", 100)
    with pytest.warns(gp.Notice, match=r"ignored the column\(s\) image, input_ids, vector,"):
        rows = packed.read_parquet("a", [path])
    assert rows == [{"messages": c, "label": v} for c, v in zip(chats, "aba", strict=True)]
