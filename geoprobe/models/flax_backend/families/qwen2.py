"""Qwen2 and Qwen2.5: a Llama with biases on queries, keys and values."""

import dataclasses

from geoprobe.models.flax_backend.decoder.architecture import Architecture
from geoprobe.models.flax_backend.families import llama
from geoprobe.models.flax_backend.families.family import FamilyOptions


def reaches(options: FamilyOptions) -> list[int | None]:
    """Each layer's sliding window in tokens; None for full attention."""
    options.without_effect("use_sliding_window", "max_window_layers")  # they set `layer_types`
    return llama.reaches(options)


def _describe(options: FamilyOptions) -> Architecture:
    return llama.variation(options, reaches=reaches(options), qkv_bias=True)


FAMILY = dataclasses.replace(llama.FAMILY, title="Qwen2", describe=_describe)
