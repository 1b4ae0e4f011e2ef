"""The share of the full effect that a set of components has, in two directions.

Patched alone, the set gets the source's outputs and all later components respond to them. Kept
alone, the other components get the source's outputs (they are corrupted), so none can relay the
set's output.
"""

from collections.abc import Mapping
from typing import cast

import numpy as np

from geoprobe.core.progress import progress
from geoprobe.scores.intervals import Estimate, as_columns
from geoprobe.studies.circuit.patching import Patcher
from geoprobe.studies.circuit.result import RANDOM_COMPONENTS, TARGET_SHARE, SetPoint

_MAX_SIZE_FACTOR = 4  # a top set's curve ends at this multiple of its selected size


def _list_powers(limit: int, base: int) -> list[int]:
    return [base**power for power in range(limit.bit_length()) if base**power < limit]


def _list_sizes(ranks: np.ndarray, selected_size: int | None = None) -> list[int]:
    """Returns set sizes that double up to all candidates, or to a multiple of `selected_size`."""
    candidate_count = int(np.isfinite(ranks).sum())
    sizes = [*_list_powers(candidate_count, 2), candidate_count]
    if not selected_size:
        return sizes
    max_size = _MAX_SIZE_FACTOR * selected_size
    return sorted({selected_size, *(size for size in sizes if size <= max_size)})


def find_min_size(patcher: Patcher, ranks: np.ndarray) -> int | None:
    """Returns how many components, by their `ranks`, carry `TARGET_SHARE` when patched; or None.

    The size doubles until it is sufficient, and then bisection finds it.
    """

    def is_sufficient(size: int) -> bool:
        effect = patcher.measure_set(np.tile(ranks < size, (patcher.pair_count, 1)))
        return effect.value >= TARGET_SHARE * patcher.full_effect.value > 0

    low = 0
    for high in progress(_list_sizes(ranks), "Picking a size"):
        if is_sufficient(high):
            break
        low = high
    else:
        return None
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if is_sufficient(middle) else (middle, high)
    return high


def measure_curves(
    patcher: Patcher,
    top_ranks: Mapping[str, np.ndarray],
    selected_sizes: Mapping[str, int | None],
    seed: int,
) -> tuple[list[SetPoint], list[SetPoint]]:
    """Returns the rows of `Circuit.curve` and of `Circuit.kept_curve`.

    Args:
        top_ranks: For each kind of top set, (components,) the order in which they join it. A
            component of rank inf, such as an MLP for the top heads, is never patched.
        selected_sizes: By kind. Random sets are measured at these sizes too, as controls.
    """
    full, component_count = patcher.full_effect, len(patcher.components)
    ranks = {kind: np.tile(each, (patcher.pair_count, 1)) for kind, each in top_ranks.items()}
    # Each pair has its own permutation, or the result would depend on one set having a large MLP.
    indices = np.tile(np.arange(component_count), (patcher.pair_count, 1))
    ranks[RANDOM_COMPONENTS] = np.random.default_rng(seed).permuted(indices, axis=1)
    sizes = {kind: _list_sizes(each, selected_sizes[kind]) for kind, each in top_ranks.items()}
    sizes[RANDOM_COMPONENTS] = coarse_sizes = sorted(
        {*_list_powers(component_count, 4), *filter(None, selected_sizes.values())}
    )

    def build_point(kind: str, size: int, effect: Estimate) -> SetPoint:
        columns = as_columns({"log_odds": effect, "share": effect.share_of(full)})
        return cast(SetPoint, {"sets": kind, "size": size} | columns)

    curve, kept_curve = [], []
    patched_sets = [(kind, size) for kind in ranks for size in sizes[kind]]
    for kind, size in progress(patched_sets, "Sets patched alone"):
        curve.append(build_point(kind, size, patcher.measure_set(ranks[kind] < size)))
    kept_sets = [
        (kind, size)
        for kind in ranks
        for size in coarse_sizes
        if size <= np.isfinite(ranks[kind][0]).sum()
    ]
    for kind, size in progress(kept_sets, "Sets kept alone"):
        is_corrupted = np.isfinite(ranks[kind]) & (ranks[kind] >= size)
        kept_curve.append(build_point(kind, size, full - patcher.measure_set(is_corrupted)))
    return curve, kept_curve
