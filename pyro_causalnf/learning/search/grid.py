"""Reading from a node's ties how coarsely its values were recorded (Heitjan and Rubin, 1990).

A density can grow without end on a tied value. A learnt shape does so only if the location stays where it is, and so
swallows the effects of the parents. The mass of a cell offers no such prize, if commoner values have wider cells.
"""

import math

import torch
from torch import Tensor
from torch.special import ndtri

from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.mechanisms.scalar.grid import Grid, interpolate
from pyro_causalnf.observations import Rows
from pyro_causalnf.observations.rows import centre_and_spread

__all__ = ["NEGLIGIBLE_SHARE", "find_grid"]

NEGLIGIBLE_SHARE = 0.01  # of the rows; a shape has too few knots to single out a value that holds less
_LEAST_TIE = 5  # rows
_FINEST_STEP = 2.0**-16  # in standard deviations; makes equal what differs by rounding error
_MOST_VALUES = 201  # that get a cell of their own. Those between them share evenly.
_THINNING = 10  # of values that only one row holds, a model keeps just a few quantiles
_REACH = 1.5  # in widths of a value's cell; a heap moves the cells within this distance of its middle
_COMPARABLE = 0.3  # a value with this share of a heap's rows is not moved by it
_HEAP_RATIO, _HEAP_SCORE = 1.5, 3.5  # an integer is a heap if it is so much commoner than its neighbours, and so surely


def find_grid(domain: Domain, rows: Rows) -> Grid | None:
    """Return the cells of a continuous node with ties, or of an integer one with heaps."""
    is_integer = domain.kind == "integer"
    step = 1.0 if is_integer else _FINEST_STEP * 2.0 ** round(math.log2(centre_and_spread(rows.value)[1]))
    steps, slot, ties = (rows.value / step).round().unique(return_inverse=True, return_counts=True)
    counts = slot.bincount(rows.counts)
    ties = torch.maximum(ties, counts)
    is_tied = (ties >= _LEAST_TIE) & (counts >= NEGLIGIBLE_SHARE * rows.total)
    if len(steps) < 3 or not (is_tied & _are_heaps(steps, counts) if is_integer else is_tied).any():
        return None

    # Half a row beyond each end keeps the normal scores finite.
    scores = ndtri((torch.cat([counts.new_zeros(1), counts.cumsum(0)]) + 0.5) / (rows.total + 1))
    places = torch.linspace(float(scores[0]), float(scores[-1]), _MOST_VALUES).to(scores)
    spread = torch.bucketize(places, scores[1:-1])
    kept = torch.cat([spread[::_THINNING], spread[ties[spread] > 1], is_tied.nonzero()[:, 0]]).unique()
    values, low, high = steps[kept] * step, scores[kept], scores[kept + 1]
    anchors = _anchors(low, high, counts[kept])
    middles = ((low + high) / 2)[anchors]
    # Cells take their widths from a smooth quantile function, which leaves the anchors in the middle of theirs.
    edges, slot = torch.stack([values - step / 2, values + step / 2], 1).flatten().unique(return_inverse=True)
    smooth = interpolate(torch.stack([low, high], 1).flatten(), middles, values[anchors])
    cuts = torch.empty_like(edges).index_put_((slot,), smooth)
    margin = 0.5 if is_integer else 0.0
    cuts = cuts.clamp(domain.lower - margin, domain.upper + margin)
    # Values that the rows lack keep the share that Good (1953) gives them.
    return Grid(step, edges, cuts.lerp(edges, (int((ties <= 1).sum()) + 1) / (float(ties.sum()) + 1)))


def _are_heaps(steps: Tensor, counts: Tensor) -> Tensor:
    """Mark the whole numbers that stand out from the two next to them."""
    adjacent = steps.diff() == 1
    beside = torch.maximum(counts[:-2] * adjacent[:-1], counts[2:] * adjacent[1:])
    inner = counts[1:-1]
    stands_out = (inner > _HEAP_RATIO * beside) & (inner - beside > _HEAP_SCORE * (inner + beside).sqrt())
    return torch.nn.functional.pad(stands_out, (1, 1))


def _anchors(low: Tensor, high: Tensor, counts: Tensor) -> Tensor:
    """Mark the two ends and, from the commonest down, each value that none marked before overshadows."""
    middle, reach = (low + high) / 2, _REACH * (high - low)
    is_anchor, is_free = torch.zeros_like(low, dtype=torch.bool), torch.ones_like(low, dtype=torch.bool)
    for at in counts.argsort(descending=True, stable=True).tolist():
        if is_free[at]:
            is_anchor[at] = True
            is_free &= ((middle - middle[at]).abs() > reach[at]) | (counts > _COMPARABLE * counts[at])
    is_anchor[[0, -1]] = True
    return is_anchor
