"""Spend cores on several nodes at once, since one node's matrices are too small to keep them busy."""

import threading
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

import joblib
import torch

__all__ = ["run_on_cores", "run_on_threads"]

R = TypeVar("R")

# The rows from which a second, third and fourth thread pay. On fewer they mostly wait for Python's lock.
_ROWS_FOR_THREADS = (4000, 30_000, 60_000)
# Beyond this torch's own threads help, and rows are too many to copy to other processes.
_MANY_ROWS = 100_000
# A node's search takes time in proportion to its rows plus this overhead.
_OVERHEAD_IN_ROWS = 5000
# Summed over the nodes, this is 5 to 20 seconds of work. Less does not repay the few that processes take to start.
_ROWS_FOR_PROCESSES = 400_000
_MAX_DEFAULT_PROCESSES = 8  # each holds its own copy of torch


def run_on_cores(
    jobs: Iterable[Callable[[], R]], count: int, rows: int, n_jobs: int | None
) -> Generator[R, None, None]:
    """Yield the results of `count` searches on `rows` rows as they finish, from processes if the work is large."""
    workers = min(_cores(n_jobs), joblib.cpu_count(), count, _MAX_DEFAULT_PROCESSES if n_jobs is None else count)
    if workers == 1 or rows > _MANY_ROWS or count * (rows + _OVERHEAD_IN_ROWS) < _ROWS_FOR_PROCESSES:
        yield from run_on_threads(jobs, count, rows, n_jobs)
    else:
        pool = joblib.Parallel(workers, "loky", "generator_unordered", batch_size=1, idle_worker_timeout=10)
        yield from pool(joblib.delayed(_run)(job, 1, torch.get_default_dtype()) for job in jobs)


def run_on_threads(
    jobs: Iterable[Callable[[], R]], count: int, rows: int, n_jobs: int | None
) -> Generator[R, None, None]:
    """The same in this process, on as many threads as the rows can keep busy."""
    cores, threads = _cores(n_jobs), torch.get_num_threads()
    workers = min(cores, count, 1 + sum(rows >= least for least in _ROWS_FOR_THREADS)) or 1
    each, slots = cores // workers if rows > _MANY_ROWS else 1, threading.Semaphore(workers)

    def run(job: Callable[[], R]) -> R:
        with slots:
            return _run(job, each, torch.get_default_dtype())

    pool = joblib.Parallel(workers, "threading", "generator_unordered", pre_dispatch="n_jobs", batch_size=1)
    try:
        yield from pool(map(joblib.delayed(run), jobs))
    finally:
        # After an error joblib leaves jobs running, and a thread still inside torch would abort Python's exit.
        for _ in range(workers):
            slots.acquire()
        torch.set_num_threads(threads)


def _cores(n_jobs: int | None) -> int:
    if n_jobs is None:
        return torch.get_num_threads()
    return n_jobs if n_jobs > 0 else max(joblib.cpu_count() + 1 + n_jobs, 1)


def _run(job: Callable[[], R], threads: int, default_dtype: torch.dtype) -> R:
    # Random numbers are drawn in the default dtype, so another process must share it to give the same result.
    torch.set_default_dtype(default_dtype)
    # Reading first runs torch's lazy set-up for this thread, which would undo a setting made before it.
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    return job()
