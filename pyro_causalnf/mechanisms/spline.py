"""A learnable increasing curve with a closed-form inverse."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_causalnf.mechanisms.part import Part

__all__ = ["Spline"]


class Spline(Part):
    """An increasing quadratic spline: its slope runs straight from knot to knot and is constant outside them.

    The weights are the cosine spectrum of the log-slope's steps between knots. Zero gives a straight line, the first
    weight alone something like a logarithm, the second an S; their prior tightens with the frequency.
    At the middle knot the curve has the fixed value `height` and the fixed log-slope `level`.
    """

    knots: Tensor
    waves: Tensor

    def __init__(self, weight: Tensor, precision: Tensor, knots: Tensor, height: float, level: float) -> None:
        super().__init__(weight, precision)
        self.register_buffer("knots", knots)
        self.register_buffer("waves", _centred_sum(_cosines(weight.detach())), persistent=False)
        self.height = height
        self.level = level

    @classmethod
    def through(cls, knots: Tensor, heights: Tensor) -> "Spline":
        """A spline that passes near the given increasing points, with a prior as rough as they are."""
        secants = (heights.diff() / knots.diff()).log()
        padded = torch.cat([secants[:1], secants, secants[-1:]])
        log_slopes = (padded[1:] + padded[:-1]) / 2
        steps, middle = log_slopes.diff(), len(knots) // 2
        weight = _cosines(steps) @ steps
        stiffness = torch.arange(len(weight)).to(weight).clamp(min=1).square()
        # The roughness is read from the low frequencies, since the high ones are mostly sampling noise.
        precision = stiffness / ((weight.square() * stiffness)[: max(len(weight) // 2, 3)].mean() + 0.01)
        return cls(weight, precision, knots, float(heights[middle]), float(log_slopes[middle]))

    def forward(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the curve's value and its log-slope."""
        heights, slopes = self._at_knots()
        piece = torch.bucketize(inputs.contiguous(), self.knots)
        start, height, slope, bend = self._pieces(heights, slopes, piece)
        run = inputs - start
        end_slope = torch.addcmul(slope, bend, run)
        return torch.addcmul(height, run, slope + end_slope, value=0.5), end_slope.log()

    def inverse(self, outputs: Tensor) -> Tensor:
        heights, slopes = self._at_knots()
        piece = torch.bucketize(outputs.contiguous(), heights.detach())
        start, height, slope, bend = self._pieces(heights, slopes, piece)
        rise = outputs - height
        end_slope = torch.addcmul(slope * slope, bend, rise, value=2).clamp(min=0).sqrt()
        return torch.addcdiv(start, rise, slope + end_slope, value=2)

    def jacobians(self, inputs: Tensor) -> tuple[Tensor, ...]:
        knots = self.knots
        slopes = self._at_knots()[1]
        slope_change = slopes * self.waves
        height_change = self._integral(slope_change)
        piece = (torch.bucketize(inputs, knots) - 1).clamp(0, len(knots) - 2)
        start, width = knots[piece], knots.diff()[piece]
        run = inputs - start
        share = (run / width).clamp(0, 1)
        right_area = share * (run - share * width / 2)
        slope = torch.lerp(slopes[piece], slopes[piece + 1], share)

        def at_ends(left: Tensor, right: Tensor) -> Tensor:
            table = inputs.new_zeros(len(inputs), len(knots))
            table.scatter_(1, torch.stack([piece, piece + 1], 1), torch.stack([left, right], 1))
            return table @ slope_change.T

        value = at_ends(run - right_area, right_area).add_(height_change.T.contiguous().index_select(0, piece))
        return value.T, at_ends((1 - share) / slope, share / slope).T

    def _at_knots(self) -> tuple[Tensor, Tensor]:
        slopes = (self.level + self.weight @ self.waves).exp()
        return self.height + self._integral(slopes), slopes

    def _integral(self, slopes: Tensor) -> Tensor:
        return _centred_sum((slopes[..., 1:] + slopes[..., :-1]) * self.knots.diff() / 2)

    def _pieces(self, heights: Tensor, slopes: Tensor, piece: Tensor) -> list[Tensor]:
        """Look up start, height, slope and bend; piece 0 lies before the first knot."""
        knots = self.knots
        tables = [torch.cat([table[:1], table]) for table in (knots, heights, slopes)]
        tables.append(pad(slopes.diff() / knots.diff(), (1, 1)))
        flat = piece.reshape(-1)
        return [table.index_select(0, flat).reshape(piece.shape) for table in tables]


def _cosines(like: Tensor) -> Tensor:
    """Return the orthonormal cosine basis, a row per frequency, for vectors like this one."""
    index = torch.arange(len(like)).to(like)
    basis = torch.cos(torch.pi * index[:, None] * (index + 0.5) / len(like))
    return basis / basis.norm(dim=1, keepdim=True)


def _centred_sum(steps: Tensor) -> Tensor:
    """Accumulate steps between knots into values at knots, zero at the middle one."""
    total = pad(steps.cumsum(-1), (1, 0))
    return total - total[..., total.shape[-1] // 2, None]
