"""The mechanism of a continuous or integer node."""

import copy
import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torch.distributions import constraints

from pyro_causalnf.mechanisms.base import Values
from pyro_causalnf.mechanisms.domain import Domain
from pyro_causalnf.mechanisms.scalar.counterfactual import staged_counterfactual
from pyro_causalnf.mechanisms.scalar.distribution import (
    MonotoneDistribution,
    converted,
    normal_log_density,
    normal_log_mass,
)
from pyro_causalnf.mechanisms.scalar.grid import Grid
from pyro_causalnf.mechanisms.scalar.inputs import Inputs
from pyro_causalnf.mechanisms.scalar.regression import RegressionMechanism
from pyro_causalnf.mechanisms.scalar.regressor import Regressor
from pyro_causalnf.mechanisms.scalar.spline import Spline
from pyro_causalnf.mechanisms.scalar.stages import (
    Link,
    LogTails,
    SinhArcsinh,
    Stage,
    Standardise,
    back_through,
    through,
)
from pyro_causalnf.noise.normal import FAR
from pyro_causalnf.saving import saved_as

__all__ = ["LEAST_SCALE", "Continuous", "Numeric", "Rounded", "Staged"]

LEAST_SCALE = 1e-7  # in standard deviations of the node; one that its parents determine still needs a density
_WIDEST_LOG_SCALE_RANGE = (math.log(LEAST_SCALE), math.log(1e12))
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
# Beyond this much noise there are too few rows to learn a shape from.
_TAILS = LogTails(3.0)


class Staged(MonotoneDistribution):
    """A distribution whose latent number becomes standard normal noise through a list of stages."""

    def __init__(self, stages: Sequence[Stage], domain: Domain, batch_shape: torch.Size, like: Tensor) -> None:
        super().__init__(domain, batch_shape, like)
        self.stages = stages

    def followed_by(self, stages: Sequence[Stage]) -> Self:
        """Return the distribution whose noise goes through more stages."""
        longer = copy.copy(self)
        longer.stages = [*self.stages, *stages]
        return longer

    def normalise(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        """Return the noise, and the log of its slope in the latent number."""
        noise, log_slope = self.stages[0](self.cast(latent))
        for stage in self.stages[1:]:
            noise, change = stage(noise)
            log_slope = log_slope + change
        return noise, log_slope

    def noise(self, latent: Tensor) -> Tensor:
        """Return the noise alone."""
        return through(self.stages, self.cast(latent))

    def latent(self, noise: Tensor) -> Tensor:
        """Undo `noise`."""
        # One noise for all rows stays one number until a stage tells the rows apart.
        return self.cast(back_through(self.stages, converted(self.like, noise)))


class Continuous(Staged):
    """The latent number itself."""

    has_rsample = True

    @property
    def support(self) -> constraints.Constraint:
        lower, upper = self.domain.lower, self.domain.upper
        if math.isfinite(upper):
            return constraints.interval(lower, upper) if math.isfinite(lower) else constraints.less_than(upper)
        return constraints.greater_than(lower) if math.isfinite(lower) else constraints.real

    def from_noise(self, noise: Tensor) -> Tensor:
        return self.latent(noise)

    def to_noise(self, value: Tensor) -> Tensor:
        return self.noise(value)

    def noise_interval(self, value: Tensor) -> tuple[Tensor, Tensor]:
        noise = self.to_noise(value)
        return noise, noise

    def log_prob(self, value: Tensor) -> Tensor:
        noise, log_slope = self.normalise(value)
        log_density = normal_log_density(noise, log_slope)
        lower, upper = self.domain.lower, self.domain.upper
        if math.isinf(lower) and math.isinf(upper):
            return log_density
        value = self.cast(value)
        return log_density.masked_fill((value < lower) | (value > upper), -math.inf)

    @property
    def mean(self) -> Tensor:
        link, standardise, *shape = self.stages
        is_linear = isinstance(link, Link) and link.is_straight
        varies = any(isinstance(s, SinhArcsinh) or (isinstance(s, Standardise) and s.location.dim()) for s in shape)
        if not is_linear or not isinstance(standardise, Standardise) or varies:
            return super().mean
        if not shape:
            return self.cast(link.inverse(standardise.location))
        # Every row shares the residual's shape, so it is averaged once.
        residual, masses = self.quadrature()
        return self.cast(link.inverse(standardise.inverse(masses @ back_through(shape, residual))))


class Rounded(Staged):
    """The value within the bounds whose cell holds the latent number: without a `grid`, the nearest whole number."""

    def __init__(
        self, stages: Sequence[Stage], domain: Domain, batch_shape: torch.Size, like: Tensor, grid: Grid | None = None
    ) -> None:
        super().__init__(stages, domain, batch_shape, like)
        self.grid = grid

    @property
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(self.domain.lower, self.domain.upper)

    def from_noise(self, noise: Tensor) -> Tensor:
        latent = self.latent(noise)
        latent = latent if self.grid is None else self.grid.unrounded(latent)
        # Adding zero turns -0.0 into 0.0.
        return latent.round().clamp(self.domain.lower, self.domain.upper) + 0.0

    def noise_interval(self, value: Tensor) -> tuple[Tensor, Tensor]:
        value = self.cast(value)
        low, high = map(self.noise, (value - 0.5, value + 0.5) if self.grid is None else self.grid.cell(value))
        low = torch.where(value <= self.domain.lower, high.detach().clamp(max=0) - FAR, low)
        return low, torch.where(value >= self.domain.upper, low.detach().clamp(min=0) + FAR, high)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self.cast(value)
        impossible = (value < self.domain.lower) | (value > self.domain.upper)
        if self.domain.kind == "integer":
            impossible |= value.frac().abs() > 0
        return normal_log_mass(*self.noise_interval(value)).masked_fill(impossible, -math.inf)


@saved_as("Numeric")
class Numeric(RegressionMechanism):
    """One layer of a causal flow, with only the stages that the data called for.

        u = sinh_arcsinh(shape((warp(link(x)) - location(parents)) / scale(parents)); parents)

    `warp` undoes a nonlinearity that the noise went through, `shape` turns skewed, bounded, heavy-tailed or
    two-mode noise normal, and the sinh-arcsinh map's `skew` and `lightness` (of the tails) depend on the parents.

    With a `grid`, the weights are fitted to the masses of its cells. A continuous node still gives the latent number
    itself, so that its counterfactuals are certain and can be smaller than a cell.
    """

    counterfactual_shortcut = staged_counterfactual

    def __init__(
        self,
        inputs: Inputs,
        domain: Domain,
        link: Link,
        location: Regressor,
        log_scale: Regressor,
        warp: Spline | None = None,
        shape: Spline | None = None,
        skew: Regressor | None = None,
        lightness: Regressor | None = None,
        log_scale_range: tuple[float, float] = _WIDEST_LOG_SCALE_RANGE,
        posterior_root: Tensor | None = None,
        grid: Grid | None = None,
    ) -> None:
        super().__init__(inputs, domain, location, posterior_root)
        self.link = link
        self.log_scale = log_scale
        self.warp = warp
        self.shape = shape
        self.skew = skew
        self.lightness = lightness
        self.log_scale_range = log_scale_range
        self.grid = grid

    def forward(self, values: Values) -> Staged:
        recorded = self.recorded(values)
        if self.grid is None or self.domain.kind == "integer":
            return recorded
        return Continuous(recorded.stages, self.domain, recorded.batch_shape, recorded.like)

    def recorded(self, values: Values) -> Staged:
        """Return the distribution of the value as it is recorded, whose likelihood the fit maximises."""
        return super().forward(values)

    def spread_noise(self, values: Values, value: Tensor) -> Tensor:
        """Return each row's noise. Those of rounded values are spread evenly over their cells, with no randomness."""
        if not self.is_rounded:
            return self.recorded(values).to_noise(value)
        return self.recorded(values).noise_at(value, (torch.arange(len(value)).to(value) * _GOLDEN_RATIO + 0.5) % 1)

    def distribution(
        self,
        batch_shape: torch.Size,
        location: Tensor,
        log_scale: Tensor,
        warp: Stage | None = None,
        shape: Stage | None = None,
        skew: Tensor | None = None,
        lightness: Tensor | None = None,
    ) -> Staged:
        stages: list[Stage] = [self.link] if warp is None else [self.link, warp]
        stages.append(Standardise(location, log_scale.clamp(*self.log_scale_range)))
        if shape is not None:
            stages.append(shape)
            if skew is not None or lightness is not None:
                skew, lightness = (location.new_zeros(()) if given is None else given for given in (skew, lightness))
                stages.append(SinhArcsinh(skew.clamp(-2, 2), lightness.clamp(-1, 1), _TAILS.edge))
            stages.append(_TAILS)
        if self.is_rounded:
            return Rounded(stages, self.domain, batch_shape, location, self.grid)
        return Continuous(stages, self.domain, batch_shape, location)

    @property
    def is_rounded(self) -> bool:
        """Whether a recorded value stands for a cell of latent numbers."""
        return self.domain.kind == "integer" or self.grid is not None

    @property
    def has_varying_shape(self) -> bool:
        """Whether the shape of the noise depends on the parents."""
        return self.skew is not None or self.lightness is not None

    def describe(self) -> str:
        traits = {
            "warped": self.warp is not None,
            "varying spread": not self.log_scale.is_constant,
            "normal noise": self.shape is None,
            "learnt noise shape": self.shape is not None,
            "varying shape": self.has_varying_shape,
            "on a grid": self.grid is not None,
        }
        return ", ".join([self.describe_location()] * bool(self.parents) + [name for name in traits if traits[name]])
