"""Distributions over a fixed list of values."""

import math
from itertools import accumulate

import torch
from pyro.distributions import Categorical
from torch import Tensor
from torch.distributions import constraints

from pyro_causalnf.mechanisms.domain import Domain
from pyro_causalnf.mechanisms.memo import constant
from pyro_causalnf.mechanisms.scalar.distribution import MonotoneDistribution, ScalarDistribution, converted
from pyro_causalnf.noise import from_noise, sample_noise, to_noise
from pyro_causalnf.noise.normal import FAR, inner_rank, normal_cdf, normal_quantile

__all__ = ["Levels", "OrderedLevels", "UnorderedLevels", "over_levels"]


class Levels(ScalarDistribution):
    """Gives `levels[k]` with log-probability `logits[..., k]`."""

    has_enumerate_support = True

    def __init__(self, logits: Tensor, domain: Domain, batch_shape: torch.Size) -> None:
        super().__init__(domain, batch_shape, logits)
        self.logits = logits
        self.levels = constant(domain.levels, logits.dtype, logits.device)

    @property
    def support(self) -> constraints.Constraint:
        return _OneOf(self.levels)

    @property
    def probs(self) -> Tensor:
        return self.logits.exp()

    @property
    def mean(self) -> Tensor:
        return self.cast(self.probs @ self.levels)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        values = self.levels.clone().reshape(-1, *[1] * len(self.batch_shape))
        return values.expand(-1, *self.batch_shape) if expand else values

    def codes(self, value: Tensor) -> Tensor:
        """Return the position of the nearest level."""
        return self.domain.codes(self.cast(value))

    def log_prob(self, value: Tensor) -> Tensor:
        value = self.cast(value)
        impossible = value.isnan() if self.domain.is_open else ~self.support.check(value)
        return _pick(self.logits, self.codes(value)).masked_fill(impossible, -math.inf)


class OrderedLevels(Levels, MonotoneDistribution):
    """Levels that divide the line of standard normal noise among them, in order."""

    def from_noise(self, noise: Tensor) -> Tensor:
        noise = self.cast(noise)
        # Masses are compared from the nearer tail, where they have their digits.
        # The floor lies above that of `normal_quantile`, so an end level whose mass underflows keeps its noise.
        floor = 2 * torch.finfo(noise.dtype).tiny
        below, above = (masses[..., 1:-1].clamp(min=floor) for masses in self._masses())
        tail, is_upper = normal_cdf(-noise.abs())[..., None], (noise > 0)[..., None]
        return self.levels.take(((below < tail) & ~is_upper | (above > tail) & is_upper).sum(-1))

    def noise_interval(self, value: Tensor) -> tuple[Tensor, Tensor]:
        codes, (below, above) = self.codes(value), self._masses()
        low, high = (normal_quantile(_pick(below, edge), _pick(above, edge)) for edge in (codes, codes + 1))
        return low.masked_fill(codes == 0, -FAR), high.masked_fill(codes == len(self.levels) - 1, FAR)

    def noise_at(self, value: Tensor, rank: Tensor) -> Tensor:
        codes, rank = self.codes(value), inner_rank(converted(self.like, rank))
        return normal_quantile(*(_pick(side, codes).lerp(_pick(side, codes + 1), rank) for side in self._masses()))

    def _masses(self) -> tuple[Tensor, Tensor]:
        """Return the masses below and above each edge of a level, the outer edges too."""
        probs = self.probs.movedim(-1, 0).unbind()
        below, above = (list(accumulate(side, initial=torch.zeros_like(probs[0]))) for side in (probs, probs[::-1]))
        return torch.stack(below).movedim(0, -1), torch.stack(above[::-1]).movedim(0, -1)


class UnorderedLevels(Levels):
    """Levels that compete by Gumbel-max, so that their order means nothing."""

    def sample_noise(self, shape: torch.Size) -> Tensor:
        return sample_noise(self._categorical(), shape)

    def from_noise(self, noise: Tensor) -> Tensor:
        return self.cast(from_noise(self._categorical(), noise))

    def to_noise(self, value: Tensor) -> Tensor:
        return to_noise(self._categorical(), self.codes(value))

    def _categorical(self) -> Categorical:
        return Categorical(logits=self.logits, validate_args=False).expand(self.batch_shape)


def over_levels(logits: Tensor, domain: Domain, batch_shape: torch.Size) -> Levels:
    """Build the distribution that suits the domain's kind."""
    family = UnorderedLevels if domain.kind == "categorical" else OrderedLevels
    return family(logits, domain, batch_shape)


class _OneOf(constraints.Constraint):
    is_discrete = True

    def __init__(self, levels: Tensor) -> None:
        super().__init__()
        self.levels = levels

    def __repr__(self) -> str:
        return f"OneOf({self.levels.tolist()})"

    def check(self, value: Tensor) -> Tensor:
        # A level such as 0.1 may have passed through single precision.
        return torch.isin(value.to(self.levels.device, torch.float32), self.levels.float())


def _pick(table: Tensor, codes: Tensor) -> Tensor:
    if table.dim() == 1:
        return table.take(codes)
    return table.expand(*codes.shape, -1).gather(-1, codes[..., None])[..., 0]
