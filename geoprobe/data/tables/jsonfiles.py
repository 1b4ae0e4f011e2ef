"""Reads JSON and JSON Lines, within the size limits of all files and a limit on nesting."""

import collections
import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from geoprobe.core.errors import InputError
from geoprobe.data.tables import text

MAX_DEPTH = 64
SUFFIXES = (".json", ".jsonl", ".ndjson")


def _checked(item: Any, where: str, depth: int = 0) -> Any:
    """Checks parsed JSON against the limits on size and depth, and normalises its texts to NFC.

    The lines were normalised when read, but JSON's escapes can hide an accent from that step.
    """
    if isinstance(item, str):
        if len(item) > text.MAX_LINE_LENGTH:
            raise InputError(f"{where}: a text is over {text.MAX_LINE_LENGTH:,} characters.")
        if re.search("[\ud800-\udfff]", item):
            raise InputError(f"{where}: {ascii(item):.40} has half of an escaped character.")
        return unicodedata.normalize("NFC", item)
    if not isinstance(item, list | dict):
        return item
    if depth == MAX_DEPTH:
        raise RecursionError
    if len(item) > text.MAX_LINES:
        raise InputError(f"{where} has over {text.MAX_LINES:,} rows; give a part of it.")
    if isinstance(item, list):
        return [_checked(part, where, depth + 1) for part in item]
    return {_checked(key, where): _checked(part, where, depth + 1) for key, part in item.items()}


def _parse(content: str, where: str) -> Any:
    def as_object(items: list[tuple[str, Any]]) -> dict[str, Any]:
        found = dict(items)
        if len(found) < len(items):
            ((key, count),) = collections.Counter(key for key, _ in items).most_common(1)
            raise InputError(f"{where}: an object has the key {key!r:.40} {count} times; keep one.")
        return found

    try:
        return _checked(json.loads(content, object_pairs_hook=as_object), where)
    except RecursionError:
        raise InputError(f"{where} is nested over {MAX_DEPTH} levels deep.") from None
    except (InputError, json.JSONDecodeError):
        raise
    except ValueError:
        raise InputError(f"{where} has a number that is too long to read.") from None


def read_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields the place (file and line) and the parsed item of each line of a JSON Lines file."""
    for number, line in enumerate(text.with_plain_spaces(text.read_lines(path), path), 1):
        line = line.strip()
        if not line:
            continue
        where = f"{path}, line {number}"
        try:
            yield where, _parse(line, where)
        except json.JSONDecodeError as error:
            raise InputError(f"{where}: not valid JSON ({error.msg}).") from None


def has_lines(path: Path) -> bool:
    """Whether the file is JSON Lines: it has such a suffix, and does not hold one JSON list."""
    if text.format_suffix(path) not in SUFFIXES[1:]:
        return False
    first = next(text.read_lines(path, measure=False, longest=text.MAX_BYTES), "")
    return not re.match(r"\[(\s*\Z|\{)", first)


def read_json(path: Path) -> tuple[Any, list[str]]:
    """Reads a JSON file, and returns its content and, for a list, the place of each item.

    A place is a text for messages, such as "a.json, item 3". A JSON Lines file is read as one list.
    """
    if not has_lines(path):
        try:
            whole = text.with_plain_spaces(text.read_lines(path, longest=text.MAX_BYTES), path)
            content = _parse("".join(whole), str(path))
            count = len(content) if isinstance(content, list) else 0
            return content, [f"{path}, item {number + 1}" for number in range(count)]
        except json.JSONDecodeError as error:
            if error.msg != "Extra data":  # that error means JSON Lines in a .json file
                raise InputError(
                    f"{path}, line {error.lineno}: not valid JSON ({error.msg})."
                ) from None
    lines = list(read_lines(path))
    return [item for _, item in lines], [where for where, _ in lines]
