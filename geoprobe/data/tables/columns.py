"""Decides the role of each column of a table: what it is for, such as the prompt or the label.

The user's `--columns` comes first, then a published layout, then a known name. Where a role is
still open, the remaining columns fill it only if no choice among them is needed.
"""

import re
import shlex
import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from geoprobe.core.errors import InputError, notify
from geoprobe.data.tables.table import Row, Table
from geoprobe.data.tables.unused import ID_OR_DATE, is_metadata_name

Columns = Mapping[str, str]
"""Maps a role (what a column is for, such as "fact") to the name of the column that has it."""

PROMPTS = ("context", "prompt", "prefix", "question", "instruction", "input", "passage")
SYSTEM_PROMPTS = ("system", "system_prompt", "system prompt", "system_message")
_ROLES = """context messages fact foil good bad suffix group value base source base_answer
source_answer base_value source_value base_answer_idx source_answer_idx task word text prompt system
choices statement label unrelated reply tools""".split()  # noqa: SIM905
_NOTES = re.compile(
    r"(.*[_ -])?(id|idx|index|uuid|hash|url|date|timestamp|note|remark|comment|flag)s?|.*_at|#"
)
_BOOLEAN = re.compile("true|false", re.IGNORECASE)
_NUMBER = re.compile(r"[a-z]{0,4}[-+_]?[\d., ]*\d(e[-+]?\d+)?%?", re.IGNORECASE)


class MissingColumnError(InputError):
    """The user's `columns` names a column that the table does not have."""


def as_columns(columns: Any) -> dict[str, str]:
    """Checks the user's `columns`, a mapping of roles to columns' names, and lowers its case.

    A mapping that is written the other way round is inverted.
    """
    columns = {} if columns is None else columns
    if not isinstance(columns, Mapping) or not all(
        isinstance(name, str) for pair in columns.items() for name in pair
    ):
        raise InputError(
            f"columns maps our names to yours, as in {{'fact': 'verb'}}, not {columns!r:.40}."
        )
    found = {ours.strip().lower(): theirs.strip().lower() for ours, theirs in columns.items()}
    if not set(found) <= set(_ROLES) and set(found.values()) <= set(_ROLES):
        found = {ours: theirs for theirs, ours in found.items()}  # as pandas renames
    if unknown := set(found) - set(_ROLES):
        raise InputError(
            f"There is no column {min(unknown)!r} to map; choose from {', '.join(_ROLES)}."
        )
    return found


def format_columns_flag(columns: Columns) -> str:
    """Formats `columns` as a `--columns` flag that can be pasted into a shell.

    >>> print(format_columns_flag({"text": "your view", "label": "stars"}))
    --columns 'text=your view,label=stars'
    """
    pairs = [f"{role}={name}" for role, name in columns.items()]
    items = ['"' + pair.replace('"', '""') + '"' if "," in pair else pair for pair in pairs]
    return f"--columns {shlex.quote(','.join(items))}"


def names_of(known: Mapping[str, Iterable[str]], columns: Columns) -> set[str]:
    """The column names that mark a line as the header: all `known` ones, and the user's."""
    return set().union(*known.values(), *(name.split("+") for name in columns.values()))


def used_columns(roles: Columns) -> set[str]:
    """The columns that have a role."""
    return {part for name in roles.values() for part in (name, *name.split("+"))}


def find_roles(
    table: Table,
    columns: Columns,
    known: Mapping[str, Sequence[str]],
    layouts: Iterable[Columns] = (),
) -> dict[str, str]:
    """Maps each role in `known` to the table's column that has it, or to "" if none does.

    The user's `columns` come first, then the published `layouts`, then the names in `known`. A
    layout counts if the table has all of its columns and it contradicts no earlier choice.
    """
    roles = {role: name for role, name in columns.items() if role in known}
    for name in roles.values():
        if not (table.has([name]) or table.has(name.split("+"))):
            raise MissingColumnError(*table.lacks(f"the column {name!r} that --columns names").args)
    for layout in layouts:
        new = {role: name for role, name in layout.items() if roles.get(role) != name}
        is_free = roles.keys().isdisjoint(new) and used_columns(roles).isdisjoint(new.values())
        if is_free and table.has(layout.values()):
            roles |= new
    for role, names in known.items():
        found = [name for name in table.columns if name in set(names) - used_columns(roles)]
        if role not in roles and len(found) > 1:
            can_join = found[0] in PROMPTS and "messages" not in found
            joined = f", or join them with {role}={'+'.join(found)}" if can_join else ""
            raise InputError(
                f"{table.name}: both {found[0]} and {found[1]} could be the {role}; choose with "
                f"{format_columns_flag({role: found[0]})} (columns={{{role!r}: {found[0]!r}}})"
                f"{joined}."
            )
        roles.setdefault(role, found[0] if found else "")
    return roles


def _mostly(pattern: re.Pattern, cells: Sequence[str]) -> bool:
    """Whether at least three quarters of the cells match. The others may be "n/a" or the like."""
    return 4 * sum(bool(pattern.fullmatch(cell)) for cell in cells) >= 3 * len(cells)


def _is_bookkeeping(name: str, cells: Sequence[str], rows: int) -> bool:
    is_constant = rows > 1 and len(set(cells)) <= 1
    is_id_or_flag = _mostly(ID_OR_DATE, cells) or _mostly(_BOOLEAN, cells)
    return bool(_NOTES.fullmatch(name)) or is_constant or is_id_or_flag


def _is_annotation(name: str, cells: Sequence[str], rows: int) -> bool:
    """Whether a column holds numbers, a few labels or an occasional remark, and not words.

    `cells` are its non-empty cells, and `rows` is the number of rows in the table.
    """
    is_label = 3 * len(set(cells)) <= len(cells) and not any(" " in cell for cell in cells)
    is_number = _mostly(_NUMBER, cells)
    return is_metadata_name(name) or is_label or is_number or 2 * len(cells) < rows


def pick_columns(
    table: Table,
    rows: Sequence[Row],
    taken: Collection[str],
    *,
    what: str,
    flag: str,
    count: int,
    or_more: bool = False,
    words: bool = True,
) -> list[str]:
    """Guesses which `count` columns, apart from the `taken` ones, hold the data that is wanted.

    Columns of ids, dates, notes or constants are passed over. So are those of numbers or labels,
    unless `words` is False. Such columns are still picked if no others could be, since a reply may
    be "No." in every row. Their cells must then be of similar length, as must the cells of more
    than `count` columns, which `or_more` allows.

    If the choice is in doubt, an error calls the data `what`, and asks for the `flag` that names
    the columns.
    """
    rest = [name for name in table.columns if name not in taken]
    cells = {}
    for name in rest:
        texts = (str(row.cell(name)).strip() for row in rows)
        cells[name] = [text for text in texts if text]
    unexplained = [name for name in rest if not _is_bookkeeping(name, cells[name], len(rows))]
    likely = [n for n in unexplained if not (words and _is_annotation(n, cells[n], len(rows)))]
    unnamed = [name for name in rest if not is_metadata_name(name)]
    options = [likely, unnamed] if taken and words else [likely, unnamed, rest]
    found = next((option for option in options if len(option) >= count), unnamed)
    if len(found) < count:
        raise table.lacks(f"{count} column(s) of {what} ({flag} names them)")
    lengths = [statistics.fmean(map(len, cells[name] or [" "])) for name in found]
    has_constant = len(rows) > 1 and any(len(set(cells[name])) == 1 for name in unnamed)
    is_clear = taken and found == likely and len(found) == count and not has_constant
    if (len(found) > count and not or_more) or (max(lengths) > 3 * min(lengths) and not is_clear):
        doubted = ", ".join(dict.fromkeys([*found, *unnamed]))
        raise InputError(
            f"{table.name}: cannot tell which of the columns {doubted} hold {what}; name them with "
            f"{flag}."
        )
    if ignored := [name for name in rest if name not in found]:
        notify(
            f"{table.name}: ignored the column(s) {', '.join(ignored)}, which hold ids, dates, "
            f"numbers, flags or notes, or never vary; {flag} names those that hold {what}."
        )
        table.reported_columns.update(ignored)
    return found
