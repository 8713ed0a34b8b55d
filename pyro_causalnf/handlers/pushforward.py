"""The distribution of a site whose value passes through a function."""

from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, constraints

from pyro_causalnf.interventions import intervened_value
from pyro_causalnf.noise import StructuralDistribution, from_noise, sample_noise, to_noise

__all__ = ["Pushforward"]


class Pushforward(StructuralDistribution):
    """`function(value)` for a value drawn from `natural`. It has a density if the function is a torch `Transform`."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}

    def __init__(self, name: str, natural: Distribution, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__(natural.batch_shape, natural.event_shape, validate_args=False)
        self.name, self.natural, self.function = name, natural, function
        self.original: Distribution = getattr(natural, "original", natural)
        self.has_rsample = natural.has_rsample

    @property
    def support(self) -> constraints.Constraint | None:
        return self.natural.support

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "Pushforward":
        return Pushforward(self.name, self.natural.expand(torch.Size(batch_shape)), self.function)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        # Sampling must not need a noise rule for the natural distribution.
        draw = self.natural.rsample if self.has_rsample else self.natural.sample
        return self._apply(draw(torch.Size(sample_shape)))

    def sample_noise(self, shape: torch.Size) -> Tensor:
        return sample_noise(self.natural, shape)

    def from_noise(self, noise: Tensor) -> Tensor:
        return self._apply(from_noise(self.natural, noise))

    def to_noise(self, value: Tensor) -> Tensor:
        return to_noise(self.natural, _inverse_of(self.name, self.function)(value))

    def log_prob(self, value: Tensor) -> Tensor:
        inverse = _inverse_of(self.name, self.function)
        natural = inverse(value)
        log_density = self.natural.log_prob(natural)
        if getattr(self.support, "is_discrete", False):
            return log_density
        log_slope = inverse.log_abs_det_jacobian(value, natural)
        for _ in range(len(self.event_shape) - inverse.domain.event_dim):
            log_slope = log_slope.sum(-1)
        return log_density + log_slope

    def _apply(self, natural: Tensor) -> Tensor:
        value = intervened_value(self.name, self.function, natural, self.original)
        return torch.broadcast_tensors(value, natural)[0]


def _inverse_of(name: object, function: object) -> Transform:
    if not isinstance(function, Transform) or not function.bijective:
        raise ValueError(
            f"The function given for {name!r} has no known inverse, so the site has no density. Give a torch "
            "Transform instead, such as AffineTransform(1.0, 1.0) for a shift by one."
        )
    return function.inv
