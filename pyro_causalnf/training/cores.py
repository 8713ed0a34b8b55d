"""Spend torch's threads on several nodes at once, since one node's matrices are too small to keep them busy."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeVar

import joblib
import torch

__all__ = ["map_on_cores", "map_on_threads"]

R = TypeVar("R")

# Beyond this, threads mostly wait for Python's lock.
_MAX_THREADS = 4
# Each process holds its own copy of torch.
_MAX_PROCESSES = 8
# Beyond this torch's own threads help, and rows are too many to copy to other processes.
_MANY_ROWS = 100_000
_SECONDS_TO_WATCH = 2.0
_SECONDS_TO_START_PROCESSES = 5.0
# Python's lock holds threads to about this many times the speed of one.
_GAIN_OF_THREADS = 1.5


def map_on_threads(jobs: Iterable[Callable[[], R]], count: int, rows: int) -> Generator[R, None, None]:
    """Run up to `count` jobs on `rows` rows each, using no more threads in all than `torch.get_num_threads()`."""
    threads = torch.get_num_threads()
    workers = max(min(threads, count, _MAX_THREADS), 1)
    try:
        yield from _map(jobs, workers, threads // workers if rows > _MANY_ROWS else 1, backend="threading")
    finally:
        # The workers' setting also became the default of threads yet to start.
        torch.set_num_threads(threads)


def map_on_cores(jobs: Iterable[Callable[[], R]], count: int, rows: int) -> Generator[R, None, None]:
    """The same for jobs that can be pickled, which move to processes once that is seen to pay."""
    jobs, start = iter(jobs), time.monotonic()
    workers = min(torch.get_num_threads(), joblib.cpu_count(), _MAX_PROCESSES)
    left = count

    def while_short() -> Iterator[Callable[[], R]]:
        nonlocal left
        for job in jobs:
            left -= 1
            yield job
            spent = time.monotonic() - start
            saving = spent * left / (count - left) * (1 - _GAIN_OF_THREADS / max(min(workers, left), 1))
            if spent > _SECONDS_TO_WATCH and saving > _SECONDS_TO_START_PROCESSES and rows <= _MANY_ROWS:
                return

    yield from map_on_threads(while_short(), count, rows)
    if left:
        yield from _map(jobs, min(workers, left), 1, backend="loky", idle_worker_timeout=10)


def _map(jobs: Iterable[Callable[[], R]], workers: int, threads: int, **options: object) -> Iterator[R]:
    run = joblib.delayed(_run)
    pool = joblib.Parallel(workers, return_as="generator", batch_size=1, **options)
    return pool(run(job, threads, torch.get_default_dtype()) for job in jobs)


def _run(job: Callable[[], R], threads: int, default_dtype: torch.dtype) -> R:
    # Random numbers are drawn in it, so another process must share it to give the same result.
    torch.set_default_dtype(default_dtype)
    # Reading first runs torch's lazy set-up for this thread, which would undo a setting made before it.
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    return job()
