"""Operations on sequences of tokens, words or characters."""

from collections.abc import Iterable, Sequence


def count_common_prefix(sequences: Iterable[Sequence[object]]) -> int:
    """Returns the length of the longest prefix that all `sequences` share.

    >>> count_common_prefix([[7, 8, 9], (7, 8), [7, 8, 1]])
    2
    """
    length = 0
    for column in zip(*sequences, strict=False):
        if len(set(column)) > 1:
            break
        length += 1
    return length
