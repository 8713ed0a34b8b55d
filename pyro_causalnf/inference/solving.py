"""Importance sampling for tight evidence on continuous cells, which solves for the evidence instead of awaiting it."""

import math

import torch
from torch import Tensor
from torch.special import ndtri

from pyro_causalnf.inference.blocks import Blocks
from pyro_causalnf.inference.importance import Particles, log_prior, resample, spread_ranks, wide_scores
from pyro_causalnf.seeding import normal

__all__ = ["by_solving"]

_NEWTON_STEPS = 10
_NEWTON_TOLERANCE = 1e-3
# In the prior's standard deviations: what a mechanism that computes in single precision cannot resolve.
_ROUNDING = 1e-5
# Limits on a score, and on one step of a child's noise, beyond which a mechanism's tails may overflow.
_FARTHEST, _NOISE_STEP = 30.0, 5.0
# Finite differences, in standard deviations. The noise's is larger, since an exact child's hardly moves its value.
_DIFFERENCE, _NOISE_DIFFERENCE = 1e-4, 1e-2
# Solving is trusted if this share of its draws is found again from a fresh start. The rest bounds its bias.
_LEAST_COVERAGE = 0.97
_COVERAGE_DRAWS = 64


def by_solving(blocks: Blocks, count: int, reach: float) -> Particles:
    """Move each draw from the prior onto the evidence by Newton's method, and weight it by the move's Jacobian.

    This is randomize-then-optimize (Bardsley, Solonen, Haario and Laine, 2014), on the part of the prior within about
    `reach` of the draw. It costs the same however tight the evidence is, and is exact for linear Gaussian mechanisms.
    It misses solutions where Newton's method is ambiguous, so blocks for which it is get no weight.
    """
    ranks, moves = spread_ranks(blocks, count, copies=2), blocks.is_continuous
    target, log_density = wide_scores(ranks[:, 1::2], moves)
    chart = _Chart(blocks, ndtri(ranks[:, ::2]), reach)
    offset, log_slope = chart.solve(target * moves[..., None])
    state = blocks.evaluate(chart.scores(offset))
    found = Particles.of(state, state.terms.sum(1) + log_prior(offset, moves) - log_density - log_slope)

    if len(curved := (~chart.is_linear() | log_slope.isnan().any(1)).nonzero()[:, 0]):
        picks, some = resample(found.log_weights[curved], max(count // 8, _COVERAGE_DRAWS)), blocks[curved]
        scores = state.scores[curved, : some.used.shape[1]].take_along_dim(picks[:, None], 2)
        found.log_weights[curved[_coverage(some, scores, reach) < _LEAST_COVERAGE]] = -math.inf
    return found


def _coverage(blocks: Blocks, scores: Tensor, reach: float) -> Tensor:
    """Give the children fresh noise at some scores. Return how often solving finds those from a fresh start."""
    noise, move = (normal((len(blocks), size, scores.shape[2]), scores) for size in (blocks.num_terms, scores.shape[1]))
    residuals = blocks.residuals(scores, noise)
    reaches, keep = _mixture(blocks, reach)
    chart = _Chart(blocks, keep * scores + reaches * move, reach, residuals)
    offset = (reaches * scores - keep * move) * blocks.is_continuous[..., None]
    # A child with no residual keeps the noise 0.
    column = torch.cat([offset, noise * (residuals != 0)], 1).mT[..., None]
    again, log_slope = chart.solve((chart.basis.mT @ column)[..., 0].mT)
    return (((again - offset).abs().amax(1) < 10 * _NEWTON_TOLERANCE) & ~log_slope.isnan()).double().mean(1)


def _mixture(blocks: Blocks, reach: float) -> tuple[Tensor, Tensor]:
    """Return the factors of the offset and of the start in each score. Discrete cells stay at their start."""
    reaches = blocks.is_continuous[..., None].double() * reach
    return reaches, (1 - reaches.square()).sqrt()


class _Chart:
    """Coordinates around each `start` in which the posterior is about standard normal.

    Scores are `keep * start + reach * offset`, so that a standard normal start and offset give the prior. The
    coordinates are a fixed projection of the offsets and of the noise that the observed children then have. `shift` is
    taken off the children's values.
    """

    def __init__(self, blocks: Blocks, start: Tensor, reach: float, shift: Tensor | None = None) -> None:
        self.blocks, self.start, self.shift = blocks, start, 0 if shift is None else shift[:, :, None]
        self.reach, self.keep = _mixture(blocks, reach)
        self._first = self._linearise(self.reach * start, start.new_zeros(len(start), blocks.num_terms, start.shape[2]))
        self.basis = torch.linalg.qr(self._first[1]).Q

    def scores(self, offset: Tensor) -> Tensor:
        return self.keep * self.start + self.reach * offset

    def is_linear(self) -> Tensor:
        """Mark the blocks in which all starts have the same Jacobian, to a hundredth. They have one solution."""
        jacobian = self._first[1]
        one = jacobian[:, :1]
        return ((jacobian - one).abs().amax(3) <= 0.01 * one.abs().amax(3).clamp(min=1)).flatten(1).all(1)

    def solve(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return the offsets at some coordinates, and the coordinates' log-Jacobian, or NaN on failure."""
        offset, (column, jacobian) = self.reach * self.start, self._first
        dims = offset.shape[1]
        noise = torch.zeros_like(column[..., dims:, 0].mT)
        for remaining in reversed(range(_NEWTON_STEPS + 1)):
            slope = self.basis.mT @ jacobian
            step = torch.linalg.solve_ex(slope, target.mT[..., None] - self.basis.mT @ column).result
            change = (column + jacobian @ step)[..., dims:, 0].mT - noise
            is_solved = torch.cat([change, step[..., 0].mT], 1).abs().amax(1) < _NEWTON_TOLERANCE
            # A small step may still be many widths of a tight child, unless it is lost in the mechanism's rounding.
            is_met = (column[..., dims:, 0].mT - noise).abs().amax(1) < 10 * _NEWTON_TOLERANCE
            if (is_solved & is_met).all() or not remaining:
                is_solved &= is_met | (step.abs().amax((2, 3)) < _ROUNDING)
                break
            offset = (offset + step[..., 0].mT).nan_to_num_().clamp_(-_FARTHEST, _FARTHEST)
            noise = noise + change.nan_to_num_().clamp_(-_NOISE_STEP, _NOISE_STEP)
            column, jacobian = self._linearise(offset, noise)
        return offset, torch.linalg.slogdet(slope).logabsdet.masked_fill(~is_solved, math.nan)

    def _linearise(self, offset: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return, per particle, a column of the offsets and the children's noises, and its Jacobian in the offsets.

        Each noise is extrapolated from the last guess by the child's residual, which is far more nearly linear in the
        parents than the noise itself is when that has long tails.
        """
        blocks, dims, count = offset.shape
        steps = torch.eye(dims + 2, dtype=offset.dtype, device=offset.device)[1:, :, None] * _DIFFERENCE
        steps[-1, -1] = _NOISE_DIFFERENCE
        scores = self.scores(offset)[:, :, None] + self.reach[..., None] * steps[:-1]
        residuals = self.blocks.residuals(scores.flatten(2), (noise[:, :, None] + steps[-1]).flatten(2))
        residuals = residuals.view(blocks, -1, dims + 2, count) - self.shift
        widths = (residuals[:, :, :1] - residuals[:, :, -1:]) / _NOISE_DIFFERENCE
        # A node with no residual has no width either.
        noises = noise[:, :, None] + (residuals[:, :, :-1] / widths).nan_to_num(0, 0, 0)
        stacked = torch.cat([offset[:, :, None] + steps[:-1, :-1], noises], 1).movedim(3, 1)
        return stacked[..., :1], (stacked[..., 1:] - stacked[..., :1]) / _DIFFERENCE
