"""What all studies know of earlier releases. A study's own formats are in its `migrations.py`."""

from collections.abc import Callable, Mapping
from pathlib import Path

from geoprobe.core.display import shell_command
from geoprobe.models.checkpoint import Checkpoint
from geoprobe.results.storage.format import Fields, Format
from geoprobe.results.verdict import Verdict

type Migrations = Mapping[int, Callable[[Fields], None]]
"""For each earlier format, a function that converts its JSON in place to the next format."""

_MISSING_VERDICT = Verdict({}, "this run was saved before geoprobe gave verdicts; run it again")


def _complete_model_identity(settings: Fields) -> None:
    """Adds the identity's missing keys: from the settings that used to hold them, or as None."""
    identity = settings["model"]
    identity.setdefault("model_type", settings.get("model_type"))
    identity.setdefault("layers", settings.get("model_layers"))
    identity.setdefault("opening", None)
    identity.setdefault("opening_length", None)


def migrate(content: Fields, result_format: Format, migrations: Migrations) -> None:
    """Converts a result's JSON in place. `migrations` apply in order, from its format on."""
    _complete_model_identity(content["settings"])
    content.setdefault("pairing", None)
    for version in sorted(migrations):
        if version >= content["format"]:
            migrations[version](content)
    if "verdict" in result_format.keys and not content.get("verdict", {}).get("checks"):
        content["verdict"] = _MISSING_VERDICT.encode()


def migrate_subspace_metadata(metadata: dict[str, str], path: Path) -> None:
    """Converts the metadata of the subspace file `path` in place.

    Format 1 also wrote "final" for an unknown site. That site is kept only if the file names a
    model or a region, or is part of a saved run.
    """
    if metadata.get("geoprobe_format") != "1" or metadata.get("site") != "final":
        return
    directory = path.absolute().parent
    is_in_run = directory.name == "subspaces" and (directory.parent / "results.json").is_file()
    if not is_in_run and metadata.keys().isdisjoint(("model", "model_fingerprint", "region")):
        del metadata["site"]


def matches_fingerprint(checkpoint: Checkpoint, fingerprint: str) -> bool:
    """Whether the stored `fingerprint` is that of `checkpoint`. Loading cannot convert one.

    A run of format 1 may have hashed every `model*.safetensors` of the directory. It used the
    checkpoint's weights if they came last by name.
    """
    all_weights = sorted(checkpoint.folder.glob("model*.safetensors"))
    return fingerprint == checkpoint.fingerprint or (
        all_weights[-len(checkpoint.weights) :] == checkpoint.weights
        and fingerprint == checkpoint.compute_fingerprint(all_weights)
    )


def add_recovery_notes(error: Exception, directory: Path) -> None:
    """Notes on `error` how to restore files that an earlier release's interrupted save moved."""
    for backup in directory.glob(".old.*.partial"):
        command = shell_command(["cp", "-R", f"{backup}/.", str(directory)])
        error.add_note(f"A save was interrupted; `{command}` brings back the earlier result.")
