"""OLMoE (Muennighoff et al. 2024): a Llama with experts, and normed queries and keys."""

import dataclasses

from geoprobe.models.flax_backend.decoder.architecture import Architecture
from geoprobe.models.flax_backend.families import llama, mixtral
from geoprobe.models.flax_backend.families.family import FamilyOptions


def _describe(options: FamilyOptions) -> Architecture:
    experts = mixtral.experts_of(options, options["intermediate_size"], options["norm_topk_prob"])
    bias = options["attention_bias"]
    return llama.variation(
        options, qkv_bias=bias, out_bias=bias, head_norms="together", experts=experts
    )


FAMILY = dataclasses.replace(llama.FAMILY, title="OLMoE", describe=_describe)
