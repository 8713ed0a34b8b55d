"""Any node's noise on a common scale: as a standard normal of equal rank, or by its mean given the value."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.mechanisms.domain import Domain
from pyro_causalnf.mechanisms.scalar.distribution import MonotoneDistribution, normal_log_density, normal_log_mass
from pyro_causalnf.mechanisms.scalar.levels import UnorderedLevels
from pyro_causalnf.noise import from_noise, sample_noise, to_noise
from pyro_causalnf.noise.normal import normal_cdf
from pyro_causalnf.seeding import seeded

__all__ = ["as_monotone", "expected_noise"]

# The noise's quantiles are read from this many draws, which reach past four standard deviations.
_DRAWS, _REACH = 2**16, 4.2
_BISECTIONS = 14


def as_monotone(distribution: Distribution, domain: Domain) -> MonotoneDistribution | None:
    """Return a view whose noise is the standard normal of equal rank, or None if the values have no order."""
    if isinstance(distribution, MonotoneDistribution):
        return distribution
    with seeded(0, device := distribution.sample().device), suppress(TypeError):
        noise = sample_noise(distribution, torch.Size([_DRAWS]))
        return _Ranked(distribution, domain, noise.sort().values.to(device)) if noise.dim() == 1 else None
    return None


def expected_noise(distribution: Distribution, value: Tensor) -> Tensor:
    """Return the mean of the noise given the value that it produced."""
    if isinstance(distribution, UnorderedLevels):
        # Gumbel-max: the winner's noise is higher than usual by -log p, which the losers' balance.
        logits = distribution.logits.expand(*value.shape, -1)
        won = value[..., None] == distribution.levels
        return np.euler_gamma + torch.where(won, -logits, logits.exp() * logits / -logits.expm1().clamp(max=-1e-300))
    if isinstance(distribution, MonotoneDistribution):
        low, high = distribution.noise_interval(value)
        mass = normal_log_mass(low, high)
        mean = (normal_log_density(low) - mass).exp() - (normal_log_density(high) - mass).exp()
        return torch.where(high - low > 1e-6, mean, (low + high) / 2)
    return to_noise(distribution, value)


class _Ranked(MonotoneDistribution):
    def __init__(self, inner: Distribution, domain: Domain, quantiles: Tensor) -> None:
        super().__init__(domain, inner.batch_shape, quantiles.double())
        self.inner, self.quantiles = inner, quantiles

    def from_noise(self, noise: Tensor) -> Tensor:
        place = (normal_cdf(self.cast(noise)) * _DRAWS).long().clamp(max=_DRAWS - 1)
        return from_noise(self.inner, self.quantiles[place]).double()

    def noise_interval(self, value: Tensor) -> tuple[Tensor, Tensor]:
        value = self.cast(value)
        low = self._crossing(lambda found: found >= value)
        return low, self._crossing(lambda found: found > value) if getattr(
            self.inner.support, "is_discrete", False
        ) else low

    def _crossing(self, is_past: Callable[[Tensor], Tensor]) -> Tensor:
        """Bisect for the least noise whose value is past a point."""
        noise = self.cast(0.0)
        for step in range(1, _BISECTIONS + 1):
            noise = noise + torch.where(is_past(self.from_noise(noise)), -_REACH, _REACH) / 2**step
        return noise
