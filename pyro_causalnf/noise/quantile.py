"""Noise for continuous families whose shape may depend on the parents: the standard normal of equal rank."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.distributions import Beta, Gamma, StudentT

from pyro_causalnf.errors import warn
from pyro_causalnf.noise.normal import normal_quantile
from pyro_causalnf.noise.protocol import from_noise, sample_noise, to_noise
from pyro_causalnf.noise.special import differentiable, on_cpu
from pyro_causalnf.seeding import normal

__all__: list[str] = []

_STEP = 1e-5


@dataclass(frozen=True)
class _Family:
    """A family's two tail masses and their inverses. Each takes the shape parameters, then a point or a mass.

    Working from the nearer tail keeps all digits out to masses of 1e-300.
    """

    below: Callable[..., Any]
    above: Callable[..., Any]
    from_below: Callable[..., Any]
    from_above: Callable[..., Any]

    def noise(self, point: Tensor, room: Tensor, *shapes: Tensor) -> Tensor:
        """`room` is the distance over which the CDF is smooth."""
        steps = [_STEP * size for size in (*shapes, room)]
        noise = differentiable(self._noise, *shapes, point, steps=steps)
        if (noise.abs() > 37.5).any():
            warn("A value is too far in its distribution's tail for its noise to be recovered exactly.")
        return noise

    def point(self, noise: Tensor, *shapes: Tensor) -> Tensor:
        steps = [_STEP * size for size in (*shapes, torch.ones_like(noise))]
        return differentiable(self._point, *shapes, noise, steps=steps)

    def _noise(self, *arguments: Tensor) -> Tensor:
        return normal_quantile(on_cpu(self.below, *arguments), on_cpu(self.above, *arguments))

    def _point(self, *arguments: Tensor) -> Tensor:
        *shapes, noise = torch.broadcast_tensors(*arguments)
        tail, point = on_cpu(special.ndtr, -noise.abs()), torch.empty_like(noise)
        for side, invert in ((noise < 0, self.from_below), (~(noise < 0), self.from_above)):
            point[side] = on_cpu(invert, *(shape[side] for shape in shapes), tail[side])
        return point


def _student_from_above(df: Any, mass: Any) -> Any:
    # scipy's stdtrit loses digits in the far tails.
    return np.sqrt(df * special.betainccinv(0.5, df / 2, 2 * mass) / special.betaincinv(df / 2, 0.5, 2 * mass))


_GAMMA = _Family(special.gammainc, special.gammaincc, special.gammaincinv, special.gammainccinv)
_BETA = _Family(special.betainc, special.betaincc, special.betaincinv, special.betainccinv)
_STUDENT = _Family(
    special.stdtr,
    lambda df, point: special.stdtr(df, -point),
    lambda df, mass: -_student_from_above(df, mass),
    _student_from_above,
)


@sample_noise.register(Gamma)
@sample_noise.register(Beta)
@sample_noise.register(StudentT)
def _(distribution: Gamma | Beta | StudentT, shape: torch.Size) -> Tensor:
    like = distribution.loc if isinstance(distribution, StudentT) else distribution.mean
    return normal(shape, like)


@from_noise.register
def _(distribution: Gamma, noise: Tensor) -> Tensor:
    dtype = distribution.rate.dtype
    value = _GAMMA.point(noise, distribution.concentration) / distribution.rate
    return value.to(dtype).clamp(min=torch.finfo(dtype).tiny)


@to_noise.register
def _(distribution: Gamma, value: Tensor) -> Tensor:
    standard = value.double() * distribution.rate
    return _GAMMA.noise(standard, standard, distribution.concentration).to(distribution.rate.dtype)


@from_noise.register
def _(distribution: Beta, noise: Tensor) -> Tensor:
    first, second = distribution.concentration1, distribution.concentration0
    limits = torch.finfo(first.dtype)
    return _BETA.point(noise, first, second).to(first.dtype).clamp(limits.tiny, 1 - limits.eps / 2)


@to_noise.register
def _(distribution: Beta, value: Tensor) -> Tensor:
    first, second = distribution.concentration1, distribution.concentration0
    return _BETA.noise(value, value * (1 - value), first, second).to(first.dtype)


@from_noise.register
def _(distribution: StudentT, noise: Tensor) -> Tensor:
    return distribution.loc + distribution.scale * _STUDENT.point(noise, distribution.df).to(distribution.loc.dtype)


@to_noise.register
def _(distribution: StudentT, value: Tensor) -> Tensor:
    standard = (value - distribution.loc) / distribution.scale
    return _STUDENT.noise(standard, standard.abs() + 1, distribution.df).to(standard.dtype)
