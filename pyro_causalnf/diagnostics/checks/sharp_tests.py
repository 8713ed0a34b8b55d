"""Tests for what polynomials blur: a noise that shifts with each value of a parent, or within a box of several."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import scipy

from pyro_causalnf.diagnostics.checks.smooth_tests import Statistic, residuals

__all__ = ["Condition", "between_groups", "conditions", "groupings", "scan"]

# Runs of neighbouring values at these resolutions catch from a few cycles to a few hundred.
_BINS = (16, 128, 1024)
# A cubic already spans the means of this many groups.
_FEW_GROUPS = 4
# Pairs of conditions cost the square of their number, so many parents get fewer cuts each.
_MAX_CUTS, _MAX_CONDITIONS = 15, 1000
_MAX_FACTORS = 3
# Of the boxes with one number of factors, so many are scored exactly, and so many of those gain another factor.
_SCORED, _EXTENDED = 200, 20


class Condition(NamedTuple):
    """A comparison of a node with a value, and the rows that meet it."""

    node: str
    sign: str
    value: float
    rows: np.ndarray


def groupings(column: np.ndarray, is_ordered: bool) -> Iterator[np.ndarray]:
    """Yield each row's group: by value if the values repeat, and by runs of neighbouring values."""
    _, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
    if _FEW_GROUPS < len(counts) <= len(column) / 2:
        yield codes
    for bins in _BINS if is_ordered else ():
        if bins <= min(len(counts) / 2, len(column) / 4):
            yield ((counts.cumsum() - counts / 2) * bins // len(column)).astype(int)[codes]


def between_groups(target: np.ndarray, groups: np.ndarray) -> Statistic:
    """Test whether the basis `target` has one mean in all groups, as the Kruskal-Wallis test does."""
    counts = np.bincount(groups)
    squares = sum((np.bincount(groups, column) ** 2 / np.maximum(counts, 1)).sum() for column in target.T)
    return Statistic(np.array(squares), np.array((np.count_nonzero(counts) - 1) * target.any(0).sum()))


def conditions(columns: Mapping[str, np.ndarray], is_ordered: Mapping[str, bool]) -> list[Condition]:
    """List both sides of some quantiles of each column, or of its commonest levels."""
    count, found = max(min(_MAX_CONDITIONS // (2 * len(columns)), _MAX_CUTS), 1), []
    # The cuts crowd towards the ends, where an evenly spaced one would miss a small group.
    ranks = (1 - np.cos(np.pi * np.arange(1, count + 1) / (count + 1))) / 2
    for node, column in columns.items():
        levels, counts = np.unique(column, return_counts=True)
        if len(levels) <= 2:
            found += [Condition(node, "=", level, column == level) for level in levels]
        elif is_ordered[node]:
            for cut in levels[:-1] if len(levels) <= count else np.unique(np.quantile(column, ranks, method="lower")):
                found += [Condition(node, "<=", cut, column <= cut), Condition(node, ">", cut, column > cut)]
        else:
            for level in levels[np.argsort(-counts, kind="stable")[:count]]:
                found += [Condition(node, "=", level, column == level), Condition(node, "!=", level, column != level)]
    return found


def scan(
    target: np.ndarray, given: np.ndarray, offered: list[Condition]
) -> Iterator[tuple[list[Condition], Statistic, float]]:
    """Search greedily for the boxes in which the basis `target` is furthest off, after regressing `given` out.

    Yields:
        For one condition, then two and three: the best box, its test, and how many boxes there are to choose from.
    """
    target, steps = residuals(target, given), np.array([condition.rows for condition in offered], dtype=np.float32)
    boxes, members = [tuple[int, ...]()], np.ones_like(steps[:1])
    for factors in range(1, _MAX_FACTORS + 1):
        inside = members @ steps.T
        sums = sum(np.square(members * column @ steps.T) for column in target.T.astype(np.float32))
        # Rounding keeps the order of equal boxes the same on any machine.
        rough = (sums / np.maximum(inside * (1 - inside / len(target)), 1)).round(6)
        old, new = np.unravel_index(np.argsort(-rough, axis=None, kind="stable")[:_SCORED], rough.shape)
        boxes, members = [(*boxes[a], b) for a, b in zip(old, new, strict=True)], members[old] * steps[new]
        left = inside[old, new] * (1 - inside[old, new].astype(float) / len(target)) - np.square(members @ given).sum(1)
        # Less than half a row's worth is left of a box that `given` spans.
        squares = np.square(members @ target).sum(1) / np.where(left > 0.5, left, np.inf)
        order = np.argsort(-squares.round(9), kind="stable")
        statistic = Statistic(squares[order[0]], target.any(0).sum())
        yield [offered[at] for at in sorted(set(boxes[order[0]]))], statistic, scipy.special.comb(len(offered), factors)
        if factors == 1:
            # A product can matter where neither factor does.
            boxes, members = [(at,) for at in range(len(steps))], steps
        else:
            boxes, members = [boxes[at] for at in order[:_EXTENDED]], members[order[:_EXTENDED]]
