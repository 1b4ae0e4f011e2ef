"""The sites that a trace reports on, chosen by the whole state's effect on training pairs.

Only the whole state's effect chooses them, so no method is favoured. The test pairs are not used,
so their numbers at these sites are not the best of several.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from geoprobe.scores.interchange import LEAST_EFFECT
from geoprobe.studies.trace.rows import Cell, SiteEffect

WHOLE = "whole"
"""The method that swaps the whole state: the reference for every subspace."""

SiteIndex = tuple[int, int]
"""A site's layer and region."""

_MAX_BEST_SITES = 2


class Stretch(NamedTuple):
    """Consecutive layers in which one region has the strongest effect."""

    region: int
    layers: list[int]

    @property
    def middle(self) -> SiteIndex:
        """The site that stands for the stretch.

        Its ends would say little: at the first layer the state is nearly the word, and at the last
        nearly the answer.
        """
        return self.layers[len(self.layers) // 2], self.region


@dataclasses.dataclass(frozen=True)
class Sites:
    """The sites (layer and region) that a trace reports on, as `choose_sites` picks them.

    Attributes:
        stretches: Where a swap moves the choice towards the source's answer.
        reversed: Where a swap moves the choice away from it.
        largest: In each layer, the site whose effect is largest, in either direction.
        best: Where methods are compared: the middles of the two longest stretches.
        judged: The site of the verdict; None if no site has an effect.
    """

    stretches: list[Stretch]
    reversed: list[Stretch]
    largest: list[SiteIndex]
    best: list[SiteIndex]
    judged: SiteIndex | None

    def encode(self) -> dict[str, Any]:
        """Returns the sites as JSON data."""
        return vars(self) | {
            "stretches": [stretch._asdict() for stretch in self.stretches],
            "reversed": [stretch._asdict() for stretch in self.reversed],
        }

    @classmethod
    def decode(cls, stored: Mapping[str, Any]) -> "Sites":
        """Returns the sites that `encode` stored."""
        return cls(
            stretches=[Stretch(**stretch) for stretch in stored["stretches"]],
            reversed=[Stretch(**stretch) for stretch in stored["reversed"]],
            largest=[tuple(site) for site in stored["largest"]],
            best=[tuple(site) for site in stored["best"]],
            judged=tuple(stored["judged"]) if stored["judged"] else None,
        )


def get_site(row: SiteEffect) -> SiteIndex:
    """Returns the row's layer and region."""
    return row["layer"], row["region"]


def index_by_site(cells: Sequence[Cell], method: str | None) -> dict[SiteIndex, Cell]:
    """Returns the cells of `method`, by layer and region."""
    return {get_site(cell): cell for cell in cells if cell["method"] == method}


def _get_upper_bound(effect: SiteEffect) -> float:
    """Returns the high end of the interval, or the log odds if there is no interval."""
    return effect["log_odds"] if effect["log_odds_high"] is None else effect["log_odds_high"]


def has_effect(effect: SiteEffect) -> bool:
    """Returns whether the swap clearly moves the choice towards the source's answer."""
    low = effect["log_odds_low"]
    return effect["log_odds"] > LEAST_EFFECT and (low is None or low > 0)


def _negate_effect(effect: SiteEffect) -> SiteEffect:
    ends = effect["log_odds_high"], effect["log_odds_low"]
    low, high = (None if end is None else -end for end in ends)
    return effect | {"log_odds": -effect["log_odds"], "log_odds_low": low, "log_odds_high": high}


def is_reversed(effect: SiteEffect) -> bool:
    """Returns whether the swap clearly moves the choice away from the source's answer."""
    return has_effect(_negate_effect(effect))


def _find_layer_maxima(effects: Sequence[SiteEffect]) -> list[SiteEffect]:
    layers = itertools.groupby(effects, lambda effect: effect["layer"])
    return [max(group, key=lambda effect: effect["log_odds"]) for _, group in layers]


def _find_stretches(effects: Sequence[SiteEffect]) -> list[Stretch]:
    """Groups consecutive layers whose strongest effect is in the same region.

    A near tie does not end a stretch: a layer stays with the previous layer's region if that has an
    effect there whose interval reaches the strongest. Layers without an effect are left out.
    """
    by_site = {get_site(effect): effect for effect in effects}
    chosen: list[SiteEffect] = []
    for maximum in _find_layer_maxima(effects):
        incumbent = maximum
        if chosen and has_effect(chosen[-1]):
            incumbent = by_site[maximum["layer"], chosen[-1]["region"]]
        is_tie = has_effect(incumbent) and _get_upper_bound(incumbent) >= maximum["log_odds"]
        chosen.append(incumbent if is_tie else maximum)
    runs = itertools.groupby(chosen, lambda cell: cell["region"] if has_effect(cell) else None)
    return [
        Stretch(region, [cell["layer"] for cell in run])
        for region, run in runs
        if region is not None
    ]


def choose_sites(effects: Sequence[SiteEffect]) -> Sites:
    """Chooses the sites that a trace reports on, from the whole state's `effects`.

    The verdict's site is the middle of the longest stretch. If the pairs are too few to show any
    stretch, it is the middle one of the layers with a large effect.
    """
    whole = sorted(effects, key=get_site)
    negated = list(map(_negate_effect, whole))
    stretches = _find_stretches(whole)
    strongest = _find_layer_maxima(whole)
    longest = sorted(stretches, key=lambda stretch: len(stretch.layers), reverse=True)
    large = [get_site(cell) for cell in strongest if cell["log_odds"] > LEAST_EFFECT]
    judged = None
    if longest:
        judged = longest[0].middle
    elif large:
        judged = large[(len(large) - 1) // 2]
    return Sites(
        stretches=stretches,
        reversed=_find_stretches(negated),
        largest=[
            get_site(low if has_effect(low) and low["log_odds"] > top["log_odds"] else top)
            for top, low in zip(strongest, _find_layer_maxima(negated), strict=True)
        ],
        best=sorted(stretch.middle for stretch in longest[:_MAX_BEST_SITES]),
        judged=judged,
    )
