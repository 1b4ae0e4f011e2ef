"""Ministral 8B: a Mistral in which only some layers have a sliding window."""

import dataclasses

from geoprobe.models.flax_backend.decoder.architecture import Architecture
from geoprobe.models.flax_backend.families import llama
from geoprobe.models.flax_backend.families.family import FamilyOptions


def _describe(options: FamilyOptions) -> Architecture:
    return llama.variation(options, reaches=llama.reaches(options))


FAMILY = dataclasses.replace(llama.FAMILY, title="Ministral", describe=_describe)
