"""Measuring time and memory."""

import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

__all__ = ["best_seconds", "peak_gigabytes", "timed"]

_PATIENCE, _MOST_REPEATS = 0.25, 50


def best_seconds(work: Callable[[], object], clock: Callable[[], float] = time.process_time) -> float:
    """Time `work` at least twice, and on until a quarter second has gone; give the fastest."""
    seconds: list[float] = []
    while len(seconds) < 2 or (sum(seconds) < _PATIENCE and len(seconds) < _MOST_REPEATS):
        start = clock()
        work()
        seconds.append(clock() - start)
    return min(seconds)


@contextmanager
def timed(record: dict[str, float], name: str, clock: Callable[[], float] = time.process_time) -> Iterator[None]:
    """Time a block once, into `record[name]`."""
    start = clock()
    yield
    record[name] = clock() - start


def peak_gigabytes() -> float:
    """The most memory this process has held, interpreter and libraries included."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
