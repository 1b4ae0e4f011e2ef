"""Mixtral (Jiang et al. 2024): a Mistral whose MLPs are mixtures of experts."""

import dataclasses

from geoprobe.models.flax_backend.decoder.architecture import Architecture, Experts
from geoprobe.models.flax_backend.families import llama
from geoprobe.models.flax_backend.families.family import FamilyOptions


def experts_of(options: FamilyOptions, inner: int, normalised: bool) -> Experts:
    """Reads the `Experts` of a family that names its options as Mixtral does."""
    options.without_effect("output_router_logits", "router_aux_loss_coef", "router_jitter_noise")
    return Experts(options["num_experts"], options["num_experts_per_tok"], inner, normalised)


def _describe(options: FamilyOptions) -> Architecture:
    experts = experts_of(options, options["intermediate_size"], normalised=True)
    reaches = [options["sliding_window"]] * options["num_hidden_layers"]
    return llama.variation(options, reaches=reaches, experts=experts)


FAMILY = dataclasses.replace(
    llama.FAMILY,
    title="Mixtral",
    describe=_describe,
    renamed=(
        (".block_sparse_moe.", ".mlp."),
        (".w1.", ".gate_proj."),
        (".w2.", ".down_proj."),
        (".w3.", ".up_proj."),
    ),
)
