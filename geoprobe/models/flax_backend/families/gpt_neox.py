"""GPT-NeoX (Black et al. 2022), and so Pythia."""

import numpy as np

from geoprobe.models.flax_backend.decoder.architecture import (
    Architecture,
)
from geoprobe.models.flax_backend.families import gpt2, rotary
from geoprobe.models.flax_backend.families.family import Family, FamilyOptions


def _describe(options: FamilyOptions) -> Architecture:
    shape = gpt2.block(
        options,
        inner=options["intermediate_size"],
        epsilon=options["layer_norm_eps"],
        activation="hidden_act",
        qkv_bias=options["attention_bias"],
        out_bias=options["attention_bias"],
        parallel=options["use_parallel_residual"],
    )
    size = shape.head_size
    rope = dict(options["rope_parameters"])
    rotated = int(size * rope.pop("partial_rotary_factor", 1))
    layer = rotary.layer(rope, size, rotated=rotated)
    return Architecture(
        block=shape,
        layers=(layer,) * options["num_hidden_layers"],
        vocabulary=options["vocab_size"],
        window=options["max_position_embeddings"],
        tied=options["tie_word_embeddings"],
    )


def _convert(architecture: Architecture, name: str, array: np.ndarray) -> np.ndarray:
    """Reorders `qkv` to all queries, all keys, all values; the file has them head by head."""
    if ".qkv." not in name:
        return array
    by_head = array.reshape(*array.shape[:-1], architecture.block.heads, 3, -1)
    return by_head.swapaxes(-3, -2).reshape(array.shape)


FAMILY = Family(
    title="GPT-NeoX (Pythia)",
    describe=_describe,
    prefixes=("gpt_neox.",),
    block="layers.{}",
    in_block={
        "attention_norm": ("input_layernorm",),
        "qkv": ("attention.query_key_value",),
        "out": ("attention.dense",),
        "mlp_norm": ("post_attention_layernorm",),
        "up": ("mlp.dense_h_to_4h",),
        "down": ("mlp.dense_4h_to_h",),
    },
    outside={"embedding.tokens": "embed_in", "final_norm": "final_layer_norm"},
    heads=("embed_out", "lm_head"),
    convert=_convert,
)
