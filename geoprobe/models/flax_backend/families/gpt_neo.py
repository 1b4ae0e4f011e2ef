"""GPT-Neo (Black et al. 2021): a GPT-2 with unscaled scores, and local attention in some layers."""

import dataclasses

from geoprobe.models.flax_backend.decoder.architecture import (
    Architecture,
    LayerOptions,
)
from geoprobe.models.flax_backend.families import gpt2
from geoprobe.models.flax_backend.families.family import FamilyOptions, UnsupportedOption


def _describe(options: FamilyOptions) -> Architecture:
    options.without_effect("attention_types", "num_layers")  # `attention_layers` follows from them
    reaches = {"global": None, "local": options["window_size"]}
    if unknown := set(options["attention_layers"]) - reaches.keys():
        raise UnsupportedOption(f"attention_layers with {min(unknown)!r}")
    shape = gpt2.block(
        options,
        inner=options["intermediate_size"],
        epsilon=options["layer_norm_epsilon"],
        qkv_bias=False,
    )
    return Architecture(
        block=shape,
        layers=tuple(
            LayerOptions(scale=1.0, reach=reaches[kind]) for kind in options["attention_layers"]
        ),
        vocabulary=options["vocab_size"],
        window=options["max_position_embeddings"],
        tied=options["tie_word_embeddings"],
        learned_positions=True,
    )


FAMILY = dataclasses.replace(
    gpt2.FAMILY,
    title="GPT-Neo",
    describe=_describe,
    in_block={
        **gpt2.FAMILY.in_block,
        "qkv": ("attn.attention.q_proj", "attn.attention.k_proj", "attn.attention.v_proj"),
        "out": ("attn.attention.out_proj",),
    },
    transposed=True,
)
