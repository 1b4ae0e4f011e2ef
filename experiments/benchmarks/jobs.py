"""Whole jobs: the default one against its own sampling, and a large vocabulary against a small."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import geoprobe as gp
from benchmarks.timing import Time, compare, measure
from geoprobe.core.errors import without_notices
from geoprobe.models.model import Model
from geoprobe.models.sampling import TOP_P
from geoprobe.storage.files import cache_folder
from geoprobe.studies.common.text import sequences as strings
from support.experiment import Experiment

_EXAMPLES, _WORDS = 700, 250_000


@contextlib.contextmanager
def _empty_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as new, mock.patch.dict(os.environ, GEOPROBE_CACHE=new):
        yield


def default(experiment: Experiment) -> Iterator[dict[str, Any]]:
    """The command in new processes. The first finds only its sampling done, whose time is added."""
    model, tokens = experiment.model, experiment.options.tokens
    flags = [
        f"--model={model.name}",
        f"--concept={experiment.concept.file or experiment.concept.name}",
    ]
    command = [Path(sys.executable).parent / "geoprobe", "probe", *flags, f"--tokens={tokens}"]

    def seconds() -> float:
        start = time.perf_counter()
        subprocess.run(command, check=True, stderr=subprocess.DEVNULL)  # type: ignore[arg-type]
        return time.perf_counter() - start

    with _empty_cache():
        sampling = sum(measure(lambda: strings.sample_strings(model, tokens, TOP_P, 0, True), 1))
        first, again = sampling + seconds(), seconds()
    yield compare("the default job", Time(first), "its sampling", sampling)
    yield compare("the default job, repeated", Time(again), "the first run", first)


def vocabulary(experiment: Experiment) -> Iterator[dict[str, Any]]:
    """All methods on the same contexts, with further tokens drawn around the mean embedding."""
    import transformers

    folder, concept = experiment.model.checkpoint.folder, experiment.concept
    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    size = network.config.vocab_size
    network.resize_token_embeddings(_WORDS)
    large = gp.load_model(network, transformers.AutoTokenizer.from_pretrained(folder))
    del network
    examples = experiment.options.examples

    def seconds(model: Model) -> Time:
        with _empty_cache(), without_notices():
            # This compiles, and runs the model, which is no part of fitting and scoring.
            gp.probe(model, concept, examples, max_examples=_EXAMPLES)
            for stage in ("fits", "runs"):
                shutil.rmtree(cache_folder() / stage)
            return measure(lambda: gp.probe(model, concept, examples, max_examples=_EXAMPLES), 1)

    small = seconds(experiment.model).run
    yield compare(f"all methods, {_WORDS:,} tokens", seconds(large), f"{size:,}", small)
