"""Llama 1 to 3 (Touvron et al. 2023), and so SmolLM2. Later families are variations on it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from geoprobe.models.flax_backend.decoder.architecture import (
    ACTIVATIONS,
    Architecture,
    BlockShape,
)
from geoprobe.models.flax_backend.families import rotary
from geoprobe.models.flax_backend.families.family import Family, FamilyOptions, UnsupportedOption


def reaches(options: FamilyOptions) -> list[int | None]:
    """Each layer's sliding window in tokens, from `layer_types`; None for full attention."""
    known = {"full_attention": None, "sliding_attention": options["sliding_window"]}
    if unknown := set(options["layer_types"]) - known.keys():
        raise UnsupportedOption(f"layer_types with {min(unknown)!r}")
    return [known[kind] for kind in options["layer_types"]]


def variation(
    options: FamilyOptions,
    *,
    reaches: Sequence[int | None] | None = None,
    ropes: Sequence[Any] | None = None,
    rotated: int | None = None,
    scale: float | None = None,
    activation: str = "hidden_act",
    **differences: Any,
) -> Architecture:
    """The architecture of a Llama without biases; `differences` replace fields of `BlockShape`.

    `reaches` (sliding windows) and `ropes` (rotary parameters) have an entry for each layer, and a
    rope of None rotates nothing. `rotated` counts the coordinates of a head that turn. `activation`
    is the name of the option that holds the nonlinearity.
    """
    width, heads = options["hidden_size"], options["num_attention_heads"]
    size = options.get("head_dim") or width // heads
    count = options["num_hidden_layers"]
    block = BlockShape(
        width=width,
        heads=heads,
        groups=options["num_key_value_heads"],
        head_size=size,
        inner=options["intermediate_size"],
        activation=options.one_of(activation, ACTIVATIONS),
        norm="rms",
        epsilon=options["rms_norm_eps"],
        qkv_bias=False,
        out_bias=False,
        mlp_bias=False,
        gated=True,
    )
    ropes = ropes or [options["rope_parameters"]] * count
    return Architecture(
        block=dataclasses.replace(block, **differences),
        layers=tuple(
            rotary.layer(rope, size, rotated=rotated, scale=scale, reach=reach)
            for rope, reach in zip(ropes, reaches or [None] * count, strict=True)
        ),
        vocabulary=options["vocab_size"],
        window=options["max_position_embeddings"],
        tied=options["tie_word_embeddings"],
    )


def _describe(options: FamilyOptions) -> Architecture:
    options.without_effect("pretraining_tp")
    bias = options["attention_bias"]
    return variation(options, qkv_bias=bias, out_bias=bias, mlp_bias=options["mlp_bias"])


FAMILY = Family(
    title="Llama (SmolLM2)",
    describe=_describe,
    prefixes=("model.",),
    block="layers.{}",
    in_block={
        "attention_norm": ("input_layernorm",),
        "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "query_norm": ("self_attn.q_norm",),
        "key_norm": ("self_attn.k_norm",),
        "out": ("self_attn.o_proj",),
        "mlp_norm": ("post_attention_layernorm",),
        "gate": ("mlp.gate_proj",),
        "up": ("mlp.up_proj",),
        "down": ("mlp.down_proj",),
        "router": ("mlp.gate",),
        **dict.fromkeys(("expert_gate", "expert_up", "expert_down"), ("mlp.experts",)),
    },
    outside={"embedding.tokens": "embed_tokens", "final_norm": "norm"},
)
