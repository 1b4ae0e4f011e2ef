"""The one place where text becomes token ids, so that every job sees the same tokens."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from geoprobe.core.checks import check_characters
from geoprobe.core.errors import InputError, notify
from geoprobe.core.origin import count_unedited_tokens
from geoprobe.data.spacing import UNSPACED, with_space
from geoprobe.models.text.chat import Templated
from geoprobe.models.text.special_tokens import ANCHOR, SpecialTokens

_CONTINUES_WORD = re.compile(rf"[^\W_{UNSPACED}]|['’]\w|\ufffd")


class Tokenizer:
    """A transformers tokenizer with the model's special ids, vocabulary size and window."""

    def __init__(
        self, tokenizer: Any, special: SpecialTokens, size: int, window: int, masked: bool
    ) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self.window = window
        self.masked = masked
        self.special = special
        self.opening = special.opening
        self.eos = special.eos
        if masked and tokenizer.mask_token_id is None:
            raise InputError(
                "The model is not causal and its tokenizer has no mask token; choose another model."
            )
        (self._anchor,) = self.plain([ANCHOR])
        self._spaces: dict[str, list[bool]] = {}  # after an ending, the spacings that fit

    @property
    def unedited(self) -> int:
        """How many tokens at the start of any text an edit leaves alone."""
        return count_unedited_tokens(len(self.opening))

    def plain(self, texts: Sequence[str]) -> list[list[int]]:
        """The texts' tokens, with nothing added."""
        texts = [unicodedata.normalize("NFC", text) for text in texts]
        if not texts:
            return []
        for text in texts:
            check_characters(text)
        return self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of the tokens."""
        return self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def decode_after_word(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """The text that each sequence adds to running text, with its leading space."""
        framed = [[*self._anchor, *tokens] for tokens in sequences]
        texts = self._tokenizer.batch_decode(framed, clean_up_tokenization_spaces=False)
        start = len(self.decode(self._anchor))
        return [text[start:] for text in texts]

    def _following(self, texts: Sequence[str]) -> list[list[int]]:
        """The tokens of each text when it directly follows a word."""
        return [tokens[len(self._anchor) :] for tokens in self.plain([ANCHOR + t for t in texts])]

    def _without_space(self, text: str) -> list[int]:
        """The tokens of a word with no space before it.

        A tokenizer may add a space to a word that stands alone, so the word is tokenised after a
        mark with which it does not merge.
        """
        for mark in ("\n", "(", "1"):
            start, tokens = self.plain([ANCHOR + mark, ANCHOR + mark + text])
            if tokens[: len(start)] == start and self.decode(start).endswith(mark):
                return tokens[len(start) :]
        return self.plain([text])[0]

    def spell(self, texts: Sequence[str]) -> list[list[int]]:
        """The token ids of each text as it is written: after a space only if it starts with one."""
        spaced = iter(self._following([text for text in texts if text.startswith(" ")]))
        return [next(spaced) if t.startswith(" ") else self._without_space(t) for t in texts]

    def space_after(self, ending: str, written: bool) -> bool:
        """Whether a word that follows a chat's `ending` gets the tokens of a word after a space.

        `written` says whether the text has a space there, and the tokens need not agree. Phi-3's
        marker for the assistant swallows the line break after it, and its tokenizer starts the
        text that follows with a space.
        """
        if ending not in self._spaces:
            start, whole = self.plain([ANCHOR + ending.rstrip(" \t"), ANCHOR + ending + ANCHOR])
            spellings = zip((True, False), self.spell([f" {ANCHOR}", ANCHOR]), strict=True)
            self._spaces[ending] = [space for space, word in spellings if start + word == whole]
        return self._spaces[ending][0] if len(self._spaces[ending]) == 1 else written

    def words(self, words: Sequence[str], space: bool | None = None) -> list[list[int]]:
        """Each word's token ids, with a space before it if `space` is True and with none if False.

        None gives each word the spacing that it has in running text.
        """
        return self.spell([with_space(word, space) for word in words])

    def answers(self, texts: Sequence[str]) -> list[list[int]]:
        """The token ids of each text, as `spell` gives them.

        Raises if a text has no tokens, the unknown token, or one outside the model's vocabulary.
        """
        spelled = self.spell(texts)
        for text, tokens in zip(texts, spelled, strict=True):
            if not tokens or not all(self.is_one_token([token]) for token in tokens):
                raise InputError(f"The model's vocabulary cannot spell the answer {text!r}.")
        return spelled

    def is_one_token(self, tokens: Sequence[int]) -> bool:
        """Whether `tokens` is a single id in the model's vocabulary, and not the unknown token."""
        # GPT-2 calls its EOS the unknown word, and no word is spelled with that either.
        return (
            len(tokens) == 1
            and tokens[0] != self._tokenizer.unk_token_id
            and tokens[0] < self._size
        )

    @functools.cached_property
    def token_texts(self) -> list[str]:
        """The text that each token of the vocabulary adds after a word; "" for an unused id."""
        known = min(self._size, len(self._tokenizer))
        return self.decode_after_word([[t] for t in range(known)]) + [""] * (self._size - known)

    @functools.cached_property
    def ends_word(self) -> np.ndarray:
        """(V,): whether the word before is complete when this token comes next."""
        known = min(self._size, len(self._tokenizer))
        ends = [not _CONTINUES_WORD.match(text) for text in self.token_texts[:known]]
        return np.pad(ends, (0, self._size - known))

    def find_words(
        self, tokens: Sequence[int], words: Mapping[tuple[int, ...], str], ended: bool = True
    ) -> dict[int, str]:
        """Finds whole words in `tokens`, and gives each by the index of its first token.

        `words` maps spellings to words. A match that only starts a longer word does not count. If
        the text was cut and has not `ended`, its last word may be such a start, and is left out.
        """
        lengths = sorted({len(word) for word in words})
        found = {}
        ends = [*self.ends_word[np.asarray(tokens, int)], ended]
        for at, length in itertools.product(range(len(tokens)), lengths):
            word = words.get(tuple(tokens[at : at + length]))
            if word and at + length <= len(tokens) and ends[at + length]:
                found[at] = word
        return found

    def with_room(self, tokens: Sequence[int], room: int) -> list[int]:
        """Shortens a context if needed, so that `room` more tokens fit in the window.

        It keeps the opening, such as a BOS, and drops the earliest tokens after it.
        """
        opening = len(self.opening)
        return [*tokens[:opening], *tokens[opening + max(0, len(tokens) + room - self.window) :]]

    def prompts(self, texts: Sequence[str]) -> list[list[int]]:
        """The tokens to sample after. An empty prompt starts a new text."""
        if self.opening:
            return self.contexts(texts)[0]
        given = [text for text in texts if text.rstrip(" \t")]
        if len(given) < len(texts) and not self.special.boundary:
            raise InputError(
                "The model has no BOS or EOS to start a text from; give it prompts, examples or "
                "an --opening."
            )
        sequences = iter(self.contexts(given)[0])
        return [next(sequences) if text.rstrip(" \t") else self.special.boundary for text in texts]

    def opened(self, text: str, tokens: list[int]) -> tuple[list[int], list[int]]:
        """The ids to put before a text, such as a BOS, and its `tokens` less any repeat of them.

        A `Templated` text that does not start with the model's opening gets none.
        """
        if isinstance(text, Templated) and tokens[: len(self.opening)] != self.opening:
            return [], tokens
        return self.opening, list(itertools.dropwhile(self.special.leading.__contains__, tokens))

    def contexts(
        self, texts: Sequence[str], suffixes: Sequence[str] | None = None, room: int = 0
    ) -> tuple[list[list[int]], list[int]]:
        """The tokens of each context, and the position whose state predicts the next word.

        A trailing space belongs to that next word, so it is dropped. A context too long for the
        window, less `room`, keeps its end. Only a masked model sees the suffixes.
        """
        bodies = self.plain([text.rstrip(" \t") for text in texts])
        tails = self._following(suffixes if self.masked and suffixes else [""] * len(texts))
        middle = [self._tokenizer.mask_token_id] if self.masked else []
        closing = self.special.closing if self.masked else []
        space = self.window - room - len(self.opening) - len(middle) - len(closing)
        sequences, positions, too_long = [], [], 0
        for row, (body, tail) in enumerate(zip(bodies, tails, strict=True)):
            opening, body = self.opened(texts[row], body)
            too_long += len(body) + len(tail) > space
            tail = tail[: max(space // 2, space - len(body))]
            start = [*opening, *body[max(0, len(body) + len(tail) - space) :], *middle]
            if not start:
                raise InputError(f"Text {row} is empty and the model has no BOS; give it a word.")
            sequences.append(start + tail + closing)
            positions.append(len(start) - 1)
        if too_long:
            notify(
                f"{too_long} of {len(texts)} texts are too long for the model's window of "
                f"{self.window} tokens; the end of each context was kept."
            )
        return sequences, positions
