"""Compares results of one kind."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from geoprobe.core.display import with_article
from geoprobe.core.errors import InputError
from geoprobe.results.base import Result, load_result
from geoprobe.results.comparison import differences
from geoprobe.results.comparison.entry import ComparisonEntry
from geoprobe.results.comparison.overlaps import measure_overlaps
from geoprobe.results.rendering import terminal
from geoprobe.results.rendering.columns import (
    Column,
    create_difference_column,
    get_value_and_interval,
    truncate_text,
)
from geoprobe.results.rendering.tables import ReportTable, build_table
from geoprobe.results.rendering.templates import render_page
from geoprobe.results.rendering.views import Exportable, Images
from geoprobe.results.storage.directories import write_directory, write_files
from geoprobe.results.storage.ownership import COMPARISON, list_formats

_PAGE = Path(__file__).with_name("page.html")
_SETTING_WIDTH = 36
_TEXT_COLUMNS = [Column("method", "method", "", "text"), Column("verdict", "verdict", "", "text")]
_PAIRED_COLUMN = Column("paired", "paired", "whether the test rows are the same", "text")
_GEOMETRY_COLUMNS = [
    Column("overlap", "overlap", "the share of a change in one that erasing the other removes"),
    Column(
        "random_overlap",
        "random",
        "the same for randomly rotated subspaces: its mean and 95% range",
    ),
    Column("read_angle", "read angle", "the largest between what the two read of a state"),
    Column(
        "write_angle",
        "write angle",
        "the same for what they write; they overlap if either angle is small",
    ),
]
_LARGE_OVERLAP, _PARTIAL_OVERLAP = 0.5, 0.1  # lower bounds


def _format_geometry_cells(row: Mapping[str, Any]) -> list[tuple[str, str]]:
    size = abs(row["overlap"])
    amount = (
        "large" if size >= _LARGE_OVERLAP else "partial" if size >= _PARTIAL_OVERLAP else "small"
    )
    angles = [(f"{row[field]:.1f}°", "") for field in ("read_angle", "write_angle")]
    mean, low, high = get_value_and_interval(row, "random_overlap")
    random_cell = f"{mean:.1%}", f"({low:z.1%} to {high:z.1%})"
    return [(f"{row['overlap']:z.0%}", f"({amount})"), random_cell, *angles]


def _format_pair_label(row: Mapping[str, Any]) -> str:
    if row["site"] == row["second_site"]:
        return f"{row['first']} and {row['second']} {row['site']}".strip()
    return f"{row['first']} ({row['site']}) and {row['second']} ({row['second_site']})"


def _choose_methods(results: Sequence[Result], requested: str | None) -> list[str]:
    """Returns each result's method: `requested`, the first common one, or else its main one."""
    available = [result.create_report().list_compared_methods() for result in results]
    common = [name for name in available[0] if all(name in methods for methods in available)]
    if requested is not None and requested not in common:
        raise InputError(
            f"Not all have the method {requested!r:.40}; they share {', '.join(common) or 'none'}."
        )
    return [requested or (common or methods)[0] for methods in available]


def _build_entry(result: Result, method: str) -> ComparisonEntry:
    """Returns the entry for `method`, with the method and the verdict first in its row."""
    report = result.create_report()
    entry = report.build_comparison_entry(method)
    verdict_method = report.list_compared_methods()[0]
    verdict = result.verdict.headline
    if verdict_method != method:
        verdict += f" ({verdict_method})"
    return entry._replace(row={"method": method, "verdict": verdict} | entry.row)


class Comparison(Exportable):
    """The result of `compare`.

    Attributes:
        settings: The settings that differ, each with its value in each result.
        angles: For the results of one model, rows of `first`, `second`, `site` and `second_site`,
            with the subspaces' `overlap`, `random_overlap`, `read_angle` and `write_angle`. `angle`
            equals `write_angle`.
    """

    def __init__(self, results: Mapping[str, Result], method: str | None) -> None:
        all_results = list(results.values())
        self._results = results
        self._report = all_results[0].create_report()
        entries = map(_build_entry, all_results, _choose_methods(all_results, method))
        self._entries = dict(zip(results, entries, strict=True))
        self.settings = differences.find_differing_settings(all_results)
        self.angles = measure_overlaps(results, self._entries)

    def to_rows(self) -> list[dict[str, Any]]:
        """One row for each result. Rows after the first add `paired` and `FIELD_difference`."""
        (first, base), *others = self._entries.items()
        test_rows_hash = self._results[first].pairing.rows
        rows = [{"name": first} | base.row]
        for name, entry in others:
            has_same_rows = (
                bool(test_rows_hash) and self._results[name].pairing.rows == test_rows_hash
            )
            rows.append(
                {"name": name} | entry.row | differences.subtract_scores(entry, base, has_same_rows)
            )
        return rows

    def figures(self) -> dict[str, Any]:
        return {COMPARISON: self._report.draw_comparison(self._results, self._entries)}

    def _list_columns(self) -> list[Column]:
        return list(dict.fromkeys(c for entry in self._entries.values() for c in entry.columns))

    def _main_tables(self) -> list[ReportTable]:
        rows = {name: entry.row for name, entry in self._entries.items()}
        return [build_table("Side by side", _TEXT_COLUMNS + self._list_columns(), rows)]

    def _build_all_tables(self) -> list[ReportTable]:
        def format_setting(value: Any) -> str:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            return truncate_text(text, max(_SETTING_WIDTH * 2 // len(self._results), 12))

        first, *later = self.to_rows()
        difference_rows = {
            row["name"]: row | {"paired": "yes" if row["paired"] else "no"} for row in later
        }
        difference_columns = [_PAIRED_COLUMN, *map(create_difference_column, self._list_columns())]
        angles = [(_format_pair_label(row), _format_geometry_cells(row)) for row in self.angles]
        names = [Column("", name, "") for name in self._results]
        settings = [
            (key, [(format_setting(v), "") for v in values])
            for key, values in self.settings.items()
        ]
        tables = [
            *self._main_tables(),
            build_table(
                f"Less {first['name']}; shares in points", difference_columns, difference_rows
            ),
            ReportTable("How the subspaces overlap", _GEOMETRY_COLUMNS, angles),
            ReportTable("Settings that differ", names, settings),
        ]
        return [table for table in tables if table.rows]

    def _render_html(self, images: Images, in_notebook: bool) -> str:
        title, tables = f"{', '.join(self._results)}, compared", self._build_all_tables()
        return render_page(_PAGE, title, in_notebook, tables=tables, images=images)

    def _pages(self, images: Images) -> dict[str, str]:
        return {"report.html": self._render_html(images, in_notebook=False)}

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes the report, the table and the figure."""
        write_directory(
            folder, COMPARISON, lambda path: write_files(path, self.render_views()), overwrite
        )

    def __repr__(self) -> str:
        paragraphs = terminal.render_tables(self._build_all_tables())
        if not self.settings:
            paragraphs.append("No setting differs.")
        return "\n\n".join(paragraphs)

    def _repr_html_(self) -> str:
        return self._render_html({}, in_notebook=True)


def _as_result(item: Any) -> Result:
    if isinstance(item, Result):
        return item
    if not isinstance(item, str | os.PathLike):
        names = ", ".join(with_article(form.name) for form in list_formats())
        raise InputError(f"Expected {names} or the directory of one, not {item!r:.40}.")
    return load_result(item)


def compare(
    *results: Any, names: Sequence[str] | None = None, method: str | None = None
) -> Comparison:
    """Puts results of one kind side by side. Differences are from the first.

    Args:
        results: Two or more runs, say, or their directories; or one list, or dict by name, of them.
        names: A name for each result. By default they are the directories' names, or else the
            settings that tell the results apart.
        method: The method to compare; by default the first result's main one, if all have it.
    """
    if len(results) == 1 and isinstance(results[0], Mapping):
        by_name = results[0]
        results = tuple(by_name.values())
        names = names or list(map(str, by_name))
    elif len(results) == 1 and isinstance(results[0], list | tuple):
        results = tuple(results[0])
    if len(results) < 2:
        raise InputError("There is nothing to compare; give two or more results.")
    loaded = list(map(_as_result, results))
    kind, *others = dict.fromkeys(result.FORMAT.name for result in loaded)
    if others:
        raise InputError(
            f"{with_article(kind).capitalize()} and {with_article(others[0])} measure different "
            "things; compare those of one kind."
        )
    if names is None:
        names = [Path(item).resolve().name for item in results if not isinstance(item, Result)]
        names = names if len(set(names)) == len(loaded) else differences.generate_names(loaded)
    labels = list(map(str, names)) if isinstance(names, list | tuple) else []
    if not len(set(labels)) == len(labels) == len(loaded):
        raise InputError(f"names must be {len(loaded)} different texts, one for each result.")
    return Comparison(dict(zip(labels, loaded, strict=True)), method)
