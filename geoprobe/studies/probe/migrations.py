"""Converts runs of earlier formats."""

import dataclasses

from geoprobe.core.subspace import Subspace
from geoprobe.results.migrations import Migrations
from geoprobe.results.record import get_origin
from geoprobe.results.storage.format import Fields


def _add_format_2_fields(content: Fields) -> None:
    """Adds the fields that format 1 lacks, all empty."""
    content["concept"] |= {"markers": [], "not_after": []}
    for method in content["methods"].values():
        method |= {"cost": {}, "conditions": {}, "variation": {}}


def _complete_settings(content: Fields) -> None:
    """Adds the settings that formats 1 and 2 lack, also where a release re-saved them as 3."""
    fitted, concept = content["settings"]["methods"], content["concept"]
    defaults = {
        # These formats judged a given subspace only if no method was fitted.
        "main_method": "causal" if "causal" in fitted else next(iter(fitted), "given"),
        "model_layers": None,
        "layer": None,
        "seeds": 1,
        "by": None,
        "concept_flags": {"concept": concept["file"] or concept["name"]},
        "columns": {},
        "chat": False,
        "space": {"asked": None, "usual": None},
        "ordinary_text": {"kind": "", "tokens": 0, "files": None},
    }
    for key, value in defaults.items():
        content["settings"].setdefault(key, value)


def complete_origin(subspace: Subspace, settings: Fields) -> Subspace:
    """Fills in, from the run's `settings`, what an earlier subspace file omits about the model."""
    origin = get_origin(settings)
    if stored := subspace.origin:
        if stored.model_type or stored.fingerprint not in (None, origin.fingerprint):
            return subspace  # the origin is complete, or the subspace is from another model
        origin = dataclasses.replace(origin, layer=stored.layer, region=stored.region)
    return dataclasses.replace(subspace, origin=origin)


MIGRATIONS: Migrations = {1: _add_format_2_fields, 3: _complete_settings}
