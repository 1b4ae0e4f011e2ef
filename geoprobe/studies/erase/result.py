"""The result of `erase`, its stored format and its export."""

import dataclasses
import enum
from pathlib import Path
from typing import Any

import numpy as np

from geoprobe.core.errors import InputError
from geoprobe.core.place import Kind, Place
from geoprobe.core.subspace import Subspace
from geoprobe.core.weight_edit import LowRankUpdate, StoredMatrix, WeightEdit
from geoprobe.models import exporting
from geoprobe.models.checkpoint import IN_MEMORY, Checkpoint, find_checkpoint
from geoprobe.models.model import Model, as_model
from geoprobe.results.base import Result
from geoprobe.results.storage.arrays import read_arrays, write_arrays
from geoprobe.results.storage.directories import DirectoryPath, check_destination, write_directory
from geoprobe.results.storage.format import Fields, Format
from geoprobe.results.storage.ownership import ADAPTER, CARD_FILE, CHECKPOINT
from geoprobe.results.storage.rescue import save_copy_on_failure
from geoprobe.storage.files import resolved
from geoprobe.studies.erase import rows as row_types

PATTERN, WHITENED, MEAN_DIFFERENCE, RANDOM = "pattern", "whitened", "mean-difference", "random"
TRAINED = "trained"
METHODS = (TRAINED, PATTERN, WHITENED, MEAN_DIFFERENCE, RANDOM)
MIN_KEPT = 0.9
"""The fraction of a kept task's effect that an edit must preserve."""
RESTORED_FRACTION = 0.8
"""The fraction of the gap at which fine-tuning has brought the effect back."""
MIN_PROBE_WORDS = 4
"""The minimum number of test cue words per value, below which the audit fits no probe."""
PROBE_SITES = {"probe_at_cue": "the cue", "probe_at_last": "the end"}
"""The fields of the probe's accuracy at the cue token and at the last token, with their labels."""
KIND_NAMES = {Kind.ATTENTION_OUT: "attention", Kind.MLP_OUT: "MLP"}
_EDITS_FILE, _DIGEST_KEY = "edits.safetensors", "edits_sha256"


class NoProbeReason(enum.StrEnum):
    """Why an erasure has no probe accuracy on unseen words."""

    TOO_FEW_WORDS = "too_few_words"
    UNKNOWN_WORDS = "unknown_words"
    FORMAT_1 = "format_1"


def _build_edit(row: Fields, factors: dict[Place, tuple[Any, Any]]) -> WeightEdit:
    """Returns the edit of `row`, from each matrix's stored arrays `read` and `write`."""
    if row["method"] == TRAINED:
        return WeightEdit({}, row["dose"], {p: LowRankUpdate(*f) for p, f in factors.items()})
    subspaces = {
        place: Subspace(read, write, np.zeros_like(read[:, 0]))
        for place, (read, write) in factors.items()
    }
    return WeightEdit(subspaces, row["dose"])


def check_export(
    directory: DirectoryPath, source: Checkpoint, adapter: bool, overwrite: bool
) -> None:
    """Raises `InputError` if an export of `source` may not be written to `directory`."""
    if resolved(directory).is_relative_to(resolved(source.folder)):
        raise InputError(
            f"{directory} is in the source model's directory, which an export never changes; pass "
            "a path outside it."
        )
    check_destination(directory, ADAPTER if adapter else CHECKPOINT, overwrite)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Erasure(Result):
    """The result of `erase`. `export` writes the erased model, and `attach` and `steer` take it.

    Attributes:
        example: One test pair.
        audit: The baseline's scores under "before", and the chosen edit's under "after".
        other_answers: None if no such answers show the effect in the baseline.
        changes: The contexts of the related text at which the chosen edit changes most.
        relearning: None if the baseline lacks the effect.
        added: What the method `trained` added to each task.
        edits: Each method's best edit.
        source: The model's checkpoint; None in a loaded erasure.
    """

    STUDY_NAME = "erase"
    FORMAT = Format(
        name="erasure",
        version=2,
        file="erasure.json",
        keys=(
            "settings",
            "notes",
            "verdict",
            "example",
            "rows",
            "audit",
            "probe",
            "kept",
            "other_answers",
            "changes",
            "relearning",
            "added",
            "curve",
            "words",
            "matrices",
            "samples",
            _DIGEST_KEY,
        ),
        files=(_EDITS_FILE,),
    )

    example: dict[str, Any]
    rows: list[row_types.BestEditRow]
    audit: dict[str, row_types.AuditRow]
    probe: row_types.ProbeAudit
    kept: list[row_types.KeptTaskRow]
    other_answers: row_types.OtherAnswersAudit | None
    changes: list[row_types.ChangedContextRow]
    relearning: row_types.Relearning | None
    added: list[row_types.AddedWordsRow]
    curve: list[row_types.EditTrialRow]
    words: list[row_types.CueWordRow]
    matrices: list[row_types.MatrixRow]
    samples: list[row_types.ContinuationRow]
    edits: dict[str, WeightEdit]
    source: Checkpoint | None = None

    def encode(self, directory: Path) -> Fields:
        arrays = {
            f"{method}/{place.layer}/{place.kind}/{name}": getattr(change, name)
            for method, edit in self.edits.items()
            for place, change in edit.changes.items()
            for name in ("read", "write")
        }
        return {_DIGEST_KEY: write_arrays(directory / _EDITS_FILE, arrays)}

    @classmethod
    def decode(cls, directory: Path, content: Fields) -> Fields:
        arrays: dict = read_arrays(directory / _EDITS_FILE, content[_DIGEST_KEY], "erasure")
        edits = {}
        for row in content["rows"]:
            factors = {}
            for key, read in arrays.items():
                method, layer, kind, name = key.split("/")
                if (method, name) == (row["method"], "read"):
                    factors[Place(int(layer), kind)] = (
                        read,
                        arrays[f"{method}/{layer}/{kind}/write"],
                    )
            edits[row["method"]] = _build_edit(row, dict(sorted(factors.items())))
        return {"edits": edits}

    def to_rows(self) -> list[dict[str, Any]]:
        """Returns one row for each method."""
        return [dict(row) for row in self.rows]

    def row_of(self, method: str | None = None) -> row_types.BestEditRow:
        """Returns the test scores of a method's best edit; by default the chosen method's."""
        for row in self.rows:
            if row["chosen"] if method is None else row["method"] == method:
                return row
        known = ", ".join(row["method"] for row in self.rows)
        raise InputError(f"The erasure has no method {method!r:.40}; choose from {known}.")

    def get_edit(self, method: str | None = None, strength: float = 1.0) -> WeightEdit:
        """Returns a method's edit, scaled by `strength`; by default the chosen method's."""
        edit = self.edits[self.row_of(method)["method"]]
        return edit._replace(dose=strength * edit.dose)

    def get_trials(self, method: str) -> list[row_types.EditTrialRow]:
        """Returns the validation scores of each edit that `method` tried."""
        return [row for row in self.curve if row["method"] == method]

    def get_stored_matrices(self) -> dict[Place, StoredMatrix]:
        """Returns how the checkpoint stores each matrix that writes to the residual stream."""
        return {
            Place(row["layer"], Kind(row["kind"])): StoredMatrix(**row["stored"])
            for row in self.matrices
        }

    @property
    def concept_name(self) -> str:
        """What the task is about, or else its name in quotes."""
        task = self.settings["task"]
        return task["about"] or f"“{task['name']}”"

    def describe_edit(self) -> str:
        """Returns a sentence that names the chosen edit's matrices."""
        if self.row_of()["dose"] == 0:
            return "The chosen edit has a dose of 0, and changes no matrix."
        phrases = []
        for kind, name in KIND_NAMES.items():
            layers = [str(m["layer"]) for m in self.matrices if m["edited"] and m["kind"] == kind]
            if len(layers) > 2 and len(layers) == sum(m["kind"] == kind for m in self.matrices):
                phrases.append(f"the {name} output of every layer")
            elif layers:
                noun = "layers" if len(layers) > 1 else "layer"
                phrases.append(f"the {name} output of {noun} {', '.join(layers)}")
        return f"The chosen edit changes {' and '.join(phrases) or 'no matrix'}."

    def _find_source(self, model: Model | None) -> Checkpoint:
        """Returns the checkpoint of `model`, or else the erasure's. It must be the fitted one."""
        identity = self.settings["model"]
        source = self.source if model is None else as_model(model).checkpoint
        if source is None and identity["name"].endswith(IN_MEMORY):
            raise InputError("The erasure's model was in memory; load it again, and pass model=.")
        source = source or find_checkpoint(identity["name"], identity["revision"])
        source.check_unchanged()
        if source.fingerprint != identity["fingerprint"]:
            raise InputError(
                f"The erasure was fitted on {identity['name']}, and the files in {source.folder} "
                "differ; pass the model that it was fitted on."
            )
        return source

    def export(
        self,
        folder: DirectoryPath,
        adapter: bool = False,
        *,
        overwrite: bool = False,
        model: Model | None = None,
    ) -> None:
        """Atomically writes the model with the chosen edit, and a model card with the audit.

        Args:
            folder: A new or empty directory, outside the source model's.
            adapter: Writes a PEFT LoRA, in place of a checkpoint that plain transformers loads.
            overwrite: Replaces an earlier export of the same kind, and never any other model.
            model: The source model. A loaded erasure needs it if that model has moved or was
                in memory.
        """
        edit, stored_matrices = self.get_edit(), self.get_stored_matrices()
        name, revision = (self.settings["model"][key] for key in ("name", "revision"))

        def write_export(directory: Path) -> None:
            directory.mkdir(parents=True)
            if adapter:  # only a model with a revision has a name on the hub
                base = {"base_model_name_or_path": name if revision else None, "revision": revision}
                exporting.write_adapter(source, edit, stored_matrices, directory, base)
            else:
                exporting.write_checkpoint(source, edit, stored_matrices, directory)
            license_lines = exporting.format_license_metadata(source)
            report: Any = self.create_report()
            (directory / CARD_FILE).write_bytes(report.render_card(adapter, license_lines).encode())

        with save_copy_on_failure(self):
            source = self._find_source(model)
            check_export(folder, source, adapter, overwrite)
            if adapter:
                exporting.check_adaptable(edit, stored_matrices)
            write_directory(folder, ADAPTER if adapter else CHECKPOINT, write_export, overwrite)


def load_erasure(folder: DirectoryPath) -> Erasure:
    """Opens what `Erasure.save` or `geoprobe erase --out` wrote. It needs no model."""
    return Erasure.load(folder)
