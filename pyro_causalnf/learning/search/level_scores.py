"""Quick tests of whether residuals depend on a parent's values, from their sums at each value."""

import torch
from torch import Tensor

from pyro_causalnf.learning.search.bordered import level_sums

__all__ = ["LevelScores"]

_PRIOR_ROWS = 10  # steady a level's own noise variance
# In nats. Where many values occur once, the others tend to be a measurement's chance ties, or its round numbers.
_PRICE_OF_LONE_VALUE = 0.3
# Neighbouring values of a code are unrelated, and those on a curve or between steps are nearly equal.
_MOST_AUTOCORRELATION, _CLEAR_Z = 0.5, 2.0
_JUMPS_OF_STEPS = 3  # so few are found as steps, which can also interact with other parents


class LevelScores:
    """Score tests for one parent. Only products of different rows count, so noise of varying size misleads none.

    Args:
        slots: Each row's place among the `size` increasing values, as a (1, rows) matrix.
        per_row: Each row's score, weight, squared score, fourth power of the score, and count.
    """

    def __init__(self, slots: Tensor, size: int, per_row: Tensor) -> None:
        scores, weight, squares, fourths, counts = level_sums(slots, size, per_row).T
        self.weight = weight = weight.lerp(squares, counts / (counts + _PRIOR_ROWS))
        self.num_lone = int((counts <= 1).sum())
        self.z, self.variance = scores / weight.sqrt(), squares / weight
        self.excess = self.z.square() - self.variance
        # The variance of the excess, if the scores' signs were random.
        self.scatter = (2 * (squares.square() - fourths) / weight.square()).clamp(min=1e-12)

    def evidence(self) -> float:
        """Approximate the nats that random effects would add to the marginal likelihood."""
        information = torch.logspace(-3, 3, 25).to(self.weight)[:, None] * (self.weight / self.weight.mean())
        shrinkage = information / (1 + information)
        gain, best = ((1 + self.excess) * shrinkage - information.log1p()).sum(1).max(0)
        # A few pairs of large residuals must not decide.
        robust = (self.excess @ shrinkage[best]).clamp(min=0).square() / (self.scatter @ shrinkage[best].square())
        return float(gain.minimum(robust)) / 2 - _PRICE_OF_LONE_VALUE * self.num_lone

    def are_rough(self) -> bool:
        """Whether the effects jump about from one value to the next (von Neumann, 1941)."""
        excess, shared = self.excess.sum(), self.z[1:] @ self.z[:-1]
        error = (self.scatter.sum() + self.variance[1:] @ self.variance[:-1]).sqrt()
        return bool(shared < _MOST_AUTOCORRELATION * excess and excess - shared > _CLEAR_Z * error)

    def jump_often(self) -> bool:
        """Whether neighbouring values still differ by more than chance once the largest jumps are set aside."""
        means, variances = self.z / self.weight.sqrt(), 1 / self.weight
        jumps = (means.diff().square() / (variances[1:] + variances[:-1])).sort().values[:-_JUMPS_OF_STEPS]
        # Neighbouring jumps share a value, which raises each one's variance from 2 to 3.
        return bool((jumps - 1).sum() > _CLEAR_Z * (3 * len(jumps)) ** 0.5)
