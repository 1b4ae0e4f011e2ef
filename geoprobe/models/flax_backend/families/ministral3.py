"""Ministral 3: a Mistral whose queries grow with their position."""

import dataclasses

from geoprobe.models.flax_backend.decoder.architecture import Architecture
from geoprobe.models.flax_backend.families import llama, rotary
from geoprobe.models.flax_backend.families.family import FamilyOptions, UnsupportedOption


def _describe(options: FamilyOptions) -> Architecture:
    rope = options["rope_parameters"]
    count = options["num_hidden_layers"]
    growth = rope.get("llama_4_scaling_beta"), rope.get("original_max_position_embeddings")
    if None in growth:
        raise UnsupportedOption("rope_parameters without llama_4_scaling_beta")
    ropes = [rotary.without(rope, "llama_4_scaling_beta", "max_position_embeddings")] * count
    architecture = llama.variation(
        options, reaches=[options["sliding_window"]] * count, ropes=ropes
    )
    layers = tuple(dataclasses.replace(layer, query_growth=growth) for layer in architecture.layers)
    return dataclasses.replace(architecture, layers=layers)


FAMILY = dataclasses.replace(llama.FAMILY, title="Ministral 3", describe=_describe)
