"""OLMo 2: a Llama that norms the outputs of attention and the MLP, and not their inputs."""

import dataclasses
from typing import Any

from geoprobe.models.flax_backend.decoder.architecture import Architecture
from geoprobe.models.flax_backend.families import llama
from geoprobe.models.flax_backend.families.family import FamilyOptions


def variation(options: FamilyOptions, **differences: Any) -> Architecture:
    """The architecture that OLMo 2 and 3 share; the `differences` go to `llama.variation`."""
    return llama.variation(
        options,
        qkv_bias=options["attention_bias"],
        out_bias=options["attention_bias"],
        input_norms=False,
        output_norms=True,
        head_norms="together",
        **differences,
    )


FAMILY = dataclasses.replace(
    llama.FAMILY,
    title="OLMo 2",
    describe=variation,
    in_block={
        **llama.FAMILY.in_block,
        "out_norm": ("post_attention_layernorm",),
        "down_norm": ("post_feedforward_layernorm",),
    },
)
