"""How geoprobe refuses input, and how it says what it set aside."""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator

from geoprobe.core.display import visible

_collected: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("notes", default=None)
_silent = contextvars.ContextVar("silent", default=False)


class InputError(ValueError):
    """Input that geoprobe cannot use. The message is one line: the cause, then the remedy."""

    def __str__(self) -> str:
        return visible(super().__str__())


class Notice(UserWarning):
    """Something the user must know about a result, such as how many rows were left out."""


def notify(message: str) -> None:
    """Warns with a `Notice`, which an enclosing `collect_notices` also keeps."""
    notes = _collected.get()
    if notes is not None and message not in notes:
        notes.append(message)
    if not _silent.get():
        warnings.warn(visible(message), Notice, stacklevel=3)


@contextlib.contextmanager
def collect_notices() -> Iterator[list[str]]:
    """Gives the list of the notices raised inside the block, so that a run can store them.

    An enclosing block gets them too.
    """
    notes = list[str]()
    outer = _collected.get()
    token = _collected.set(notes)
    try:
        yield notes
    finally:
        _collected.reset(token)
        if outer is not None:
            outer += [note for note in notes if note not in outer]


@contextlib.contextmanager
def without_notices() -> Iterator[list[str]]:
    """Hides the notices raised inside the block, from the user and from enclosing blocks.

    It yields a list, which collects their messages.
    """
    notes = list[str]()
    collected = _collected.set(notes)
    silent = _silent.set(True)
    try:
        yield notes
    finally:
        _collected.reset(collected)
        _silent.reset(silent)
