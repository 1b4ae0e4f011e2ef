"""Tokenizes a text inside a chat template or a question, and finds the text's own tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from geoprobe.core.errors import InputError
from geoprobe.core.sequences import count_common_prefix
from geoprobe.data.labelled.loading import Content, last_turn
from geoprobe.data.messages import (
    CALL_FIELDS,
    Messages,
    as_chat,
    has_tool_calls,
    remove_fields,
    replace_content,
)
from geoprobe.models.model import Model
from geoprobe.models.text.chat import Templated

SLOT = "{text}"
"""The placeholder in a question that the text replaces."""
_UNFINISHED = "\ufffd"
_MOST_BYTES = 4  # of one character


class Span(NamedTuple):
    """A model's input `tokens`, and where in them a text, or a chat's last turn, stands.

    Attributes:
        first, stop: The text's own tokens are `tokens[first:stop]`.
        is_cut: Whether the start was dropped, so that the tokens fit.
        space: Whether a space comes before the next word; None if that word decides.
    """

    tokens: list[int]
    first: int
    stop: int
    is_cut: bool = False
    space: bool | None = None

    @property
    def positions(self) -> range:
        """The positions of the text's own tokens."""
        return range(self.first, self.stop)


class _Rendered(NamedTuple):
    text: str
    start: int  # of the text's own characters
    end: int
    space: bool | None


def _render_tool_call(model: Model, chat: Messages, before: str, after: str) -> _Rendered:
    """Renders a chat whose last turn calls tools. The span covers its content and its calls.

    `before` and `after` are the parts of the question around `SLOT`.
    """
    *earlier, last = chat
    text = model.prompt((*earlier, replace_content(last, before + last[1].strip()))).text
    placeholder = replace_content(remove_fields(last, CALL_FIELDS), before + _UNFINISHED)
    start = count_common_prefix([text, model.prompt((*earlier, placeholder)).text])
    whole = text + after.rstrip(" \t")
    return _Rendered(Templated(whole), start, len(text), None)


def _rendered(model: Model, content: Content, chat: bool, question: str | None) -> _Rendered:
    """Puts a text into the question and the chat template, if any, and finds its characters.

    Without a question the result ends with the text, since what follows cannot change its states.
    """
    words = last_turn(content).strip()
    before, _, after = (question or SLOT).partition(SLOT)
    filled = before + words + after.rstrip(" \t")
    if isinstance(content, str) and not chat:
        return _Rendered(filled, len(before), len(before + words), None)
    *earlier, last = as_chat(() if isinstance(content, str) else content, words)
    if has_tool_calls(last):
        return _render_tool_call(model, (*earlier, last), before, after)
    prompt = model.prompt((*earlier, replace_content(last, filled.strip())))
    asked = prompt.text if last[0] == "assistant" else prompt.text.removesuffix(prompt.ending)
    found = asked.rfind(filled.strip())
    if found < 0:
        raise InputError(f"The chat template rewrites {words!r:.60}; use plain texts.")
    start = found + len(before.lstrip())
    text = prompt.text if question else prompt.text[: start + len(words)]
    return _Rendered(Templated(text), start, start + len(words), prompt.space)


def spans_of(
    model: Model, contents: Sequence[Content], chat: bool, most: int, question: str | None = None
) -> list[Span]:
    """Tokenizes each text, within the `question` if there is one, and marks the text's tokens.

    An input of more than `most` tokens keeps its end, as every context does. With `chat`, a plain
    text is a user's turn.
    """
    tokenizer = model.tokenizer
    closing = tokenizer.special.closing if model.masked else []
    rendered = [_rendered(model, content, chat, question) for content in contents]
    wholes = tokenizer.plain([item.text for item in rendered])
    starts = tokenizer.plain([item.text[: item.start].rstrip(" ") for item in rendered])
    ends = tokenizer.plain([item.text[: item.end] for item in rendered]) if question else wholes
    spans = []
    for item, whole, start, end in zip(rendered, wholes, starts, ends, strict=True):
        opening, body = tokenizer.opened(item.text, whole)
        room = min(most, tokenizer.window) - len(opening) - len(closing)
        kept = body[-room:] if room > 0 else []
        shift = len(opening) + len(kept) - len(whole)
        first = max(count_common_prefix([start, whole]) + shift, len(opening))
        stop = min(len(end), len(whole)) + shift
        if stop <= first:
            raise InputError(
                f"The model sees no token of the text {item.text[item.start : item.end]!r:.60}; "
                "remove it, or raise max_tokens."
            )
        # Without an opening the text's first token takes its role, and has as large a state.
        first = min(max(first, tokenizer.unedited), stop - 1)
        spans.append(Span(opening + kept + closing, first, stop, len(kept) < len(body), item.space))
    return spans


def token_texts(model: Model, tokens: Sequence[int]) -> list[str]:
    """Each token's text. A character that spans several tokens stands with the last of them."""
    texts, start = model.token_texts(tokens), 0
    for index in range(len(tokens)):
        if start < index:
            (texts[index],) = model.tokenizer.decode_after_word([tokens[start : index + 1]])
        is_last = index + 1 == len(tokens) or index + 1 - start > 4 * _MOST_BYTES
        if texts[index].endswith(_UNFINISHED) and not is_last:
            texts[index] = ""
        else:
            start = index + 1
    return texts
