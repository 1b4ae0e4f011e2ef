"""A table, and its rows' cells as the text, the list or the chat that a column needs."""

import csv
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from geoprobe.core.errors import InputError
from geoprobe.data.messages import Messages, as_messages, is_chat, plain_text
from geoprobe.data.tables.cells import as_cell, decoded

_BROKEN_LIST = re.compile(r"""\s*\[\s*["'\d].*\]\s*""", re.DOTALL)


class Row(NamedTuple):
    """One row, with the `place` by which errors name it. A column that it lacks is empty."""

    place: str
    cells: Mapping[str, Any]

    def cell(self, column: str) -> Any:
        """The cell as a text, a list or an object. The column `a+b` joins two columns' texts."""
        if "+" in column and column not in self.cells:
            return "\n\n".join(filter(None, map(self.text, column.split("+"))))
        return as_cell(self.cells.get(column))

    def refusal(self, column: str, needed: str) -> InputError:
        """Returns, without raising it, the error for a cell that is not what is `needed` there."""
        return InputError(
            f"{self.place}: expected {needed} under {column!r}, not {self.cell(column)!r:.60}. "
            "If that is the text itself, give it as a string in JSON Lines."
        )

    def text(self, column: str, required: bool = False) -> str:
        """The cell's text, not stripped. Refuses a list or an object, and a blank if `required`."""
        cell = self.cell(column)
        if not isinstance(cell, str):
            raise self.refusal(column, "one text")
        if len(cell) > csv.field_size_limit():
            raise InputError(f"{self.place}: a cell is over {csv.field_size_limit():,} characters.")
        if required and not cell.strip():
            raise InputError(f"{self.place}: nothing under {column!r}; fill it, or delete the row.")
        return cell

    def texts(self, column: str, numbers: bool = True) -> list[str]:
        """The texts of a list, or the cell's one text. With `numbers=False`, "[1]" is a text."""
        cell = as_cell(decoded(self.cell(column), numbers))
        if numbers and isinstance(cell, str) and _BROKEN_LIST.fullmatch(cell):
            raise InputError(
                f'{self.place}: the cell under {column!r} is no valid list; write it as ["a", "b"].'
            )
        if not isinstance(cell, list):
            return [self.text(column)]
        if not all(isinstance(item, str) for item in cell):
            raise self.refusal(column, "a text or a list of texts")
        return cell or [""]

    def chat(self, column: str) -> Messages:
        """The turns of the cell's chat; none if the cell is empty."""
        return as_messages(decoded(self.cell(column)) or [], f"{self.place}, under {column!r}")

    def prompt(self, column: str) -> str | Messages:
        """The cell's chat, or else its text."""
        if column == "messages" or is_chat(decoded(self.cell(column))):
            return self.chat(column)
        return self.text(column)

    def prompt_or_chat(self, prompt: str, chat: str) -> str | Messages:
        """Reads the row's prompt from the column `prompt` or the column `chat`.

        If both are filled, one must contain the other, and the fuller one is returned.
        """
        asked = self.prompt(prompt)
        turns = self.chat(chat)
        text = asked if isinstance(asked, str) else plain_text(asked)
        if turns and text.strip() in plain_text(turns):
            return turns
        if not all(content.strip() in text for _, content in turns):
            raise InputError(
                f"{self.place}: {prompt!r} and {chat!r} hold different prompts; put all of the "
                "prompt into one of them."
            )
        return asked


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows under named columns.

    Attributes:
        columns: Their names, in lower case.
        rows: The rows. A file's are read lazily, so they can be iterated only once.
        header: The place of the header's line; "" if the names do not stand in a line.
        above: The lines above the header.
        reported_columns: The unused columns that a notice has named, so that none is named twice.
    """

    name: str
    columns: tuple[str, ...]
    rows: Iterable[Row]
    header: str = ""
    above: Sequence[str] = ()
    reported_columns: set[str] = dataclasses.field(default_factory=set, compare=False)

    def has(self, columns: Iterable[str]) -> bool:
        """Whether the table has all of these columns."""
        return set(columns) <= set(self.columns)

    def lacks(self, needed: str) -> InputError:
        """Returns, without raising it, the error for a table that lacks the columns `needed`."""
        columns = ", ".join(self.columns) or "none"
        message = f"{self.name} has no header with {needed}. The columns are: {columns:.200}."
        if self.has(["text", "label"]):
            message += " Texts with labels are the input of geoprobe detect."
        return InputError(message)
