"""Find bounds such as 2 to 5 or 300 to 850: round numbers at which the data stop abruptly, whatever the parents."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np
from scipy.special import log_ndtr

from pyro_causalnf.mechanisms import Domain

__all__ = ["with_edges"]

# The shape of an edge is judged on this many of the outermost rows, and on a quarter of the table at most.
_TAIL_ROWS = 300
# In nats. Normal tails reach it beside a round number in a few samples per thousand.
_EVIDENCE = 3.0
# An edge lies beyond the last row by less than the width that this many rows take up, 99 times in 100.
_NEAREST_ROWS = 16
# More rows would only find movements of an edge that are too small to matter.
_MOST_ROWS = 4000
_MOST_PAIRED_INPUTS = 8
# If an edge does not depend on a parent, any third of the rows holds one of the ten nearest it, 98 times in 100.
_EDGE_ROWS = 10
# In interquartile ranges. The tail of a uniform is 0.19 long, and that of a normal 0.96.
_SHORT_TAIL = 0.35


def with_edges(domain: Domain, values: np.ndarray, parents: Iterable[np.ndarray], repeats: np.ndarray) -> Domain:
    """Give a domain without levels the edges that its values show, and drop bounds that only its noise has.

    Row `i` stands for `repeats[i]` rows.
    """
    present = ~np.isnan(values) & (repeats > 0)
    distinct, positions = np.unique(values[present], return_inverse=True)
    counts = np.bincount(positions, repeats[present])
    if len(distinct) < 4:
        return domain
    bounds, atoms = [domain.lower, domain.upper], set(domain.atoms)
    for side, sign in enumerate((1, -1)):
        # An upper edge is the lower edge of the negated values.
        rising, tally = sign * distinct[::sign], counts[::sign]
        edge = _round_edge(rising, tally, domain.kind == "integer")
        is_tighter = edge is not None and edge > sign * bounds[side]
        if not is_tighter and not -math.inf < sign * bounds[side] < rising[0]:
            continue
        parents = list(parents)  # read only now, since most columns never get this far
        rows = _Regression(sign * values, parents, repeats) if parents else None
        if edge is not None and is_tighter and (rows is None or rows.edge_stays()):
            bounds[side] = sign * edge + 0.0
            if domain.kind == "continuous" and edge == rising[0]:
                atoms.add(bounds[side])  # a density leaves no room for a value on its bound
        elif rows is not None and sign * bounds[side] < rising[0] and rows.has_bounded_noise():
            bounds[side] = -sign * math.inf
    return replace(domain, lower=bounds[0], upper=bounds[1], atoms=tuple(sorted(atoms)))


def _round_edge(distinct: np.ndarray, counts: np.ndarray, is_integer: bool) -> float | None:
    """Return the round number at which the lower tail is cut off, if there is one."""
    least, spread = float(distinct[0]), math.sqrt(np.cov(distinct, aweights=counts, ddof=0))
    reach = distinct[np.searchsorted(counts.cumsum(), min(_NEAREST_ROWS, counts.sum()))] - least
    # On a finer grid, some number would be near the edge by chance.
    finest = max(2 * reach, spread / 4, 10 * is_integer)
    step = min(size for size in np.array([1, 5, 10]) * 10.0 ** math.floor(math.log10(finest)) if size >= finest)
    edge = float(f"{math.floor(least / step + 1e-6) * step:.15g}")
    is_reached = least <= edge or (counts[0] > 1 and math.isclose(least, edge, rel_tol=1e-7))
    # Repeated values off a regular scale may be a few clusters, so they must also convince when counted once.
    is_scale = is_reached and np.allclose(np.diff(distinct[:4]), distinct[1] - least, rtol=0.1, atol=0)
    tallies = [counts] if is_scale else [counts, counts > 0]
    if least - edge > reach + 1e-6 * step or not all(_is_abrupt(distinct, each, edge) for each in tallies):
        return None
    # A rounded measurement may yet fall on the edge itself.
    return least if is_reached else edge if is_integer or counts.max() == 1 else edge - 1e-9 * spread


def _is_abrupt(distinct: np.ndarray, counts: np.ndarray, edge: float) -> bool:
    """Whether the lower tail ends at `edge`, rather than thinning out."""
    size = int(min(_TAIL_ROWS, counts.sum() / 4))
    if size < 2 * _NEAREST_ROWS:
        return False
    # The short lower tail of a lognormal is no edge.
    distinct, edge = (np.log1p((distinct - edge) / edge), 0.0) if edge > 0 else (distinct, edge)
    # Equal values are spread over the interval that rounds to them.
    ends = np.r_[1.5 * distinct[0] - 0.5 * distinct[1], (distinct[1:] + distinct[:-1]) / 2, distinct[-1]]
    ends[0] = ends[0] if counts[0] > 1 else max(ends[0], edge)
    distances = np.interp(np.arange(size + 1) + 0.5, np.r_[0, counts.cumsum()], ends) - min(edge, ends[0])
    # A small cluster that lies apart from the rest looks cut off too.
    is_one_piece = np.diff(distances).max() < distances[-1] / 5
    return is_one_piece and _log_likelihood_ratio(distances) > _EVIDENCE


def _log_likelihood_ratio(distances: np.ndarray) -> float:
    """Compare a power law with a normal tail, as the distribution of the least distances from an edge."""
    shares = distances[:-1] / distances[-1]
    power = -1 / np.log(shares).mean()
    # For each place of the normal's mode, the best scale solves a quadratic.
    mode, first, second = np.linspace(-5, 5, 41), np.mean(1 - shares), np.mean((1 - shares) ** 2)
    scale = (np.sqrt((mode * first) ** 2 + 4 * second) - mode * first) / 2
    squares = second / scale**2 - 2 * mode * first / scale + mode**2
    normal = -squares / 2 - np.log(math.sqrt(2 * math.pi) * scale) - log_ndtr(mode)
    return len(shares) * (math.log(power) - 1 + 1 / power - normal.max())


class _Regression:
    """Evenly spaced complete rows, in rising order of value, and what their parents predict."""

    def __init__(self, values: np.ndarray, parents: Sequence[np.ndarray], repeats: np.ndarray) -> None:
        # Any mix of the parents breaks ties in a way that the order of the rows cannot affect.
        mix = sum((parent * math.sqrt(2 + at) for at, parent in enumerate(parents)), np.zeros_like(values))
        order = np.lexsort([mix, values])
        order = order[~np.isnan(mix + values)[order]]
        total = repeats[order].sum()
        ranks = np.linspace(0, total - 1, int(min(total, _MOST_ROWS)))
        rows = order[np.searchsorted(repeats[order].cumsum(), ranks, "right")]
        self.values, self.inputs = values[rows], [parent[rows] for parent in parents]
        self.are_enough = len(rows) >= 8 * _NEAREST_ROWS
        self.predicted = _predicted(self.inputs, self.values) if self.are_enough else self.values

    def edge_stays(self) -> bool:
        """Whether rows of all sorts reach the lower edge, or it moves under half as far as their mean."""
        if not self.are_enough:
            return False
        at_edge = self.values <= self.values[_EDGE_ROWS - 1]
        thirds = (third for column in (self.predicted, *self.inputs) for third in _outer_thirds(column))
        shifts = map(self._shifts, (1 / 8, 1 / 3))
        return all(third[at_edge].any() for third in thirds) or any(edge < mean / 2 for edge, mean in shifts)

    def has_bounded_noise(self) -> bool:
        """Whether the lower edge moves with the mean, and the residuals have next to no lower tail."""
        if not self.are_enough:
            return False
        edge, mean = self._shifts(1 / 3)
        end, tenth, lower, upper = np.quantile(self.values - self.predicted, [0.005, 0.1, 0.25, 0.75])
        return 0 < 0.8 * mean < edge and tenth - end < _SHORT_TAIL * (upper - lower)

    def _shifts(self, share: float) -> tuple[float, float]:
        """From the `share` of rows predicted lowest to the next: how far the edge moves, and the mean at least."""
        is_low = self.predicted <= np.quantile(self.predicted, share)
        if is_low.all():
            return 0, 0
        is_next = ~is_low & (self.predicted <= np.quantile(self.predicted[~is_low], share / (1 - share)))
        low, higher = self.values[is_low], self.values[is_next]
        error = math.sqrt(low.var() / len(low) + higher.var() / len(higher))
        return np.quantile(higher, 0.02) - np.quantile(low, 0.02), higher.mean() - low.mean() - 4 * error


def _outer_thirds(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    low, high = np.quantile(column, [1 / 3, 2 / 3])
    return column <= low, column >= high


def _predicted(inputs: Sequence[np.ndarray], values: np.ndarray) -> np.ndarray:
    """Regress the values on a cubic in each input, and on products of pairs if those are few."""
    scaled = [(column - column.mean()) / (column.std() or 1) for column in inputs]
    pairs = combinations(scaled, 2) if len(scaled) <= _MOST_PAIRED_INPUTS else ()
    features = [np.ones_like(values), *(x**power for x in scaled for power in (1, 2, 3)), *(x * z for x, z in pairs)]
    design = np.array(features).T
    return design @ np.linalg.lstsq(design, values, rcond=None)[0]
