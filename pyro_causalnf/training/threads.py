"""Spend torch's threads on several nodes at once, since one node's matrices are too small to keep them busy."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

__all__ = ["map_on_threads"]

T = TypeVar("T")
R = TypeVar("R")

# Beyond this the workers mostly wait for Python's lock.
_MAX_WORKERS = 4
_MANY_ROWS = 200_000


def map_on_threads(function: Callable[[T], R], items: Sequence[T], rows: int) -> Generator[R, None, None]:
    """Like `map`, for work on `rows` rows, using no more threads in all than `torch.get_num_threads()`."""
    threads = torch.get_num_threads()
    if threads == 1:
        yield from map(function, items)
        return
    workers = min(threads, len(items), _MAX_WORKERS)
    each = threads // workers if rows >= _MANY_ROWS else 1
    pool = ThreadPoolExecutor(workers, initializer=_use_threads, initargs=(each,))
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)
        # The workers' setting also became the default of threads yet to start.
        torch.set_num_threads(threads)


def _use_threads(count: int) -> None:
    torch.get_num_threads()  # runs torch's lazy set-up for this thread, which would undo a setting made before it
    torch.set_num_threads(count)
