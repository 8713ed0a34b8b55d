"""A learnable increasing curve with a closed-form inverse."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyro_causalnf.mechanisms.scalar.block import ParameterBlock
from pyro_causalnf.mechanisms.scalar.curve import Curve, Edges
from pyro_causalnf.saving import saved_as

__all__ = ["Spline"]


@saved_as("Spline")
class Spline(ParameterBlock):
    """An increasing quadratic spline: its slope runs straight from knot to knot and is constant outside them.

    The weights are the cosine spectrum of the log-slope's steps between knots. Zero gives a straight line, the first
    weight alone something like a logarithm, the second an S; their prior tightens with the frequency.
    At the middle knot the curve has the fixed value `height` and the fixed log-slope `level`.
    """

    knots: Tensor
    starts: Tensor
    waves: Tensor
    coefficients: Tensor

    def __init__(self, weight: Tensor, precision: Tensor, knots: Tensor, height: float, level: float) -> None:
        super().__init__(weight, precision)
        self.height = height
        self.level = level
        self.register_buffer("knots", knots)
        self.register_buffer("waves", _centred_sum(_cosines(weight.detach())), persistent=False)
        self._tabulate()

    def _tabulate(self) -> None:
        # Piece 0 lies before the first knot. Each piece's height, slope and bend is linear in the knots' slopes.
        unit, widths = torch.eye(len(self.knots)).to(self.knots), self.knots.diff()
        heights = _centred_sum((unit[:, 1:] + unit[:, :-1]) * widths / 2)
        coefficients = [_first_twice(heights), _first_twice(unit), pad(unit.diff() / widths, (1, 1))]
        self.register_buffer("coefficients", torch.cat(coefficients, 1), persistent=False)
        self.register_buffer("starts", _first_twice(self.knots), persistent=False)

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
        return self.function()(inputs)

    def function(self) -> Curve:
        if self.knots.is_cpu and not torch.equal(self.knots, self.starts[1:]):
            self._tabulate()
        heights, slopes, bends = (self._slopes() @ self.coefficients).chunk(3)
        return Curve(torch.stack([self.starts, heights + self.height, slopes, bends]), Edges(self.knots))

    def jacobians(self, inputs: Tensor) -> tuple[Tensor, ...]:
        piece = Edges(self.knots).pieces(inputs)
        changes = ((self._slopes() * self.waves) @ self.coefficients).T.contiguous().chunk(3)
        height, slope, bend = (change.index_select(0, piece) for change in changes)
        run = (inputs - self.starts[piece])[:, None]
        end_slope = torch.addcmul(slope, bend, run)
        value = height.addcmul_(run, slope.add_(end_slope), value=0.5)
        return value.T, end_slope.T / self.forward(inputs)[1].exp()

    def _slopes(self) -> Tensor:
        return (self.weight @ self.waves + self.level).exp()


def _first_twice(table: Tensor) -> Tensor:
    return torch.cat([table[..., :1], table], -1)


def _cosines(like: Tensor) -> Tensor:
    """Return the orthonormal cosine basis, a row per frequency, for vectors like this one."""
    index = torch.arange(len(like)).to(like)
    basis = torch.cos(torch.pi * index[:, None] * (index + 0.5) / len(like))
    return basis / basis.norm(dim=1, keepdim=True)


def _centred_sum(steps: Tensor) -> Tensor:
    """Accumulate steps between knots into values at knots, zero at the middle one."""
    total = pad(steps.cumsum(-1), (1, 0))
    return total - total[..., total.shape[-1] // 2, None]
