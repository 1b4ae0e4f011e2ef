"""A model's own chat template, applied so that the next word is the first of the reply.

Published templates differ in three ways that matter here. Some leave room for thinking before the
reply (Qwen3, SmolLM3, DeepSeek-R1). Some print today's date (Llama 3.2, SmolLM3). And Mistral's
moves the system message into the last turn, and drops it if that turn is the assistant's. So a chat
is always rendered as it is for generation, and the start of the reply is added to that.
"""

import datetime
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from geoprobe.core.errors import InputError, notify
from geoprobe.data.messages import (
    CALL_FIELDS,
    TOOLS_FIELD,
    Messages,
    get_fields,
    has_tool_calls,
    make_turn,
    remove_fields,
    replace_content,
    to_dicts,
)
from geoprobe.data.spacing import space_after

DATE = "2024-07-26"
"""The day that Llama 3's templates print where they have no clock."""

_THINK, _END_THINK = "<think>", "</think>"
_MARK, _REPLY = "7310594", "8246013"  # texts to look for, which no template would change
_DATE_CODE = re.compile(r"(?<!{)%-?[aAbBcdDeFHIjmMpSTuUwWxXyY]")


class Templated(str):
    """A context that a chat template made. It already has any opening, such as a BOS, it needs."""


class Prompt(NamedTuple):
    """A chat as text in the model's chat template, up to the next word of the reply."""

    text: Templated  # up to the reply's next word
    space: bool | None  # whether a space comes before that word; None if the word decides
    ending: str  # the end of the text: all that follows the last turn before the reply


def _with_defaults(given: Any, source: str) -> dict[str, Any]:
    """Checks the user's template options, and adds defaults that stop thinking and fix the date."""
    try:
        options = json.loads(json.dumps({**({} if given is None else given)}, allow_nan=False))
    except (TypeError, ValueError):
        raise InputError(
            'The template options must be a JSON object, such as {"enable_thinking": true}, '
            f"not {given!r:.60}."
        ) from None
    defaults: dict[str, Any] = {}
    if "enable_thinking" in source or _THINK in source or _END_THINK in source:
        defaults["enable_thinking"] = False
    if "strftime_now" in source:
        defaults["date"] = DATE
    if unknown := options.keys() - defaults.keys() - set(re.findall(r"\w+", source)):
        raise InputError(f"The model has no chat template that reads the option {min(unknown)!r}.")
    thinking = options.get("enable_thinking", False)
    if not isinstance(thinking, bool):
        raise InputError(f"The option enable_thinking must be true or false, not {thinking!r:.40}.")
    return defaults | options


def _stopped_clock(date: Any, source: str) -> str:
    """The text of a Jinja macro that makes `strftime_now` print `date` in the template `source`.

    It hides transformers' own function. A macro is needed since no option can be a function.
    """
    try:
        day = datetime.date.fromisoformat(date)
    except (TypeError, ValueError):
        raise InputError(f"The option date must be like {DATE!r}, not {date!r:.40}.") from None
    codes = sorted(set(_DATE_CODE.findall(source)))
    filled = "".join(f" | replace({code!r}, {day.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filled + " }}{% endmacro %}\n"


def _roles(messages: Messages) -> str:
    return ", ".join(role for role, _ in messages)[:80] or "(none)"


class ChatTemplate:
    """Applies the chat template of a transformers tokenizer, which may have none.

    Attributes:
        exists: Whether the tokenizer has a template.
        fingerprint: The SHA-256 of the template's source.
        options: The variables that the template is given, with the defaults filled in.
    """

    def __init__(self, tokenizer: Any, options: Mapping[str, Any] | None) -> None:
        templates = tokenizer.chat_template or ""  # one, or several by name
        source = "\n".join(templates.values()) if isinstance(templates, Mapping) else templates
        self._tokenizer = tokenizer
        self.options = _with_defaults(options, source)
        self.exists = bool(source)
        self.fingerprint = hashlib.sha256(source.encode()).hexdigest()
        self._clock = (
            _stopped_clock(self.options["date"], source) if "strftime_now" in source else ""
        )
        self._thinks = _THINK in source or _END_THINK in source
        self._checked_structures: set[tuple[Any, ...]] = set()  # chats' roles and field names

    def _render(self, messages: Messages, **how: bool) -> str:
        if not self.exists:
            raise InputError("The model has no chat template; use a chat model, or plain contexts.")
        turns = to_dicts(messages)
        options = dict(self.options)
        if tools := turns[0].pop(TOOLS_FIELD, None):
            options["tools"] = tools
        try:
            source = self._tokenizer.get_chat_template(tools=options.get("tools"))
            return self._tokenizer.apply_chat_template(
                turns, chat_template=self._clock + source, tokenize=False, **how, **options
            )
        except Exception as error:  # a template raises what its author chose
            raise InputError(
                f"The model's chat template refuses the turns {_roles(messages)}: {error}"
            ) from error

    def _render_whole(self, messages: Messages) -> str:
        """Renders every turn: as a finished chat if it ends with a reply, and else as a prompt."""
        return self._render(messages, add_generation_prompt=messages[-1][0] != "assistant")

    def _check_turns_rendered(self, asked: Messages) -> None:
        """Refuses a template that leaves a turn out, as one with no branch for its role does."""
        marks = [f"{_MARK}{index}x" for index in range(len(asked))]
        marked = tuple(map(replace_content, asked, marks))
        text = self._render(marked, add_generation_prompt=True)
        for turn, mark in zip(asked, marks, strict=True):
            if mark in text:
                continue
            if not has_tool_calls(turn):
                raise InputError(
                    f"The model's chat template drops the {turn[0]} turn of a chat with the turns "
                    f"{_roles(asked)}, so the model would never see it; move its text to another "
                    "turn."
                )
            if turn[1]:
                notify("The model's chat template drops the content of turns that call a tool.")

    def _is_field_rendered(self, messages: Messages, name: str) -> bool:
        """Whether the template prints the field `name`; if it is a string, in every turn."""
        marked, marks = [], []
        for index, turn in enumerate(messages):
            fields = dict(get_fields(turn))
            if isinstance(fields.get(name), str):
                fields[name] = f"{_MARK}{index}x"
                marks.append(fields[name])
            marked.append(make_turn(*turn, fields))
        try:
            text = self._render_whole(tuple(marked))
            if marks:
                return all(mark in text for mark in marks)
            return text != self._render_whole(tuple(remove_fields(t, [name]) for t in messages))
        except InputError:  # the template validates the field, so it reads it
            return True

    def _check_fields_rendered(self, messages: Messages) -> None:
        """Refuses a template that drops tool calls, and names any other field that it drops."""
        names = dict.fromkeys(name for turn in messages for name in get_fields(turn))
        for name in names:
            if name == "id" or name.endswith("_id") or self._is_field_rendered(messages, name):
                continue
            if name in CALL_FIELDS:
                raise InputError(
                    f"The model's chat template drops the field {name!r}, so the model would never "
                    "see the calls; use a model whose template supports tools, or move each call "
                    "into its turn's content."
                )
            notify(
                f"The model's chat template drops the field {name!r} of some turns, so the model "
                "never sees it there; to show it, move it into the turn's content."
            )

    def _check_nothing_dropped(self, messages: Messages, asked: Messages) -> None:
        """Runs both checks, once for each sequence of roles and field names."""
        structure = tuple((turn[0], bool(turn[1]), *get_fields(turn)) for turn in messages)
        if structure not in self._checked_structures:
            self._check_turns_rendered(asked)
            self._check_fields_rendered(messages)
            self._checked_structures.add(structure)

    def _render_reply_with_fields(self, messages: Messages) -> str | None:
        """Renders a chat to the end of its last turn, a reply, without the end-of-turn marker.

        Returns None if the reply's fields do not change the template's output.
        """
        *asked, reply = messages
        text = self._render(messages)
        if text == self._render((*asked, (reply[0], reply[1]))):
            return None
        if has_tool_calls(reply):
            marker = self._render((*asked, ("assistant", _REPLY))).rpartition(_REPLY)[2]
            return text.removesuffix(marker)
        text = self._render((*asked, replace_content(reply, reply[1] + _REPLY)))
        return text.rpartition(_REPLY)[0] or None

    def _endings(self, asked: Messages) -> tuple[str, str]:
        """The template's text after the last turn: in a prompt, and in a chat that has a reply.

        The second ends where the reply starts.
        """
        asked = (*asked[:-1], replace_content(asked[-1], asked[-1][1] + _MARK))
        prompt = self._render(asked, add_generation_prompt=True)
        answered = self._render((*asked, ("assistant", _REPLY))).rpartition(_REPLY)[0]
        return prompt.rpartition(_MARK)[2], answered.rpartition(_MARK)[2]

    def _to_reply(self, ending: str, answered: str, begun: str) -> str:
        """Adjusts a prompt's `ending`, so that a reply that starts with `begun` can follow it.

        `ending` is the template's text after the last turn in a prompt, and `answered` is its text
        between that turn and the reply in a finished chat. The result does not include `begun`.
        """
        if begun.startswith(_THINK):
            return ending.partition(_THINK)[0]
        if _END_THINK in begun or (self._thinks and self.options["enable_thinking"]):
            return ending
        if _THINK in ending and _END_THINK not in ending:
            return f"{ending.rstrip()}\n\n{_END_THINK}\n\n"
        return answered if answered.startswith(ending.rstrip(" ")) else ending

    def apply(self, messages: Messages) -> Prompt:
        """Renders a chat up to the reply's next word. A last turn of the assistant is continued."""
        begun = messages[-1][1] if messages[-1][0] == "assistant" else ""
        asked = messages[:-1] if messages[-1][0] == "assistant" else messages
        if not asked:
            self._check_fields_rendered(messages)
            text = self._render(messages, continue_final_message=True)
            return Prompt(Templated(text), space_after(text), "")
        text = self._render(asked, add_generation_prompt=True)
        self._check_nothing_dropped(messages, asked)
        has_reply_fields = messages[-1][0] == "assistant" and get_fields(messages[-1])
        if has_reply_fields and (whole := self._render_reply_with_fields(messages)):
            return Prompt(Templated(whole), space_after(whole), "")
        template_ending, answered = self._endings(asked)
        ending = self._to_reply(template_ending, answered, begun)
        ending += begun.lstrip(" ") if ending.endswith(" ") else begun
        if not text.endswith(template_ending):
            raise InputError(
                f"The chat template rewrites {asked[-1][1]!r:.60}; use plain contexts."
            )
        text = text.removesuffix(template_ending) + ending
        if self._thinks and not begun and _END_THINK not in ending:
            notify(
                "The model may think before it replies, and then its next word is not the reply's "
                "first. Turn thinking off, or end each chat with an assistant's turn that holds "
                f"{_THINK}{_END_THINK}."
            )
        return Prompt(Templated(text), space_after(text) if begun else text.endswith(" "), ending)
