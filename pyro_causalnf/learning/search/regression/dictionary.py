"""The ramps that a stepwise search chooses among, and the quick screening of their products."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pyro_causalnf.learning.search.regression.problem import Problem
from pyro_causalnf.mechanisms.scalar.ramps import Product, Ramp, ramp_values

__all__ = ["Dictionary", "Screen", "dictionary"]

Dictionary = list[list[Ramp]]
"""The ramps of each input that varies."""

_STEPS_PER_INPUT, _HINGES_PER_INPUT = 12, 7  # a step is later moved to its best place
_MAX_FACTORS, _BENT_INPUTS = 4, 3
_MAX_PARENTS, _CANDIDATES = 100, 160  # the products extended in one round, and the extensions kept
_LEAST_SPREAD = 1e-4  # below this share of its size, a ramp's variation is rounding error of single precision


def dictionary(problem: Problem) -> Dictionary:
    """List, for each input, its rising steps, a line, and hinges that face both ways."""
    entries = []
    for index, (column, sample) in enumerate(zip(problem.inputs.numpy(), problem.sorted_inputs.numpy(), strict=True)):
        values = np.unique(column)
        places = _places(values, sample, _STEPS_PER_INPUT)
        ramps = [Ramp(index, *values[at : at + 2].tolist()) for at in places if at + 1 < len(values)]
        if len(values) > 2:
            knots = [float(values[at]) for at in _places(values, sample, _HINGES_PER_INPUT) if 0 < at < len(values) - 1]
            ramps.append(Ramp(index, 0.0, 1.0, -math.inf, math.inf))
            ramps += [Ramp(index, knot, knot + side, 0.0, math.inf) for knot in knots for side in (1, -1)]
        entries += [ramps] * bool(ramps)
    return entries


def _places(values: np.ndarray, sample: np.ndarray, count: int) -> np.ndarray:
    """Pick an input's lowest value, and about `count` quantiles of what lies above it in a sorted sample."""
    if len(values) <= count + 1:
        return np.arange(len(values))
    above = sample[np.searchsorted(sample, sample[0], "right") - 1 :]
    ranks = (np.arange(count) + 0.5) / count
    return np.unique(np.searchsorted(values, np.r_[values[0], above[(ranks * len(above)).astype(int)]]))


class Screen:
    """Scores some products times every ramp, in one matrix product. `feature` gives a product on the weighted rows."""

    def __init__(self, entries: Dictionary, inputs: Tensor, feature: Callable[[Product], Tensor]) -> None:
        self.feature, self.ramps = feature, [ramp for ramps in entries for ramp in ramps]
        self.values = torch.cat([ramp_values(inputs.new_tensor(ramps), inputs).float() for ramps in entries])
        self.squares = self.values.square()
        # Each input's places among the ramps, padded by repeating its last.
        sizes = torch.tensor([len(ramps) for ramps in entries])[:, None]
        self.by_input = sizes.cumsum(0) - sizes + torch.arange(int(sizes.max())).minimum(sizes - 1)
        # The line holds these already, so they can be extended from the start.
        linear = (ramp for ramps in entries for ramp in ramps if len(ramps) == 1 or ramp.floor < 0)
        self.in_line: list[Product] = [(side,) for ramp in linear for side in ramp.sides]
        self._moments: dict[Product, Tensor] = {}
        self._promise: dict[Product, float] = {}

    def best(self, products: list[Product], residual: Tensor) -> tuple[list[Product], float]:
        """Return the extensions of the products that best match the residual, and the most that one would explain."""
        offered = [product for product in dict.fromkeys([*products, *self.in_line]) if 0 < len(product) < _MAX_FACTORS]
        # New ones come first, then those that did best when last tried, as in Fast MARS (Friedman, 1993).
        parents = [(), *sorted(offered, key=lambda product: -self._promise.get(product, math.inf))[:_MAX_PARENTS]]
        scores, picks = self._scores(parents, residual.float())[:, self.by_input].max(2)
        self._promise.update(zip(parents, scores.amax(1).tolist(), strict=True))
        # A hinge scores too low here, as the line already holds most of it. So those of the likeliest inputs all go on.
        bent = self.by_input[scores[0].argsort(descending=True, stable=True)[:_BENT_INPUTS]].flatten().tolist()
        found: dict[Product, None] = dict.fromkeys(
            (ramp,) for at in bent if not (ramp := self.ramps[at]).is_step and ramp.end > ramp.start
        )
        places = self.by_input.gather(1, picks.T).T.tolist()
        for flat in scores.flatten().argsort(descending=True, stable=True)[:_CANDIDATES].tolist():
            row, column = divmod(flat, scores.shape[1])
            extended = (tuple(sorted((*parents[row], side))) for side in self.ramps[places[row][column]].sides)
            found.update(dict.fromkeys([*extended, parents[row]]))
            if len(found) >= _CANDIDATES:
                break
        return list(found), float(scores.max())

    def _scores(self, parents: list[Product], residual: Tensor) -> Tensor:
        """Return the squared error that each parent times each ramp explains, beyond what the parent does."""
        features = torch.stack(list(map(self.feature, parents))).float()
        if new := [at for at, parent in enumerate(parents) if parent not in self._moments]:
            squares = features[new].square()
            first, second = squares @ self.values.T, squares @ self.squares.T
            means = first / squares.sum(1, keepdim=True).clamp(min=1e-30)
            spreads = second - first * means
            spreads[spreads <= _LEAST_SPREAD * second] = math.inf
            self._moments.update(zip([parents[at] for at in new], torch.stack([means, spreads], 1), strict=True))
        means, spreads = torch.stack([self._moments[parent] for parent in parents]).unbind(1)
        matches = (features * residual) @ self.values.T - means * (features @ residual)[:, None]
        return (matches.square() / spreads).nan_to_num(0, 0)
