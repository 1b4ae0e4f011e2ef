"""Parses chats into turns that keep every field, before any model's template is applied."""

import collections
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from geoprobe.core.errors import InputError
from geoprobe.core.sequences import count_common_prefix
from geoprobe.data.tables.cells import as_cell, decoded, is_list, listed

Messages = tuple[tuple[str, str], ...]
"""Each turn's role and content. A turn that has more fields is a `Turn`."""

CALL_FIELDS = ("tool_calls", "function_call")
"""The fields in which an assistant's turn calls tools."""
TOOLS_FIELD = "tools"
"""The field of a chat's first turn that holds the template's `tools` variable."""

_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_TEXT_PART_TYPES = ("text", "input_text", "output_text")


class Turn(tuple[str, str]):
    """A `(role, content)` pair with further `fields`, such as `tool_calls`.

    The fields count in equality, so a `Turn` that has any differs from the bare pair.
    """

    fields: Mapping[str, Any]

    def __new__(cls, pair: Iterable[str], fields: Mapping[str, Any] | None = None) -> Self:
        """Builds the turn from its role and content, `pair`, and its JSON-compatible `fields`."""
        turn = super().__new__(cls, pair)  # type: ignore[arg-type]
        turn.fields = dict(fields or {})
        return turn

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple) and (*self, self.fields) == (*other, get_fields(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        calls = format_fields(self, CALL_FIELDS)
        return hash((*self, calls) if calls else tuple(self))

    def __repr__(self) -> str:
        return f"Turn({tuple(self)!r}, {self.fields!r})"


def get_fields(turn: tuple[str, ...]) -> Mapping[str, Any]:
    """Returns the fields that `turn` has besides its role and content."""
    return turn.fields if isinstance(turn, Turn) else {}


def has_tool_calls(turn: tuple[str, str]) -> bool:
    """Whether `turn` has one of `CALL_FIELDS`."""
    return not get_fields(turn).keys().isdisjoint(CALL_FIELDS)


def make_turn(role: str, content: str, fields: Mapping[str, Any]) -> tuple[str, str]:
    """Returns a `Turn`, or a bare pair if there are no `fields`."""
    return Turn((role, content), fields) if fields else (role, content)


def replace_content(turn: tuple[str, str], content: str) -> tuple[str, str]:
    """Returns `turn` with another `content`, and the same role and fields."""
    return make_turn(turn[0], content, get_fields(turn))


def remove_fields(turn: tuple[str, str], names: Sequence[str]) -> tuple[str, str]:
    """Returns `turn` without the fields `names`."""
    return make_turn(*turn, {k: value for k, value in get_fields(turn).items() if k not in names})


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(_format_value, value))
    if isinstance(value, dict):
        call = value.get("function", value)  # without the call's id, which differs between copies
        return json.dumps(call, ensure_ascii=False, sort_keys=True)
    return str(value)


def format_fields(turn: tuple[str, str], names: Sequence[str]) -> str:
    """Returns the fields `names` of `turn` as text, one a line; "" if it has none of them."""
    fields = get_fields(turn)
    return "\n".join(_format_value(fields[name]) for name in names if name in fields)


def to_json_value(value: Any) -> Any:
    """Converts nested arrays, tuples and mappings to lists and dicts, and other objects to text."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        return {str(key): to_json_value(item) for key, item in value.items()}
    if is_list(value):
        return list(map(to_json_value, value))
    return value if isinstance(value, str | int | float | None) else str(as_cell(value))


def _parse_call_arguments(call: Any) -> Any:
    """Parses `arguments` that an API logged as a JSON string, since templates take a mapping."""
    if isinstance(call, list):
        return list(map(_parse_call_arguments, call))
    if isinstance(call, dict) and "function" in call:
        return call | {"function": _parse_call_arguments(call["function"])}
    if isinstance(call, dict) and "arguments" in call:
        return call | {"arguments": decoded(call["arguments"])}
    return call


def _get_role(turn: Any) -> Any:
    if not isinstance(turn, Mapping):
        cells = as_cell(turn)
        return cells[0] if isinstance(cells, list | Turn) and cells else None
    role = turn.get("role") or turn.get("from")
    if not isinstance(role, str):
        return None
    role = role.strip().lower()
    return role if turn.get("role") else _SHAREGPT_ROLES.get(role, role)


def _join_parts(parts: list[Any], where: str) -> tuple[str, dict[str, Any]]:
    """Concatenates content parts; returns the text, and the parts' other keys as fields."""
    texts = []
    fields: dict[str, Any] = {}
    for part in parts:
        part = dict(part) if isinstance(part, dict) else {"text": part}
        part_type, text = part.pop("type", "text"), part.pop("text", None)
        if part_type not in _TEXT_PART_TYPES or not isinstance(text, str):
            raise InputError(
                f"{where}: a content part of type {part_type!r:.30} has no text; delete the part, "
                'or rewrite it as {"type": "text", "text": "..."}.'
            )
        texts.append(text)
        fields |= {f"content.{key}": value for key, value in part.items()}
    return "".join(texts), fields


def _parse_turn(turn: Any, where: str) -> tuple[str, str] | None:
    """Parses a dict or a `(role, content)` pair; returns None if it is not a valid turn."""
    if isinstance(turn, Turn):
        return turn
    role = _get_role(turn)
    if not isinstance(turn, Mapping):
        pair = as_cell(turn)
        is_pair = isinstance(pair, list) and list(map(type, pair)) == [str, str]
        return (pair[0], pair[1]) if is_pair else None
    fields = to_json_value(turn)
    role_key, content_key = ("role", "content") if turn.get("role") else ("from", "value")
    fields.pop(role_key, None)
    content = fields.pop(content_key, None)
    if isinstance(content, list):
        content, part_fields = _join_parts(content, where)
        fields |= part_fields
    fields = {
        name: _parse_call_arguments(decoded(value)) if name in CALL_FIELDS else value
        for name, value in fields.items()
        if value not in (None, "", [], {})  # Parquet gives each turn the keys of all the others
    }
    if content is None and fields.keys() & {*CALL_FIELDS, *_REASONING_FIELDS}:
        content = ""
    if not (isinstance(role, str) and isinstance(content, str)):
        return None
    return make_turn(role, as_cell(content), fields)


def is_chat(value: Any) -> bool:
    """Whether `value` is meant as a chat: it has a turn with a known role, such as `user`."""
    return any(isinstance(role, str) and role in _ROLES for role in map(_get_role, listed(value)))


def as_messages(value: Any, where: str) -> Messages:
    """Parses a list of turns, or its JSON text. `where` locates it in error messages.

    A turn has `role` and `content`, or `from` and `value`. Its other fields are kept.
    """
    items = listed((decoded(value) or []) if isinstance(value, str) else value)
    turns = [_parse_turn(item, where) for item in items]
    if None in turns:
        raise InputError(
            f"{where}: messages must be a list of objects with a text under each of role and "
            f"content, not {value!r:.60}."
        )
    return tuple(filter(None, turns))


def to_dicts(messages: Iterable[tuple[str, str]]) -> list[dict[str, Any]]:
    """Converts turns to the dicts that chat templates and `as_messages` take."""
    return [{"role": turn[0], "content": turn[1], **get_fields(turn)} for turn in messages]


def as_chat(messages: Sequence[tuple[str, str]], text: str) -> Messages:
    """Returns `messages`, or if there are none, a chat with `text` as the user's only turn."""
    return tuple(messages) or (("user", text),)


def plain_text(messages: Sequence[tuple[str, str]]) -> str:
    """Returns each turn's reasoning, content and tool calls as one text, without the roles."""
    lines = []
    for turn in messages:
        pieces = format_fields(turn, _REASONING_FIELDS), turn[1], format_fields(turn, CALL_FIELDS)
        lines.append("\n".join(filter(None, pieces)))
    return "\n".join(lines)


class ChatForm(NamedTuple):
    """What a set of chats has in common: its leading turns, and the role of the last turn."""

    prefix: Messages
    role: str

    def wrap(self, text: str) -> Messages:
        """Returns a chat of this form with `text` as its last turn.

        A reply follows an empty user's turn unless `prefix` has one, as templates require.
        """
        needs_prompt = self.role != "user" and all(role != "user" for role, _ in self.prefix)
        return (*self.prefix, *([("user", "")] if needs_prompt else []), (self.role, text))

    def to_json(self) -> dict[str, Any]:
        """Returns the form as a JSON-compatible dict."""
        return {"prefix": to_dicts(self.prefix), "role": self.role}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        """Parses the output of `to_json`."""
        return cls(as_messages(data["prefix"], "The chat form"), data["role"])


def infer_chat_form(contents: Iterable[str | Messages]) -> ChatForm | None:
    """Returns the form of the chats among `contents`; None unless most of them are chats."""
    contents = list(contents)
    chats = [content for content in contents if not isinstance(content, str) and content]
    if 2 * len(chats) <= len(contents):
        return None
    prefix_length = count_common_prefix(chat[:-1] for chat in chats)
    ((role, _),) = collections.Counter(chat[-1][0] for chat in chats).most_common(1)
    return ChatForm(chats[0][:prefix_length], role)
