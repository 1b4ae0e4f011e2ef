"""Gemma 2: Gemma 1 with norms on both sides of attention and the MLP, and capped scores."""

import dataclasses
from typing import Any

from geoprobe.models.flax_backend.decoder.architecture import Architecture
from geoprobe.models.flax_backend.families import gemma, llama
from geoprobe.models.flax_backend.families.family import FamilyOptions


def variation(options: FamilyOptions, **differences: Any) -> Architecture:
    """The architecture that Gemma 2 and 3 share; the `differences` go to `llama.variation`."""
    architecture = gemma.variation(
        options,
        reaches=llama.reaches(options),
        scale=options["query_pre_attn_scalar"] ** -0.5,
        activation="hidden_activation",
        output_norms=True,
        **differences,
    )
    return dataclasses.replace(architecture, logit_cap=options["final_logit_softcapping"])


def _describe(options: FamilyOptions) -> Architecture:
    return variation(options, attention_cap=options["attn_logit_softcapping"])


FAMILY = dataclasses.replace(
    gemma.FAMILY,
    title="Gemma 2",
    describe=_describe,
    in_block={
        **gemma.FAMILY.in_block,
        "out_norm": ("post_attention_layernorm",),
        "mlp_norm": ("pre_feedforward_layernorm",),
        "down_norm": ("post_feedforward_layernorm",),
    },
)
