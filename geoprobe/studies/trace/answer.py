"""A trace's result in words: where the concept is, how large, and what it can be told from.

The training pairs choose the sites that are named. Every number is that of the test pairs.
"""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from geoprobe.finders.balanced import MIN_EFFECT_FRACTION
from geoprobe.finders.table import GIVEN
from geoprobe.results.rendering.columns import get_value_and_interval
from geoprobe.results.verdict import Verdict, format_percent, format_percent_interval
from geoprobe.studies.trace.result import UNSEEN, Trace
from geoprobe.studies.trace.rows import Accuracy, Cell
from geoprobe.studies.trace.sites import (
    WHOLE,
    SiteIndex,
    Stretch,
    has_effect,
    index_by_site,
    is_reversed,
)

_NEAR_CHANCE = 0.6
_MAX_NAMED_VALUES = 4


def _describe_site(trace: Trace, site: SiteIndex) -> str:
    return f"at {trace.describe_region(site[1])} in layer {site[0]}"


def _join_phrases(phrases: Sequence[str]) -> str:
    comma = "," if any("," in phrase or "(" in phrase for phrase in phrases) else ""
    return f"{comma} and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))


def _capitalise(text: str) -> str:
    return text[:1].upper() + text[1:]


def describe_concept(task: Mapping[str, Any]) -> str:
    """Returns a noun phrase for what a task is about, such as "the country".

    The task's name is not used, since it may be just a file's.

    >>> describe_concept({"about": "", "values": ["female", "male"]})
    'the difference between “female” and “male”'
    """
    values = [f"“{value}”" for value in task["values"]]
    if task["about"]:
        return task["about"]
    if len(values) > _MAX_NAMED_VALUES:
        return f"the difference between the {len(values)} values"
    return (
        f"the difference between {_join_phrases(values)}" if values else "what decides the answer"
    )


def describe_doubt(accuracy: Accuracy, verdict: Verdict) -> str:
    """Returns a clause on why the model may not do the task; "" if the verdict finds it does."""
    if verdict.checks["task"].passed:
        return ""
    share = format_percent_interval(accuracy["value"], accuracy["low"], accuracy["high"])
    text = f"unaided, the model picks the right one of two answers in {share} of the pairs"
    if accuracy["value"] < _NEAR_CHANCE:
        return f"{text}, which is near or below chance"
    return f"{text}, but they have too few words or sentences to rule out chance"


def _describe_stretch(trace: Trace, stretch: Stretch, is_alone: bool = True) -> str:
    first, last = stretch.layers[0], stretch.layers[-1]
    lowest = trace.settings["layers"][0]
    where = f"at {trace.describe_region(stretch.region)}"
    if first == last:
        return f"{where} in layer {first}"
    if not is_alone and first == lowest == 0:
        return f"{where} up to layer {last}"
    if first > lowest and last == trace.settings["model_layers"] - 1:
        return f"{where} from layer {first}"
    return f"{where} in layers {first} to {last}"


def _describe_rank(trace: Trace, stretch: Stretch) -> str:
    """Returns a clause on the median rank that `pattern` chose over a stretch of layers.

    It starts with a comma, as in ", in one dimension". It is "" if no rank was chosen there.
    """
    pattern_cells = index_by_site(trace.cells, "pattern")
    candidates = [pattern_cells.get((layer, stretch.region)) for layer in stretch.layers]
    cells = [cell for cell in candidates if cell and "promised" in cell]
    if not cells:
        return ""
    rank = statistics.median_high(cell["rank"] for cell in cells)
    promised = statistics.median_low(cell["promised"] for cell in cells)
    if promised < MIN_EFFECT_FRACTION:
        best = f"rank {rank} has {max(promised, 0):.0%} on validation pairs"
        return f", where no small subspace holds all of it ({best})"
    return ", in one dimension" if rank == 1 else f", in about {rank} dimensions"


def _describe_log_odds(cell: Cell) -> str:
    value, low, high = get_value_and_interval(cell, "log_odds")
    interval = "no interval" if low is None else f"{low:z.1f} to {high:z.1f}"
    return f"log odds of {value:z.1f} ({interval}) in layer {cell['layer']}"


def _describe_location(trace: Trace) -> str:
    """States in which stretches of layers the concept lies.

    A stretch whose middle site the test pairs do not confirm gets a sentence of its own.
    """
    whole = index_by_site(trace.cells, WHOLE)
    stretches = trace.sites.stretches
    subject = describe_concept(trace.settings["task"])
    sentences = []
    confirmed = [
        _describe_stretch(trace, stretch, len(stretches) == 1) + _describe_rank(trace, stretch)
        for stretch in stretches
        if has_effect(whole[stretch.middle])
    ]
    if confirmed:
        sentences.append(f"{_capitalise(subject)} is {_join_phrases(confirmed)}.")
    elif not stretches:
        sentences.append(f"No single state at these sites clearly carries {subject}.")
    for stretch in stretches:
        cell = whole[stretch.middle]
        if not has_effect(cell) and not is_reversed(cell):
            sentences.append(
                f"The training pairs show an effect {_describe_stretch(trace, stretch)}, which the "
                f"test pairs do not confirm: they give {_describe_log_odds(cell)}."
            )
    return " ".join(sentences)


def _get_named_sites(trace: Trace) -> list[SiteIndex]:
    """Returns the best sites, or for a given subspace the verdict's site."""
    if trace.main_method == GIVEN and trace.sites.judged:
        return [trace.sites.judged]
    return trace.sites.best


def _describe_shares(trace: Trace) -> str:
    """States what share of the whole state's effect the main subspace carries at the best sites.

    A subspace that overshoots the whole state's effect is never said to hold the concept.
    """
    method = trace.main_method or ""
    whole = index_by_site(trace.cells, WHOLE)
    cells = index_by_site(trace.cells, method)
    sites = [site for site in _get_named_sites(trace) if site in cells and has_effect(whole[site])]
    faithful = [site for site in sites if not cells[site]["overshoots"]]
    is_direction = all(cells[site]["rank"] <= 1 for site in faithful)
    phrases: list[str] = []
    sentences = []
    for site in faithful:
        share = format_percent(
            trace.estimate_log_odds(site, method).share_of(trace.estimate_log_odds(site, WHOLE))
        )
        qualifier = "" if phrases else " of the whole state's effect"
        rank = "" if is_direction else f" with rank {cells[site]['rank']}"
        phrases.append(f"{share}{qualifier} {_describe_site(trace, site)}{rank}")
    if phrases:
        subject = f"One direction ({method})" if is_direction else f"A subspace ({method})"
        if method == GIVEN:
            subject = "The given direction" if is_direction else "The given subspace"
        sentences.append(f"{subject} carries {_join_phrases(phrases)}.")
    overshooting = [_describe_site(trace, site) for site in sites if site not in faithful]
    if overshooting:
        sentences.append(f"The subspace of {method} overshoots {_join_phrases(overshooting)}.")
    return " ".join(sentences)


def _describe_reversal(trace: Trace) -> str:
    whole = index_by_site(trace.cells, WHOLE)
    phrases = [
        f"{_describe_stretch(trace, stretch)}, with {_describe_log_odds(whole[stretch.middle])}"
        for stretch in (*trace.sites.stretches, *trace.sites.reversed)
        if is_reversed(whole[stretch.middle])
    ]
    if not phrases:
        return ""
    return (
        f"The effect is reversed {_join_phrases(phrases)}: in the test pairs, a swap of the whole "
        "state there moves the choice away from the source's answer."
    )


def _describe_unseen_answers(trace: Trace) -> str:
    points = [point for point in trace.ranks if point["answers"] == UNSEEN and "share" in point]
    highest = {(point["layer"], point["region"]): point for point in points}
    phrases = [
        f"{format_percent_interval(*get_value_and_interval(point, 'share'))} "
        f"{_describe_site(trace, site)}"
        for site, point in highest.items()
    ]
    if not phrases or trace.main_method != "pattern":
        return ""
    return f"On answers that a fit has not seen, its highest rank has {_join_phrases(phrases)}."


def _describe_separation(trace: Trace) -> str:
    """States whether the concept is separated from the kept task at the best sites.

    Two concepts are separated where a swap mostly turns the one and mostly keeps the other.
    """
    cells = index_by_site(trace.cells, trace.main_method)
    sentences = []
    for site in _get_named_sites(trace):
        cell = cells.get(site)
        if not cell or "cause" not in cell or "isolation" not in cell:
            continue
        relation = "may or may not be"
        if min(cell["cause_low"], cell["isolation_low"]) > 0.5:
            relation = "is"
        elif min(cell["cause_high"], cell["isolation_high"]) < 0.5:
            relation = "is not"
        kept = trace.settings["keep"]["about"] or "the kept task"
        cause = format_percent_interval(*get_value_and_interval(cell, "cause"))
        isolation = format_percent_interval(*get_value_and_interval(cell, "isolation"))
        sentences.append(
            f"{_capitalise(_describe_site(trace, site))} it {relation} separated from {kept}: a "
            f"swap turns {cause} of its own answers, and leaves {isolation} of the other's."
        )
    return " ".join(sentences)


def format_answer(trace: Trace) -> str:
    """Returns the result in a few sentences."""
    doubt = describe_doubt(trace.accuracy, trace.verdict)
    phrases = [
        f"{_capitalise(doubt)}, so this says little." if doubt else "",
        _describe_location(trace),
    ]
    phrases += [
        _describe_shares(trace),
        _describe_reversal(trace),
        _describe_unseen_answers(trace),
        _describe_separation(trace),
    ]
    return " ".join(filter(None, phrases))
