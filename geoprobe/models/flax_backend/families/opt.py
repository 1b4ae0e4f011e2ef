"""OPT (Zhang et al. 2022), except opt-350m, which norms the stream and projects its embeddings."""

import numpy as np

from geoprobe.models.flax_backend.decoder.architecture import (
    Architecture,
    LayerOptions,
)
from geoprobe.models.flax_backend.families import gpt2
from geoprobe.models.flax_backend.families.family import Family, FamilyOptions


def _describe(options: FamilyOptions) -> Architecture:
    options.without_effect("init_std")
    bias = options["enable_bias"]
    shape = gpt2.block(
        options, inner=options["ffn_dim"], epsilon=1e-5, qkv_bias=bias, out_bias=bias, mlp_bias=bias
    )
    options.one_of("word_embed_proj_dim", [shape.width])
    return Architecture(
        block=shape,
        layers=(LayerOptions(scale=shape.head_size**-0.5),) * options["num_hidden_layers"],
        vocabulary=options["vocab_size"],
        window=options["max_position_embeddings"],
        tied=options["tie_word_embeddings"],
        learned_positions=True,
    )


def _cut(name: str, array: np.ndarray) -> np.ndarray:
    """Drops the first two rows of the position embedding, since position 0 is stored in row 2."""
    return array[2:] if name.startswith("embedding.positions.") else array


FAMILY = Family(
    title="OPT",
    describe=_describe,
    prefixes=("model.", "decoder."),
    block="layers.{}",
    in_block={
        "attention_norm": ("self_attn_layer_norm",),
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "out": ("self_attn.out_proj",),
        "mlp_norm": ("final_layer_norm",),
        "up": ("fc1",),
        "down": ("fc2",),
    },
    outside={
        "embedding.tokens": "embed_tokens",
        "embedding.positions": "embed_positions",
        "final_norm": "final_layer_norm",
    },
    cut=_cut,
)
