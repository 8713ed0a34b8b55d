"""The mechanism of a numeric node on which one arm of a binary parent follows a model of its own."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.distributions import constraints

from pyro_causalnf.mechanisms.base import Values
from pyro_causalnf.mechanisms.scalar.distribution import (
    MonotoneDistribution,
    converted,
    normal_log_density,
    normal_log_mass,
)
from pyro_causalnf.mechanisms.scalar.numeric import Numeric
from pyro_causalnf.mechanisms.scalar.regression import Regression, Response, SearchedMechanism
from pyro_causalnf.saving import saved_as

__all__ = ["SeparateArm"]


@saved_as("SeparateArm")
class SeparateArm(SearchedMechanism):
    """`own` where `parent` is nearer to `level` than to `other_level`, and `pooled` elsewhere.

    `own` reads only the parents that the arm's rows show to matter. The mean of `tilt`, a line in the others, shifts
    its noise. That line is zero, but its posterior says how little the arm's rows rule out far away from them.
    """

    def __init__(
        self,
        pooled: SearchedMechanism,
        parent: str,
        level: float,
        other_level: float,
        own: SearchedMechanism,
        tilt: Numeric,
    ) -> None:
        super().__init__(pooled.parents, pooled.domain)
        self.parent, self.level, self.other_level = parent, level, other_level
        self.pooled, self.own, self.tilt = pooled, own, tilt

    def forward(self, values: Values) -> MonotoneDistribution:
        pooled = self.pooled(values)
        is_own = self._is_in_arm(converted(pooled.like, values[self.parent]))
        return _Either(is_own, self.own(values), self.tilt(values).mean, pooled)

    def regressions(self) -> Iterator[Regression]:
        def in_arm(response: Response, parents: Values, value: Tensor) -> Tensor:
            return response(parents, value).masked_fill(~self._is_in_arm(parents[self.parent]), math.nan)

        yield from self.pooled.regressions()
        yield from ((regression, partial(in_arm, response)) for regression, response in self.own.regressions())

    def describe(self) -> str:
        return f"{self.pooled.describe()}; one arm of {self.parent} apart: {self.own.describe()}"

    def _is_in_arm(self, value: Tensor) -> Tensor:
        return (value - self.level).abs() < (value - self.other_level).abs()


class _Either(MonotoneDistribution):
    """`own` with its noise shifted where `is_own`, and else `pooled`. A row keeps its rank between the two."""

    def __init__(self, is_own: Tensor, own: MonotoneDistribution, shift: Tensor, pooled: MonotoneDistribution) -> None:
        super().__init__(pooled.domain, pooled.batch_shape, pooled.like)
        self.is_own, self.own, self.shift, self.pooled = is_own, own.expand(pooled.batch_shape), shift, pooled
        self.has_rsample = pooled.has_rsample

    @property
    def support(self) -> constraints.Constraint | None:
        return self.pooled.support

    def from_noise(self, noise: Tensor) -> Tensor:
        noise = self.cast(noise)
        return torch.where(self.is_own, self.own.from_noise(noise + self.shift), self.pooled.from_noise(noise))

    def to_noise(self, value: Tensor) -> Tensor:
        return super().to_noise(value) if self.domain.discrete else self.noise_interval(value)[0]

    def noise_interval(self, value: Tensor) -> tuple[Tensor, Tensor]:
        ends = zip(self.own.noise_interval(self.cast(value)), self.pooled.noise_interval(value), strict=True)
        low, high = (torch.where(self.is_own, own - self.shift, pooled) for own, pooled in ends)
        return low, high

    def log_prob(self, value: Tensor) -> Tensor:
        value = self.cast(value)
        low, high = (end.nan_to_num(0, 0, 0) for end in self.own.noise_interval(value))
        is_point = high <= low
        high = torch.where(is_point, low + 1, high)
        shifted, unshifted = (
            torch.where(is_point, normal_log_density(low - by), normal_log_mass(low - by, high - by))
            for by in (self.shift, 0.0)
        )
        return torch.where(self.is_own, self.own.log_prob(value) + (shifted - unshifted), self.pooled.log_prob(value))
