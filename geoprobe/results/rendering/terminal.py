"""Renders a result as plain text. Control characters are escaped before the layout."""

import textwrap
from collections.abc import Sequence

from geoprobe.core.display import visible
from geoprobe.results.rendering.tables import ReportTable, attach_legends
from geoprobe.results.verdict import Verdict

_MAX_TABLE_WIDTH = 110


def wrap_paragraph(text: str, subsequent_indent: str = "") -> str:
    """Wraps a paragraph at 100 characters."""
    return textwrap.fill(
        visible(text), 100, subsequent_indent=subsequent_indent, break_on_hyphens=False
    )


def flatten_text(text: str) -> str:
    """Puts a prompt or a reply on one line, with ⏎ for each line break."""
    return visible(text.strip().replace("\n", " ⏎ "))


def align_columns(grid: Sequence[Sequence[str]]) -> list[str]:
    """Lays out rows of cells as lines, with the first column left-aligned and the others right."""
    grid = [list(map(visible, row)) for row in grid]
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in grid
    ]


def format_legend(entries: Sequence[tuple[str, str]]) -> list[str]:
    """Returns a legend's lines, one for each (labels, meaning)."""
    return [visible(f"  {labels}: {meaning}") for labels, meaning in entries]


def format_bullets(texts: Sequence[str]) -> str:
    """Formats `texts` as a bulleted list."""
    return "\n".join(wrap_paragraph(f"- {text}", subsequent_indent="  ") for text in texts)


def format_verdict(verdict: Verdict, answer: str) -> str:
    """Formats the start of a printed result: the verdict, the answer, and the reasons."""
    return "\n".join(
        [wrap_paragraph(f"Verdict: {verdict.headline}. {answer}"), format_bullets(verdict.reasons)]
    )


def render_table(table: ReportTable, max_intervals: int | None = None) -> str:
    """Renders `table`. If its lines would be too long, the last columns lose their intervals.

    Only the first `max_intervals` columns may show an interval; by default all may.
    """
    for interval_count in range(max_intervals or len(table.columns), 0, -1):
        grid = [["", *(column.label for column in table.columns)]]
        for name, cells in table.rows:
            texts = [
                " ".join(cell) if i < interval_count else cell[0] for i, cell in enumerate(cells)
            ]
            grid.append([name, *map(str.strip, texts)])
        lines = align_columns(grid)
        if len(lines[0]) <= _MAX_TABLE_WIDTH:
            break
    return "\n".join([visible(table.title), *lines])


def render_tables(tables: Sequence[ReportTable]) -> list[str]:
    """Renders each table above a legend of the columns that no earlier table explained."""
    return [
        "\n".join([render_table(table), *format_legend(entries)])
        for table, entries in attach_legends(tables)
    ]
