"""Gives cells one form, from every kind of file and from memory: a text, a list or an object.

A number or a date becomes the text that shows it, since a CSV file cannot tell them from text.
"""

import ast
import collections
import datetime
import json
import numbers
import os
import re
import unicodedata
import uuid
import warnings
from collections.abc import Iterable, Mapping, Set
from typing import Any

from geoprobe.core.errors import InputError

_SHOWN_AS_TEXT = str | numbers.Number | datetime.date | datetime.time | uuid.UUID
# NumPy prints an array without commas, and Python would read ['a' 'b'] as ['ab'].
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\d}])(\s++(?=['"{\d]))?""")


def is_list(item: Any) -> bool:
    """Whether `item` is a collection of items, and not a text, a mapping, a path or a scalar."""
    is_single = isinstance(item, str | bytes | Mapping | os.PathLike)
    return isinstance(item, Iterable) and not is_single and getattr(item, "ndim", 1) > 0


def listed(items: Any) -> list[Any]:
    """The items as a list. A single item is a list of one."""
    return list(items) if is_list(items) else [items]


def as_cell(item: Any) -> Any:
    """Converts a value to a table's cell: text for a scalar, and "" for a missing value.

    A list, a tuple or a set becomes a list of cells. Other objects, such as dicts, stay as they
    are.
    """
    item = item.tolist() if hasattr(item, "tolist") else item
    if hasattr(item, "fields") and isinstance(item, tuple):  # a chat's `Turn`
        return item
    if isinstance(item, list | tuple | Set):
        return [
            as_cell(part) for part in (sorted(item, key=str) if isinstance(item, Set) else item)
        ]
    is_nan = isinstance(item, float) and item != item
    if item is None or is_nan or type(item).__name__ in ("NAType", "NaTType"):
        return ""
    if isinstance(item, float) and item.is_integer():
        return str(int(item))
    if isinstance(item, datetime.datetime):
        return str(item).removesuffix(" 00:00:00")
    if isinstance(item, _SHOWN_AS_TEXT):
        return unicodedata.normalize("NFC", str(item))
    return item


def decoded(cell: Any, numbers: bool = True) -> Any:
    """Parses a text that spells a list or a dict, in JSON or as Python or NumPy prints it.

    Any other cell is returned unchanged. With `numbers=False`, "[1]" stays text.

    >>> decoded("['is' 'was']"), decoded('{"a": null}'), decoded("[sic]")
    (['is', 'was'], {'a': None}, '[sic]')
    """
    text = cell.strip() if isinstance(cell, str) else ""
    if text[:1] + text[-1:] not in ("[]", "{}") or not (numbers or re.search("['\"]", text)):
        return cell
    with_commas = _ITEM.sub(lambda item: item[1] + ("," if item[2] else ""), text)
    for parse, source in ((json.loads, text), (ast.literal_eval, with_commas)):
        try:
            with warnings.catch_warnings(action="ignore"):  # of Python's unknown escapes
                return parse(source)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return cell


def same_labels(labels: Iterable[str]) -> dict[str, str]:
    """Maps each label to one shared spelling, so that "Yes" and "yes", or 1.0 and 1, are equal.

    The first spelling met is kept, stripped and without a final ".0". A period after a word, and
    full-width forms, make no difference either.
    """

    def make_key(text: str) -> str:
        return re.sub(r"(?<=\w)\.\Z", "", unicodedata.normalize("NFKC", text).casefold())

    firsts: dict[str, str] = {}
    plain = {label: re.sub(r"\A(-?\d+)\.0+\Z", r"\1", label.strip()) for label in labels}
    return {label: firsts.setdefault(make_key(text), text) for label, text in plain.items()}


def check_distinct(names: Iterable[str], where: str) -> None:
    """Refuses two columns with the same name."""
    for name, count in collections.Counter(names).items():
        if name and count > 1:
            raise InputError(f"{where}: {count} columns are named {name!r}; rename one.")
