"""Sequential Monte Carlo with adaptive tempering (Del Moral, Doucet and Jasra, 2006): slow, but it assumes nothing."""

import math

import torch
from torch import Tensor

from pyro_causalnf.inference.blocks import Blocks, State
from pyro_causalnf.inference.importance import OVERSHOOT, Particles, resample, widened_prior
from pyro_causalnf.seeding import normal, permutation, uniform

__all__ = ["by_tempering"]

# Each step keeps this share of the effective sample size, which narrows a normal likelihood about threefold.
_KEPT_SHARE = 0.5
# Enough to narrow it by all the digits of a float64, a few times over.
_MAX_STEPS = 100
_ACCEPTANCE = 0.35


def by_tempering(blocks: Blocks, count: int, moves: int) -> Particles:
    """Raise each node's likelihood from the power 0 to 1, resampling and making `moves` pairs of moves at each step."""
    state, start = widened_prior(blocks, count)
    floor = Particles.of(state, state.terms.sum(1) + start).log_weights.logsumexp(1, True) - math.log(count) - OVERSHOOT
    origins = torch.arange(count, device=blocks.rows.device).repeat(len(blocks), 1)
    final, final_origins = State(*map(Tensor.clone, state)), origins.clone()
    final_weights = torch.full_like(state.values[:, 0], -math.inf)
    at = torch.arange(len(blocks), device=origins.device)
    powers, stride = torch.zeros_like(state.terms[..., :1]), torch.ones_like(state.terms[:, :1, :1])
    log_evidence = torch.zeros_like(stride[:, 0])
    for step in range(_MAX_STEPS):
        rise = _next_rise(state.terms, 1 - powers)
        log_weights, powers = _tempered(state, rise) + (0 if step else start), powers + rise
        log_evidence += log_weights.logsumexp(1, keepdim=True) - math.log(count)
        picks = resample(log_weights, count)
        state, origins = state.pick(picks), origins.gather(1, picks)
        for _ in range(moves):
            state, stride = _move(blocks, state, powers, stride)
        if (done := (powers > 1 - 1e-9).all(1)[:, 0] | log_evidence[:, 0].isneginf()).any():
            for whole, part in zip(final, state, strict=True):
                whole[at[done], : part.shape[1]] = part[done]
            final_weights[at[done]], final_origins[at[done]] = log_evidence[done], origins[done]
            if done.all():
                break
            blocks = blocks[~done]
            at, origins, stride, log_evidence = (part[~done] for part in (at, origins, stride, log_evidence))
            # The remaining blocks may need less padding.
            dims, terms = blocks.used.shape[1], blocks.num_terms
            state = State(*(part[~done, :size] for part, size in zip(state, (dims, dims, terms, 1), strict=True)))
            powers = powers[~done, :terms]
    # Below the floor, the first particles glimpsed a peak that resampling then lost.
    final_weights.masked_fill_(final_weights < floor, -math.inf)
    return Particles.of(final, final_weights)._replace(origins=final_origins)


def _tempered(state: State, powers: Tensor) -> Tensor:
    return (state.terms * powers).nan_to_num_(-math.inf, neginf=-math.inf).sum(1)


def _next_rise(terms: Tensor, room: Tensor) -> Tensor:
    """Raise each term's power in proportion to one over its spread, as far as the effective sample size allows.

    All evidence then tightens at one pace. With a common power the tightest would freeze the particles first.
    """
    is_possible = terms.isfinite().all(1, keepdim=True)
    shortfall = (terms.masked_fill(~is_possible, -math.inf).amax(2, keepdim=True) - terms).where(is_possible, 0)
    # The mean of roots heeds a large minority, where a median would not, but not a few wild particles.
    spread = shortfall.sqrt().mean(2, keepdim=True).square().clamp(min=1e-12)
    wanted, log_pace = _KEPT_SHARE * is_possible.sum(2, keepdim=True), torch.zeros_like(room[:, :1])
    for change in (4.0, 2.0, 1.0, 0.5, 0.25, 0.125, 0.0):
        rise = (log_pace.exp() / spread).minimum(room)
        weights = -(rise * shortfall).sum(1, keepdim=True)
        size = 1 / weights.masked_fill_(~is_possible, -math.inf).softmax(2).square().sum(2, keepdim=True)
        log_pace += torch.where(size > wanted, change, -change)
    return rise


def _move(blocks: Blocks, state: State, powers: Tensor, stride: Tensor) -> tuple[State, Tensor]:
    """Make two Metropolis moves, and adapt the stride of the first to how often it was accepted."""
    scores, used = state.scores, blocks.used[..., None]
    per_particle = (len(scores), 1, scores.shape[2])
    # Preconditioned Crank-Nicolson (Cotter, Roberts, Stuart and White, 2013) keeps the prior in any dimension.
    size = (stride * normal(per_particle, scores).mul_(0.7).exp_()).clamp_(max=1)
    proposal = (1 - size.square()).sqrt() * scores + size * normal(scores.shape, scores)
    state, accepted = _metropolis(blocks, state, proposal, powers, 0.0)
    # A normal target accepts the share 2 / pi * atan(2 / stride).
    factor = (accepted.double().mean(2, keepdim=True) * math.pi / 2).tan() / math.tan(_ACCEPTANCE * math.pi / 2)

    # Differential evolution (ter Braak, 2006) runs along a ridge, and at full length jumps between modes.
    scores, order = state.scores, permutation(scores.shape[2], scores.device)
    length = (uniform(per_particle, scores) * 4 - 3).clamp_(max=0).exp_()
    proposal = scores + length * (scores[..., order] - scores[..., order.roll(1)]) * used
    prior_ratio = (scores.square() - proposal.square()).sum(1) / 2
    return _metropolis(blocks, state, proposal, powers, prior_ratio)[0], (stride * factor.clamp(0.1, 3)).clamp(max=1)


def _metropolis(
    blocks: Blocks, state: State, scores: Tensor, powers: Tensor, log_ratio: Tensor | float
) -> tuple[State, Tensor]:
    proposal = blocks.evaluate(scores)
    log_ratio = log_ratio + _tempered(proposal, powers) - _tempered(state, powers)
    accepted = (uniform(log_ratio.shape, log_ratio).log_() < log_ratio)[:, None]
    return State(*(new.where(accepted, old) for new, old in zip(proposal, state, strict=True))), accepted
