"""Increasing maps between one node's value and its noise. Their parameters lie on the first axis."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

from pyro_causalnf.errors import unknown

__all__ = ["AffineTransformer", "SplineTransformer", "named_transformer"]

_LOG_SCALE_BOUND = 15.0
# The spline bends within this many scales of the location, and is the identity outside.
_REACH = 4.0
_LEAST = 1e-3


class AffineTransformer:
    """x = location + scale * u."""

    size = 2

    def normalize(self, parameters: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return u, and log du/dx."""
        location, log_slope = _affine(parameters)
        return (x - location) * log_slope.exp(), log_slope

    def generate(self, parameters: Tensor, u: Tensor) -> Tensor:
        """Return x."""
        location, log_slope = _affine(parameters)
        return torch.addcdiv(location, u, log_slope.exp())


class SplineTransformer(AffineTransformer):
    """x = location + scale * spline(u), with a rational-quadratic spline (Durkan et al., 2019)."""

    def __init__(self, bins: int) -> None:
        if not 2 <= bins <= 256:
            raise ValueError(f"A spline needs from 2 to 256 bins, not {bins}.")
        self.bins = bins
        self.size = 3 * bins + 1

    def normalize(self, parameters: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        standard, log_slope = super().normalize(parameters[:2], x)
        inside = standard.clamp(-_REACH, _REACH)
        left, width, bottom, height, start, end = self._bin(parameters, inside, along=0)
        secant, share = height / width, (inside - left) / width
        middle = share * (1 - share)
        denominator = secant + (start + end - 2 * secant) * middle
        curve = bottom + height * (secant * share.square() + start * middle) / denominator
        slope = (end * share.square() + 2 * secant * middle + start * (1 - share).square()) * (
            secant / denominator
        ) ** 2
        return curve + (standard - inside), log_slope + slope.log()

    def generate(self, parameters: Tensor, u: Tensor) -> Tensor:
        inside = u.clamp(-_REACH, _REACH)
        left, width, bottom, height, start, end = self._bin(parameters, inside, along=1)
        secant, rise = height / width, (inside - bottom) / height
        # The share of the bin's width is the root in [0, 1] of a quadratic.
        linear = start - rise * (start + end - 2 * secant)
        root = (linear.square() + 4 * (secant - linear) * secant * rise).clamp(min=0).sqrt()
        standard = left + width * 2 * secant * rise / (linear + root) + (u - inside)
        return super().generate(parameters[:2], standard)

    def _bin(self, parameters: Tensor, point: Tensor, along: int) -> tuple[Tensor, ...]:
        """Return the left edge, width, bottom, height and end slopes of the bin that holds the point."""
        bins = self.bins
        shares = parameters[2 : 2 * bins + 2].unflatten(0, (2, bins)).softmax(1)
        sizes = 2 * _REACH * (_LEAST + (1 - bins * _LEAST) * shares)
        ends = sizes.cumsum(1) - _REACH
        index = (point > ends[along, :-1]).sum(0, keepdim=True)

        def at(table: Tensor, index: Tensor) -> Tensor:
            return table.expand(-1, *index.shape[1:]).gather(0, index)[0]

        def slope(knot: Tensor) -> Tensor:
            raw = at(parameters[2 * bins + 2 :], (knot - 1).clamp(0, bins - 2))
            inner = _LEAST + softplus(raw + math.log(math.expm1(1 - _LEAST)))
            return inner.masked_fill((knot[0] == 0) | (knot[0] == bins), 1.0)

        width, height = at(sizes[0], index), at(sizes[1], index)
        return at(ends[0], index) - width, width, at(ends[1], index) - height, height, slope(index), slope(index + 1)


def named_transformer(name: str, bins: int) -> AffineTransformer:
    if name not in ("affine", "spline"):
        raise ValueError(unknown("transformer", name, ["affine", "spline"]))
    return AffineTransformer() if name == "affine" else SplineTransformer(bins)


def _affine(parameters: Tensor) -> tuple[Tensor, Tensor]:
    location, raw = parameters.unbind()
    # A Python number would be converted at each use, which is slow beside a small batch's arithmetic.
    bound = raw.new_full((), _LOG_SCALE_BOUND)
    return location, bound * (raw / bound).tanh()
