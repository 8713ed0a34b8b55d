"""Find the few values that lie too far beyond a column's tail to belong to it: codes, and slipped decimal points."""

import re

import numpy as np

__all__ = ["wild_values"]

_MOST_CELLS = 3  # more are a group of their own, such as rare large costs,
_CODE, _MOST_CODED = re.compile(r"-?9{2,}[789]?(\.9+)?"), 0.05  # unless they hold a code, in up to this share of rows
_TAIL_ROWS = 50  # the weight of the tail is judged on this many, and on a third of the rows at most
_LEAST_RATIO = 4  # to the next distance; ties and bounds would make any gap look unlikely
_CHANCE, _CHANCE_OF_CODE = 2e-4, 1e-2  # that a Pareto tail leaves such a gap. Lighter tails do so less often still.
_LEAST_SHARE = 0.1  # of the other rows' sum of squares; a cell that adds less sways no average


def wild_values(values: np.ndarray, repeats: np.ndarray) -> tuple[float, ...]:
    """Return the values beyond a gap that no tail explains, however heavy. Cell `i` stands for `repeats[i]` rows.

    The logs of the largest distances from the median have exponential gaps, whose mean is Hill's (1975) tail index.

    >>> wild_values(np.r_[np.arange(100.0), 9999], np.ones(101)), wild_values(np.exp(np.arange(100.0)), np.ones(100))
    ((9999.0,), ())
    """
    present = ~np.isnan(values) & (repeats > 0)
    distinct, positions = np.unique(values[present], return_inverse=True)
    if len(distinct) < 3:
        return ()
    counts = np.bincount(positions, repeats[present]).astype(np.int64)
    distances = np.abs(distinct - distinct[np.searchsorted(counts.cumsum(), counts.sum() / 2)])
    order = np.argsort(-distances)[:-1]  # the median itself is no part of a tail
    total, distinct, counts, distances = counts.sum(), distinct[order], counts[order], distances[order]
    for beyond in range(min(_MOST_CELLS, len(order) - 1), 0, -1):
        are_codes = all(_CODE.fullmatch(f"{value:.15g}") for value in distinct[:beyond])
        rest, tally = distances[beyond:], counts[beyond:]
        if (
            distances[beyond - 1] > _LEAST_RATIO * rest[0]
            and counts[:beyond].sum() <= max(_MOST_CELLS, are_codes * _MOST_CODED * total)
            and counts[:beyond] @ distances[:beyond] ** 2 > _LEAST_SHARE * tally @ rest**2
            and _chance(distances[beyond - 1], rest, tally) < (_CHANCE_OF_CODE if are_codes else _CHANCE)
        ):
            return tuple(sorted(distinct[:beyond].tolist()))
    return ()


def _chance(distance: float, falling: np.ndarray, counts: np.ndarray) -> float:
    """Return the chance that a Pareto tail fitted to the `falling` distances has one so far beyond the first."""
    ranks = np.arange(min(_TAIL_ROWS, counts.sum() // 3 + 1))
    tail = np.r_[distance, falling[np.searchsorted(counts.cumsum(), ranks, "right")]]
    # Measured from the median, a short normal tail would look heavy. The shift leaves a long tail much as it is.
    far, *tail = np.log(tail + tail[-1])
    # One more unit of excess keeps a tail of ties from having no weight at all.
    return (1 + (far - tail[0]) / (1 + sum(tail) - len(tail) * tail[-1])) ** (1 - len(tail))
