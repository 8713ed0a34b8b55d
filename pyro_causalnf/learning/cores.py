"""Spend torch's threads on several nodes at once, since one node's matrices are too small to keep them busy."""

import multiprocessing
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import contextmanager
from itertools import islice
from typing import TypeVar

import joblib
import torch

__all__ = ["run_on_cores", "run_on_threads"]

R = TypeVar("R")

# The rows from which a second, third and fourth thread pay. On fewer they mostly wait for Python's lock.
_ROWS_FOR_THREADS = (4000, 30_000, 60_000)
# Each process holds its own copy of torch.
_MAX_PROCESSES = 8
# Beyond this torch's own threads help, and rows are too many to copy to other processes.
_MANY_ROWS = 100_000
_SECONDS_TO_WATCH = 2.0
_SECONDS_TO_START_PROCESSES = 5.0
# Python's lock holds threads to about this many times the speed of one.
_GAIN_OF_THREADS = 1.5


def run_on_threads(jobs: Iterable[Callable[[], R]], count: int, rows: int) -> Generator[R, None, None]:
    """Yield the results of `count` jobs on `rows` rows as they finish, within `torch.get_num_threads()` threads."""
    jobs, threads = iter(jobs), torch.get_num_threads()
    if threads == 1:
        yield from (job() for job in jobs)
        return
    workers = min(threads, count, _useful_threads(rows)) or 1
    each, dtype = threads // workers if rows > _MANY_ROWS else 1, torch.get_default_dtype()
    # Leaving the pool waits for the jobs that have started: a thread still inside torch would abort Python's exit.
    with _keeping_threads(), ThreadPoolExecutor(workers) as pool:
        running = {pool.submit(_run, job, each, dtype) for job in islice(jobs, workers)}
        while running:
            finished, running = wait(running, return_when=FIRST_COMPLETED)
            for future in finished:
                yield future.result()
            running |= {pool.submit(_run, job, each, dtype) for job in islice(jobs, len(finished))}


def run_on_cores(jobs: Iterable[Callable[[], R]], count: int, rows: int) -> Generator[R, None, None]:
    """The same for jobs that can be pickled, which move to processes once that is seen to pay."""
    jobs, start, left = iter(jobs), time.monotonic(), count
    may_move = rows <= _MANY_ROWS and not multiprocessing.current_process().daemon
    workers = min(torch.get_num_threads(), joblib.cpu_count(), _MAX_PROCESSES) if may_move else 1
    gain = min(_useful_threads(rows), _GAIN_OF_THREADS)

    def while_short() -> Iterator[Callable[[], R]]:
        nonlocal left
        for job in jobs:
            left -= 1
            yield job
            spent = time.monotonic() - start
            saving = spent * left / (count - left) * (1 - gain / max(min(workers, left), 1))
            if spent > _SECONDS_TO_WATCH and saving > _SECONDS_TO_START_PROCESSES:
                return

    yield from run_on_threads(while_short(), count, rows)
    if left:
        options = {"return_as": "generator_unordered", "batch_size": 1, "idle_worker_timeout": 10}
        pool = joblib.Parallel(min(workers, left), backend="loky", **options)
        with _keeping_threads():
            yield from pool(joblib.delayed(_run)(job, 1, torch.get_default_dtype()) for job in jobs)


def _useful_threads(rows: int) -> int:
    return 1 + sum(rows >= least for least in _ROWS_FOR_THREADS)


@contextmanager
def _keeping_threads() -> Iterator[None]:
    """A job's setting also becomes the default of threads yet to start."""
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _run(job: Callable[[], R], threads: int, default_dtype: torch.dtype) -> R:
    # Random numbers are drawn in it, so another process must share it to give the same result.
    torch.set_default_dtype(default_dtype)
    # Reading first runs torch's lazy set-up for this thread, which would undo a setting made before it.
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    return job()
