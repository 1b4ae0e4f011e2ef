"""The same rows give one result in every form, and packed files stay within their limits."""

import datetime
import json
import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import geoprobe as gp
from geoprobe.data.contrasts import statements
from geoprobe.data.contrasts.loading import load_behaviour, load_unrelated
from geoprobe.data.tables import packed, text
from geoprobe.data.tables.cells import decoded
from geoprobe.data.tables.passages import read_text

pytestmark = pytest.mark.filterwarnings("ignore::geoprobe.Notice")

WORD = st.text("abé'", min_size=2, max_size=4).map("w{}".format)
PHRASE = st.lists(
    st.sampled_from(["NA", "null", "été", 'a "b"', "c, d", "e; f", "g\nh", "i\tj", "007", "[k]"]),
    max_size=3,
).map(" ".join)
SEED = st.lists(st.tuples(WORD, PHRASE), min_size=4, max_size=6, unique_by=lambda row: row[0])


def forms_of(rows, folder):
    frame = pandas.DataFrame(rows)
    frame.to_csv(folder / "t.csv", index=False)
    frame.to_csv(folder / "t.tsv", sep="\t")
    frame.to_csv(folder / "windows.csv", sep=";", encoding="utf-8-sig", lineterminator="\r\n")
    frame.to_json(folder / "t.jsonl", orient="records", lines=True)
    for orient in ("columns", "index", "split"):
        frame.to_json(folder / f"{orient}.json", orient=orient)
    frame.to_parquet(folder / "t.parquet")
    frame.to_excel(folder / "t.xlsx", index=False)
    with_arrays = pandas.read_parquet(folder / "t.parquet")
    with_arrays.to_csv(folder / "arrays.csv", index=False)
    return [rows, frame, with_arrays, pyarrow.Table.from_pylist(rows), *sorted(folder.iterdir())]


def word_list(seed):
    rows = [{"id": n, "one": word, "many": f"{word}s"} for n, (word, _) in enumerate(seed)]
    lexemes = tuple((word, f"{word}s") for word, _ in seed)
    return rows, lambda source: gp.load_concept(source).lexemes, lexemes


def examples(seed):
    rows = [
        {"prompt": f" {word} {phrase}.", "target": "is", "group": n // 2, "n": n or None}
        for n, (word, phrase) in enumerate(seed)
    ]

    def read(source):
        found = gp.read_examples(source, gp.load_concept({"sg": ["is"], "pl": ["are"]}))
        return [(e.context, e.group, e.extra["n"]) for e in found]

    return rows, read, [(r["prompt"], str(r["group"]), str(r["n"] or "")) for r in rows]


def pairs(seed):
    rows = [
        {"base": f"{word} {phrase} x", "source": f"{word}s {phrase} x", "base_answer": [word, "y"]}
        | {"source_answer": 1800.0 + n}
        for n, (word, phrase) in enumerate(seed)
    ]

    def read(source):
        found = gp.load_task(source).pairs
        return [(p.base.text, p.base.answer.members, p.source.answer) for p in found]

    wanted = [
        (r["base"], (f" {r['base_answer'][0]}", " y"), f" {1800 + n}") for n, r in enumerate(rows)
    ]
    return rows, read, wanted


def samples(seed):
    rows = [{"town": word, "year": 1800 + n if n else None} for n, (word, _) in enumerate(seed)]

    def read(source):
        task = gp.load_task({"templates": ["{town} from"], "samples": source})
        return {pair.base.subject: pair.base.answer for pair in task.pairs}

    return rows, read, {row["town"]: f" {row['year']}" for row in rows[1:]}


def contrasts(seed):
    rows = [
        {"prompt": [{"role": "user", "content": f"{word} {phrase}?"}]}
        | {
            "kind": f"Yes, {word}.",
            "rude": f"No, {word}!",
            "when": datetime.date(2024, 1, n + 1).isoformat(),
        }
        for n, (word, phrase) in enumerate(seed)
    ]
    wanted = [((("user", r["prompt"][0]["content"]),), (r["kind"], r["rude"])) for r in rows]
    return rows, lambda source: [row[:2] for row in load_behaviour(source).rows], wanted


def unrelated(seed):
    rows = [{"id": n, "prompt": f"{n} {word} {phrase}?"} for n, (word, phrase) in enumerate(seed)]
    return rows, load_unrelated, [row["prompt"] for row in rows]


def passages(seed):
    rows = [{"review": f"{word} {phrase}.", "stars": n} for n, (word, phrase) in enumerate(seed)]
    return rows, read_text, [row["review"] for row in rows]


@pytest.mark.parametrize(
    "make", [word_list, examples, pairs, samples, contrasts, unrelated, passages]
)
@settings(max_examples=6, phases=[Phase.generate])
@given(SEED)
def test_the_same_rows_give_one_result_in_every_form(tmp_path_factory, make, seed):
    rows, read, wanted = make(seed)
    for form in forms_of(rows, tmp_path_factory.mktemp("forms")):
        assert read(form) == wanted, form


@given(st.lists(st.text("a'\" \\,[]1", max_size=5), min_size=1, max_size=4))
def test_a_list_is_decoded_however_a_program_printed_it(words):
    for printed in (json.dumps(words), str(words), str(np.array(words, object))):
        assert decoded(printed) == words


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_has_titles_notes_and_errors_that_name_its_rows(tmp_path):
    table = [["My rows, 2024"], [], [None, "Context", "Fact"], [None, "Two\nlines", "is"]]
    path = workbook(tmp_path / "a.xlsx", About=[["Made by", "hand"]], Rows=table)
    number = gp.load_concept("verbal-number")
    assert [e.context for e in gp.read_examples(path, number)] == ["Two\nlines"]
    workbook(path, Rows=[*table, [None, "It", "['is', 'was']"]])
    with pytest.raises(gp.InputError, match="sheet 'Rows', row 5: expected one word under 'fact'"):
        gp.read_examples(path, number)
    workbook(path, Train=table, Test=table)
    with pytest.raises(gp.InputError, match="tables in sheet 'Train' and sheet 'Test'"):
        gp.read_examples(path, number)


def test_a_workbook_past_the_limit_is_never_opened(tmp_path, monkeypatch):
    path = workbook(tmp_path / "a.xlsx", Rows=[["text"], ["Some words."]])
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/big.xml", " " * 200_000)
    monkeypatch.setattr(packed, "MAX_WORKBOOK_BYTES", 100_000)
    monkeypatch.setattr(openpyxl, "load_workbook", None)
    with pytest.raises(gp.InputError, match="unpacks to over 100,000 bytes"):
        read_text(path)


@pytest.mark.parametrize(
    ("module", "limit", "unit"),
    [(text, "MAX_LINES", "rows"), (packed, "MAX_CELLS", "cells"), (text, "MAX_BYTES", "bytes")],
)
def test_a_parquet_file_past_a_limit_is_never_opened(tmp_path, monkeypatch, module, limit, unit):
    pandas.DataFrame({"text": list(map(str, range(200)))}).to_parquet(tmp_path / "a.parquet")
    monkeypatch.setattr(module, limit, 100)
    monkeypatch.setattr(pyarrow.parquet, "ParquetFile", None)
    with pytest.raises(gp.InputError, match=f"unpacks to over 100 {unit}"):
        read_text(tmp_path / "a.parquet")


def test_copies_of_one_text_count_without_being_made(tmp_path):
    copies = pyarrow.DictionaryArray.from_arrays(np.zeros(100_000, np.int32), ["x" * 100_000])
    pyarrow.parquet.write_table(pyarrow.table({"text": copies}), tmp_path / "a.parquet")
    with pytest.raises(gp.InputError, match="unpacks to over 4,294,967,296 bytes"):
        read_text(tmp_path / "a.parquet")


def test_one_long_statement_costs_only_its_own_words():
    def peak(words):
        rows = [statements.Statement(f"Town {n // 2} is {n}.", str(n % 2), "") for n in range(400)]
        rows += [statements.Statement("so " * words + end, end, "") for end in "01"]
        tracemalloc.start()
        assert len(statements.paired_statements(rows, ["0", "1"])) == 201
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(20_000) < 10 * peak(2_000)
