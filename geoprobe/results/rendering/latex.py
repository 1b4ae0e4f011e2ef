"""Tables as LaTeX, for the booktabs package."""

import re
from collections.abc import Sequence

from geoprobe.core.display import visible
from geoprobe.results.rendering.tables import ReportTable

_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"}
_ESCAPES |= {character: f"{{{character}}}" for character in "[]*"}  # `\\` would take these
_ESCAPES |= {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_ESCAPES |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': "''"}
_ESCAPES |= {"±": r"$\pm$", "°": r"$^\circ$", "≤": r"$\le$", "“": "``", "”": "''"}
_ESCAPES |= {"⏎": r"$\hookleftarrow$"}


def escape_text(text: str) -> str:
    """Escapes text so that LaTeX prints it literally, on one line."""
    return re.sub(r"\s+", " ", visible(text)).translate(str.maketrans(_ESCAPES))


def _render_cell(value: str, interval: str) -> str:
    value = re.sub(r"^-(?=\d)", "$-$", escape_text(value))
    return (
        rf"{value} {{\scriptsize {escape_text(interval).replace('-', '--')}}}"
        if interval
        else value
    )


def _render_tabular(table: ReportTable) -> str:
    header = ["", *(escape_text(column.label) for column in table.columns)]
    rows = [
        [escape_text(name), *(_render_cell(*cell) for cell in cells)] for name, cells in table.rows
    ]
    first, *rest = (" & ".join(row) + r" \\" for row in (header, *rows))
    start = rf"\begin{{tabular}}{{l{'r' * len(table.columns)}}}"
    lines = [start, r"\toprule", first, r"\midrule", *rest, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([f"% {escape_text(table.title)}", *lines, ""])


def render_tables(tables: Sequence[ReportTable]) -> str:
    """Returns a LaTeX `tabular` for each table, with its title as a comment."""
    return "\n".join(map(_render_tabular, tables))
