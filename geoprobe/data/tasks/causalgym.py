"""CausalGym's files of pairs (Arora et al. 2024), whose sentences are lists of regions."""

from collections.abc import Sequence

from geoprobe.data.tables.columns import Columns
from geoprobe.data.tables.table import Row
from geoprobe.data.tasks.task import OPENING, Sentence, Task, paired_task


def _sentence(row: Row, roles: Columns, side: str) -> Sentence:
    first, *others = row.texts(roles[side])
    if not isinstance(row.cell(roles[side]), list):
        raise row.refusal(roles[side], "a list of texts")
    value, answer, group = (
        row.text(roles[r]) for r in (f"{side}_value", f"{side}_answer", "group")
    )
    return Sentence((first.removeprefix(OPENING), *others), value, answer, group.strip())


def read_pairs(name: str, rows: Sequence[Row], roles: Columns) -> Task:
    """Builds a task from rows of CausalGym's pairs. The answers keep the file's spacing."""
    pairs = [(r.place, _sentence(r, roles, "base"), _sentence(r, roles, "source")) for r in rows]
    return paired_task(name, pairs, opens=rows[0].texts(roles["base"])[0].startswith(OPENING))
