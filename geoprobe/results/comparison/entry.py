"""What a kind of result declares so that `compare` takes it."""

from typing import Any, NamedTuple

from geoprobe.core.subspace import Subspace
from geoprobe.results.rendering.columns import Column
from geoprobe.scores.intervals import Estimate


class ComparisonEntry(NamedTuple):
    """The numbers and subspaces of one method in one result, as a comparison uses them.

    Attributes:
        row: The method's flat fields, among them each of `estimates` with `_low` and `_high`.
        columns: The fields of `row` that the tables show.
        estimates: By field; None where the result did not keep the influences.
        curve: Rows for the figure, each with a `depth` that is 1 after the last block.
        subspaces: By the name of their site, which is "" if there is only one.
        leading: The sites at which its subspace is compared with another's, the main one first.
        effects: The effect at each site of `subspaces` that has a clear one. None if the kind of
            result does not measure effects by site.
    """

    row: dict[str, Any]
    columns: list[Column]
    estimates: dict[str, Estimate | None]
    curve: list[dict[str, Any]]
    subspaces: dict[str, Subspace]
    leading: list[str]
    effects: dict[str, float] | None = None
