"""A study whose measured points survive a restart."""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from geoprobe.storage.cache import cached, code_digest
from geoprobe.storage.tensors import digest
from geoprobe.studies.probe.pipeline import ProbePipeline
from geoprobe.studies.probe.result import Run
from geoprobe.studies.probe.study import STUDY

_CONTROL_METHODS = ["rlace", "leace", "unembedding", "causal", "causal-oblique"]


def point(name: Any, compute: Callable[[], Any]) -> Any:
    """`compute()`, a JSON value, kept on disk so that an interrupted sweep resumes."""

    def encoded() -> dict[str, np.ndarray]:
        return {"json": np.frombuffer(json.dumps(compute()).encode(), np.uint8)}

    code = code_digest(Path(__file__).parent.parent)
    return json.loads(cached("points", [code, name], encoded)["json"].tobytes())


class Experiment(ProbePipeline):
    """The main job's stages, for a binary that measures something else with them."""

    @functools.cached_property
    def _identity(self) -> list[Any]:
        parts = self.splits.train, self.splits.pool, self.splits.test
        states = digest({str(index): part.states for index, part in enumerate(parts)})
        examples = repr([part.examples for part in parts])
        return [
            self.model.fingerprint,
            repr(vars(self.concept)),
            self.options.seed,
            states,
            examples,
        ]

    def point(self, name: Any, compute: Callable[[], Any]) -> Any:
        """One measurement on this experiment's contexts."""
        return point([self._identity, name], compute)

    def describe(self) -> dict[str, Any]:
        """The settings that go into an experiment's JSON."""
        return {
            "model": self.model.name,
            "revision": self.model.revision,
            "dtype": self.model.dtype,
            "opening": self.model.opening,
            "concept": self.concept.name,
            "values": list(self.concept.values),
            "words_scored": len(self.partition.spelled),
            "seed": self.options.seed,
            "source": self.splits.source,
            "contexts": {key: len(getattr(self.splits, key)) for key in ("train", "pool", "test")},
        }

    def run_methods(self, methods: list[str]) -> Run:
        """Runs `probe` with this experiment's options and these `methods`."""
        return STUDY.execute(self.model, dataclasses.replace(self.options, methods=methods))

    def main_job(self) -> dict[str, Any]:
        """The main job's rows for the paper's method, its successor's and ours."""

        def compute() -> dict[str, Any]:
            run = self.run_methods(_CONTROL_METHODS)
            return {"notes": run.notes, "methods": run.to_rows()}

        return {"settings": self.describe(), **self.point("main job", compute)}
