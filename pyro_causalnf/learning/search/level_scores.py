"""Quick tests of whether residuals depend on a parent's values, from their sums at each value."""

import math

import torch
from torch import Tensor

from pyro_causalnf.learning.search.bordered import level_sums
from pyro_causalnf.learning.search.mundlak import input_moments, level_means
from pyro_causalnf.mechanisms.scalar.level_effects import Grouping

__all__ = ["LevelScores"]

_PRIOR_ROWS = 10  # steady a level's own noise variance
_MANY_LEVELS = 100  # with fewer, effects that cannot be seen move no slope by much
_THRESHOLDS = 2  # so many jumps between neighbouring values are left to the search's steps
# Neighbours of a code differ as much as any two values, and those on a curve far less.
_LEAST_ROUGHNESS, _CLEAR_Z = 0.3, 1.5


class LevelScores:
    """Sums `per_row` at each value of one parent. It stacks each row's score, weight, squared score and count."""

    def __init__(self, grouping: Grouping, slots: Tensor, per_row: Tensor) -> None:
        self.grouping, self.slots, self.counts = grouping, slots, per_row[3]
        self.scores, weight, self.squares, counts = level_sums(slots, len(grouping.values) - 1, per_row).T
        self.weight = weight.lerp(self.squares, counts / (counts + _PRIOR_ROWS))

    def _excess(self) -> Tensor:
        """Return each squared z-score less one. Only products of different rows count, so no outlier adds to it."""
        return (self.scores.square() - self.squares) / self.weight

    def evidence(self) -> float:
        """Approximate the nats that random effects would add to the marginal likelihood."""
        information = torch.logspace(-3, 3, 25).to(self.weight)[:, None] * (self.weight / self.weight.mean())
        return float(((1 + self._excess()) * information / (1 + information) - information.log1p()).sum(1).max()) / 2

    def evidence_of_means(self, inputs: Tensor) -> float:
        """Add those for effects that follow an input's means. They bias its slope even if too small to see singly."""
        if (size := len(self.scores)) < _MANY_LEVELS:
            return 0.0
        means = level_means(self.grouping, input_moments(self.slots, size + 1, inputs, self.counts))[:-1]
        gains = ((self.scores @ means).square() / (self.weight @ means.square()) / 2).tolist()
        return max([0.0, *(gain - 1 - math.log(len(gains)) for gain in gains)])

    def are_rough(self) -> bool:
        """Whether the effects jump about from one value to the next (von Neumann, 1941)."""
        jumps = (self.scores / self.weight).diff().square() / (1 / self.weight[1:] + 1 / self.weight[:-1])
        if len(kept := jumps.sort().values[:-_THRESHOLDS]) < _THRESHOLDS:
            return False
        by_chance = torch.special.ndtri(0.5 + (torch.arange(len(kept)) + 0.5) / (2 * len(jumps))).square().mean()
        excess = kept / by_chance - 1
        # A squared z-score has variance 2, and its two neighbours add 1.
        is_clear = excess.sum() > _CLEAR_Z * math.sqrt(3 * len(excess))
        return bool(is_clear and excess.mean() > _LEAST_ROUGHNESS * self._excess().mean())
