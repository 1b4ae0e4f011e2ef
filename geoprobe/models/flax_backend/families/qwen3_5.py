"""Qwen3.5's text model: Qwen3 with gates on its heads, and a recurrence in most layers."""

import dataclasses

from geoprobe.models.flax_backend.decoder.architecture import Architecture, Recurrence
from geoprobe.models.flax_backend.families import gemma, llama, rotary
from geoprobe.models.flax_backend.families.family import FamilyOptions, UnsupportedOption


def _describe(options: FamilyOptions) -> Architecture:
    rope, rotated = rotary.partly(options["rope_parameters"], options["head_dim"])
    # These share the rotation among an image's axes, which for text are all the same position.
    rope = rotary.without(rope, "mrope_section", "mrope_interleaved")
    architecture = llama.variation(
        options,
        ropes=[rope] * options["num_hidden_layers"],
        rotated=rotated,
        qkv_bias=options["attention_bias"],
        out_bias=options["attention_bias"],
        head_norms="each",
        gated_heads=True,
    )
    recurrent = dataclasses.replace(
        architecture.block,
        heads=options["linear_num_value_heads"],
        groups=options["linear_num_key_heads"],
        head_size=options["linear_value_head_dim"],
        recurrence=Recurrence(options["linear_key_head_dim"], options["linear_conv_kernel_dim"]),
        qkv_bias=False,
        out_bias=False,
        head_norms=None,
    )
    shapes = {"full_attention": architecture.block, "linear_attention": recurrent}
    if unknown := set(options["layer_types"]) - shapes.keys():
        raise UnsupportedOption(f"layer_types with {min(unknown)!r}")
    return architecture.with_shapes([shapes[kind] for kind in options["layer_types"]])


FAMILY = dataclasses.replace(
    llama.FAMILY,
    title="Qwen3.5",
    describe=_describe,
    prefixes=("model.", "language_model."),
    module_prefix="model.",
    in_recurrent_block={
        "qkv": tuple(f"linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a")),
        "taps": ("linear_attn.conv1d.weight",),
        "log_fade": ("linear_attn.A_log",),
        "fade_bias": ("linear_attn.dt_bias",),
        "recall_norm": ("linear_attn.norm",),
        "out": ("linear_attn.out_proj",),
    },
    convert=gemma.plus_one,
)
