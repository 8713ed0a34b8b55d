"""Diagnostics of a numeric candidate's residuals, and the starting values that they give for new stages."""

import math

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from pyro_causalnf.learning.search.candidate import Candidate
from pyro_causalnf.mechanisms.scalar.grid import interpolate
from pyro_causalnf.mechanisms.scalar.numeric import Numeric
from pyro_causalnf.mechanisms.scalar.spline import Spline
from pyro_causalnf.mechanisms.scalar.stages import Standardise

__all__ = ["MIN_ROWS_FOR_SHAPE", "Residuals"]

_MAX_KNOTS = 21  # below this, their number grows with the cube root of the rows
MIN_ROWS_FOR_SHAPE = 65  # enough for five knots
_JARQUE_BERA_LIMIT = 14  # normal noise passes it once in a thousand
_MAX_SQUARE = 16  # times the median square, so that outliers do not pass for spread
_PRIOR_ROWS = 10  # steady the spread of a piece that few rows fall in


class Residuals:
    """A candidate's noise on its rows, and the standardised residual that the noise's shape acts on."""

    def __init__(self, candidate: Candidate[Numeric]) -> None:
        self.rows = rows = candidate.rows
        # The outermost knots, as normal quantiles, leave a few rows beyond them.
        self._extent = -float(ndtri(torch.tensor(min(max(rows.total**0.25 / 2, 2) / rows.total, 0.2))))
        distribution = candidate.mechanism.recorded(rows.parents)
        rank = torch.rand(len(rows), generator=candidate.search.generator).to(rows.value)
        is_rounded = candidate.mechanism.is_rounded
        self.noise = distribution.noise_at(rows.value, rank) if is_rounded else distribution.to_noise(rows.value)
        self.standardised = self.noise
        for stage in reversed(distribution.stages):
            if isinstance(stage, Standardise):
                self.location, self.log_scale = stage.location, stage.log_scale
                break
            self.standardised = stage.inverse(self.standardised)

    def scale_step(self) -> Tensor:
        """Return, per row, the Fisher scoring step for the log-scale, centred on zero."""
        square = self.noise.square()
        square = square.clamp(max=_MAX_SQUARE * float(square.median()) + 1e-12)
        return (square / square.mean() - 1) / 2

    def shape(self) -> Spline | None:
        """Return a spline that makes the residual about normal, unless it already passes for normal."""
        rows, total = self.rows, self.rows.total
        count = min(int(total ** (1 / 3) / 2) * 2 + 1, _MAX_KNOTS)
        if total < MIN_ROWS_FOR_SHAPE:
            return None
        normal = torch.linspace(-self._extent, self._extent, 400).to(rows.value)
        observed = rows.quantiles(self.standardised, ndtr(normal))
        # Even steps along the Q-Q plot put knots both at sharp edges and in the gaps between modes.
        arc = normal + observed.asinh()
        places = torch.linspace(float(arc[0]), float(arc[-1]), count).to(arc)
        knots, heights = interpolate(places, arc, observed), interpolate(places, arc, normal)
        knots = knots + 1e-4 * places

        # Two tests of normality: a G-test on the pieces between knots, and Jarque-Bera.
        expected = ndtr(knots).diff(prepend=knots.new_zeros(1), append=knots.new_ones(1)).clamp(min=1e-12)
        seen = torch.bucketize(self.standardised, knots).bincount(rows.counts, minlength=count + 1)
        log_ratio = float(torch.xlogy(seen, seen / total / expected).sum())
        moments = rows.counts @ torch.stack([self.standardised**3, self.standardised**4 - 3], 1)
        if log_ratio < count and float(moments[0] ** 2 / 6 + moments[1] ** 2 / 24) < _JARQUE_BERA_LIMIT * total:
            return None
        return Spline.through(knots, heights)

    def variance_stabiliser(self) -> tuple[Spline | None, float]:
        """Return a warp that evens out the residuals' spread, and the nats that it is expected to gain."""
        rows = self.rows
        count = min(int(rows.total ** (1 / 3) / 2) * 2 + 5, _MAX_KNOTS)
        residual = self.standardised * self.log_scale.exp()
        normal = torch.linspace(-1, 1, count).to(residual) * self._extent
        knots = rows.quantiles(self.location + residual, ndtr(normal))
        if not (knots.diff() > 1e-6).all():
            return None, 0.0
        piece = torch.bucketize(self.location.expand_as(residual).contiguous(), knots[1:-1])
        size = (residual.abs() + 0.05 * residual.abs().median() + 1e-12).log()
        sums = piece.bincount(rows.counts * (size - size.mean()), minlength=count - 1)
        log_size = sums / (piece.bincount(rows.counts, minlength=count - 1) + _PRIOR_ROWS)
        heights = torch.nn.functional.pad((knots.diff() * (-log_size).exp()).cumsum(0), (1, 0))
        heights = (heights - heights[count // 2]) * (normal[-1] - normal[0]) / heights[-1]
        squares = rows.counts * residual.square()
        evened = float(squares @ (-2 * log_size[piece]).exp() / squares.sum()) + 1e-12
        return Spline.through(knots, heights), -rows.total * math.log(evened) / 2 - float(rows.counts @ log_size[piece])
