"""Gemma 3's text models: Gemma 2 with normed heads, and rotary positions by kind of layer."""

import dataclasses

from geoprobe.models.flax_backend.decoder.architecture import Architecture
from geoprobe.models.flax_backend.families import gemma2
from geoprobe.models.flax_backend.families.family import FamilyOptions


def _describe(options: FamilyOptions) -> Architecture:
    ropes = [options["rope_parameters"][kind] for kind in options["layer_types"]]
    return gemma2.variation(options, ropes=ropes, head_norms="each")


FAMILY = dataclasses.replace(gemma2.FAMILY, title="Gemma 3", describe=_describe)
