"""How the subspaces of two results on one model overlap, beside the overlap of random ones."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from geoprobe.core.subspace import Subspace, overlap, span_angle
from geoprobe.results.comparison.entry import ComparisonEntry
from geoprobe.results.record import Record
from geoprobe.results.rendering.columns import to_interval_fields

_ROTATION_COUNT = 400


def _select_site_pairs(first: ComparisonEntry, second: ComparisonEntry) -> list[tuple[str, str]]:
    """Returns the (site of `first`, site of `second`) pairs at which to compare the subspaces.

    A subspace that was fitted where the task has no effect is noise. So results with `effects` are
    compared at the leading sites where both have one; or else at the common site where the smaller
    effect is largest; or else each at its own main site.
    """
    leading_sites = list(dict.fromkeys(first.leading + second.leading))
    if first.effects is None or second.effects is None:
        return [(site, site) for site in leading_sites]
    smaller_effects = {
        site: min(effect, second.effects[site])
        for site, effect in first.effects.items()
        if site in second.effects
    }
    if smaller_effects:
        sites = [site for site in leading_sites if site in smaller_effects]
        sites = sites or [max(smaller_effects, key=smaller_effects.__getitem__)]
        return [(site, site) for site in sites]
    return list(zip(first.leading[:1], second.leading[:1], strict=False))


def _estimate_random_overlap(first: Subspace, second: Subspace) -> list[float]:
    """Returns the mean `overlap` under a uniformly random rotation of `second`, and its 95% range.

    A rotation keeps the rank and the angle between `read` and `write`, which widens the range. The
    mean is exact, since a rotated projection averages to rank / width times the identity.
    """
    width = len(second.read)
    coordinates = np.linalg.qr(np.hstack([second.read, second.write]).astype(float), mode="r")
    first_read, first_write = np.asarray(first.read, float), np.asarray(first.write, float)
    rng = np.random.default_rng(0)
    traces = []
    for _ in range(_ROTATION_COUNT):
        basis, triangle = np.linalg.qr(rng.normal(size=(width, len(coordinates))))
        read, write = np.hsplit(basis * np.sign(np.diag(triangle))[None] @ coordinates, 2)
        traces.append(np.trace((first_read.T @ write) @ (read.T @ first_write)))
    min_rank, max_rank = sorted((first.rank, second.rank))
    return [max_rank / width, *(np.quantile(traces, [0.025, 0.975]) / min_rank).tolist()]


def _measure_geometry(first: Subspace, second: Subspace) -> dict[str, float]:
    write_angle = span_angle(first.write, second.write)
    return {
        "angle": write_angle,
        "read_angle": span_angle(first.read, second.read),
        "write_angle": write_angle,
        "overlap": overlap(first, second),
        **to_interval_fields("random_overlap", _estimate_random_overlap(first, second)),
    }


def measure_overlaps(
    results: Mapping[str, Record], entries: Mapping[str, ComparisonEntry]
) -> list[dict[str, Any]]:
    """Returns the rows of `Comparison.angles`, for each two `results` on the same model."""
    rows = []
    for names in itertools.combinations(results, 2):
        if len({results[name].model_identity["fingerprint"] for name in names}) > 1:
            continue
        first, second = (entries[name] for name in names)
        for first_site, second_site in _select_site_pairs(first, second):
            at_sites = first.subspaces.get(first_site), second.subspaces.get(second_site)
            subspaces = [subspace for subspace in at_sites if subspace and subspace.rank]
            if len(subspaces) == 2:
                row = {"first": names[0], "second": names[1]}
                row |= {"site": first_site, "second_site": second_site}
                rows.append(row | _measure_geometry(*subspaces))
    return rows
