"""What the result of every study holds."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from geoprobe.core.errors import InputError, notify
from geoprobe.core.origin import ModelIdentity, Origin
from geoprobe.models.model import Model
from geoprobe.results.migrations import matches_fingerprint
from geoprobe.results.pairing import Pairing
from geoprobe.results.storage.format import Fields, Format
from geoprobe.results.verdict import Verdict


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Record:
    """The fields that every result has. Each kind of result adds its own numbers.

    Attributes:
        settings: What is needed to repeat the study, with the `model`'s name and fingerprint.
        notes: What was set aside or capped, and any warning.
        verdict: Whether the main method's subspace is shown to be the concept's, and why.
        pairing: What `compare` needs for paired intervals.
    """

    FORMAT: ClassVar[Format]

    settings: dict[str, Any]
    notes: list[str] = dataclasses.field(default_factory=list)
    verdict: Verdict = dataclasses.field(default_factory=Verdict)
    pairing: Pairing = dataclasses.field(default_factory=Pairing)

    @property
    def model_identity(self) -> ModelIdentity:
        """`settings["model"]`, with its type."""
        return self.settings["model"]

    def encode(self, directory: Path) -> Fields:
        """Writes the result's arrays into `directory`, and returns JSON for its other keys."""
        return {}

    @classmethod
    def decode(cls, directory: Path, content: Fields) -> Fields:
        """Returns the fields that `encode` stored, given the main file's migrated `content`."""
        return {}


def get_origin(settings: Mapping[str, Any], **site: Any) -> Origin:
    """Returns the `Origin` of the subspaces of a result with these `settings`.

    `site` holds a `layer` or a `region`, for a result that has subspaces at several sites.
    """
    return Origin.from_identity(settings["model"], **{"layer": settings.get("layer")} | site)


def check_model(model: Model, settings: Mapping[str, Any], kind: str, templated: bool) -> None:
    """Refuses a model that the result was not fitted on.

    Gives a notice if the model's opening text differs from the fit's, or, with `templated`, if its
    chat template's options do. `kind` names the result in these messages.
    """
    identity: ModelIdentity = settings["model"]
    if not matches_fingerprint(model.checkpoint, identity["fingerprint"]):
        raise InputError(
            f"The {kind} was fitted on {identity['name']} (revision {identity['revision']}), and "
            f"the files of {model.name} differ; load that model, or fit on this one."
        )
    if identity["opening"] not in (None, model.opening):
        notify(
            f"The {kind}'s contexts open with {identity['opening']!r} and these with "
            f"{model.opening!r}; load_model's `opening` sets that."
        )
    options = identity.get("template_options")
    if templated and options and options != model.template_options:
        notify(
            f"The {kind}'s chat template had the options {options} and this one has "
            f"{model.template_options}; load_model's `template_options` sets them."
        )
