"""Tables of texts, which the terminal, the pages and LaTeX all show."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from geoprobe.results.rendering.columns import Column, format_cell, get_column


class ReportTable(NamedTuple):
    """Named rows, with a (value, interval) pair of texts in each cell."""

    title: str
    columns: list[Column]
    rows: list[tuple[str, list[tuple[str, str]]]]


def attach_legends(
    tables: Sequence[ReportTable],
) -> list[tuple[ReportTable, list[tuple[str, str]]]]:
    """Pairs each table with its legend, a list of (labels, meaning) for its columns.

    A meaning that an earlier table has explained is left out.
    """
    explained: set[str] = set()
    pairs = []
    for table in tables:
        legend = []
        for meaning in dict.fromkeys(c.meaning for c in table.columns):
            if meaning and meaning not in explained:
                labels = "; ".join(c.label for c in table.columns if c.meaning == meaning)
                legend.append((labels, meaning))
                explained.add(meaning)
        pairs.append((table, legend))
    return pairs


def build_table(
    title: str, fields: Sequence[str | Column], rows: Mapping[str, Mapping[str, Any]]
) -> ReportTable:
    """Builds a table of the named `rows`. Fields that no row has are omitted."""
    columns = [c for c in map(get_column, fields) if any(c.field in row for row in rows.values())]
    cells = [
        (name, [format_cell(row, c.field, c.unit) for c in columns]) for name, row in rows.items()
    ]
    return ReportTable(title, columns, cells)
