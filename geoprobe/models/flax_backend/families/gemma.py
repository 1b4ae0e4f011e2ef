"""Gemma 1: a Llama with scaled embeddings. Later Gemmas are variations on it."""

import dataclasses
from typing import Any

import numpy as np

from geoprobe.models.flax_backend.decoder.architecture import Architecture
from geoprobe.models.flax_backend.families import llama
from geoprobe.models.flax_backend.families.family import FamilyOptions


def variation(options: FamilyOptions, **differences: Any) -> Architecture:
    """The architecture that all Gemmas share; the `differences` go to `llama.variation`."""
    options.one_of("use_bidirectional_attention", (None, False))
    bias = options["attention_bias"]
    architecture = llama.variation(options, qkv_bias=bias, out_bias=bias, **differences)
    return dataclasses.replace(architecture, embedding_scale=architecture.block.width**0.5)


def plus_one(architecture: Architecture, name: str, array: Any) -> Any:
    """Adds 1 to the array if `name` is that of a norm's scale, which the file stores minus 1.

    Other arrays, and the scale of a recurrence's output norm, are returned as they are.
    """
    is_less_one = name.endswith("norm.scale") and not name.endswith("recall_norm.scale")
    return array.astype(np.float32) + 1 if is_less_one else array


FAMILY = dataclasses.replace(llama.FAMILY, title="Gemma 1", describe=variation, convert=plus_one)
