"""Runs independent jobs in threads, for work that leaves a CPU's other cores idle."""

import concurrent.futures
import contextvars
import threading
from collections.abc import Callable, Sequence

import jax

from geoprobe.core.arrays import in_float32
from geoprobe.core.errors import notify, without_notices
from geoprobe.core.progress import progress

_THREADS = 3  # on two cores, since one often waits for what another compiles
_stop: contextvars.ContextVar[threading.Event | None] = contextvars.ContextVar("stop", default=None)


def end_if_abandoned() -> None:
    """Raises `CancelledError` if `side_by_side` no longer waits for the job in this thread.

    A job's long loops call this, since a thread sees neither Ctrl-C nor another job's error.
    """
    stop = _stop.get()
    if stop and stop.is_set():
        raise concurrent.futures.CancelledError


@in_float32
def _run[Result](job: Callable[[], Result], notes: list[str], stop: threading.Event) -> Result:
    _stop.set(stop)
    with without_notices() as raised:
        try:
            return job()
        finally:
            notes += raised


def side_by_side[Result](
    jobs: Sequence[Callable[[], Result]], label: str, at_once: bool
) -> list[Result]:
    """Runs the jobs, in threads if `at_once`, and returns their results.

    Results, notices and the first error come in the jobs' order. Threads are used only on a single
    CPU device: several devices must get their work in one order, and an accelerator's batches are
    sized for one job at a time.
    """
    if not at_once or jax.device_count() > 1 or jax.default_backend() != "cpu":
        return [job() for job in progress(jobs, label)]
    pool = concurrent.futures.ThreadPoolExecutor(_THREADS)
    results = list[Result]()
    notes = [list[str]() for _ in jobs]
    stop = threading.Event()
    try:
        futures = [
            pool.submit(_run, job, job_notes, stop)
            for job, job_notes in zip(jobs, notes, strict=True)
        ]
        for future, job_notes in progress(zip(futures, notes, strict=True), label, len(jobs)):
            concurrent.futures.wait([future])
            for note in job_notes:
                notify(note)
            results.append(future.result())
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
    return results
