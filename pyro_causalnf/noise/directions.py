"""Noise for angles and directions."""

import math
from collections.abc import Callable

import torch
from pyro.distributions import ProjectedNormal
from scipy import special
from torch import Tensor
from torch.distributions import VonMises

from pyro_causalnf.noise.protocol import from_noise, sample_noise, to_noise
from pyro_causalnf.noise.rank import Cdf, probit_of, solve
from pyro_causalnf.seeding import normal

__all__: list[str] = []

_NODES, _WEIGHTS = map(torch.from_numpy, special.roots_sh_legendre(40))
# A density that has fallen by this many e-folds adds nothing to a mass in float64.
_FADED = 36.0


def _log_integral(log_density: Callable[[Tensor], Tensor], low: Tensor, high: Tensor) -> Tensor:
    width = (high - low).clamp(min=1e-12)
    heights = log_density(low[..., None] + width[..., None] * _NODES.to(width.device))
    return (heights + _WEIGHTS.to(width.device).log()).logsumexp(-1) + width.log()


def _wrapped(angle: Tensor) -> Tensor:
    return (angle + math.pi) % (2 * math.pi) - math.pi


def _turn(distribution: VonMises) -> Cdf:
    """The noise is the rank of the angle from the mean direction, so that no direction is special."""
    kappa = distribution.concentration.double()
    log_total = (2 * math.pi * torch.special.i0e(kappa)).log()

    def probit(angle: Tensor) -> Tensor:
        side = torch.where(angle < 0, -1, 1)
        end = ((angle.cos() - _FADED / kappa).clamp(min=-1).acos()).detach()
        log_tail = _log_integral(lambda x: kappa[..., None] * (x.cos() - 1), side * angle, end) - log_total
        return -side * probit_of(log_tail, torch.zeros_like(log_tail))

    def quantile(noise: Tensor) -> Tensor:
        reach = (math.pi / 2 * (noise.abs() + 1) / kappa.sqrt()).clamp(max=math.pi)
        return solve(probit, noise, -reach, reach)

    return Cdf(probit, quantile, distribution.loc)


sample_noise.register(VonMises, lambda d, shape: normal(shape, d.loc))
from_noise.register(VonMises, lambda d, noise: _wrapped(d.loc + _turn(d).from_noise(noise)))
to_noise.register(VonMises, lambda d, value: _turn(d).to_noise(_wrapped(value.double() - d.loc)))

sample_noise.register(ProjectedNormal, lambda d, shape: normal((*shape, *d.event_shape), d.concentration))
from_noise.register(ProjectedNormal, lambda d, noise: torch.nn.functional.normalize(d.concentration + noise, dim=-1))


@to_noise.register
def _(distribution: ProjectedNormal, value: Tensor) -> Tensor:
    """The projection hides the length of the normal vector, which is drawn from its posterior."""
    along, power = (distribution.concentration * value).sum(-1).double(), distribution.event_shape[0] - 1
    mode = ((along + (along**2 + 4 * power).sqrt()) / 2).detach()
    width = (1 + power / mode**2).rsqrt()
    low, high = (
        (mode - (2 * _FADED) ** 0.5 * width).clamp(min=0),
        mode + (_FADED * width).clamp(max=(2 * _FADED) ** 0.5),
    )

    def log_density(length: Tensor) -> Tensor:
        return power * length.log() - (length - along[..., None]) ** 2 / 2

    def probit(length: Tensor) -> Tensor:
        below, above = _log_integral(log_density, low, length), _log_integral(log_density, length, high)
        return probit_of(*torch.stack([below, above]).log_softmax(0))

    length = solve(probit, normal(along.shape, along), low, high)
    return length[..., None].to(value.dtype) * value - distribution.concentration
