"""Increasing maps that lead, one after another, from a value to standard normal noise."""

import math
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import softplus

__all__ = ["Lean", "Link", "LogTails", "Stage", "Standardise"]

_TAIL_REACH = 1.5


class Stage(Protocol):
    """An increasing map. Calling it gives its value and its log-slope."""

    def __call__(self, inputs: Tensor, /) -> tuple[Tensor, Tensor]: ...

    def inverse(self, outputs: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Link:
    """Opens the interval `lower` to `upper` into the real line, then standardises.

    It acts as a logarithm within about `knee` of a bound and as the identity farther off, so values grow linearly.
    """

    lower: float = -math.inf
    upper: float = math.inf
    knee: float = 1.0
    centre: float = 0.0
    spread: float = 1.0

    def __call__(self, inputs: Tensor, /) -> tuple[Tensor, Tensor]:
        outputs, slope = inputs - self.centre, inputs.new_ones(())
        for bound, side in ((self.lower, 1), (self.upper, -1)):
            if math.isfinite(bound):
                distance = (side * (inputs - bound) / self.knee).clamp(min=torch.finfo(inputs.dtype).tiny ** 0.5)
                openness = -torch.expm1(-distance)
                outputs = outputs + side * self.knee * openness.log()
                slope = slope + (1 / openness - 1)
        return outputs / self.spread, (slope / self.spread).log()

    def inverse(self, outputs: Tensor, /) -> Tensor:
        free = (outputs * self.spread).add_(self.centre)
        if math.isfinite(self.lower):
            inputs = self.lower + self._ramp(free - self.lower)
            if math.isfinite(self.upper):
                inputs = inputs - self._ramp(free - self.upper)
        elif math.isfinite(self.upper):
            inputs = self.upper - self._ramp(self.upper - free)
        else:
            return free
        bounds = inputs.new_tensor([self.lower, self.upper])
        return inputs.clamp(*bounds.nextafter(bounds.flip(0)))

    def _ramp(self, distance: Tensor) -> Tensor:
        return softplus(distance, beta=1 / self.knee, threshold=36)


@dataclass(frozen=True)
class Standardise:
    """Removes a location and a scale."""

    location: Tensor
    log_scale: Tensor

    def __call__(self, inputs: Tensor, /) -> tuple[Tensor, Tensor]:
        log_slope = -self.log_scale
        return (inputs - self.location) * log_slope.exp(), log_slope

    def inverse(self, outputs: Tensor, /) -> Tensor:
        return torch.addcmul(self.location, outputs, self.log_scale.exp())


@dataclass(frozen=True)
class LogTails:
    """The identity within `edge` of zero and logarithmic beyond, so that a far outlier stays possible."""

    edge: float

    def __call__(self, inputs: Tensor, /) -> tuple[Tensor, Tensor]:
        inside, excess = self._split(inputs)
        shrunk = (excess.abs() + 1).log()
        return torch.addcmul(inside, shrunk, excess.sign(), value=_TAIL_REACH), -shrunk

    def inverse(self, outputs: Tensor, /) -> Tensor:
        inside, excess = self._split(outputs)
        return torch.addcmul(inside, excess.abs().exp() - 1, excess.sign(), value=_TAIL_REACH)

    def _split(self, points: Tensor) -> tuple[Tensor, Tensor]:
        inside = points.clamp(-self.edge, self.edge)
        return inside, (points - inside) / _TAIL_REACH


@dataclass(frozen=True)
class Lean:
    """The sinh-arcsinh map, which skews the noise and lightens its tails row by row; straight beyond `edge`."""

    skew: Tensor
    lightness: Tensor
    edge: float

    def __call__(self, inputs: Tensor, /) -> tuple[Tensor, Tensor]:
        inside = inputs.clamp(-self.edge, self.edge)
        outputs, slope = self._curve(inside)
        return outputs + slope * (inputs - inside), slope.log()

    def inverse(self, outputs: Tensor, /) -> Tensor:
        inside = torch.sinh((outputs.asinh() + self.skew) / self.lightness.exp()).clamp(-self.edge, self.edge)
        reached, slope = self._curve(inside)
        return inside + (outputs - reached) / slope

    def _curve(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        power = self.lightness.exp()
        outputs = torch.sinh(inputs.asinh() * power - self.skew)
        return outputs, power * ((1 + outputs.square()) / (1 + inputs.square())).sqrt()
