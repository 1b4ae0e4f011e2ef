"""Mistral (Jiang et al. 2023): a Llama whose layers all have a sliding window."""

import dataclasses

from geoprobe.models.flax_backend.decoder.architecture import Architecture
from geoprobe.models.flax_backend.families import llama
from geoprobe.models.flax_backend.families.family import FamilyOptions


def _describe(options: FamilyOptions) -> Architecture:
    reaches = [options["sliding_window"]] * options["num_hidden_layers"]
    return llama.variation(options, reaches=reaches)


FAMILY = dataclasses.replace(llama.FAMILY, title="Mistral", describe=_describe)
