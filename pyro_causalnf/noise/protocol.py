"""A distribution seen as a structural equation: exogenous noise in, value out."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import singledispatch
from typing import NoReturn

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import Distribution

__all__ = ["StructuralDistribution", "from_noise", "sample_noise", "to_noise"]


def _unregistered(distribution: Distribution) -> NoReturn:
    name = type(distribution).__name__
    raise TypeError(
        f"No exogenous noise is defined for a {name} distribution. Register it with "
        f"@cnf.noise.sample_noise.register({name}), and likewise for cnf.noise.from_noise and cnf.noise.to_noise."
    )


@singledispatch
def sample_noise(distribution: Distribution, shape: torch.Size) -> Tensor:
    """Draw noise for values of batch shape `shape`. Its distribution never depends on the parents."""
    _unregistered(distribution)


@singledispatch
def from_noise(distribution: Distribution, noise: Tensor) -> Tensor:
    """Map noise to a value, with no randomness."""
    _unregistered(distribution)


@singledispatch
def to_noise(distribution: Distribution, value: Tensor) -> Tensor:
    """Map a value back to noise. Where many noises give the value, draw one from their posterior."""
    _unregistered(distribution)


class StructuralDistribution(TorchDistribution):
    """A distribution that carries its own structural equation, and so needs no registering."""

    @abstractmethod
    def sample_noise(self, shape: torch.Size) -> Tensor: ...

    @abstractmethod
    def from_noise(self, noise: Tensor) -> Tensor: ...

    @abstractmethod
    def to_noise(self, value: Tensor) -> Tensor: ...

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.from_noise(self.sample_noise(torch.Size(sample_shape) + self.batch_shape))


sample_noise.register(StructuralDistribution, lambda distribution, shape: distribution.sample_noise(shape))
from_noise.register(StructuralDistribution, lambda distribution, noise: distribution.from_noise(noise))
to_noise.register(StructuralDistribution, lambda distribution, value: distribution.to_noise(value))
