"""The families that run in Flax, by transformers' `model_type`."""

from typing import Any

from geoprobe.models.flax_backend.decoder.architecture import Architecture
from geoprobe.models.flax_backend.families import (
    gemma,
    gemma2,
    gemma3,
    gemma4,
    gpt2,
    gpt_neo,
    gpt_neox,
    gptj,
    llama,
    ministral,
    ministral3,
    mistral,
    mixtral,
    multimodal,
    olmo2,
    olmo3,
    olmoe,
    opt,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from geoprobe.models.flax_backend.families.family import Family, FamilyOptions, UnsupportedOption

FAMILIES = {
    "gpt2": gpt2.FAMILY,
    "gpt_neox": gpt_neox.FAMILY,
    "gpt_neo": gpt_neo.FAMILY,
    "gptj": gptj.FAMILY,
    "opt": opt.FAMILY,
    "llama": llama.FAMILY,
    "mistral": mistral.FAMILY,
    "ministral": ministral.FAMILY,
    "ministral3": ministral3.FAMILY,
    "mistral3": multimodal.around(
        {"mistral": mistral.FAMILY, "ministral3": ministral3.FAMILY}, "Mistral Small 3"
    ),
    "mixtral": mixtral.FAMILY,
    "olmo2": olmo2.FAMILY,
    "olmo3": olmo3.FAMILY,
    "olmoe": olmoe.FAMILY,
    "phi3": phi3.FAMILY,
    "smollm3": smollm3.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3_5_text": qwen3_5.FAMILY,
    "qwen3_5": multimodal.around(
        {"qwen3_5_text": qwen3_5.FAMILY}, "Qwen3.5", module_prefix="model."
    ),
    "gemma": gemma.FAMILY,
    "gemma2": gemma2.FAMILY,
    "gemma3_text": gemma3.FAMILY,
    "gemma3": multimodal.around({"gemma3_text": gemma3.FAMILY}, "Gemma 3", caps_logits=False),
    "gemma4_text": gemma4.FAMILY,
    "gemma4": multimodal.around({"gemma4_text": gemma4.FAMILY}, "Gemma 4"),
}


def describe(config: Any) -> tuple[Family, Architecture]:
    """A transformers configuration's family and architecture; may raise `UnsupportedOption`."""
    if config.model_type not in FAMILIES:
        raise UnsupportedOption(f"model_type={config.model_type!r}")
    family = FAMILIES[config.model_type]
    options = FamilyOptions(config)
    architecture = family.describe(options)
    options.refuse_unread()
    return family, architecture
