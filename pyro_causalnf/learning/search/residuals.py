"""Reading, from a numeric candidate's residuals, what its noise model lacks."""

import math

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from pyro_causalnf.learning.search.candidate import Candidate
from pyro_causalnf.mechanisms.scalar.numeric import Numeric
from pyro_causalnf.mechanisms.scalar.spline import Spline
from pyro_causalnf.mechanisms.scalar.stages import Standardise

__all__ = ["Residuals"]

_MAX_KNOTS = 21


class Residuals:
    """A candidate's noise on its rows, and the standardised residual that the noise's shape acts on."""

    def __init__(self, candidate: Candidate[Numeric]) -> None:
        self.rows = rows = candidate.rows
        self._rarest = min(max(rows.total**0.25 / 2, 2) / rows.total, 0.2)
        distribution = candidate.mechanism(rows.parents)
        rank = torch.rand(len(rows), generator=candidate.search.generator).to(rows.value)
        is_discrete = candidate.mechanism.domain.discrete
        self.noise = distribution.noise_at(rows.value, rank) if is_discrete else distribution.to_noise(rows.value)
        self.standardised = self.noise
        for stage in reversed(distribution.stages):
            if isinstance(stage, Standardise):
                self.location, self.log_scale = stage.location, stage.log_scale
                break
            self.standardised = stage.inverse(self.standardised)

    def size(self) -> Tensor:
        """Return a per-row estimate, with mean zero, of how far the log-scale falls short."""
        square = self.noise.square()
        # Capping keeps outliers from passing for spread.
        square = square.clamp(max=16 * float(square.median()) + 1e-12)
        return (square / square.mean() - 1) / 2

    def shape(self) -> Spline | None:
        """Return a spline that makes the residual about normal, unless it already passes for normal."""
        rows, total = self.rows, self.rows.total
        count = min(int(total ** (1 / 3) / 2) * 2 + 1, _MAX_KNOTS)
        if count < 5:
            return None
        extent = -float(ndtri(torch.tensor(self._rarest)))
        normal = torch.linspace(-extent, extent, 400).to(rows.value)
        observed = rows.quantiles(self.standardised, ndtr(normal))
        # Even steps along the curve put knots both at sharp edges and in the gaps between modes.
        arc = normal + observed.asinh()
        places = torch.linspace(float(arc[0]), float(arc[-1]), count).to(arc)
        knots, heights = _interpolate(places, arc, observed), _interpolate(places, arc, normal)
        knots = knots + 1e-4 * places

        expected = ndtr(knots).diff(prepend=knots.new_zeros(1), append=knots.new_ones(1)).clamp(min=1e-12)
        seen = torch.bucketize(self.standardised, knots).bincount(rows.counts, minlength=count + 1)
        surprise = float(torch.xlogy(seen, seen / total / expected).sum())
        moments = rows.counts @ torch.stack([self.standardised**3, self.standardised**4 - 3], 1)
        if surprise < count and float(moments[0] ** 2 / 6 + moments[1] ** 2 / 24) < 14 * total:
            return None
        return Spline.through(knots, heights)

    def steadying_warp(self) -> tuple[Spline | None, float]:
        """Return a spline that stretches the value where residuals are small, and the nats that evening them gains."""
        rows = self.rows
        count = min(int(rows.total ** (1 / 3) / 2) * 2 + 5, _MAX_KNOTS)
        residual = self.standardised * self.log_scale.exp()
        normal = torch.linspace(-1, 1, count).to(residual) * -float(ndtri(torch.tensor(self._rarest)))
        knots = rows.quantiles(self.location + residual, ndtr(normal))
        if not (knots.diff() > 1e-6).all():
            return None, 0.0
        piece = torch.bucketize(self.location.expand_as(residual).contiguous(), knots[1:-1])
        size = (residual.abs() + 0.05 * residual.abs().median() + 1e-12).log()
        # Ten rows' worth of the overall mean steadies pieces that few locations fall in.
        sums = piece.bincount(rows.counts * (size - size.mean()), minlength=count - 1)
        log_size = sums / (piece.bincount(rows.counts, minlength=count - 1) + 10)
        heights = torch.nn.functional.pad((knots.diff() * (-log_size).exp()).cumsum(0), (1, 0))
        heights = (heights - heights[count // 2]) * (normal[-1] - normal[0]) / heights[-1]
        squares = rows.counts * residual.square()
        evened = float(squares @ (-2 * log_size[piece]).exp() / squares.sum()) + 1e-12
        return Spline.through(knots, heights), -rows.total * math.log(evened) / 2 - float(rows.counts @ log_size[piece])


def _interpolate(points: Tensor, grid: Tensor, values: Tensor) -> Tensor:
    right = torch.searchsorted(grid, points).clamp(1, len(grid) - 1)
    return torch.lerp(values[right - 1], values[right], (points - grid[right - 1]) / (grid[right] - grid[right - 1]))
