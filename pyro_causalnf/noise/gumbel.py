"""Noise for categories, which compete by Gumbel-max so that their order means nothing (Oberst and Sontag, 2019).

Many noises give one value, so abduction draws from their posterior. The noise is float64 whatever the site's dtype:
rounding it could change the value.
"""

import math

import pyro.distributions
import torch
from torch import Tensor
from torch.distributions import Categorical

from pyro_causalnf.noise.protocol import from_noise, sample_noise, share_rule, to_noise
from pyro_causalnf.seeding import uniform

__all__ = ["logits_of"]


def logits_of(distribution: Categorical) -> Tensor:
    """Return the logits in float64, finite even where a category is impossible."""
    logits = distribution.logits.double()
    if "probs" in vars(distribution):
        # torch clamps the logits it derives, which would give an impossible category a small chance.
        logits = logits.masked_fill(distribution.probs == 0, -math.inf)
    return logits.clamp(min=-1e4)


def _exponentials(shape: tuple[int, ...], like: Tensor) -> Tensor:
    return uniform(shape, like.new_empty((), dtype=torch.float64)).clamp_(min=1e-300).log_().neg_()


@sample_noise.register
def _(distribution: Categorical, shape: torch.Size) -> Tensor:
    logits = distribution.logits
    return _exponentials((*shape, logits.shape[-1]), logits).log_().neg_()


@from_noise.register
def _(distribution: Categorical, noise: Tensor) -> Tensor:
    logits = logits_of(distribution).detach()
    if noise.shape[-1:] != logits.shape[-1:]:
        raise ValueError(
            f"The noise of a choice among {logits.shape[-1]} categories needs a last axis of that size, "
            f"but its shape is {tuple(noise.shape)}."
        )
    return (logits + noise).argmax(-1)


@to_noise.register
def _(distribution: Categorical, value: Tensor) -> Tensor:
    # Gumbel-max is a race of exponential clocks. The winner rings first; by memorylessness the rest start afresh then.
    logits, winner = torch.broadcast_tensors(logits_of(distribution).detach(), value[..., None])
    clocks = _exponentials(logits.shape, logits)
    first = clocks.gather(-1, winner[..., :1].long())
    won = winner == torch.arange(logits.shape[-1], device=logits.device)
    return -torch.where(won, first.log() + logits, (clocks + first * logits.exp()).log())


# Pyro's version only computes the same log-probability faster.
share_rule(pyro.distributions.Categorical, Categorical)
