"""GPT-2 (Radford et al. 2019). The other families with layer norms vary its block."""

import dataclasses
from typing import Any

from geoprobe.models.flax_backend.decoder.architecture import (
    ACTIVATIONS,
    Architecture,
    BlockShape,
    LayerOptions,
)
from geoprobe.models.flax_backend.families.family import Family, FamilyOptions


def block(
    options: FamilyOptions,
    *,
    inner: int | None,
    epsilon: float,
    activation: str = "activation_function",
    **differences: Any,
) -> BlockShape:
    """The shape of GPT-2's block, with `differences` replacing fields of the `BlockShape`.

    `activation` is the name of the option that holds the nonlinearity.
    """
    width, heads = options["hidden_size"], options["num_attention_heads"]
    shape = BlockShape(
        width=width,
        heads=heads,
        groups=heads,
        head_size=width // heads,
        inner=inner or 4 * width,
        activation=options.one_of(activation, ACTIVATIONS),
        norm="layer",
        epsilon=epsilon,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
    )
    return dataclasses.replace(shape, **differences)


def _describe(options: FamilyOptions) -> Architecture:
    options.without_effect("reorder_and_upcast_attn", "summary_type", "summary_use_proj")
    options.without_effect("summary_activation", "summary_proj_to_labels")
    shape = block(options, inner=options["n_inner"], epsilon=options["layer_norm_epsilon"])
    scale = shape.head_size**-0.5 if options["scale_attn_weights"] else 1.0
    by_depth = options["scale_attn_by_inverse_layer_idx"]
    return Architecture(
        block=shape,
        layers=tuple(
            LayerOptions(scale=scale / (layer + 1) if by_depth else scale)
            for layer in range(options["n_layer"])
        ),
        vocabulary=options["vocab_size"],
        window=options["n_positions"],
        tied=options["tie_word_embeddings"],
        learned_positions=True,
    )


FAMILY = Family(
    title="GPT-2",
    describe=_describe,
    prefixes=("transformer.",),
    block="h.{}",
    in_block={
        "attention_norm": ("ln_1",),
        "qkv": ("attn.c_attn",),
        "out": ("attn.c_proj",),
        "mlp_norm": ("ln_2",),
        "up": ("mlp.c_fc",),
        "down": ("mlp.c_proj",),
    },
    outside={"embedding.tokens": "wte", "embedding.positions": "wpe", "final_norm": "ln_f"},
    transposed=False,
)
