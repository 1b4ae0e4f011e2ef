"""SmolLM3: a Llama in which some layers have no rotary positions."""

import dataclasses

from geoprobe.models.flax_backend.decoder.architecture import Architecture
from geoprobe.models.flax_backend.families import llama
from geoprobe.models.flax_backend.families.family import FamilyOptions


def _describe(options: FamilyOptions) -> Architecture:
    # These two only set `no_rope_layers` and `layer_types`.
    options.without_effect("no_rope_layer_interval", "use_sliding_window")
    # Despite its name, the list has 1 for a layer that rotates.
    rotating = options["no_rope_layers"][: options["num_hidden_layers"]]
    return llama.variation(
        options,
        reaches=llama.reaches(options),
        ropes=[options["rope_parameters"] if rotates else None for rotates in rotating],
        qkv_bias=options["attention_bias"],
        out_bias=options["attention_bias"],
        mlp_bias=options["mlp_bias"],
    )


FAMILY = dataclasses.replace(llama.FAMILY, title="SmolLM3", describe=_describe)
