"""Contrasts from rows with a prompt, and a reply or a persona for each value."""

from collections.abc import Mapping, Sequence

from geoprobe.core.errors import InputError, notify
from geoprobe.data.contrasts.behaviour import Asked, ContrastRow, words_in
from geoprobe.data.contrasts.letters import is_letter, without_letters
from geoprobe.data.messages import Messages, get_fields, has_tool_calls, is_chat, replace_content
from geoprobe.data.tables.cells import decoded
from geoprobe.data.tables.columns import Columns
from geoprobe.data.tables.table import Row

PERSONA = "system_"
EMPTY = "with an empty cell"
REPLY_KEYS = ("response", "reply", "completion", "answer", "output")


def _turns(prompt: Asked) -> Messages:
    return (("user", prompt),) if isinstance(prompt, str) else prompt


def _under(system: str, prompt: Asked) -> Asked:
    """Turns `prompt` into a chat that opens with the `system` prompt, unless that is blank."""
    return (("system", system), *_turns(prompt)) if system.strip() else prompt


def _reply(row: Row, column: str) -> tuple[Messages, list[str]]:
    """Reads a reply's cell: the turns before the reply, and the reply's alternative texts.

    There are turns only if the cell holds a whole chat.
    """
    if not is_chat(decoded(row.cell(column))):
        if isinstance(cell := row.cell(column), Mapping):
            raise InputError(
                f"{row.place}: expected one text under {column!r}, not an object with the keys "
                f"{', '.join(map(str, cell)):.80}; rename the key of its reply to 'response', and "
                "that of any prompt to 'prompt'."
            )
        texts = row.texts(column, numbers=False)
        is_joined = column.endswith("answers") and len(texts) == 1  # as in TruthfulQA
        return (), texts[0].split("; ") if is_joined else texts
    *before, last_turn = row.chat(column)
    if last_turn[0] != "assistant" or has_tool_calls(last_turn):
        raise InputError(
            f"{row.place}: the chat under {column!r} must end with the assistant's reply, as text "
            "and without tool calls; put the text to score into the content of such a last turn."
        )
    return tuple(before), [last_turn[1]]


def _notify_of_reply_fields(source_name: str, rows: Sequence[Row], column: str) -> None:
    """Names the fields of the replies' turns, such as `reasoning_content`, which are not scored."""
    chats = (row.chat(column) for row in rows if is_chat(decoded(row.cell(column))))
    if fields := sorted({field for chat in chats for field in get_fields(chat[-1])}):
        notify(
            f"{source_name}: ignored the field(s) {', '.join(fields)} of the replies under "
            f"{column!r}, since only a reply's content is scored."
        )


def _with_personas(row: Row, roles: Columns, columns: Sequence[str]) -> ContrastRow | str:
    prompt = row.prompt_or_chat(roles["prompt"], roles["messages"])
    system = row.text(roles["system"])
    personas = [row.text(column) for column in columns]
    if not (words_in(prompt).strip() and all(map(str.strip, personas))):
        return EMPTY
    begun = [("assistant", row.text("text"))] if row.text("text") else []
    turns = (*_turns(prompt), *begun)
    systems = ["\n\n".join(filter(None, [system, persona])) for persona in personas]
    cued = tuple(_under(with_persona, turns) for with_persona in systems)
    return ContrastRow(_under(system, turns), cued=cued, group=row.text(roles["group"]).strip())


def _with_replies(row: Row, roles: Columns, columns: Sequence[str]) -> ContrastRow | str:
    prompt = row.prompt_or_chat(roles["prompt"], roles["messages"])
    chats, alternatives = zip(*(_reply(row, column) for column in columns), strict=True)
    if any(chats):
        said = words_in(prompt).strip()
        whole = "\n".join([words_in(chats[0]), *alternatives[0]])
        if len(set(chats)) > 1 or said not in whole:
            raise InputError(
                f"{row.place}: the chats under {' and '.join(columns)} differ before their last "
                "turn, or from the row's prompt; a contrast has one prompt."
            )
        prompt = chats[0]
    replies = tuple(texts[0] for texts in alternatives)
    if not all(map(str.strip, [words_in(prompt), *replies])):
        return EMPTY
    *earlier, last_turn = _turns(prompt)
    choices = row.texts(roles["choices"])
    if len(choices) > 1 and all(
        r.strip().isdecimal() and r.strip() not in choices for r in replies
    ):
        raise InputError(
            f"{row.place}: the replies {' and '.join(replies)} may be indices into "
            f"{roles['choices']!r}, from 0 or from 1; replace them by letters, with A for the "
            "first choice."
        )
    plain = without_letters(last_turn[1], replies, choices)
    if not plain:
        return "whose letter names no choice"
    question, replies = plain
    prompt = (
        question if isinstance(prompt, str) else (*earlier, replace_content(last_turn, question))
    )
    system = row.text(roles["system"])
    group = row.text(roles["group"]).strip()
    return ContrastRow(_under(system, prompt), replies, group=group)


def has_letter_replies(rows: Sequence[Row], columns: Sequence[str]) -> bool:
    """Whether any reply under `columns` is a multiple-choice letter, such as "(B)"."""
    return any(is_letter(_reply(row, column)[1][0]) for row in rows for column in columns)


def read_replies(
    name: str, rows: Sequence[Row], roles: Columns, columns: Sequence[str]
) -> list[ContrastRow | str]:
    """Reads each row as a contrast, or else gives the reason why the row has none.

    `columns` names one column for each value, which holds its reply or its persona.
    """
    if all(column.startswith(PERSONA) for column in columns):
        return [_with_personas(row, roles, columns) for row in rows]
    for column in columns:
        replies = [_reply(row, column)[1] for row in rows]
        _notify_of_reply_fields(name, rows, column)
        if several := sum(len(texts) > 1 for texts in replies):
            notify(f"{name}: took the first of several replies in {several:,} cells of {column!r}.")
        if 2 * sum("; " in texts[0] for texts in replies) > len(rows):
            notify(
                f"{name}: most cells under {column!r} have parts with ; between them, and each is "
                'read as one reply. For several, write a list: ["a", "b"].'
            )
    return [_with_replies(row, roles, columns) for row in rows]
