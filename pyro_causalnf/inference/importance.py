"""Samplers that weight independent particles: enumeration, likelihood weighting, and solving for the evidence."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine
from torch.special import ndtri

from pyro_causalnf.inference.blocks import Blocks, State
from pyro_causalnf.mechanisms.scalar.distribution import normal_log_density
from pyro_causalnf.seeding import normal, uniform

__all__ = ["Particles", "by_enumeration", "by_solving", "by_weighting", "pick", "resample", "spread_ranks"]

_NEWTON_STEPS = 8
_NEWTON_TOLERANCE = 1e-3
# For finite differences, in the prior's standard deviations. Single precision still resolves it.
_DIFFERENCE = 1e-4
# Solving is trusted if this share of its draws is found again from a fresh start. The rest bounds its bias.
_LEAST_COVERAGE = 0.97
_COVERAGE_DRAWS = 64


class Particles(NamedTuple):
    """Weighted draws for each block.

    Attributes:
        values: Blocks by coordinates by particles.
        log_weights: Blocks by particles. The weights' mean estimates the probability of the block's observed cells.
        origins: For particles that are not independent, which of the first particles each descends from.
    """

    values: Tensor
    log_weights: Tensor
    origins: Tensor | None = None

    @classmethod
    def of(cls, state: State, log_weights: Tensor) -> "Particles":
        log_weights = log_weights.masked_fill(state.contradicts[:, 0] | log_weights.isnan(), -math.inf)
        return cls(state.values, log_weights)


def pick(weights: Tensor, ranks: Tensor) -> Tensor:
    """Return the particles at some ranks of each block's cumulative weight."""
    ends = weights.cumsum(1)
    return torch.searchsorted(ends, ranks * ends[:, -1:], right=True).clamp_(max=ends.shape[1] - 1)


def resample(log_weights: Tensor, count: int) -> Tensor:
    """Pick `count` particles per block by systematic resampling."""
    ranks = (torch.arange(count, device=log_weights.device) + uniform((len(log_weights), 1), log_weights)) / count
    return pick(log_weights.softmax(1).nan_to_num(1), ranks)


def spread_ranks(blocks: Blocks, count: int, copies: int = 1) -> Tensor:
    """Draw uniform numbers for `copies` of each coordinate, as a Sobol sequence with a random shift per block."""
    points = _sobol(blocks.used.shape[1] * copies, count).to(blocks.rows.device)
    return (points + uniform((len(blocks), len(points), 1), points)).frac_().clamp_(min=2**-53)


def by_enumeration(blocks: Blocks, count: int) -> Particles:
    """List all `count` combinations of the levels of discrete cells."""
    sizes = torch.ones_like(blocks.used, dtype=torch.int64)
    for node, at, slots in blocks.cells():
        sizes[at[:, None], slots] = len(blocks.model.mechanism(node).domain.levels)
    codes = torch.arange(count, device=sizes.device) // (sizes.cumprod(1) // sizes)[..., None] % sizes[..., None]
    state = blocks.evaluate(ndtri((codes.double() + 0.5) / sizes[..., None]), evenness=1.0)
    return Particles.of(state, state.terms.sum(1))


def by_weighting(blocks: Blocks, count: int) -> Particles:
    """Draw from a widened prior, and weight by the likelihood. For one cell this is a quadrature."""
    scores, log_density = _wide(spread_ranks(blocks, count), blocks.used)
    state = blocks.evaluate(scores)
    return Particles.of(state, state.terms.sum(1) + _log_normal(scores, blocks.used) - log_density)


def by_solving(blocks: Blocks, count: int, reach: float) -> Particles:
    """Move each draw from the prior onto the evidence by Newton's method, and weight it by the move's Jacobian.

    This is randomize-then-optimize (Bardsley, Solonen, Haario and Laine, 2014), on the part of the prior within about
    `reach` of the draw. It costs the same however tight the evidence is, and is exact for linear Gaussian mechanisms.
    It misses solutions where Newton's method is ambiguous, so blocks for which it is get no weight.
    """
    ranks, moves = spread_ranks(blocks, count, copies=2), blocks.is_continuous
    target, log_density = _wide(ranks[:, 1::2], moves)
    chart = _Chart(blocks, ndtri(ranks[:, ::2]), reach)
    offset, log_slope = chart.solve(target * moves[..., None])
    state = blocks.evaluate(chart.scores(offset))
    found = Particles.of(state, state.terms.sum(1) + _log_normal(offset, moves) - log_density - log_slope)

    scores = state.pick(resample(found.log_weights, _COVERAGE_DRAWS)).scores
    noise = normal(scores.shape, scores)
    chart = _Chart(blocks, chart.keep * scores + chart.reach * noise, reach)
    offset = (chart.reach * scores - chart.keep * noise) * moves[..., None]
    again, _ = chart.solve(chart.project(chart.linearise(offset)[0]).movedim(1, 2)[..., 0])
    coverage = ((again - offset).abs().amax(1) < 10 * _NEWTON_TOLERANCE).double().mean(1, keepdim=True)
    return found._replace(log_weights=found.log_weights.masked_fill(coverage < _LEAST_COVERAGE, -math.inf))


class _Chart:
    """Coordinates around each `start` in which the posterior is about standard normal.

    Scores are `keep * start + reach * offset`, so that a standard normal start and offset give the prior.
    """

    def __init__(self, blocks: Blocks, start: Tensor, reach: float) -> None:
        self.blocks, self.start = blocks, start
        self.reach = blocks.is_continuous[..., None].double() * reach
        self.keep = (1 - self.reach.square()).sqrt()
        widths = (blocks.residuals(start, -2.0) - blocks.residuals(start, 2.0)).abs() / 4
        # A node with no residual has no width either.
        self.precisions = widths.reciprocal().nan_to_num(0, 0)
        self.first = self.linearise(self.reach * start)
        self.basis = torch.linalg.qr(self.first[1]).Q

    def scores(self, offset: Tensor) -> Tensor:
        return self.keep * self.start + self.reach * offset

    def project(self, stacked: Tensor) -> Tensor:
        return self.basis.mT @ stacked

    def linearise(self, offset: Tensor) -> tuple[Tensor, Tensor]:
        """Return the offsets and the standardised residuals as a column per particle, and its Jacobian."""
        blocks, dims, count = offset.shape
        steps = torch.eye(dims + 1, dtype=offset.dtype, device=offset.device)[1:, :, None] * _DIFFERENCE
        scores = self.scores(offset)[:, :, None] + self.reach[..., None] * steps
        residuals = self.blocks.residuals(scores.flatten(2)).view(blocks, -1, dims + 1, count)
        stacked = torch.cat([offset[:, :, None] + steps, residuals * self.precisions[:, :, None]], 1).movedim(3, 1)
        stacked = stacked.nan_to_num(0, 0, 0)
        return stacked[..., :1], (stacked[..., 1:] - stacked[..., :1]) / _DIFFERENCE

    def solve(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return the offsets at some coordinates and the log-Jacobian of the coordinates, which is NaN on failure."""
        offset, (column, jacobian) = self.reach * self.start, self.first
        for remaining in reversed(range(_NEWTON_STEPS + 1)):
            error, slope = self.project(column) - target.mT[..., None], self.project(jacobian)
            is_solved = error.abs().amax((2, 3)) < _NEWTON_TOLERANCE
            if not remaining or is_solved.all():
                break
            step = torch.linalg.solve_ex(slope, error).result[..., 0].mT
            offset = (offset - step).nan_to_num_().clamp_(-30, 30)
            column, jacobian = self.linearise(offset)
        return offset, torch.linalg.slogdet(slope).logabsdet.masked_fill(~is_solved, math.nan)


def _wide(ranks: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
    """Return logistic scores, whose tails reach unusual rows, and their log-density.

    A scale of 0.6 is nearest to the standard normal. The fewer the coordinates, the wider they can afford to be.
    """
    scale = 0.6 + 0.5 / used.sum(1).clamp(min=1).double()[:, None, None]
    return ranks.logit() * scale, ((ranks * (1 - ranks) / scale).log_() * used[..., None]).sum(1)


def _log_normal(scores: Tensor, used: Tensor) -> Tensor:
    return (normal_log_density(scores) * used[..., None]).sum(1)


@lru_cache(maxsize=16)
def _sobol(dims: int, count: int) -> Tensor:
    with torch.inference_mode(False):
        return SobolEngine(dims).draw(count, dtype=torch.float64).T.contiguous()
