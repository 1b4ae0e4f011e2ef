"""The subject-verb agreement data of Linzen et al. (2016), in its two formats.

Both are lower-cased and split into tokens by spaces, and are kept that way.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path

from geoprobe.core.errors import InputError
from geoprobe.data.corpora.example import Occurrence
from geoprobe.data.tables.table import Row, Table
from geoprobe.data.tables.text import filled_lines, format_suffix
from geoprobe.data.tables.unused import check_unused_columns

FULL_COLUMNS = frozenset({"orig_sentence", "verb", "verb_pos", "verb_index"})

_NUMBERS = {"VBZ": "sg", "VBP": "pl"}
_SAMPLED_ROW_COUNT = 1000


def read_filtered(text: Path) -> Iterator[Occurrence]:
    """Reads Linzen's filtered agreement data: a `.text` file with one sentence a line.

    The `.gold` file beside it has each verb's index, right and wrong form, and attractor count.
    """
    gold = sibling(text, ".gold")
    for sentence, answer in itertools.zip_longest(filled_lines(text), filled_lines(gold)):
        if sentence is None or answer is None:
            raise InputError(
                f"{text} and {gold} differ in their number of lines; give both files whole."
            )
        cells = answer[1].split()
        if len(cells) != 4 or not cells[0].isdecimal():
            raise InputError(
                f"{gold}, line {answer[0]}: not a row of Linzen's format; give the verb's index, "
                "the fact, the foil and the number of attractors, separated by tabs."
            )
        index, fact, foil, attractors = cells
        found = _occurrence(sentence[1].removesuffix("<eos>"), int(index), fact, attractors, foil)
        if found.flaw:
            raise InputError(
                f"{text}, line {sentence[0]}: word {index} is not {fact!r}, as line {answer[0]} "
                f"of {gold.name} says; give two files that belong together."
            )
        yield found


def read_full(table: Table) -> Iterator[Occurrence]:
    """Reads the format of `agr_50_mostcommon_10K.tsv.gz`, which counts words from 1."""
    used_columns = {*FULL_COLUMNS, "n_diff_intervening"}
    empty_columns = set(table.columns) - used_columns
    sampled_rows: list[Row] = []  # the file has 1.6 million rows, so only a sample is checked
    for row in table.rows:
        filled_columns = {name for name in empty_columns if row.cell(name)}
        if filled_columns or len(sampled_rows) < _SAMPLED_ROW_COUNT:
            sampled_rows.append(row)
            empty_columns -= filled_columns
        position = row.text("verb_index")
        if not position.isdecimal():
            raise InputError(
                f"{row.place}: verb_index is {position!r}; give the verb's position in "
                "orig_sentence, from 1."
            )
        sentence, verb, attractors = map(row.text, ("orig_sentence", "verb", "n_diff_intervening"))
        tag = _NUMBERS.get(row.text("verb_pos").upper(), "")
        yield _occurrence(sentence, int(position) - 1, verb, attractors, tag=tag)
    check_unused_columns(table, sampled_rows, used_columns)


def sibling(path: Path, suffix: str) -> Path:
    """The existing file beside `path` that has its stem and `suffix`, gzipped or not.

    Linzen's agreement data comes as such a pair, `.text` and `.gold`. Refuses a missing file.
    """
    stem = path.name[: path.name.lower().rindex(format_suffix(path))]
    for name in (stem + suffix, f"{stem}{suffix}.gz"):
        if path.with_name(name).exists():
            return path.with_name(name)
    raise InputError(
        f"{path} has no {stem}{suffix} beside it; Linzen's filtered data is a .text and a .gold "
        "file, so put both in one folder."
    )


def _occurrence(
    sentence: str, index: int, verb: str, attractors: str, foil: str = "", tag: str = ""
) -> Occurrence:
    words = sentence.split()
    if not 0 <= index < len(words) or words[index].lower() != verb.lower():
        return Occurrence(context="", fact=verb, flaw="whose verb is not at its index")
    return Occurrence(
        context=" ".join(words[:index]),
        fact=words[index],
        foil=foil if words[index] == verb else foil.lower(),
        suffix=" ".join(["", *words[index + 1 :]]),
        extra=_extra(attractors),
        space=True,
        tag=tag,
    )


@functools.lru_cache(maxsize=64)
def _extra(attractors: str) -> Mapping[str, str]:
    """An example's `extra` mapping, with its number of attractors.

    It is cached so that rows share it: a mapping each would add about 300 MB to the full dataset.
    """
    return {"attractors": attractors} if attractors else {}
