"""Measures a head's effect by region and by input, and its attention weights."""

import functools
from typing import cast

import numpy as np

from geoprobe.core.patch import Edit, Patch
from geoprobe.core.place import Place
from geoprobe.scores.intervals import as_columns
from geoprobe.storage.cache import Arrays
from geoprobe.studies.circuit.patching import Patcher
from geoprobe.studies.circuit.result import HEAD_INPUTS, Component, HeadRow
from geoprobe.studies.common.pairs.alignment import AlignedTokens


def group_tokens_by_region(patcher: Patcher) -> dict[int, AlignedTokens]:
    """Returns the tokens that can be patched, for each region that has any."""
    return {
        region: AlignedTokens(*(array[mask] for array in patcher.tokens))
        for region, mask in enumerate(patcher.compute_region_masks())
        if mask.any()
    }


def _patch_input(patcher: Patcher, head: Component, name: str, rows: np.ndarray) -> list[Patch]:
    """Returns the patches that give `head` the source's input `name`, for the pairs `rows`."""
    assert head.head is not None
    shape, place = patcher.network.shapes[head.layer], Place(head.layer, name)
    runs, in_base, in_source = patcher.tokens.among(rows)
    source_tokens = Patch(place.stream_before, runs, in_source, Edit())
    sources = patcher.pairs.sources[rows]
    values = patcher.forward.capture_states(sources, source_tokens, [place]).get(place)
    if values is None:  # no token of these pairs differs
        return []
    group_count = shape.head_inputs[place.kind].number
    mask = np.eye(group_count, dtype=np.float32)[[head.head * group_count // shape.heads]]
    patches = [Patch(place, runs, in_base, Edit(values, mask))]
    if group_count < shape.heads:  # the other heads of its group keep their own outputs
        bases = patcher.pairs.bases[rows][runs]
        base_outputs = patcher.forward.locate_states(head.place, bases, in_base)
        other_heads = 1 - np.eye(shape.heads, dtype=np.float32)[[head.head]]
        patches.append(Patch(head.place, runs, in_base, Edit(base_outputs, other_heads)))
    return patches


def compute_mean_attention(patcher: Patcher, head: Component, region: int) -> np.ndarray:
    """Returns (regions,) the mean weights from `region`'s last token, in the bases that have one.

    A recurrent layer has no such weights, so its result is empty.
    """
    if patcher.network.shapes[head.layer].recurrence:
        return np.zeros(0)
    bases = patcher.pairs.bases
    starts, ends = patcher.contexts.starts[bases], patcher.contexts.positions[bases]

    def compute() -> Arrays:
        queries = ends[:, region].clip(0)
        weights = patcher.forward.compute_attention(head.layer, bases, queries)[:, head.head]
        positions = np.arange(weights.shape[1])
        in_region = (starts[..., None] <= positions) & (positions <= ends[..., None])
        return {"": (in_region * weights[:, None]).sum(2)}

    weights = patcher.stage(["attention", head, region], compute)[""]
    has_region = ends[:, region] >= 0
    return weights[has_region].sum(0) / max(has_region.sum(), 1)


def measure_head(patcher: Patcher, head: Component, main_region: int) -> HeadRow:
    """Patches `head` in each region and through each input. Its attention is from `main_region`."""
    tokens = group_tokens_by_region(patcher)
    builders = [patcher.patch_component(head, each) for each in tokens.values()]
    region_effects = patcher.compute_effects(["regions", head], builders)
    row = head._asdict() | {"region": main_region}
    row["regions"] = [
        {"region": region} | as_columns({"log_odds": patcher.average(effects)})
        for region, effects in zip(tokens, region_effects, strict=True)
    ]
    builders = [functools.partial(_patch_input, patcher, head, name) for name in HEAD_INPUTS]
    input_effects = patcher.compute_effects(["inputs", head], builders)
    for name, effects in zip(HEAD_INPUTS, input_effects, strict=True):
        row |= as_columns({name: patcher.average(effects)})
    row["attention"] = compute_mean_attention(patcher, head, main_region).tolist()
    return cast(HeadRow, row)
