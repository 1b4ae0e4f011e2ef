"""Gemma 4's text model: Gemma 3 with layers of several shapes.

Heads differ in size by kind of layer, and values are normed. The small models give each layer an
embedding of its own, and their later layers take the keys and values of earlier ones. One model
has experts beside each MLP.
"""

import dataclasses

from geoprobe.models.flax_backend.decoder.architecture import (
    Architecture,
    BlockShape,
    Experts,
    SharedKeys,
)
from geoprobe.models.flax_backend.families import gemma2, llama
from geoprobe.models.flax_backend.families.family import FamilyOptions, UnsupportedOption


def _one_layer(options: FamilyOptions, layer: int) -> Architecture:
    """The architecture of a model whose layers are all like `layer`, with no shared keys."""
    kinds = options["layer_types"]
    bias = options["attention_bias"]
    experts = Experts(
        count=options["num_experts"],
        active=options["top_k_experts"],
        inner=options["moe_intermediate_size"],
        normalised=True,
        beside_dense=True,
    )
    return llama.variation(
        options,
        reaches=llama.reaches(options),
        ropes=[options["rope_parameters"][kinds[layer]]] * len(kinds),
        scale=1.0,
        activation="hidden_activation",
        qkv_bias=bias,
        out_bias=bias,
        output_norms=True,
        head_norms="each",
        value_norm=True,
        values_from_keys=options["attention_k_eq_v"] and kinds[layer] == "full_attention",
        layer_input=options["hidden_size_per_layer_input"] or 0,
        scaled_output=True,
        experts=experts if options["enable_moe_block"] else None,
    )


def _with_shared_keys(options: FamilyOptions, shapes: list[BlockShape]) -> list[BlockShape]:
    """Marks the layers' shapes that give or take shared keys and values.

    Each of the last `num_kv_shared_layers` layers takes them from the last layer of its kind
    (sliding or full attention) before that group. Its MLP may be twice as wide.
    """
    kinds = options["layer_types"]
    widening = 2 if options["use_double_wide_mlp"] else 1
    first_taker = len(kinds) - options["num_kv_shared_layers"]
    givers = {kind: layer for layer, kind in enumerate(kinds[:first_taker])}
    shapes = list(shapes)
    column = 1  # the luggage's first column has the token's id
    for kind in dict.fromkeys(kinds[first_taker:]):
        if kind not in givers:
            raise UnsupportedOption(f"num_kv_shared_layers={len(kinds) - first_taker}")
        giver = shapes[givers[kind]]
        shapes[givers[kind]] = dataclasses.replace(giver, shared=SharedKeys(True, column))
        taker = dataclasses.replace(
            giver, shared=SharedKeys(False, column), inner=widening * giver.inner
        )
        shapes[first_taker:] = [
            taker if its_kind == kind else shape
            for shape, its_kind in zip(shapes[first_taker:], kinds[first_taker:], strict=True)
        ]
        column += 2 * giver.groups * giver.head_size
    return shapes


def _describe(options: FamilyOptions) -> Architecture:
    options.one_of("use_bidirectional_attention", (None, "vision"))  # images alone see both ways
    count = options["num_hidden_layers"]
    by_layer = [_one_layer(options.of_layer(layer), layer) for layer in range(count)]
    if (
        options["vocab_size_per_layer_input"] != by_layer[0].vocabulary
        and by_layer[0].block.layer_input
    ):
        raise UnsupportedOption("a vocab_size_per_layer_input other than vocab_size")
    architecture = dataclasses.replace(
        by_layer[0],
        layers=tuple(model.layers[layer] for layer, model in enumerate(by_layer)),
        embedding_scale=by_layer[0].block.width ** 0.5,
        logit_cap=options["final_logit_softcapping"],
    )
    return architecture.with_shapes(_with_shared_keys(options, [model.block for model in by_layer]))


FAMILY = dataclasses.replace(
    gemma2.FAMILY,
    title="Gemma 4",
    describe=_describe,
    in_block={
        **gemma2.FAMILY.in_block,
        "layer_gate": ("per_layer_input_gate",),
        "layer_out": ("per_layer_projection",),
        "layer_norm": ("post_per_layer_input_norm",),
        "output_scale": ("layer_scalar",),
        "router": ("router.proj",),
        "router_scale": ("router.scale",),
        "expert_scales": ("router.per_expert_scale",),
        **dict.fromkeys(("expert_gate", "expert_up", "expert_down"), ("experts",)),
        "dense_norm": ("post_feedforward_layernorm_1",),
        "expert_norm": ("pre_feedforward_layernorm_2",),
        "mixture_norm": ("post_feedforward_layernorm_2",),
    },
    outside={
        **gemma2.FAMILY.outside,
        "embedding.by_layer": "embed_tokens_per_layer",
        "embedding.to_layers": "per_layer_model_projection",
        "embedding.layer_norm": "per_layer_projection_norm",
    },
    convert=None,
)
