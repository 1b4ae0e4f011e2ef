"""The function `detect`, its command and its entry in the registry."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from geoprobe.models.flax_backend.network import FlaxNetwork
from geoprobe.models.model import Model
from geoprobe.studies.common.command import Command
from geoprobe.studies.common.study import Study
from geoprobe.studies.detect.dataset import load_dataset
from geoprobe.studies.detect.migrations import MIGRATIONS
from geoprobe.studies.detect.options import DetectOptions
from geoprobe.studies.detect.report import DetectorReport
from geoprobe.studies.detect.result import Detector
from geoprobe.studies.detect.run import run_detect
from geoprobe.studies.detect.shift_effect import check_question


class DetectCommand(Command):
    """Find the layer at which a concept can be read in texts, and whether the model uses it.

    Without --rows, it reads the sentiment of the bundled reviews, and asks the model a question.

    Examples:
      geoprobe detect --rows texts.csv --out runs/detector
      geoprobe detect --rows harmless=a.json,harmful=b.json
      geoprobe detect --rows train.csv --test-rows test.csv --transfer other.csv
      geoprobe detect --rows texts.csv --question "{text} Overall it was" --answers neg=bad,pos=good
    """

    def check(self, options: DetectOptions) -> None:
        dataset, _ = load_dataset(options)
        check_question(options, dataset.values)

    def run(
        self, execute: Callable[..., Detector], model: Model, options: DetectOptions
    ) -> Detector:
        uses_defaults = self.flags.given.isdisjoint({"rows", "question"})
        if uses_defaults and isinstance(model.network, FlaxNetwork):
            question = "{text} Overall, my experience was very"
            options = dataclasses.replace(options, question=question, answers=["bad", "good"])
        return execute(model, options)


STUDY = Study(
    name="detect",
    summary="read a concept in labelled texts, and test whether it is used",
    options_type=DetectOptions,
    run=run_detect,
    result_type=Detector,
    report_type=DetectorReport,
    command_type=DetectCommand,
    migrations=MIGRATIONS,
)


@STUDY.document
def detect(
    model: Model,
    rows: Any,
    *,
    test_rows: Any = None,
    transfer: Any = None,
    layers: Sequence[int] | None = None,
    question: str | None = None,
    answers: Any = None,
    seed: int = 0,
    columns: Any = None,
    chat: bool = False,
    max_examples: int = 20_000,
    max_tokens: int = 4096,
) -> Detector:
    """Fits a linear classifier of labelled texts at every layer, and tests what the best one shows.

    The model may be causal or an encoder, in Flax or in torch.
    """
    return STUDY.call(**locals())
