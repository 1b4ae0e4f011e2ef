"""Qwen3: a Llama that norms each head's queries and keys."""

import dataclasses

from geoprobe.models.flax_backend.decoder.architecture import Architecture
from geoprobe.models.flax_backend.families import llama, qwen2
from geoprobe.models.flax_backend.families.family import FamilyOptions


def _describe(options: FamilyOptions) -> Architecture:
    bias = options["attention_bias"]
    reaches = qwen2.reaches(options)
    return llama.variation(
        options, reaches=reaches, qkv_bias=bias, out_bias=bias, head_norms="each"
    )


FAMILY = dataclasses.replace(llama.FAMILY, title="Qwen3", describe=_describe)
