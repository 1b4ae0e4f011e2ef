"""Phi-3 (Abdin et al. 2024), Phi-3.5 and Phi-4: a Mistral that stores its matrices joined."""

import dataclasses

import numpy as np

from geoprobe.models.flax_backend.decoder.architecture import Architecture
from geoprobe.models.flax_backend.families import llama, mistral, rotary
from geoprobe.models.flax_backend.families.family import FamilyOptions


def _describe(options: FamilyOptions) -> Architecture:
    """Reads the options. A model with LongRoPE is limited to its original window.

    Beyond that window, the rotation of the whole text would change.
    """
    size = options.get("head_dim") or options["hidden_size"] // options["num_attention_heads"]
    count, window = options["num_hidden_layers"], options["max_position_embeddings"]
    rope, rotated = rotary.partly(options["rope_parameters"], size)
    options.without_effect("original_max_position_embeddings")  # `rope` has it too
    if rope["rope_type"] == "longrope":
        original = rope["original_max_position_embeddings"]
        factor = rope.get("factor") or window / original
        window = original
        rope |= {"rope_type": rotary.SHORT_LONGROPE, "factor": factor}
    reaches = [options["sliding_window"]] * count
    architecture = llama.variation(options, reaches=reaches, ropes=[rope] * count, rotated=rotated)
    return dataclasses.replace(architecture, window=min(window, architecture.window))


def _cut(name: str, array: np.ndarray) -> np.ndarray:
    """Takes the MLP's gate or up projection from the matrix that stores both, the gate first."""
    if ".gate." in name:
        return array[: len(array) // 2]
    return array[len(array) // 2 :] if ".up." in name else array


FAMILY = dataclasses.replace(
    mistral.FAMILY,
    title="Phi-3 and Phi-4",
    describe=_describe,
    in_block={
        **mistral.FAMILY.in_block,
        "qkv": ("self_attn.qkv_proj",),
        "gate": ("mlp.gate_up_proj",),
        "up": ("mlp.gate_up_proj",),
    },
    cut=_cut,
)
