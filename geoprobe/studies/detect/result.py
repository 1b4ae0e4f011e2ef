"""The result of `detect`: its rows, its stored format, and its scoring of new texts."""

import dataclasses
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import scipy.special

from geoprobe.core.errors import InputError
from geoprobe.core.subspace import ARRAYS, Subspace
from geoprobe.data.labelled.loading import Content, last_turn
from geoprobe.data.messages import ChatForm
from geoprobe.finders.calibration import decide
from geoprobe.models.model import Model, as_model
from geoprobe.results.base import Result
from geoprobe.results.record import check_model, get_origin
from geoprobe.results.rendering.columns import Column
from geoprobe.results.storage.arrays import read_arrays, write_arrays
from geoprobe.results.storage.directories import DirectoryPath
from geoprobe.results.storage.format import Fields, Format
from geoprobe.studies.detect import scoring
from geoprobe.studies.detect.pooling import MEAN
from geoprobe.studies.detect.scoring import ScoredText, ScoredTexts

ACCURACY = Column(
    "accuracy", "accuracy", "the share of each value's texts read rightly, averaged", "share"
)
_WEIGHTS_FILE, _WEIGHTS_DIGEST = "weights.safetensors", "weights_sha256"


class ClassifierMetrics(TypedDict):
    """The balanced accuracy and the AUROC on one set. The AUROC is None if it has one label."""

    accuracy: float
    accuracy_low: float
    accuracy_high: float
    auroc: float | None
    auroc_low: float | None
    auroc_high: float | None


class ClassifierRow(ClassifierMetrics):
    """One classifier's test metrics. `strength` is its ridge penalty, if it has one."""

    layer: int
    pooling: str
    method: str
    strength: float | None
    validation_loss: float
    chosen: bool


class ControlRow(ClassifierMetrics):
    """The metrics on one set of a classifier that sees only a text's words or length."""

    control: str
    set: str


class SetRow(ClassifierMetrics):
    """The chosen classifier's metrics on the test or a transfer set; None if it is too small."""

    set: str
    texts: int
    recall: float | None
    recall_low: float | None
    recall_high: float | None
    calibration_error: float | None


class UseRow(TypedDict):
    """A stored `ShiftEffect`: how a shift along the subspace changes the model's answer."""

    question: str
    answers: list[str]
    texts: int
    gap: float
    gap_low: float | None
    gap_high: float | None
    turned: float
    turned_low: float | None
    turned_high: float | None
    random: float
    random_low: float | None
    random_high: float | None


class MistakeRow(TypedDict):
    """A misclassified test text: its true `label`, and the fields of its `ScoredText`."""

    label: str
    text: str
    value: str
    probabilities: dict[str, float]
    score: float
    tokens: list[str]
    token_scores: list[float]


class ScoreHistogram(TypedDict):
    """The bin edges, and for each value the counts of its test texts' scores."""

    edges: list[float]
    counts: list[list[int]]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Detector(Result):
    """The result of `detect`. `score` reads new texts, and `subspace` is for the other studies.

    Attributes:
        values: The labels, sorted.
        shares: Each value's fraction of the fitted rows.
        use: None unless a question was given.
        weight: (values, d). A pooled state's logits are `weight @ state + bias`.
        unplaced_subspace: `subspace` without its origin.
    """

    STUDY_NAME = "detect"
    FORMAT = Format(
        name="detector",
        version=2,
        file="detector.json",
        keys=(
            *("settings", "notes", "verdict", "values", "shares", "rows", "controls", "sets"),
            *("use", "histogram", "mistakes", _WEIGHTS_DIGEST),
        ),
        files=(_WEIGHTS_FILE,),
    )

    values: list[str]
    shares: list[float]
    rows: list[ClassifierRow]
    controls: list[ControlRow]
    sets: list[SetRow]
    use: UseRow | None
    histogram: ScoreHistogram
    mistakes: list[MistakeRow]
    weight: np.ndarray
    bias: np.ndarray
    unplaced_subspace: Subspace

    def encode(self, directory: Path) -> Fields:
        arrays = {f"subspace.{name}": getattr(self.subspace, name) for name in ARRAYS}
        arrays |= {"weight": self.weight, "bias": self.bias}
        return {_WEIGHTS_DIGEST: write_arrays(directory / _WEIGHTS_FILE, arrays)}

    @classmethod
    def decode(cls, directory: Path, content: Fields) -> Fields:
        arrays: Fields = read_arrays(
            directory / _WEIGHTS_FILE, content[_WEIGHTS_DIGEST], "detector"
        )
        subspace = Subspace(*(arrays[f"subspace.{name}"] for name in ARRAYS))
        return {"weight": arrays["weight"], "bias": arrays["bias"], "unplaced_subspace": subspace}

    def to_rows(self) -> list[dict[str, Any]]:
        """Returns one row for each layer, pooling and method."""
        return [dict(row) for row in self.rows]

    def get_curve(self, method: str, pooling: str) -> list[ClassifierRow]:
        """Returns every layer's row for one `method` and `pooling`."""
        return [row for row in self.rows if (row["method"], row["pooling"]) == (method, pooling)]

    @property
    def chosen(self) -> ClassifierRow:
        """The row of the layer, pooling and method that cross-validation selected."""
        return next(row for row in self.rows if row["chosen"])

    @property
    def subspace(self) -> Subspace:
        """The concept's subspace: it reads as the classifier, and writes the mean difference."""
        origin = get_origin(self.settings, layer=self.chosen["layer"])
        return dataclasses.replace(self.unplaced_subspace, origin=origin)

    def stream(self, model: Model, contents: Iterable[Content]) -> Iterator[ScoredText]:
        """Yields each text's scores in turn, so that memory does not grow with the texts."""
        settings = self.settings
        check_model(as_model(model), settings, self.FORMAT.name, model.has_template)
        if settings["template_fingerprint"] not in (None, model.template_fingerprint):
            raise InputError(
                f"The detector was fitted with the chat template of {settings['model']['name']}, "
                f"and the template of {model.name} differs; restore that template, or fit on this "
                "model."
            )
        if settings["chat_form"]:
            contents = scoring.wrap_plain_texts(contents, ChatForm.from_json(settings["chat_form"]))
        return self.score_unchecked(model, contents)

    def score_unchecked(self, model: Model, contents: Iterable[Content]) -> Iterator[ScoredText]:
        """Scores as `stream` does, but neither checks `model` nor wraps plain texts as chats."""
        chosen, chat, max_tokens = self.chosen, self.settings["chat"], self.settings["max_tokens"]
        encoded = scoring.stream_token_states(model, contents, chosen["layer"], chat, max_tokens)
        for content, tokens, states in encoded:
            token_logits = scoring.project_token_states(states, self.weight) + self.bias[None]
            logits = token_logits.mean(0) if chosen["pooling"] == MEAN else token_logits[-1]
            probabilities = scipy.special.softmax(logits).tolist()
            predictions = decide(logits[None], np.array(self.shares))
            (score_weights,) = scoring.compute_score_weights(predictions, len(self.values))
            yield ScoredText(
                text=last_turn(content),
                value=self.values[predictions[0]],
                probabilities=dict(zip(self.values, probabilities, strict=True)),
                score=float(logits @ score_weights),
                tokens=tokens,
                token_scores=(token_logits @ score_weights).tolist(),
            )

    def score(self, model: Model, texts: Any) -> ScoredTexts:
        """Classifies texts, and scores each of their tokens.

        Each item has its text's `value` and `probabilities`, and `tokens` with `token_scores`.

        Args:
            model: The model that the detector was fitted on.
            texts: Strings, or chats as lists of messages. If the detector was fitted on chats, a
                string becomes the last turn of a chat like those.
        """
        return ScoredTexts(self.stream(model, scoring.check_contents(texts)))


def load_detector(folder: DirectoryPath) -> Detector:
    """Opens what `Detector.save` or `geoprobe detect --out` wrote. It needs no model."""
    return Detector.load(folder)
