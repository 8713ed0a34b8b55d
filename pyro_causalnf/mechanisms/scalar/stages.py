"""Increasing maps that lead, one after another, from a value to standard normal noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import softplus

from pyro_causalnf.saving import saved_as

__all__ = ["Link", "LogTails", "SinhArcsinh", "Stage", "Standardise", "back_through", "through"]

_TAIL_REACH = 1.5


class Stage(Protocol):
    """An increasing map. Calling it gives its value and its log-slope."""

    def __call__(self, inputs: Tensor, /) -> tuple[Tensor, Tensor]: ...

    def apply(self, inputs: Tensor, /) -> Tensor:
        """Return the value alone."""
        return self(inputs)[0]

    def inverse(self, outputs: Tensor, /) -> Tensor: ...

    def halves(self) -> tuple["Stage", "Stage"]:
        """Split a stage whose first batch axis has length two. One that is the same for all rows gives itself."""
        return self, self


def through(stages: Sequence[Stage], inputs: Tensor) -> Tensor:
    """Apply one stage after another."""
    for stage in stages:
        inputs = stage.apply(inputs)
    return inputs


def back_through(stages: Sequence[Stage], outputs: Tensor) -> Tensor:
    """Undo `through`."""
    for stage in reversed(stages):
        outputs = stage.inverse(outputs)
    return outputs


@saved_as("Link")
@dataclass(frozen=True)
class Link(Stage):
    """Opens the interval `lower` to `upper` into the real line, then standardises.

    It acts as a logarithm within about `knee` of a bound and as the identity farther off, so values grow linearly.
    """

    lower: float = -math.inf
    upper: float = math.inf
    knee: float = 1.0
    centre: float = 0.0
    spread: float = 1.0

    @property
    def is_straight(self) -> bool:
        return math.isinf(self.lower) and math.isinf(self.upper)

    def __call__(self, inputs: Tensor, /) -> tuple[Tensor, Tensor]:
        outputs, slope = self._opened(inputs)
        if isinstance(slope, Tensor):
            return outputs, (slope / self.spread).log()
        return outputs, inputs.new_full((), -math.log(self.spread))

    def apply(self, inputs: Tensor, /) -> Tensor:
        return self._opened(inputs)[0]

    def _opened(self, inputs: Tensor) -> tuple[Tensor, Tensor | float]:
        outputs = inputs - self.centre
        slope: Tensor | float = 1.0
        for bound, side in ((self.lower, 1), (self.upper, -1)):
            if math.isfinite(bound):
                distance = (side * (inputs - bound) / self.knee).clamp(min=torch.finfo(inputs.dtype).tiny ** 0.5)
                openness = -torch.expm1(-distance)
                outputs = outputs + side * self.knee * openness.log()
                slope = slope + (1 / openness - 1)
        return outputs.div_(self.spread), slope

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
        return inputs.clamp(*_just_inside(self.lower, self.upper, inputs.dtype))

    def _ramp(self, distance: Tensor) -> Tensor:
        return softplus(distance, beta=1 / self.knee, threshold=36)


@lru_cache(maxsize=4096)
def _just_inside(lower: float, upper: float, dtype: torch.dtype) -> list[float]:
    bounds = torch.tensor([lower, upper], dtype=dtype, device="cpu")
    return bounds.nextafter(bounds.flip(0)).tolist()


@dataclass
class Standardise(Stage):
    """Removes a location and a scale."""

    location: Tensor
    log_scale: Tensor

    def __call__(self, inputs: Tensor, /) -> tuple[Tensor, Tensor]:
        return self.apply(inputs), -self.log_scale

    def apply(self, inputs: Tensor, /) -> Tensor:
        return (inputs - self.location) / self.log_scale.exp()

    def inverse(self, outputs: Tensor, /) -> Tensor:
        return torch.addcmul(self.location, outputs, self.log_scale.exp())

    def halves(self) -> tuple[Stage, Stage]:
        if not self.location.dim() and not self.log_scale.dim():
            return self, self
        first, second = map(Standardise, _halves(self.location), _halves(self.log_scale))
        return first, second


@dataclass(frozen=True)
class LogTails(Stage):
    """The identity within `edge` of zero and logarithmic beyond, so that a far outlier stays possible."""

    edge: float

    def __call__(self, inputs: Tensor, /) -> tuple[Tensor, Tensor]:
        inside, excess, side = self._split(inputs)
        shrunk = excess.add_(1).log()
        return torch.addcmul(inside, shrunk, side, value=_TAIL_REACH), -shrunk

    def inverse(self, outputs: Tensor, /) -> Tensor:
        inside, excess, side = self._split(outputs)
        return torch.addcmul(inside, excess.exp() - 1, side, value=_TAIL_REACH)

    def _split(self, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inside = points.clamp(-self.edge, self.edge)
        beyond = points - inside
        return inside, beyond.abs().div_(_TAIL_REACH), beyond.detach().sign()


@dataclass(frozen=True)
class SinhArcsinh(Stage):
    """The map of Jones and Pewsey (2009), which sets each row's skew and tail weight; straight beyond `edge`."""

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

    def halves(self) -> tuple[Stage, Stage]:
        first, second = map(SinhArcsinh, _halves(self.skew), _halves(self.lightness), [self.edge] * 2)
        return first, second

    def _curve(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        power = self.lightness.exp()
        outputs = torch.sinh(inputs.asinh() * power - self.skew)
        return outputs, power * ((1 + outputs.square()) / (1 + inputs.square())).sqrt()


def _halves(parameter: Tensor) -> tuple[Tensor, ...]:
    return parameter.unbind() if parameter.dim() else (parameter, parameter)
