"""Reads a table of facts in which each row has its own prompt, subject and answer.

An example is `known_1000.json` of Meng et al. 2022, which mixes many relations. A source is its
base's prompt with the subject of another fact of the same relation.
"""

import collections
import re
from collections.abc import Sequence

import numpy as np

from geoprobe.core.errors import InputError, notify
from geoprobe.data.concepts.loading import load_bundled_concepts
from geoprobe.data.corpora import reading
from geoprobe.data.spacing import space_after
from geoprobe.data.tables.columns import PROMPTS, Columns, find_roles
from geoprobe.data.tables.table import Row, Table
from geoprobe.data.tasks.answers import as_answer, members_of, spaced_answer
from geoprobe.data.tasks.task import Sentence, Task, paired_task
from geoprobe.data.unread import check_unread_columns

_ANSWER_COLUMNS = ("attribute", "object", "target_true")
_RELATION_COLUMNS = ("relation_id", "relation", "template")
_REGIONS = ("start", "subject", "middle", "last word")
_MAX_LISTED_FRACTION = 0.1  # of the answers, which a word list may cover by chance
_PLACEHOLDER = re.compile(r"\{(?:subject)?\}")
_LAST_WORD = re.compile(r"\s*\S+\s*\Z")


def _holds_examples(table: Table, rows: Sequence[Row], prompt_column: str, column: str) -> bool:
    """Whether the rows are examples for `read_examples`, whose facts are under `column`.

    They are if a foil, a value or a bundled word list can label them, or if `subject` is a topic
    and not a part of the prompt.
    """
    if not {*reading.KNOWN["foil"], "value"}.isdisjoint(table.columns):
        return True
    if not all(isinstance(row.cell(prompt_column), str) for row in rows):
        return True
    if 2 * sum(_split_prompt(row, prompt_column) is not None for row in rows) <= len(rows):
        return True
    answers = [str(row.cell(column)).strip() for row in rows]
    return any(
        sum(concept.value_of(answer) is not None for answer in answers)
        > _MAX_LISTED_FRACTION * len(answers)
        for concept in load_bundled_concepts()
    )


def _split_prompt(row: Row, column: str) -> tuple[str, str, str] | None:
    """Returns the text before the subject, the subject, and the text after it.

    Returns None if the prompt has neither the row's subject nor a placeholder for it.
    """
    if not (subject := row.text("subject").strip()):
        return None
    prompt = _PLACEHOLDER.sub(lambda _: subject, row.text(column)).rstrip(" ")
    for pattern in (r"(?<!\w){}(?!\w)", r"(?i)(?<!\w){}(?!\w)", "{}"):
        if matches := list(re.finditer(pattern.format(re.escape(subject)), prompt)):
            start, end = matches[-1].span()  # earlier ones belong to few-shot examples
            return prompt[:start], prompt[start:end], prompt[end:]
    return None


def _build_sentence(before: str, subject: str, after: str, answer: str, group: str) -> Sentence:
    start = before.rstrip(" ")
    middle = _LAST_WORD.sub("", after)
    spans = (start, before[len(start) :] + subject, middle, after[len(middle) :])
    space = space_after("".join(spans), str(members_of(answer)[0]).strip())
    return Sentence(spans, "", spaced_answer(answer, space), group, subject=subject)


def _replace_subject(base: Sentence, other: Sentence) -> Sentence:
    """Returns the prompt of `base` with the subject, the answer and the group of `other`."""
    before = base.spans[0] + base.spans[1].removesuffix(base.subject)
    after = "".join(base.spans[2:])
    return _build_sentence(before, other.subject, after, other.answer, other.group)


def _are_contrasting(first: Sentence, second: Sentence) -> bool:
    first_words, second_words = (
        {str(member).strip() for member in members_of(fact.answer)} for fact in (first, second)
    )
    return first.subject != second.subject and first_words.isdisjoint(second_words)


def _match_facts(
    facts: Sequence[Sentence], rng: np.random.Generator
) -> list[list[tuple[Sentence, Sentence]]]:
    """Gives each fact of one relation a partner with another subject and another answer.

    As far as possible two facts are each other's partners, so that a split keeps them together and
    loses no pair. Each item of the result lists the one or two (fact, partner) of such a match.
    """
    matches = []
    unmatched: list[Sentence] = []
    for index in map(int, rng.permutation(len(facts))):
        fact = facts[index]
        if unmatched and _are_contrasting(fact, unmatched[-1]):
            partner = unmatched.pop()
            matches.append([(fact, partner), (partner, fact)])
        else:
            unmatched.append(fact)
    mutual_matches = list(matches)
    for index, fact in enumerate(unmatched if mutual_matches else ()):
        candidates = mutual_matches[index % len(mutual_matches)][0]
        if partners := [other for other in candidates if _are_contrasting(fact, other)]:
            matches.append([(fact, partners[0])])
    return matches


def _group_by_relation(
    table: Table, rows: Sequence[Row], prompt_column: str, answer_column: str, relation_column: str
) -> list[list[Sentence]]:
    """Returns the facts of each relation. Without `relation_column`, each wording is a relation."""
    answers: dict[tuple[str, tuple[str, str, str]], list[str]] = collections.defaultdict(list)
    groups = {}
    skipped = []
    for row in rows:
        segments = _split_prompt(row, prompt_column)
        words = [word.strip() for word in row.texts(answer_column) if word.strip()]
        if not (segments and words):
            skipped.append(row.place.removeprefix(f"{table.name}, "))
            continue
        relation = row.text(relation_column).strip() or "{}".join(segments[::2])
        answers[relation, segments] += words
        groups[relation, segments] = row.text("group").strip()
    if skipped:
        notify(
            f"{table.name}: left out {len(skipped):,} of {len(rows):,} facts that have no answer, "
            f"or whose {prompt_column} lacks the subject; the first is {skipped[0]}."
        )
    facts = collections.defaultdict(list)
    for (relation, segments), words in answers.items():
        answer = as_answer(list(dict.fromkeys(words)))
        facts[relation].append(_build_sentence(*segments, answer, groups[relation, segments]))
    return list(facts.values())


def read_facts(name: str, table: Table, columns: Columns, count: int, seed: int) -> Task | None:
    """Builds a task of up to 2 * `count` pairs with open answers; None if `table` holds no facts.

    A table of facts has a `subject`, a prompt or a `template`, and an answer.
    """
    if not table.has(["subject"]):
        return None
    columns = {"context" if role == "prompt" else role: value for role, value in columns.items()}
    known: dict[str, Sequence[str]] = {"context": PROMPTS, "fact": reading.KNOWN["fact"]}
    roles = find_roles(table, columns, known, [{"context": "context", "fact": "fact"}])
    prompt_column = roles["context"] or ("template" if table.has(["template"]) else "")
    answer_column = roles["fact"] or next((c for c in _ANSWER_COLUMNS if table.has([c])), "")
    if not (prompt_column and answer_column):
        return None
    rows = list(table.rows)
    if all(roles.values()) and _holds_examples(table, rows, prompt_column, answer_column):
        return None
    relation_column = next((column for column in _RELATION_COLUMNS if table.has([column])), "")
    used = ["subject", "group", prompt_column, answer_column, relation_column]
    inputs = {"context": prompt_column}
    check_unread_columns(table, rows, used, inputs, columns)
    relations = _group_by_relation(table, rows, prompt_column, answer_column, relation_column)
    rng = np.random.default_rng(seed)
    matches = [match for facts in relations for match in _match_facts(facts, rng)]
    pairs = [pair for index in rng.permutation(len(matches)) for pair in matches[index]]
    if not pairs:
        raise InputError(
            f"{table.name} has no two facts of one relation with different subjects and answers; "
            "give prompts that ask for the same thing the same name in a column relation."
        )
    if unmatched_count := sum(map(len, relations)) - len(pairs):
        notify(
            f"{table.name}: left out {unmatched_count:,} facts, since no fact of the same relation "
            "has another subject and another answer."
        )
    if len(pairs) > 2 * count:
        notify(f"The task {name!r} uses {2 * count:,} of {len(pairs):,} facts; --pairs sets that.")
    sentence_pairs = [
        (f"{table.name}, {base.text!r}", base, _replace_subject(base, partner))
        for base, partner in pairs[: 2 * count]
    ]
    carriers = [_REGIONS.index("subject")]
    return paired_task(name, sentence_pairs, _REGIONS, opens=True, carriers=carriers)
