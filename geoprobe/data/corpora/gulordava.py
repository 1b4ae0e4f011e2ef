"""`generated.tab` of Gulordava et al. 2018: one row for the correct form, and one for the wrong."""

import collections
from collections.abc import Iterator

from geoprobe.data.corpora.example import Occurrence
from geoprobe.data.tables.table import Table
from geoprobe.data.tables.unused import check_unused_columns

COLUMNS = frozenset({"prefix", "form", "class", "correct_number"})
_VALUES = {"sing": "sg", "plur": "pl"}
_KEY = ("pattern", "constr_id", "sent_id", "prefix")
_USED_COLUMNS = sorted({*COLUMNS, *_KEY, "sent", "type", "n_attr", "group"})


def read_generated(table: Table) -> Iterator[Occurrence]:
    """Reads Gulordava's `generated.tab`, joining each correct row with its wrong one.

    A sentence and the nonce sentences made from it are one group.
    """
    pairs: dict[tuple, dict] = collections.defaultdict(dict)
    lines = list(table.rows)
    check_unused_columns(table, lines, _USED_COLUMNS)
    for line in lines:
        row = {key: line.text(key).strip() for key in _USED_COLUMNS if key in table.columns}
        pairs[tuple(row.get(key) for key in _KEY)][row["class"].lower()] = row
    for (pattern, construction, *_), rows in pairs.items():
        if not rows.keys() >= {"correct", "wrong"}:
            yield Occurrence(context="", fact="", flaw="without both a correct and a wrong row")
            continue
        row = rows["correct"]
        number = row["correct_number"].lower()
        after = row.get("sent", "").removesuffix("<eos>").split()[len(row["prefix"].split()) + 1 :]
        extra = {key: row[key] for key in ("pattern", "type") if key in row}
        extra |= {"attractors": row.get("n_attr", ""), "value": _VALUES.get(number, number)}
        yield Occurrence(
            context=row["prefix"],
            fact=row["form"],
            foil=rows["wrong"]["form"],
            suffix=" ".join(["", *after]),
            group=row.get("group") or (f"{pattern} {construction}" if construction else ""),
            extra=extra,
            space=True,
            tag=extra["value"],
        )
