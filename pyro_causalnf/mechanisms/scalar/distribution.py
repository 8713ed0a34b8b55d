"""What the distributions of learnt mechanisms share."""

import copy
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.special import ndtri

from pyro_causalnf.mechanisms.domain import Domain
from pyro_causalnf.noise import StructuralDistribution
from pyro_causalnf.noise.normal import normal_between, normal_cdf, normal_log_mass
from pyro_causalnf.seeding import generator, uniform

__all__ = ["MonotoneDistribution", "ScalarDistribution", "converted", "normal_log_density", "normal_log_mass"]


class ScalarDistribution(StructuralDistribution):
    """One number per row, in the dtype and on the device of the tensor `like`."""

    # ChiRho finds a site's device among the tensors that are named here.
    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {"like": constraints.dependent}

    def __init__(self, domain: Domain, batch_shape: torch.Size, like: Tensor) -> None:
        super().__init__(batch_shape, validate_args=False)
        self.domain = domain
        self.like = like

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> Self:
        expanded = copy.copy(self)
        expanded._batch_shape = torch.Size(batch_shape)
        return expanded

    def cast(self, value: Tensor | float) -> Tensor:
        """Convert a value or a noise to this distribution's dtype and device, and broadcast it over the batch."""
        value, shape = converted(self.like, value), self._batch_shape
        if value.shape == shape or not shape:
            return value
        return torch.broadcast_tensors(value, value.new_empty(()).expand(shape))[0]


class MonotoneDistribution(ScalarDistribution):
    """A value that never falls as its standard normal noise rises."""

    @abstractmethod
    def noise_interval(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the least and the greatest noise that give the value."""

    def sample_noise(self, shape: torch.Size) -> Tensor:
        device = self.like.device
        # Drawing in single precision is five times faster.
        return torch.randn(shape, dtype=torch.float32, device=device, generator=generator(device)).type(self.like.dtype)

    def to_noise(self, value: Tensor) -> Tensor:
        return self.noise_at(value, uniform(self.cast(value).shape, self.like))

    def noise_at(self, value: Tensor, rank: Tensor) -> Tensor:
        """Return the quantile `rank` of the noise, given that it produced `value`."""
        return normal_between(*self.noise_interval(value), rank)

    def cdf(self, value: Tensor) -> Tensor:
        return normal_cdf(self.noise_interval(value)[1])

    def icdf(self, value: Tensor) -> Tensor:
        return self.from_noise(ndtri(self.cast(value)))

    @property
    def mean(self) -> Tensor:
        grid, masses = self.quadrature()
        total = self.cast(0.0)
        for noise, mass in zip(grid, masses, strict=True):
            total = total + mass * self.from_noise(noise)
        return total

    def quadrature(self) -> tuple[Tensor, Tensor]:
        """Return points of the noise and their masses."""
        grid = torch.linspace(-4.8, 4.8, 97, dtype=self.like.dtype, device=self.like.device)
        return grid, (-grid.square() / 2).softmax(0)


def converted(like: Tensor, value: Tensor | float) -> Tensor:
    """Give a value the dtype and device of a tensor."""
    if isinstance(value, Tensor) and value.dtype is like.dtype and value.device == like.device:
        return value
    if isinstance(value, float | int):
        # Filling needs no copy from the host, which would stall a GPU.
        return like.new_full((), value)
    return torch.as_tensor(value, dtype=like.dtype, device=like.device)


def normal_log_density(noise: Tensor, log_slope: Tensor | None = None) -> Tensor:
    """Return the log-density of standard normal noise, or of a value in which the noise has this log-slope."""
    log_peak = -math.log(2 * math.pi) / 2
    start = noise.new_full((), log_peak) if log_slope is None else log_slope + log_peak
    return torch.addcmul(start, noise, noise, value=-0.5)
