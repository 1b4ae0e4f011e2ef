"""OLMo 3: OLMo 2 with sliding windows in most layers, and rotary positions by kind of layer."""

import dataclasses

from geoprobe.models.flax_backend.decoder.architecture import Architecture
from geoprobe.models.flax_backend.families import llama, olmo2
from geoprobe.models.flax_backend.families.family import FamilyOptions


def _describe(options: FamilyOptions) -> Architecture:
    ropes = [options["rope_parameters"][kind] for kind in options["layer_types"]]
    return olmo2.variation(options, reaches=llama.reaches(options), ropes=ropes)


FAMILY = dataclasses.replace(olmo2.FAMILY, title="OLMo 3", describe=_describe)
