"""Times a call, less what JAX spends compiling during it."""

import os
import platform
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from matplotlib.figure import Figure

from support.drawing import COLOURS, panels

_spans: list[tuple[float, float]] = []


def _record(event: str, start_time: float, end_time: float, **kwargs: str | int) -> None:
    if event.startswith("/jax/core/compile/"):
        _spans.append((start_time, end_time))


jax.monitoring.register_event_time_span_listener(_record)


class Time(NamedTuple):
    """In seconds."""

    run: float
    compile: float = 0.0


def _compile_time() -> float:
    """The length of the spans' union: tracing one function may trace others."""
    total, reached = 0.0, 0.0
    for start, end in sorted(_spans):
        total, reached = total + max(0, end - max(start, reached)), max(reached, end)
    return total


def measure(work: Callable[[], Any], repeats: int = 3) -> Time:
    """The fastest of `repeats` calls, and all their compile time."""
    runs, compiles = [], []
    for _ in range(repeats):
        _spans.clear()
        start = time.perf_counter()
        jax.block_until_ready(work())
        elapsed = time.perf_counter() - start
        compiles.append(_compile_time())
        runs.append(elapsed - compiles[-1])
    return Time(min(runs), sum(compiles))


def compare(work: str, ours: Time, against: str, theirs: float) -> dict[str, Any]:
    """A row of the results. Its `ratio` is our time over that of what we are compared `against`."""
    return {
        "work": work,
        "against": against,
        "ours": ours.run,
        "theirs": theirs,
        "compile": ours.compile,
        "ratio": ours.run / theirs,
    }


def describe(row: dict[str, Any]) -> str:
    """A row of `compare` as one line of text."""
    return (
        f"{row['work']}: {row['ours']:.4g} (compile {row['compile']:.1f} s) "
        f"against {row['against']}: {row['theirs']:.4g}. Ratio {row['ratio']:.3g}."
    )


def describe_machine() -> str:
    """Returns the devices, the host's cores and JAX's version as text."""
    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    return f"{devices}, {os.cpu_count()} {platform.machine()} cores, jax {jax.__version__}"


def draw(results: dict[str, Any]) -> Figure:
    """Draws each row's ratio on a logarithmic axis."""
    rows = results["rows"]
    figure, ((axes,),) = panels(1, 1, (9, 1 + 0.4 * len(rows)))
    labels = [f"{row['work']}\nagainst {row['against']}" for row in rows]
    axes.scatter([row["ratio"] for row in rows], labels, color=COLOURS[0])
    axes.axvline(1, color="k", lw=0.8)
    axes.set(xscale="log", xlabel="our time over the other's")
    axes.tick_params("y", labelsize=8)
    axes.invert_yaxis()
    return figure
