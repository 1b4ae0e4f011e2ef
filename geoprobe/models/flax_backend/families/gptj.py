"""GPT-J (Wang and Komatsuzaki 2021): attention and the MLP side by side, behind one norm."""

from geoprobe.models.flax_backend.decoder.architecture import Architecture
from geoprobe.models.flax_backend.families import gpt2, rotary
from geoprobe.models.flax_backend.families.family import Family, FamilyOptions


def _describe(options: FamilyOptions) -> Architecture:
    shape = gpt2.block(
        options,
        inner=options["n_inner"],
        epsilon=options["layer_norm_epsilon"],
        qkv_bias=False,
        out_bias=False,
        parallel=True,
        interleaved=True,
    )
    size = shape.head_size
    rope = {"rope_type": "default", "rope_theta": 10_000}
    layer = rotary.layer(rope, size, rotated=options.one_of("rotary_dim", range(1, size + 1)))
    return Architecture(
        block=shape,
        layers=(layer,) * options["n_layer"],
        vocabulary=options["vocab_size"],
        window=options["n_positions"],
        tied=options["tie_word_embeddings"],
        output_bias=True,
    )


FAMILY = Family(
    title="GPT-J",
    describe=_describe,
    prefixes=("transformer.",),
    block="h.{}",
    in_block={
        "attention_norm": ("ln_1",),
        "qkv": ("attn.q_proj", "attn.k_proj", "attn.v_proj"),
        "out": ("attn.out_proj",),
        "mlp_norm": ("ln_1",),
        "up": ("mlp.fc_in",),
        "down": ("mlp.fc_out",),
    },
    outside={"embedding.tokens": "wte", "final_norm": "ln_f"},
)
