"""CSV output escapes formulas and nothing else, in linear time."""

import io
import time

import pandas

from geoprobe.results.rendering.spreadsheet import render_rows


def round_trip_cells(cells):
    text = render_rows([{"cell": cell, "index": index} for index, cell in enumerate(cells)])
    return list(pandas.read_csv(io.StringIO(text), dtype=str, keep_default_na=False)["cell"])


def test_ids_and_labels_are_read_back_unchanged():
    cells = ["007", "False", "true", "1e5", "2024-01-02", "-1", "+0.5", "-1e-3", "1/2", "'quoted"]
    assert round_trip_cells(cells) == cells


def test_formulas_are_escaped():
    cells = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=A1", " \r\n=A1", "-1\n+A1"]
    assert round_trip_cells(cells) == [f"'{cell}" for cell in cells]
    assert render_rows([{"=A1": 1}]).startswith("\ufeff'=A1")


def test_long_cells_take_linear_time():
    cells = ["12 " * 30_000 + "total", " " * 90_000 + "x", "-" + "1" * 90_000 + "x"]
    start_time = time.process_time()
    render_rows([{"cell": cell} for cell in cells])
    assert time.process_time() - start_time < 1
