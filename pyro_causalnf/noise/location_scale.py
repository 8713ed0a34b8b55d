"""Noise for location-scale families: the standardised value, which needs no trip through a CDF."""

from collections.abc import Callable
from typing import Any

import pyro.distributions
import torch
from torch import Tensor
from torch import distributions as dist

from pyro_causalnf.noise.protocol import from_noise, sample_noise, to_noise

__all__: list[str] = []


def _register(
    family: type, standard: Callable[[Tensor, Tensor], Any], loc_scale: Callable[[Any], tuple[Tensor | float, Tensor]]
) -> None:
    """Register a family by its standard member, built from a zero and a one, and by its location and scale."""

    @sample_noise.register(family)
    def _(distribution: dist.Distribution, shape: torch.Size) -> Tensor:
        _, scale = loc_scale(distribution)
        return standard(scale.new_zeros(()), scale.new_ones(())).sample(shape)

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
    return distribution.loc.new_empty((*shape, *distribution.event_shape)).normal_()


@from_noise.register
def _(distribution: dist.MultivariateNormal, noise: Tensor) -> Tensor:
    return distribution.loc + (distribution.scale_tril @ noise.to(distribution.loc.dtype)[..., None])[..., 0]


@to_noise.register
def _(distribution: dist.MultivariateNormal, value: Tensor) -> Tensor:
    offset = (value - distribution.loc).to(distribution.loc.dtype)[..., None]
    return torch.linalg.solve_triangular(distribution.scale_tril, offset, upper=False)[..., 0]
