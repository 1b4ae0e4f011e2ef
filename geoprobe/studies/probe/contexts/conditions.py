"""The conditions of `--by`: the test examples that agree in one of the user's own columns."""

import re
from collections.abc import Sequence

import numpy as np

from geoprobe.core.errors import InputError
from geoprobe.data.corpora.example import Example

_MAX_CONDITIONS = 24
_EMPTY = "(none)"


def _read_cells(column: str, examples: Sequence[Example]) -> np.ndarray:
    rows = ({key.lower(): cell for key, cell in example.extra.items()} for example in examples)
    return np.array([str(row.get(column.strip().lower(), "")).strip() or _EMPTY for row in rows])


def check_column(column: str | None, examples: Sequence[Example]) -> None:
    """Refuses a `--by` column that no example fills, or that has too many distinct cells."""
    if column is None:
        return
    if not examples:
        raise InputError("--by takes a column of examples; pass --examples or --test-examples.")
    names = set(_read_cells(column, examples)) if isinstance(column, str) else {_EMPTY}
    if names == {_EMPTY}:
        known = ", ".join(sorted({key for example in examples for key in example.extra}))
        raise InputError(
            f"The examples have no filled column {column!r:.40} of their own; "
            + (f"choose from {known}." if known else "add one.")
        )
    if len(names) > _MAX_CONDITIONS:
        raise InputError(
            f"The column {column!r} has {len(names):,} different cells; group them into at most "
            f"{_MAX_CONDITIONS} conditions."
        )


def build_condition_masks(column: str, examples: Sequence[Example]) -> dict[str, np.ndarray]:
    """Returns a mask of `examples` for each distinct cell of `column`, numbers first."""
    cells = _read_cells(column, examples)

    def get_sort_key(name: str) -> tuple[float, str]:
        return float(name) if re.fullmatch(r"-?\d+(\.\d+)?", name) else np.inf, name

    return {name: cells == name for name in sorted(set(cells.tolist()), key=get_sort_key)}
