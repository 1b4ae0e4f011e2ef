"""Qwen3-MoE: Qwen3 with a mixture of experts in some or all layers."""

import dataclasses

from geoprobe.models.flax_backend.decoder.architecture import Architecture
from geoprobe.models.flax_backend.families import llama, mixtral
from geoprobe.models.flax_backend.families.family import FamilyOptions


def _describe(options: FamilyOptions) -> Architecture:
    options.without_effect("use_sliding_window", "num_experts")  # the first sets `sliding_window`
    bias = options["attention_bias"]
    count = options["num_hidden_layers"]
    reaches = [options["sliding_window"]] * count
    architecture = llama.variation(
        options, reaches=reaches, qkv_bias=bias, out_bias=bias, head_norms="each"
    )
    experts = mixtral.experts_of(
        options, options["moe_intermediate_size"], options["norm_topk_prob"]
    )
    dense, step = options["mlp_only_layers"], options["decoder_sparse_step"]
    sparse = dataclasses.replace(architecture.block, experts=experts if experts.count else None)
    return architecture.with_shapes(
        [architecture.block if n in dense or (n + 1) % step else sparse for n in range(count)]
    )


FAMILY = dataclasses.replace(llama.FAMILY, title="Qwen3-MoE", describe=_describe)
