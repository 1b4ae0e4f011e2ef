"""The jobs of `large_model.py`. Each runs in a new process, as a user's command would."""

import contextlib
import dataclasses
import functools
import resource
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

import geoprobe as gp
from benchmarks import hooks, timing, workload
from benchmarks import model as model_benchmarks
from geoprobe.cli import compilations
from geoprobe.core.errors import without_notices
from geoprobe.models.model import Model

STUDIES: dict[str, Callable[[Model], Any]] = {
    "detect": lambda model: gp.detect(model, "reviews"),
    "circuit": lambda model: gp.circuit(model, gp.load_task("names"), cache=False),
    "trace": lambda model: gp.trace(model, gp.load_task("number"), cache=False),
    "contrast": lambda model: gp.contrast(model, "sentiment", cache=False),
    "erase": lambda model: gp.erase(model, gp.load_task("number"), cache=False),
    "probe": lambda model: gp.probe(model, cache=False),
}
_POLL_MILLISECONDS = 100


@dataclasses.dataclass
class GpuUsage:
    """The fraction of the time in which the first GPU ran a kernel; None without `nvidia-smi`."""

    busy_fraction: float | None = None


@contextlib.contextmanager
def _monitor_gpu() -> Iterator[GpuUsage]:
    usage = GpuUsage()
    if jax.default_backend() != "gpu" or not shutil.which("nvidia-smi"):
        yield usage
        return
    query = ["--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(
            ["nvidia-smi", *query, f"--loop-ms={_POLL_MILLISECONDS}"], stdout=log
        ) as monitor:
            try:
                yield usage
            finally:
                monitor.terminate()
        log.seek(0)
        if percentages := [int(line) for line in log if line.strip().isdigit()]:
            usage.busy_fraction = float(np.mean(percentages)) / 100


def _load_weights(directory: str, dtype: str) -> tuple[Model, float]:
    """Returns the model with its weights on the device, and the seconds that this took."""
    compilations.enable_cache()
    start = time.perf_counter()
    model = gp.load_model(directory, dtype=dtype)
    jax.block_until_ready(jax.tree.leaves(model))
    return model, time.perf_counter() - start


def run_study(name: str, directory: str, dtype: str) -> dict[str, Any]:
    """Runs the study `name`, and returns its seconds by phase, its peak memory and its result."""
    model, loading = _load_weights(directory, dtype)
    results = []
    with without_notices(), _monitor_gpu() as usage:
        seconds = timing.measure(lambda: results.append(STUDIES[name](model)), repeats=1)
    device = None if usage.busy_fraction is None else usage.busy_fraction * sum(seconds)
    device_bytes = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    rows = results[0].to_rows()
    return {
        "study": name,
        "total": loading + sum(seconds),
        "loading": loading,
        "compiling": seconds.compile,
        "device": device,
        "host": max(seconds.run - (device or 0), 0),
        "device_gib": device_bytes and device_bytes / 2**30,
        "host_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
        "verdict": results[0].verdict.encode(),
        "numbers": [value for row in rows for value in row.values() if isinstance(value, float)],
    }


def run_peers(directory: str, dtype: str, sentence_count: int) -> list[dict[str, Any]]:
    """Times `forward`, encoding and sampling beside transformers, with the same weights."""
    model, _ = _load_weights(directory, dtype)
    pairs = gp.load_task("names", pairs=sentence_count).pairs
    texts = dict.fromkeys(sentence.text for pair in pairs for sentence in pair.sentences)
    sequences, _ = model.tokenizer.contexts(list(texts)[:sentence_count])
    load_torch = functools.cache(functools.partial(workload.load_torch_model, model))
    return [
        *hooks.compare_with_hooks(model, load_torch()),
        *model_benchmarks.compare_with_transformers(model.network, load_torch, sequences),
    ]
