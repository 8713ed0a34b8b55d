"""Weighted particles, and the two samplers that need no search: enumeration and likelihood weighting."""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine
from torch.special import ndtri

from pyro_causalnf.inference.blocks import Blocks, State
from pyro_causalnf.mechanisms.scalar.distribution import normal_log_density
from pyro_causalnf.seeding import uniform

__all__ = [
    "OVERSHOOT",
    "Particles",
    "by_enumeration",
    "by_weighting",
    "log_prior",
    "pick",
    "resample",
    "spread_ranks",
    "wide_scores",
    "widened_prior",
]

# By Markov's inequality, an unbiased estimate of the evidence is this many nats too high less than once in 7e10.
# Exact evidence makes the bound nearly tight, so a smaller margin would refuse good rows of a large table.
OVERSHOOT = 25.0


class Particles(NamedTuple):
    """Weighted draws for each block.

    Attributes:
        state: The particles.
        log_weights: Blocks by particles. The weights' mean estimates the probability of the block's observed cells.
        origins: For particles that are not independent, which of the first particles each descends from.
    """

    state: State
    log_weights: Tensor
    origins: Tensor | None = None

    @classmethod
    def of(cls, state: State, log_weights: Tensor) -> "Particles":
        log_weights = log_weights.masked_fill(state.contradicts[:, 0] | log_weights.isnan(), -math.inf)
        return cls(state, log_weights)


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
    """Likelihood weighting (Fung and Chang, 1989) from a widened prior. For one cell this is a quadrature."""
    state, log_weights = widened_prior(blocks, count)
    return Particles.of(state, state.terms.sum(1) + log_weights)


def widened_prior(blocks: Blocks, count: int) -> tuple[State, Tensor]:
    """Return particles that reach far into the prior's tails, and the log-weights that make up for it."""
    scores, log_density = wide_scores(spread_ranks(blocks, count), blocks.used)
    return blocks.evaluate(scores), log_prior(scores, blocks.used) - log_density


def wide_scores(ranks: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
    """Return logistic scores, whose tails reach unusual rows, and their log-density.

    A scale of 0.6 is nearest to the standard normal. The fewer the coordinates, the wider they can afford to be.
    """
    scale = 0.6 + 0.5 / used.sum(1).clamp(min=1).double()[:, None, None]
    return ranks.logit() * scale, ((ranks * (1 - ranks) / scale).log_() * used[..., None]).sum(1)


def log_prior(scores: Tensor, used: Tensor) -> Tensor:
    """Return the standard normal's log-density of the coordinates that are `used`."""
    return (normal_log_density(scores) * used[..., None]).sum(1)


@lru_cache(maxsize=16)
def _sobol(dims: int, count: int) -> Tensor:
    with torch.inference_mode(False):
        return SobolEngine(dims).draw(count, dtype=torch.float64).T.contiguous()
