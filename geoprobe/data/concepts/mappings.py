"""Selects the keys of a JSON object or dict that name a concept's values."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from geoprobe.core.errors import InputError
from geoprobe.data.concepts.tables import UNPAIRED
from geoprobe.data.tables.cells import is_list, listed
from geoprobe.data.tables.sources import Source
from geoprobe.data.tables.unused import check_unused_keys, holds_free_text, is_metadata_name

_DESCRIPTIVE_KEYS = {"name", "title", "description", "concept", "language", "license", "version"}


def _is_nested(value: Any) -> bool:
    return any(is_list(item) or isinstance(item, Mapping) for item in listed(value))


def _infer_value_keys(source_name: str, content: Mapping[Any, Any]) -> list[Any]:
    """Returns the keys that hold words, without those that describe the list or its rows."""
    list_keys = [key for key, value in content.items() if is_list(value) and not _is_nested(value)]
    if len(list_keys) < 2:
        return list(content)
    value_keys = [key for key in list_keys if not is_metadata_name(str(key).lower())]
    value_keys = value_keys if len(value_keys) >= 2 else list_keys
    for key, value in content.items():
        is_descriptive = str(key).lower() in _DESCRIPTIVE_KEYS or is_metadata_name(str(key).lower())
        if isinstance(value, str) and value.isalpha() and not is_descriptive:
            raise InputError(
                f"{source_name}: the key {key!r} holds the one word {value!r:.40} and no list; if "
                f"it is a value, put the word in a list, or else pass --ignore {key}."
            )
    text_keys = [key for key in value_keys if holds_free_text(list(content[key]))]
    word_keys = [key for key in value_keys if key not in text_keys]
    if text_keys and len(word_keys) >= 2:
        raise InputError(
            f"{source_name}: the key {text_keys[0]!r} holds phrases, and the others words; pass "
            f"--ignore {text_keys[0]}, or make it a value with --values "
            f"{','.join(map(str, value_keys))}."
        )
    return value_keys


def select_word_lists(
    source: Source, values: Sequence[str], ignore: Collection[str]
) -> dict[Any, Any] | None:
    """Returns each value's words, and accounts for the source's other keys.

    Args:
        source: The opened word list. The result is None if it is a table or no mapping.
        values: The keys that the user has chosen, if any.
        ignore: The keys to leave out, in lower case.
    """
    if not isinstance(source.content, Mapping):
        return None
    content = {
        key: list(value) if is_list(value) and not isinstance(value, set) else value
        for key, value in source.content.items()
        if str(key).lower() not in ignore
    }
    keys_by_name = {str(key).lower(): key for key in content}
    if UNPAIRED.keys() <= keys_by_name.keys() or keys_by_name.keys() >= {"columns", "data"}:
        return None
    if values and all(value.lower() in keys_by_name for value in values):
        keys = [keys_by_name[value.lower()] for value in values]
    else:
        keys = _infer_value_keys(source.name, content)
    if any(_is_nested(content[key]) for key in keys):
        return None
    check_unused_keys(source.name, content, keys)
    return {key: content[key] if is_list(content[key]) else [content[key]] for key in keys}
