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
        affine, sizes, slopes = parameters.split([2, 2 * self.bins, self.bins - 1])
        standard, log_slope = super().normalize(affine, x)
        inside = standard.clamp(-_REACH, _REACH)
        left, width, bottom, height, start, end = self._bin(sizes, slopes, inside, along=0)
        secant, share = height / width, (inside - left) / width
        bend = start + end - 2 * secant
        # With these two, the rational quadratic and its slope take the fewest passes over the rows.
        bent, lead = bend * share, secant - start
        denominator = torch.addcmul(secant, bent, 1 - share)
        curve = torch.addcdiv(bottom, height * share * torch.addcmul(start, lead, share), denominator)
        slope = torch.addcmul(start, torch.add(bent, lead, alpha=2), share) * (secant / denominator).square()
        return curve + (standard - inside), log_slope + slope.log()

    def generate(self, parameters: Tensor, u: Tensor) -> Tensor:
        affine, sizes, slopes = parameters.split([2, 2 * self.bins, self.bins - 1])
        inside = u.clamp(-_REACH, _REACH)
        left, width, bottom, height, start, end = self._bin(sizes, slopes, inside, along=1)
        secant, rise = height / width, (inside - bottom) / height
        # The share of the bin's width is the root in [0, 1] of a quadratic.
        linear = start - rise * (start + end - 2 * secant)
        root = (linear.square() + 4 * (secant - linear) * secant * rise).clamp(min=0).sqrt()
        standard = left + width * 2 * secant * rise / (linear + root) + (u - inside)
        return super().generate(affine, standard)

    def _bin(self, sizes: Tensor, slopes: Tensor, point: Tensor, along: int) -> tuple[Tensor, ...]:
        """Return the left edge, width, bottom, height and end slopes of the bin that holds the point."""
        bins, batch = self.bins, sizes.shape[1:]
        shares = sizes.reshape(2, bins, batch.numel()).softmax(1)
        # A product is far quicker than `cumsum` along an early axis.
        sums = sizes.new_ones(bins + 1, bins).tril(-1)
        least = 2 * _REACH * _LEAST * sums.sum(1, keepdim=True) - _REACH
        knots = torch.baddbmm(least, sums.expand(2, -1, -1), shares, alpha=2 * _REACH * (1 - bins * _LEAST))
        knots = knots.view(2, bins + 1, *batch)
        index = (point > knots.detach()[along, 1:-1]).sum(0, dtype=torch.uint8).long()
        ends = torch.stack([index, index + 1])
        left, right, bottom, top = (
            knots.expand(2, -1, *index.shape).gather(1, ends.expand(2, *ends.shape)).flatten(0, 1).unbind()
        )
        # The outer knots have slope 1, which a raw value of 0 gives.
        raw = torch.constant_pad_nd(slopes, (0, 0) * len(batch) + (1, 1)).expand(-1, *index.shape).gather(0, ends)
        start, end = (_LEAST + softplus(raw + math.log(math.expm1(1 - _LEAST)))).unbind()
        return left, right - left, bottom, top - bottom, start, end


def named_transformer(name: str, bins: int) -> AffineTransformer:
    if name not in ("affine", "spline"):
        raise ValueError(unknown("transformer", name, ["affine", "spline"]))
    return AffineTransformer() if name == "affine" else SplineTransformer(bins)


def _affine(parameters: Tensor) -> tuple[Tensor, Tensor]:
    location, raw = parameters.unbind()
    # A Python number would be converted at each use, which is slow beside a small batch's arithmetic.
    bound = raw.new_full((), _LOG_SCALE_BOUND)
    return location, bound * (raw / bound).tanh()
