"""Contrasts without a prompt: labelled statements, and pairs of texts that differ in a persona.

They are the forms of geometry-of-truth (saprmarks/geometry-of-truth, `datasets/`) and of repeng's
`DatasetEntry` (vgel/repeng).
"""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from geoprobe.core.errors import InputError
from geoprobe.core.sequences import count_common_prefix
from geoprobe.data.contrasts.behaviour import ContrastRow
from geoprobe.data.spacing import words_of

_MOST_LABELS = 8


class Statement(NamedTuple):
    """One row of a table of labelled statements."""

    text: str
    label: str
    group: str


def labels_of(statements: Sequence[Statement], name: str) -> tuple[str, ...]:
    """The statements' distinct labels, sorted. Refuses too few, too many, or a rare one."""
    counts = collections.Counter(statement.label for statement in statements)
    if not 2 <= len(counts) <= _MOST_LABELS:
        raise InputError(
            f"{name} has {len(counts):,} different labels; give the statements 2 to {_MOST_LABELS}."
        )
    (_, most), *_, (rarest, fewest) = counts.most_common()
    if len(counts) > 2 and fewest < max(most / 10, 2):
        raise InputError(
            f"{name}: only {fewest} statements have the label {rarest!r:.40}, and each contrast "
            "needs one of every label; correct or remove them."
        )
    return tuple(sorted(counts))


def _contrasts(by_label: Iterable[Sequence[Statement]]) -> list[ContrastRow]:
    """Makes a contrast of each label's first statement, one of each label's second, and so on.

    It stops when any label has no statement left.
    """
    rows = []
    for matched in zip(*by_label, strict=False):
        texts, _, groups = zip(*matched, strict=True)
        rows.append(ContrastRow("", texts, group="\n".join(sorted(set(groups) - {""}))))
    return rows


def paired_statements(statements: Sequence[Statement], labels: Sequence[str]) -> list[ContrastRow]:
    """Matches statements into contrasts that have one statement for each label.

    Statements of one group that start alike go together. So the true and the false statement on one
    city are one contrast, and share a side of the split.

    The statements are put in a prefix tree, by their group and then by their words. From the leaves
    up, each node matches what it can and hands the rest to its parent. What is left of a group is
    matched with what is left of one other group for each other label.
    """
    nodes: dict[tuple[int, str], int] = {}  # by the parent's number and the word; the root is 0
    waiting = collections.defaultdict(list)
    for statement in statements:
        node = 0
        for word in (statement.group, *words_of(statement.text)):
            node = nodes.setdefault((node, word), len(nodes) + 1)
        waiting[node].append(statement)
    rows = []
    left: dict[str, list[list[Statement]]] = {label: [] for label in labels}
    for (parent, _), node in reversed(nodes.items()):
        here = sorted(waiting.pop(node, ()))
        by_label = {label: [each for each in here if each.label == label] for label in labels}
        matched = _contrasts(by_label.values())
        rows += matched
        for label, found in by_label.items():
            rest = found[len(matched) :]
            if rest and parent:
                waiting[parent] += rest
            elif rest:
                left[label].append(rest)
    by_size = [sorted(groups, key=lambda group: (-len(group), group)) for groups in left.values()]
    return rows + [row for groups in zip(*by_size, strict=False) for row in _contrasts(groups)]


def with_personas(texts: Sequence[str]) -> ContrastRow | None:
    """Makes a contrast of texts that differ in a persona and end alike.

    Its prompt is the start and the end that the texts share. Returns None unless the shared end has
    a word.

    >>> with_personas(["[Be very glad] I think", "[Be very sad] I think"]).prompt
    '[Be very] I think'
    """
    words = [words_of(text) for text in texts]
    start = words[0][: count_common_prefix(words)]
    backwards = [text_words[len(start) :][::-1] for text_words in words]
    end = backwards[0][: count_common_prefix(backwards)][::-1]
    if not re.search(r"\w", "".join(end)):
        return None
    after = texts[0][len(texts[0].rstrip()) :]  # such as the line break that ends a template
    return ContrastRow("".join([*start, *end]).lstrip(" ") + after, cued=tuple(texts))
