"""Whether a space comes between a context and the word after it."""

import re

from geoprobe.core.errors import InputError

# Thai, Lao, Tibetan, Burmese, Khmer, Chinese, Japanese, and their punctuation.
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uffef"
_CLOSING = r".,;:!?…)\]}’”»/—-"
_LEANING_WORD = re.compile(
    rf"""[%"'{_CLOSING}]+\Z|(?:['’](?:s|d|m|ll|re|ve)|n['’]t)\Z|[{UNSPACED}]"""
)
# A quotation mark before a letter opens a quote.
_LEANING_TEXT = re.compile(rf"""[{UNSPACED}{_CLOSING}]|["'](?!\w)|'(?:s|d|ll|re|ve)\b""")
_ELISION = r"(?i:\b[cdjlmnst]|qu)['’]"  # as in the French l'homme
_OPEN_END = re.compile(
    rf"""(?:[\n(\[{{⟨“‘„‚¿¡$£{UNSPACED}]|(?<![^\s(\[{{=])["'`@]|\w-|{_ELISION})\Z"""
)
# A slash after a space opens a transcription or a path, unless it divides ("12 /") or continues a
# list ("yes / no /").
_SPACED_SLASH = re.compile(r"(?:\d| / [^/\n]*) /\Z")


def as_space(space: object) -> bool | None:
    """Checks the `space` option: True or False forces the spacing, and None leaves it open."""
    if not isinstance(space, bool | None):
        raise InputError(f"space must be True, False or None, not {space!r:.40}.")
    return space


def space_after(context: str, word: str = "") -> bool | None:
    """False if no space may come between `context` and `word`; None if the word should decide.

    No space follows a line break, an opening mark or a script without spaces. Nor does one come
    before digits that continue a number, as "33" does after "until 17", unless numbers stand in a
    row: "1 2 3".
    """
    in_number = word[:1].isdecimal() and re.search(r"(?<![\d ]) ?\d+\Z", context[-30:])
    is_opening_slash = context.endswith("/") and not _SPACED_SLASH.search(context[-80:])
    return False if in_number or is_opening_slash or _OPEN_END.search(context[-3:]) else None


def with_space(word: str, space: bool | None = None) -> str:
    """Strips `word`, and puts one space before it if `space` is True, and none if it is False.

    If `space` is None, every word gets one except punctuation, clitics such as *'s*, and words in a
    script without spaces.
    """
    word = word.strip()
    if space is None:
        space = not _LEANING_WORD.match(word)
    return " " + word if space else word


def spaced(text: str) -> str:
    """Puts a space before the rest of a sentence, unless it attaches directly, as a comma does."""
    return f" {text}" if text and not _LEANING_TEXT.match(text) else text


def words_of(text: str) -> list[str]:
    """Splits `text` into words and punctuation marks, each with the whitespace before it.

    A script without spaces is split into single characters.
    """
    return re.findall(rf"\s*(?:[^\W{UNSPACED}]+(?:['’-][^\W{UNSPACED}]+)*|\S)", text)
