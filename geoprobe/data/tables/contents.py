"""Reads each row's content, a text or a chat, from the columns that hold it.

`detect` and `score` both read through this module, so that they build the same content.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from geoprobe.core.errors import InputError, notify
from geoprobe.data import messages
from geoprobe.data.messages import Messages
from geoprobe.data.tables import passages
from geoprobe.data.tables.cells import decoded
from geoprobe.data.tables.columns import (
    SYSTEM_PROMPTS,
    Columns,
    find_roles,
    format_columns_flag,
    pick_columns,
    used_columns,
)
from geoprobe.data.tables.table import Row, Table
from geoprobe.data.tables.unused import check_unused_columns, holds_free_text, is_metadata_name

Content = str | Messages
"""A text, or the turns of a chat."""

CONTENT_ROLES = ("system", "tools", "text", "reply")
CONTENT_NAMES = {
    "text": (*passages.TEXT_NAMES, "statement", "review", "tweet", "conversation", "conversations"),
    "reply": (),
    "system": (),
    "tools": (),
}
"""The column names that give a role by themselves. The other roles turn plain texts into chats, so
the user must ask for them."""
_CHAT_CONTEXT_NAMES = {"system": SYSTEM_PROMPTS, "tools": ("tools",)}


def _holds_chats(rows: Sequence[Row], column: str) -> bool:
    return any(messages.is_chat(decoded(row.cell(column))) for row in rows)


def _guess_text_column(table: Table, rows: Sequence[Row], taken: set[str]) -> str:
    """Returns the only column of free text that is not `taken`, or asks which to read."""
    remaining = [name for name in table.columns if name not in taken]
    if len(remaining) == 1 and not is_metadata_name(remaining[0]):
        return remaining[0]
    free = [name for name in remaining if holds_free_text([row.cells.get(name) for row in rows])]
    if len(free) == 1:
        return free[0]
    flag = "--columns text=NAME"
    if free:
        raise InputError(
            f"{table.name}: cannot tell which of the columns {', '.join(free)} hold the texts; "
            f"name one with {flag}."
        )
    return pick_columns(table, rows, taken, what="the texts", flag=flag, count=1)[0]


def complete_content_roles(table: Table, rows: Sequence[Row], roles: Columns) -> dict[str, str]:
    """Returns `roles` with a column for `text`, and for a chat's `system` and `tools` if any."""
    roles = dict(roles)
    roles["text"] = roles["text"] or _guess_text_column(table, rows, used_columns(roles))
    if roles["reply"] or roles["system"] or _holds_chats(rows, roles["text"]):
        filled = {role: name for role, name in roles.items() if name}
        roles |= find_roles(table, filled, dict.fromkeys(filled, ()) | _CHAT_CONTEXT_NAMES)
    return roles


def _advise_on_unused_text(rows: Sequence[Row], roles: Columns, column: str) -> str:
    """Lists the values of `--columns` that read or ignore the unused `column`."""
    text = roles["text"]
    others = {role: name for role, name in roles.items() if name and name != role}
    options: list[tuple[dict[str, str], str]] = []
    if column in SYSTEM_PROMPTS:
        options.append(({"text": text, "system": column}, "to make it a system prompt"))
    elif not (roles["reply"] or _holds_chats(rows, column)):
        options.append(({"text": text, "reply": column}, "to make it the reply in a chat"))
    if not (_holds_chats(rows, text) or _holds_chats(rows, column)):
        options.append(({"text": f"{text}+{column}"}, "to join the two"))
    options.append(({"text": column}, f"to read it in place of {text!r}"))
    options.append(({"text": text}, "to ignore it"))
    return "pass " + ", or ".join(
        f"{format_columns_flag(others | chosen)} {purpose}" for chosen, purpose in options
    )


def check_unused_content(
    table: Table, rows: Sequence[Row], roles: Columns, is_text_named: bool
) -> None:
    """Names the columns without a role, and refuses free text among them unless `is_text_named`."""

    def advise(column: str) -> str:
        return _advise_on_unused_text(rows, roles, column)

    check_unused_columns(table, rows, roles.values(), None if is_text_named else advise)


def read_content(row: Row, roles: Columns) -> Content:
    """Returns the row's stripped text, or the chat that its columns of `CONTENT_ROLES` form."""
    content = row.prompt(roles["text"])
    content = content.strip() if isinstance(content, str) else content
    if not any(roles.get(role) for role in ("system", "tools", "reply")):
        return content
    turns = messages.as_chat((), content) if isinstance(content, str) else content
    if roles.get("reply"):
        reply = row.prompt(roles["reply"])
        turns += (("assistant", reply.strip()),) if isinstance(reply, str) else reply
    system = row.text(roles.get("system", "")).strip()
    if system and turns and (turns[0][0], turns[0][1].strip()) != ("system", system):
        turns = (("system", system), *turns)
    tools = messages.to_json_value(decoded(row.cell(roles.get("tools", ""))))
    if tools and turns:
        if not isinstance(tools, list):
            raise row.refusal(roles["tools"], "a list of tool schemas")
        fields = {**messages.get_fields(turns[0]), messages.TOOLS_FIELD: tools}
        turns = (messages.make_turn(*turns[0], fields), *turns[1:])
    return turns


def find_content_roles(
    table: Table, rows: Sequence[Row], columns: Columns, other_names: Mapping[str, Sequence[str]]
) -> dict[str, str]:
    """Maps each role of `CONTENT_NAMES` and of `other_names` to its column, or to ""."""
    roles = find_roles(table, columns, {**CONTENT_NAMES, **other_names})
    return complete_content_roles(table, rows, roles)


def _merge_fitted_columns(table: Table, columns: Columns, fitted: Columns) -> Columns:
    """Returns the user's `columns`, completed by the `fitted` ones that the table has."""
    present = {
        role: name
        for role, name in fitted.items()
        if (table.has([name]) or table.has(name.split("+"))) and name not in columns.values()
    }
    if "text" in columns and columns["text"] != fitted.get("text"):
        return columns
    if "text" not in {*present, *columns}:
        return {"text": present["reply"], **columns} if "reply" in present else columns
    lacks_reply = "reply" in fitted and "reply" not in present
    if lacks_reply and not columns.keys() & {"text", "reply"} and table.columns != ("text",):
        raise InputError(
            f"{table.name} lacks the column {fitted['reply']!r}, whose replies the detector was "
            "fitted on; name the replies with --columns reply=NAME, or pass "
            f"{format_columns_flag({'text': present['text']})} to score that column in their place."
        )
    if missing := [name for role, name in fitted.items() if role not in {*present, *columns}]:
        notify(f"{table.name} lacks the column(s) {', '.join(missing)} of the detector's texts.")
    return {**present, **columns}


def stream_contents(
    source: Any, columns: Columns, fitted_columns: Columns | None = None
) -> Iterator[tuple[Row, Content]]:
    """Yields every row of `source`, blank ones too, with its content.

    Lines of text, CSV and JSON Lines are read lazily. The user's `columns` come first, then the
    `fitted_columns` that a detector was fitted on, then the columns' names and cells.
    """
    fitted = fitted_columns or {}
    names = {*CONTENT_NAMES["text"], *used_columns(fitted), *used_columns(columns)}
    roles: dict[str, str] = {}
    is_text_named = False
    for table, rows in passages.read_chunks(source, "text", names):
        if not roles:
            chosen = _merge_fitted_columns(table, columns, fitted)
            is_text_named = "text" in chosen
            roles = find_content_roles(table, rows, chosen, {})
            if fitted and not is_text_named and roles["text"] != "text":
                notify(
                    f"{table.name} lacks the detector's column {fitted['text']!r}; read the texts "
                    f"from {roles['text']!r}."
                )
        check_unused_content(table, rows, roles, is_text_named)
        yield from ((row, read_content(row, roles)) for row in rows)
