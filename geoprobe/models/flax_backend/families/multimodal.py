"""The text model inside a multimodal checkpoint. The weights for images and sound are not read."""

import dataclasses
from collections.abc import Mapping

from geoprobe.models.flax_backend.decoder.architecture import Architecture
from geoprobe.models.flax_backend.families.family import Family, FamilyOptions

# These bear only on images and sound, and on the tokens that stand for them.
_WITHOUT_EFFECT = """vision_config audio_config mm_tokens_per_image projector_hidden_act
    vision_feature_layer multimodal_projector_bias spatial_merge_size image_token_index
    image_token_id video_token_id audio_token_id boi_token_index boi_token_id eoi_token_index
    eoi_token_id boa_token_id eoa_token_index vision_start_token_id vision_end_token_id
""".split()  # noqa: SIM905


def around(
    families: Mapping[str, Family],
    title: str,
    *,
    caps_logits: bool = True,
    module_prefix: str = "model.language_model.",
) -> Family:
    """Makes the `Family` of a multimodal model from those of the text models that it may hold.

    Args:
        families: The text models' families, by `model_type`. They must store weights alike.
        title: The new family's name in messages.
        caps_logits: Whether the outer model heeds the text model's cap on the logits.
        module_prefix: Where the blocks are in the class that transformers opens for text.
    """

    def describe(options: FamilyOptions) -> Architecture:
        options.without_effect(*_WITHOUT_EFFECT)
        text = FamilyOptions(options["text_config"])
        architecture = families[text.one_of("model_type", families)].describe(text)
        text.refuse_unread()
        tied = options["tie_word_embeddings"] or architecture.tied
        cap = architecture.logit_cap if caps_logits else None
        return dataclasses.replace(architecture, tied=tied, logit_cap=cap)

    return dataclasses.replace(
        next(iter(families.values())),
        title=title,
        describe=describe,
        # Older names start with "language_model.model.", and newer ones "model.language_model.".
        prefixes=("model.", "language_model.", "model."),
        module_prefix=module_prefix,
    )
