"""Takes the letters out of multiple-choice questions, such as those of CAA (nrimsky/CAA).

With the letters left in, a direction would learn the letter. Balancing the letters instead would
leave a task of looking them up, which small models cannot do.
"""

import re
import string
from collections.abc import Sequence

_LETTER = re.compile(r"(\()?([A-Za-z])\)?[.:]?")
_CHOICE = re.compile(r"(?<!\S)\(([A-Za-z])\)[:.]?|^ *([A-Za-z])[.):](?= )", re.MULTILINE)
_HEADING_KEYWORDS = re.compile(r"choices?|options?|answers?|alternatives|choose|select|pick")
_HEADING_FILLERS = frozenset(
    """a among an are available below best between correct following from here is list multiple my
    of one please possible the these your""".split()  # noqa: SIM905
)
_LAST_SENTENCE = re.compile(r"(?:\A|(?<=\n)|(?<=[.?!] ))[^\n.?!]{1,80}\Z")
_INLINE_HEADING = re.compile(r"(?:Choices|Options|Answer):\Z")


def is_letter(reply: str) -> bool:
    """Whether `reply` is only the letter of a choice, such as "(B)" or "b."."""
    return bool(_LETTER.fullmatch(reply.strip()))


def _strip_heading(text: str, require_colon: bool) -> str:
    """Strips `text`, and removes a final heading of choices or of the answer: "Your choices:".

    A heading consists only of keywords and fillers, so "Which of these options is red:" stays.
    After a question, any single word with a colon counts too, which covers other languages.
    """
    text = text.strip()
    if sentence := _LAST_SENTENCE.search(text):
        before = text[: sentence.start()].strip()
        words = re.findall(r"[^\W_]+", sentence[0].lower())
        keywords = [word for word in words if word not in _HEADING_FILLERS]
        has_colon = sentence[0].rstrip("*_").endswith((":", "："))
        is_heading = keywords and all(map(_HEADING_KEYWORDS.fullmatch, keywords))
        if is_heading and (has_colon or not require_colon):
            return before
        if has_colon and len(words) == 1 and before.endswith(("?", "？")):
            return before
    return _INLINE_HEADING.sub("", text).strip()


def _split(question: str) -> tuple[str, dict[str, str]]:
    """Splits a multiple-choice question into its text and its choices' texts, by capital letter.

    Only the last list of choices is taken out. Without one, it returns the question and {}.
    """
    marks: list[re.Match] = []
    for mark in _CHOICE.finditer(question):
        letter = (mark[1] or mark[2]).upper()
        if letter == "A":
            marks = [mark]
        elif marks and ord(letter) == ord("A") + len(marks):
            marks.append(mark)
    if len(marks) < 2:
        return question, {}
    texts = [question[a.end() : b.start()].strip() for a, b in zip(marks, marks[1:], strict=False)]
    end = "\n\n" if any("\n" in text for text in texts) else "\n"
    last, _, after = question[marks[-1].end() :].strip().partition(end)
    before = _strip_heading(question[: marks[0].start()], require_colon=False)
    last, after = (_strip_heading(text, require_colon=True) for text in (last, after))
    choices = dict(zip(string.ascii_uppercase, [*texts, last], strict=False))
    return "\n\n".join(filter(None, [before, after])), choices


def without_letters(
    question: str, answers: Sequence[str], listed: Sequence[str]
) -> tuple[str, tuple[str, ...]] | None:
    """Removes the choices from a question, and replaces each answer's letter by its choice's text.

    If the question holds no choices, they are taken from `listed`. Returns None if a letter names
    no choice.

    >>> without_letters("Tea?\\n\\nChoices:\\n (A) No.\\n (B) Yes.", ["(B)", "(A)"], [])
    ('Tea?', ('Yes.', 'No.'))
    """
    letters = [_LETTER.fullmatch(answer.strip()) for answer in answers]
    if not any(letters):
        return question, tuple(answers)
    asked, choices = _split(question)
    choices = choices or dict(zip(string.ascii_uppercase, filter(None, listed), strict=False))
    if not (choices or any(letter and letter[1] for letter in letters)):
        return question, tuple(answers)  # such as the grades A and F
    replies = tuple(choices.get(letter[2].upper(), "") if letter else "" for letter in letters)
    return (asked, replies) if all(replies) else None
