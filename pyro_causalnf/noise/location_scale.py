"""Noise for location-scale families: the standardised value, which needs no trip through a CDF."""

from collections.abc import Callable
from typing import Any

import pyro.distributions
import torch
from torch import Tensor
from torch import distributions as dist

from pyro_causalnf.noise.protocol import from_noise, sample_noise, to_noise
from pyro_causalnf.seeding import normal, uniform

__all__: list[str] = []

# A uniform draw of exactly zero would give infinite noise.
_LEAST_RANK = 2.0**-53


def _register(
    family: type, standard: Callable[[Tensor, Tensor], Any], loc_scale: Callable[[Any], tuple[Tensor | float, Tensor]]
) -> None:
    """Register a family by its standard member, built from a zero and a one, and by its location and scale."""

    @sample_noise.register(family)
    def _(distribution: dist.Distribution, shape: torch.Size) -> Tensor:
        _, scale = loc_scale(distribution)
        if family is dist.Normal:
            return normal(shape, scale)
        zero = scale.new_zeros((), dtype=torch.float64)
        return standard(zero, zero + 1).icdf(uniform(shape, zero).clamp(min=_LEAST_RANK)).to(scale.dtype)

    @from_noise.register(family)
    def _(distribution: dist.Distribution, noise: Tensor) -> Tensor:
        loc, scale = loc_scale(distribution)
        return loc + scale * noise

    @to_noise.register(family)
    def _(distribution: dist.Distribution, value: Tensor) -> Tensor:
        loc, scale = loc_scale(distribution)
        return (value - loc) / scale


for _family in (dist.Normal, dist.Laplace, dist.Cauchy, dist.Gumbel, pyro.distributions.Logistic):
    _register(_family, _family, lambda distribution: (distribution.loc, distribution.scale))
_register(dist.Uniform, dist.Uniform, lambda distribution: (distribution.low, distribution.high - distribution.low))
_register(dist.Exponential, lambda _, one: dist.Exponential(one), lambda distribution: (0.0, 1 / distribution.rate))
_register(dist.HalfNormal, lambda _, one: dist.HalfNormal(one), lambda distribution: (0.0, distribution.scale))
_register(dist.HalfCauchy, lambda _, one: dist.HalfCauchy(one), lambda distribution: (0.0, distribution.scale))


@sample_noise.register
def _(distribution: dist.MultivariateNormal, shape: torch.Size) -> Tensor:
    return normal((*shape, *distribution.event_shape), distribution.loc)


@from_noise.register
def _(distribution: dist.MultivariateNormal, noise: Tensor) -> Tensor:
    return distribution.loc + (distribution.scale_tril @ noise.to(distribution.loc.dtype)[..., None])[..., 0]


@to_noise.register
def _(distribution: dist.MultivariateNormal, value: Tensor) -> Tensor:
    offset = (value - distribution.loc).to(distribution.loc.dtype)[..., None]
    return torch.linalg.solve_triangular(distribution.scale_tril, offset, upper=False)[..., 0]


# It has no parameters, so a value is its own noise.
sample_noise.register(pyro.distributions.TruncatedPolyaGamma, lambda distribution, shape: distribution.sample(shape))
from_noise.register(pyro.distributions.TruncatedPolyaGamma, lambda _, noise: noise)
to_noise.register(pyro.distributions.TruncatedPolyaGamma, lambda _, value: value)
