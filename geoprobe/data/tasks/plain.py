"""Reads a table of base and source sentences with their answers.

"Base" and "source" never become a concept's values: any two lists of answers would then pass as a
concept.
"""

import collections
import re
from collections.abc import Collection, Sequence

from geoprobe.core.errors import InputError, notify
from geoprobe.core.sequences import count_common_prefix
from geoprobe.data.concepts.concept import Concept
from geoprobe.data.concepts.loading import load_bundled_concepts
from geoprobe.data.spacing import space_after, words_of
from geoprobe.data.tables.cells import same_labels
from geoprobe.data.tables.columns import Columns
from geoprobe.data.tables.table import Row
from geoprobe.data.tasks.answers import Listed, members_of, read_answer, spaced_answer
from geoprobe.data.tasks.headers import ANSWERS
from geoprobe.data.tasks.task import Sentence, Task, paired_task

_SIDES = ("base", "source")
_MARK = re.compile(r"(?<![<\\])\|(?!>)")  # and not \|, or the bars of a token such as <|im_end|>
_FOUND_REGIONS = ("start", "difference", "middle", "last word")
_MAX_OUTLIER_FRACTION = 0.25
_MAX_VALUE_COUNT = 6  # the most values that the search for mistyped answers tries
_MAX_OUTLIERS_SHOWN = 5


def _marked_spans(text: str) -> tuple[str, ...]:
    """Splits a sentence into regions at its `|` marks.

    Spaces beside a mark become one space, at the start of the next region that has words.
    """
    spans: list[str] = []
    gap = False
    for part in _MARK.split(text):
        gap = gap or part[:1] in (" ", "\t")
        is_spaced = gap and (any(spans) or text.startswith(" "))
        if part.strip():
            spans.append((" " if is_spaced else "") + part.strip(" \t"))
            gap = part[-1:] in (" ", "\t")
        else:
            spans.append("")
    return tuple(spans)


def _found_spans(*texts: str) -> list[tuple[str, ...]]:
    """Cuts two sentences without `|` marks into four regions each, by where they differ.

    The regions are the shared start, the words from the first difference to the last, the shared
    middle, and the shared last word.
    """
    words = [words_of(text.rstrip()) for text in texts]
    for each, text in zip(words, texts, strict=True):
        each[-1] += text[len(text.rstrip()) :].rstrip(" ")  # a last line break counts
    before = count_common_prefix(words)
    after = count_common_prefix([each[before:][::-1] for each in words])
    spans = []
    for each in words:
        cuts = [0, before, len(each) - after, len(each) - min(after, 1), len(each)]
        spans.append(tuple("".join(each[a:b]) for a, b in zip(cuts, cuts[1:], strict=False)))
    return spans


def _marks_may_be_text(base: Sequence[str], source: Sequence[str]) -> bool:
    """Whether the `|` at which a pair was cut may be part of its text, and not marks of regions.

    `base` and `source` hold the regions' texts. Real marks usually set off just the words that
    differ. So it is a sign of text if a region that differs starts or ends with the same word in
    both sentences.
    """
    differing = [(words_of(a), words_of(b)) for a, b in zip(base, source, strict=True) if a != b]
    return any(a[:1] == b[:1] or a[-1:] == b[-1:] for a, b in differing)


def _listed_values(
    where: str, answers: Sequence[tuple[str, ...]], concept: Concept | None
) -> dict[str, str]:
    """Maps each answer word to the name of its value in a word list; {} if no list fits.

    The list is `concept`, which must have every word. If that is None, it is the first bundled list
    that has them all and gives the two answers of every pair different values.
    """
    words = {word for pair in answers for word in pair}
    if any(isinstance(word, Listed) for word in words):
        if concept:
            raise InputError(f"{where} has sets or token ids as answers; leave the word list out.")
        return {}
    for listed in [concept] if concept else load_bundled_concepts():
        values = {word: listed.value_of(word) for word in words}
        names = {word: listed.values[value] for word, value in values.items() if value is not None}
        if concept and len(names) < len(words):
            raise InputError(
                f"{where}: the answer {min(words - names.keys())!r} is not in the word list "
                f"{concept.name}; add it there."
            )
        if concept:
            return names
        if len(names) == len(words) and all(names[a] != names[b] for a, b in answers):
            notify(f"{where}: took the answers' values from the word list {listed.name}.")
            return names
    return {}


def _stated_values(where: str, rows: Sequence[Row], roles: Columns) -> list[tuple[str, ...]]:
    """Each row's (base value, source value) from the table's columns; [] if it has none of them."""
    columns = {f"{side}_value": roles[f"{side}_value"] for side in _SIDES}
    if not any(columns.values()):
        return []
    if not all(columns.values()):
        lacking, given = sorted(columns, key=columns.__getitem__)
        raise InputError(f"{where} has the column {given} but no {lacking}; give both, or neither.")
    cells = [[row.text(column, required=True) for column in columns.values()] for row in rows]
    labels = same_labels(cell for pair in cells for cell in pair)
    return [tuple(labels[cell] for cell in pair) for pair in cells]


def _are_all_paired(answers: Sequence[tuple[str, ...]]) -> bool:
    """Whether every two of the distinct answers are the two answers of some row."""
    word_count = len({word for pair in answers for word in pair})
    return len(set(map(frozenset, answers))) >= word_count * (word_count - 1) // 2


def _find_outlier_rows(answers: Sequence[tuple[str, ...]]) -> list[int]:
    """Returns the indices of the few rows without which the answers would have values, or []."""
    counts = collections.Counter(word for pair in answers for word in pair)
    candidates = []
    for value_count in range(2, _MAX_VALUE_COUNT + 1):
        common = {word for word, _ in counts.most_common(value_count)}
        if _are_all_paired([pair for pair in answers if common.issuperset(pair)]):
            candidates.append([i for i, pair in enumerate(answers) if not common.issuperset(pair)])
    for concept in load_bundled_concepts():
        values = [{concept.value_of(word) for word in pair} - {None} for pair in answers]
        candidates.append([index for index, row_values in enumerate(values) if len(row_values) < 2])
    outliers = min(candidates, key=len)
    return outliers if len(outliers) <= _MAX_OUTLIER_FRACTION * len(answers) else []


def _infer_values(
    where: str, rows: Sequence[Row], answers: Sequence[tuple[str, ...]], concept: Concept | None
) -> list[tuple[str, ...]]:
    """Infers the values of each row's base and source from their answers.

    If every two answers meet in some pair, each answer is a value of its own. Otherwise, or if
    `concept` is given, a word list gives the values. They are "" if no list fits, so that each pair
    just has its own answers. If only a few rows cause that, a notice names them.
    """
    are_single_words = all(len(members_of(word)) == 1 for pair in answers for word in pair)
    if are_single_words and not concept and _are_all_paired(answers):
        return [tuple(map(str, pair)) for pair in answers]
    names = _listed_values(where, answers, concept)
    if are_single_words and not names and (outliers := _find_outlier_rows(answers)):
        shown = "; ".join(
            f"{rows[i].place.removeprefix(f'{where}, ')} ({', '.join(map(repr, answers[i]))})"
            for i in outliers[:_MAX_OUTLIERS_SHOWN]
        )
        notify(
            f"{where}: the task has open answers and no values, only because of {len(outliers):,} "
            f"of its {len(rows):,} rows: {shown}. If an answer there is mistyped, correct it."
        )
    return [tuple(names.get(word, "") for word in pair) for pair in answers]


def read_pairs(
    name: str,
    where: str,
    rows: Sequence[Row],
    roles: Columns,
    ids: Collection[str],
    concept: Concept | None,
) -> Task:
    """Builds the task `name` from a table's rows of base and source sentences with their answers.

    Regions are marked by `|`, or else found from where the two sentences differ. `ids` are the
    roles, such as "base_answer", whose cells are token ids. Messages call the table `where`.
    """
    if not rows:
        raise InputError(f"{where} has a header and no pairs; list some below it.")
    texts = [[row.text(roles[side], required=True) for side in _SIDES] for row in rows]
    answers = [tuple(read_answer(row, roles[r], r in ids) for r in ANSWERS) for row in rows]
    values = _stated_values(where, rows, roles) or _infer_values(where, rows, answers, concept)
    marked = any(_MARK.search(text) for pair in texts for text in pair)
    if marked:
        spans = [list(map(_marked_spans, pair)) for pair in texts]
    else:
        spans = [_found_spans(*(text.replace("\\|", "|") for text in pair)) for pair in texts]
    pairs = []
    for row, *sides in zip(rows, spans, values, answers, strict=True):
        base, source = (
            Sentence(
                tuple(span.replace("\\|", "|") for span in side_spans) if marked else side_spans,
                value,
                spaced_answer(answer, space_after("".join(side_spans), row.texts(roles[role])[0])),
                row.text(roles["group"]).strip(),
            )
            for role, side_spans, value, answer in zip(ANSWERS, *sides, strict=True)
        )
        pairs.append((row.place, base, source))
    task = paired_task(name, pairs, None if marked else _FOUND_REGIONS)
    if marked and all(_marks_may_be_text(*pair) for pair in spans):
        notify(
            f"{where}: each | marks the end of a region, and the model does not see it. "
            "Write \\| for a bar that belongs to the text."
        )
    return task
