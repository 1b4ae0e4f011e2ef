"""Rotary positions, from transformers' `rope_parameters`."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from geoprobe.models.flax_backend.decoder.architecture import LayerOptions
from geoprobe.models.flax_backend.families.family import UnsupportedOption

Rope = Mapping[str, Any]

_ORIGINAL_WINDOW = "original_max_position_embeddings"
SHORT_LONGROPE = "longrope within its original window"
"""The `rope_type` that a family with LongRoPE sets once it has cut its window to the original."""

_SHARE = "partial_rotary_factor"
_YARN_GAIN = {"attention_factor", "mscale", "mscale_all_dim"}
_PARAMETERS = {
    "default": set[str](),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL_WINDOW},
    "yarn": {"factor", "beta_fast", "beta_slow", _ORIGINAL_WINDOW, *_YARN_GAIN},
    SHORT_LONGROPE: {"factor", "short_factor", "long_factor", "attention_factor", _ORIGINAL_WINDOW},
    "proportional": {"factor", _SHARE},
}
_WITHOUT_EFFECT = [(_SHARE, 1), ("truncate", True)]


def _refuse_unknown(rope: Rope, rotated: int) -> None:
    kind = rope["rope_type"]
    if kind not in _PARAMETERS or rotated % 2:
        raise UnsupportedOption(f"rope_type={kind!r} on {rotated} coordinates a head")
    for name in sorted(rope.keys() - _PARAMETERS[kind] - {"rope_type", "type", "rope_theta"}):
        if (name, rope[name]) not in _WITHOUT_EFFECT:
            raise UnsupportedOption(f"rope_parameters with {name}={rope[name]!r}")
    if kind not in ("default", "proportional") and rope.get("factor") is None:
        raise UnsupportedOption(f"rope_type={kind!r} without a factor")


def _yarn_kept(rope: Rope, rotated: int) -> np.ndarray:
    """For each rotated pair, the weight of its original frequency in YaRN (Peng et al. 2023).

    The rest of the weight, up to 1, goes to the frequency divided by `factor`. `rotated` counts the
    coordinates that turn, two a pair.
    """

    def pair_that_turns(times: float) -> float:
        """The fractional index of the pair that makes `times` turns in the original window."""
        slowness = rope[_ORIGINAL_WINDOW] / (2 * math.pi * times)
        return rotated / 2 * math.log(slowness, rope["rope_theta"])

    first = max(math.floor(pair_that_turns(rope.get("beta_fast") or 32)), 0)
    last = min(math.ceil(pair_that_turns(rope.get("beta_slow") or 1)), rotated - 1)
    return 1 - np.clip((np.arange(rotated // 2) - first) / (last - first or 1), 0, 1)


def _gain(rope: Rope) -> float:
    """The factor by which the rotated coordinates of queries and keys are multiplied."""
    if rope["rope_type"] not in ("yarn", SHORT_LONGROPE):
        return 1.0
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    if rope["rope_type"] == SHORT_LONGROPE:
        return (1 + math.log(max(rope["factor"], 1), rope[_ORIGINAL_WINDOW])) ** 0.5
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return 1 + growth


def _frequencies(rope: Rope, rotated: int) -> np.ndarray:
    kind = rope["rope_type"]
    plain = float(rope["rope_theta"]) ** -(np.arange(0, rotated, 2) / rotated)
    if kind == "default":
        return plain
    if kind == SHORT_LONGROPE:
        return plain / np.array(rope["short_factor"])
    if kind == "proportional":  # only the fastest pairs turn
        is_turning = np.arange(len(plain)) < int(rope.get(_SHARE, 1) * rotated // 2)
        return plain * is_turning / rope.get("factor", 1)
    kept = np.zeros_like(plain)
    if kind == "llama3":  # it slows only the pairs that turn few times in the original window
        turns = plain * rope[_ORIGINAL_WINDOW] / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    if kind == "yarn":
        kept = _yarn_kept(rope, rotated)
    return plain * (kept + (1 - kept) / rope["factor"])


def layer(
    rope: Rope | None,
    size: int,
    *,
    rotated: int | None = None,
    scale: float | None = None,
    reach: int | None = None,
) -> LayerOptions:
    """The options of a layer that rotates the first `rotated` of a head's `size` coordinates.

    By default all are rotated. Without a `rope` the frequencies are zero, so that the layer's
    arrays have the same shapes as those of the layers that rotate.
    """
    rotated = size if rotated is None else rotated
    scale = scale or size**-0.5
    if rope is None:
        return LayerOptions(scale=scale, frequencies=(0.0,) * (rotated // 2), reach=reach)
    _refuse_unknown(rope, rotated)
    frequencies = tuple(_frequencies(rope, rotated))
    return LayerOptions(scale=scale, frequencies=frequencies, gain=_gain(rope), reach=reach)


def without(rope: Rope, *names: str) -> dict[str, Any]:
    """The rotary parameters without `names`, which the family itself has dealt with."""
    return {name: value for name, value in rope.items() if name not in names}


def partly(rope: Rope, size: int) -> tuple[dict[str, Any], int]:
    """Takes `partial_rotary_factor` out of the rotary parameters, for a family that heeds it.

    The results are the other parameters, and how many of a head's `size` coordinates turn.
    """
    return without(rope, _SHARE), int(size * rope.get(_SHARE, 1))
