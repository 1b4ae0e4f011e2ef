"""A good and a bad sentence, split where they differ: tables of them, BLiMP and SyntaxGym."""

import collections
import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

from geoprobe.core.errors import InputError, notify
from geoprobe.core.sequences import count_common_prefix
from geoprobe.data.corpora.example import Occurrence
from geoprobe.data.corpora.plain import extra_of, other_columns
from geoprobe.data.spacing import spaced, words_of
from geoprobe.data.tables.columns import Columns
from geoprobe.data.tables.table import Table
from geoprobe.data.tables.unused import check_unused_columns, check_unused_keys

BLIMP = ("one_prefix_prefix", "one_prefix_word_good", "one_prefix_word_bad")
_KEPT_OF_BLIMP = ("uid", "pairid", "dependency_length")
_SURPRISAL = r"\(\s*(\d+)\s*;\s*%([^%]+)%\s*\)"
_COMPARISON = re.compile(rf"[\s(\[]*{_SURPRISAL}\s*([<>])\s*{_SURPRISAL}[\s)\]]*")


def split_pair(good: str, bad: str, **fields: Any) -> Occurrence:
    """Makes an occurrence of a good and a bad sentence that differ in exactly one word.

    The good sentence's word is the fact, and the bad one's the foil. Other pairs get a `flaw`.
    """
    words = words_of(good), words_of(bad)
    before = count_common_prefix(words)
    fact, foil = (each[before : before + 1] for each in words)
    if not (fact and foil) or words[0][before + 1 :] != words[1][before + 1 :]:
        return Occurrence(context="", fact="", flaw="whose sentences do not differ in one word")
    return Occurrence(
        context="".join(words[0][:before]) + fact[0][: fact[0].rfind("\n") + 1],
        fact=fact[0].strip(),
        foil=foil[0].strip(),
        suffix="".join(words[0][before + 1 :]),
        space=fact[0].removesuffix(fact[0].strip()).endswith(" "),
        **fields,
    )


def read_pairs(table: Table, roles: Columns) -> Iterator[Occurrence]:
    """Reads a table whose rows each hold a good and a bad sentence."""
    others = other_columns(table, roles)
    for row in table.rows:
        good, bad, group = (row.text(roles[role]).strip() for role in ("good", "bad", "group"))
        yield split_pair(good, bad, group=group, extra=extra_of(row, others))


def read_blimp(table: Table) -> Iterator[Occurrence]:
    """Reads a table of BLiMP (Warstadt et al. 2020).

    A row without the `one_prefix_*` fields is split where its two sentences differ.
    """
    rows = list(table.rows)
    keys = (*BLIMP, "sentence_good", "sentence_bad")
    check_unused_columns(table, rows, [*keys, *_KEPT_OF_BLIMP, "group"])
    for row in rows:
        context, fact, foil, good, bad = (row.text(key).strip() for key in keys)
        extra = {key: row.text(key) for key in _KEPT_OF_BLIMP if row.text(key)}
        fields: dict[str, Any] = {"extra": extra, "group": row.text("group").strip()}
        if context and fact:
            _, found, suffix = good.partition(f"{context} {fact}")
            flaw = "whose sentence_good lacks the prefix and word" if good and not found else ""
            yield Occurrence(
                context=context, fact=fact, foil=foil, suffix=suffix, flaw=flaw, **fields
            )
        elif good and bad:
            yield split_pair(good, bad, **fields)
        else:
            yield Occurrence(context="", fact="", flaw=f"without {BLIMP[0]} or both sentences")


def _sentences(item: Mapping[str, Any], last: int) -> dict[str, tuple[str, str]]:
    """Cuts each sentence of a SyntaxGym item in two, after the region numbered `last`.

    Returns the text before the cut and the text after it, by the name of the sentence's condition.
    """

    def text(regions: Any) -> str:
        return "".join(spaced(region["content"].strip()) for region in regions)

    return {
        condition["condition_name"]: (
            text(r for r in condition["regions"] if int(r["region_number"]) <= last).lstrip(),
            text(r for r in condition["regions"] if int(r["region_number"]) > last),
        )
        for condition in item["conditions"]
    }


def _read_suite(suite: Mapping[str, Any], name: str) -> Iterator[Occurrence]:
    formulas = [str(p.get("formula")) if isinstance(p, dict) else p for p in suite["predictions"]]
    for formula in (part for conjunction in formulas for part in conjunction.split("&")):
        found = _COMPARISON.fullmatch(formula)
        for number, item in enumerate(suite["items"], 1):
            if not found or found[1] != found[4]:
                flaw = "whose prediction is no comparison of one region in two conditions"
                yield Occurrence(context="", fact="", flaw=flaw)
                continue
            good, bad = (found[2], found[5]) if found[3] == "<" else (found[5], found[2])
            sentences = _sentences(item, int(found[1]))
            extra = {"condition": good, "value": good}
            occurrence = split_pair(
                sentences[good][0], sentences[bad][0], group=f"{name} {number}", extra=extra
            )
            yield dataclasses.replace(occurrence, suffix=occurrence.suffix + sentences[good][1])


def _check_suite_keys(suite: Mapping[str, Any], name: str) -> None:
    """Names the keys of a suite, at any depth, that are not read, and its unused conditions."""
    conditions = [condition for item in suite["items"] for condition in item["conditions"]]
    regions = [region for condition in conditions for region in condition["regions"]]
    predictions = [p for p in suite["predictions"] if isinstance(p, Mapping)]
    for objects, known_keys in (
        ([suite], ["items", "predictions", "meta", "region_meta"]),
        (suite["items"], ["conditions", "item_number"]),
        (conditions, ["condition_name", "regions"]),
        (regions, ["content", "region_number"]),
        (predictions, ["formula", "type"]),
    ):
        values = collections.defaultdict(list)
        for key, value in (pair for each in objects for pair in each.items()):
            values[key].append(value)
        check_unused_keys(name, values, known_keys)
    compared = {match[1] for match in re.findall(_SURPRISAL, str(suite["predictions"]))}
    if unused := sorted({condition["condition_name"] for condition in conditions} - compared):
        notify(f"{name}: ignored the condition(s) {', '.join(unused)}, which no prediction names.")


def read_suite(suite: Mapping[str, Any], name: str) -> list[Occurrence]:
    """Reads a SyntaxGym suite (Gauthier et al. 2020) as minimal pairs.

    Of the two conditions that a prediction compares, the good one is that with the lower surprisal.
    """
    try:
        _check_suite_keys(suite, name)
        return list(_read_suite(suite, name))
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"{name} is no whole SyntaxGym suite ({type(error).__name__}: {error}); each item "
            "needs the predictions' conditions, each with its numbered regions."
        ) from error
