"""Keeps running text apart from the test examples."""

import re
from collections.abc import Sequence

from geoprobe.core.errors import notify
from geoprobe.data.concepts.concept import Concept
from geoprobe.data.corpora.example import Example
from geoprobe.data.messages import plain_text
from geoprobe.data.splits import text_key

_MAX_CONTEXT_WORDS = 200  # words, when a line of text is searched for test sentences


def drop_leaking_lines(
    lines: Sequence[str], test: Sequence[Example], concept: Concept
) -> list[str]:
    """Drops the lines in which a sentence starts with a test context and then a concept word."""
    texts = [plain_text(example.messages) or example.context for example in test]
    contexts = {text_key(re.sub(r"^\W+", "", text)) for text in texts}  # from the first word on

    def has_leak(line: str) -> bool:
        words = list(re.finditer(r"\w+", line))
        ends = [0, *(word.end() for word in words)]
        starts = [
            i for i, word in enumerate(words) if not i or set(line[ends[i] : word.start()]) - {" "}
        ]
        return any(
            text_key(line[words[start].start() : word.start()]) in contexts
            for index, word in enumerate(words)
            if concept.value_of(word[0]) is not None
            for start in starts
            if 0 < index - start <= _MAX_CONTEXT_WORDS
        )

    kept = [line for line in lines if not has_leak(line)]
    if count := len(lines) - len(kept):
        notify(f"Left out {count:,} of {len(lines):,} lines, which hold a test example's context.")
    return kept
