"""The mechanism of a root with many unordered levels, such as a firm's or a postcode's."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pyro_causalnf.mechanisms.base import Values
from pyro_causalnf.mechanisms.domain import Domain
from pyro_causalnf.mechanisms.scalar.levels import OrderedLevels
from pyro_causalnf.mechanisms.scalar.regression import Regression, SearchedMechanism
from pyro_causalnf.noise.normal import normal_cdf
from pyro_causalnf.saving import saved_as

__all__ = ["Frequencies"]

_LEAST_COUNT = 0.5  # of the rarest level's; keeps a level that the rows lack possible


@saved_as("Frequencies")
class Frequencies(SearchedMechanism):
    """Draws each level as often as it was counted.

    One normal noise picks the level. A root's chances are the same in every world, so the order has no consequence.
    """

    counts: Tensor

    def __init__(self, domain: Domain, counts: Tensor) -> None:
        super().__init__((), domain)
        self.register_buffer("counts", counts)

    def forward(self, values: Values) -> OrderedLevels:
        counts = self.counts.maximum(_LEAST_COUNT * self.counts.where(self.counts > 0, torch.inf).min())
        return _SharedLevels((counts / counts.sum()).log(), self.domain, torch.Size())

    def regressions(self) -> Iterator[Regression]:
        return iter(())

    def describe(self) -> str:
        return "frequencies"


class _SharedLevels(OrderedLevels):
    """Levels with the same chances in every row, so that nothing has the size of rows times levels."""

    def from_noise(self, noise: Tensor) -> Tensor:
        return self.levels.take(torch.bucketize(normal_cdf(self.cast(noise)).contiguous(), self._masses()[0][1:-1]))

    def _masses(self) -> tuple[Tensor, Tensor]:
        probs, zero = self.probs, self.logits.new_zeros(1)
        return torch.cat([zero, probs.cumsum(0)]), torch.cat([probs.flip(0).cumsum(0).flip(0), zero])
