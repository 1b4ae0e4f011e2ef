"""Makes users' and models' text safe to show. What is stored is never changed."""

import re
import shlex
from collections.abc import Iterable

_CONTROLS = re.compile(
    "[\x00-\x1f\x7f-\x9f\u2028\u2029"  # they steer a terminal, or end a line
    "\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"  # they reorder the text around them
    "\ud800-\udfff\ufffe\uffff]"  # UTF-8 or XML cannot hold them
)


def visible(text: str) -> str:
    r"""The text on one line, with ⏎ for a line break and Python's escape for any other control.

    Joiners and no-break spaces stay, since scripts need them. A second call changes nothing.

    >>> print(visible("\x1b[31mred\n"))
    \x1b[31mred⏎
    """
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\n", "⏎"))


def _as_bytes(found: re.Match[str]) -> str:
    """Spells a matched character as a shell's hexadecimal byte escapes.

    A file name that is not UTF-8 holds each invalid byte as a surrogate, which becomes that byte.
    """
    errors = "surrogateescape" if "\udc80" <= found[0] <= "\udcff" else "surrogatepass"
    return "".join(f"\\x{byte:02x}" for byte in found[0].encode(errors=errors))


def _shell_word(word: str) -> str:
    if not _CONTROLS.search(word):
        return shlex.quote(word)
    escaped = word.replace("\\", "\\\\").replace("'", "\\'")
    return f"$'{_CONTROLS.sub(_as_bytes, escaped)}'"


def shell_command(words: Iterable[str]) -> str:
    r"""A command to paste, which holds no control character and gives a shell exactly these words.

    >>> print(shell_command(["cat", "a b", "a\nb"]))
    cat 'a b' $'a\x0ab'
    """
    return " ".join(map(_shell_word, words))


def with_article(noun: str) -> str:
    """Puts "a" or "an" before a noun by its first letter, which is enough for geoprobe's nouns.

    >>> with_article("trace"), with_article("erasure")
    ('a trace', 'an erasure')
    """
    return f"an {noun}" if noun[0] in "aeiou" else f"a {noun}"
