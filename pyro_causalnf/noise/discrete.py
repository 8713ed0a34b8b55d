"""Noise for discrete families. Many noises give one value, so abduction draws from their posterior.

Ordered values divide the line of a standard normal among them. Categories compete by Gumbel-max, so that their order
means nothing. The noise is float64 whatever the site's dtype: rounding it could change the value.
"""

import math

import pyro.distributions
import torch
from pyro.distributions import OrderedLogistic
from scipy import special
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Poisson
from torch.distributions.utils import probs_to_logits

from pyro_causalnf.noise.normal import FAR, normal_between, normal_quantile
from pyro_causalnf.noise.protocol import from_noise, sample_noise, share_rule, to_noise
from pyro_causalnf.noise.special import on_cpu
from pyro_causalnf.seeding import normal, uniform

__all__: list[str] = []


@sample_noise.register(Bernoulli)
@sample_noise.register(Poisson)
def _(distribution: Bernoulli | Poisson, shape: torch.Size) -> Tensor:
    return normal(shape, distribution.mean.new_empty((), dtype=torch.float64))


def _draw_between(low: Tensor, high: Tensor) -> Tensor:
    return normal_between(low, high, uniform(low.shape, low)).detach()


def _threshold(distribution: Bernoulli) -> Tensor:
    """Return the noise above which the value is one."""
    probs, logits = distribution.probs, distribution.logits
    # Whichever was given is exact: torch clamps the logits it derives, and derived probabilities round to one.
    probs_given = probs_to_logits(probs, is_binary=True) == logits
    below = torch.where(probs_given, 1 - probs.double(), (-logits.double()).sigmoid())
    return normal_quantile(below, torch.where(probs_given, probs.double(), logits.double().sigmoid()))


@from_noise.register
def _(distribution: Bernoulli, noise: Tensor) -> Tensor:
    return (noise > _threshold(distribution)).to(distribution.probs.dtype)


@to_noise.register
def _(distribution: Bernoulli, value: Tensor) -> Tensor:
    threshold = _threshold(distribution)
    return _draw_between(torch.where(value > 0, threshold, -FAR), torch.where(value > 0, FAR, threshold))


def _top_of(count: Tensor, rate: Tensor) -> Tensor:
    """Return the greatest noise that gives a Poisson count."""
    return normal_quantile(on_cpu(special.pdtr, count, rate), on_cpu(special.pdtrc, count, rate))


@from_noise.register
def _(distribution: Poisson, noise: Tensor) -> Tensor:
    rate = distribution.rate.detach().double()
    # Bernstein's inequality brackets the count; bisection then finds it.
    reach = noise.detach().abs().clamp(max=FAR) + 2
    low = (rate - reach * rate.sqrt() - 1).floor().clamp(min=0)
    high = (rate + reach * rate.sqrt() + reach**2 / 3).ceil()
    widest = (high - low).nan_to_num(0, 0).max() if high.numel() else 0
    for _step in range(math.ceil(math.log2(widest + 1))):
        middle = ((low + high) / 2).floor()
        above = noise > _top_of(middle, rate)
        low, high = torch.where(above, middle + 1, low), torch.where(above, high, middle)
    return high.to(distribution.rate.dtype)


@to_noise.register
def _(distribution: Poisson, value: Tensor) -> Tensor:
    low = torch.where(value > 0, _top_of((value.double() - 1).clamp(min=0), distribution.rate), -FAR)
    return _draw_between(low, _top_of(value, distribution.rate))


@sample_noise.register
def _(distribution: OrderedLogistic, shape: torch.Size) -> Tensor:
    return normal(shape, distribution.predictor.new_empty((), dtype=torch.float64))


def _level_edges(distribution: OrderedLogistic) -> Tensor:
    """Return the noises at which one level gives way to the next, on a last axis."""
    logits = (distribution.cutpoints.double() - distribution.predictor.double()[..., None]).detach()
    return normal_quantile(logits.sigmoid(), (-logits).sigmoid())


@from_noise.register
def _(distribution: OrderedLogistic, noise: Tensor) -> Tensor:
    return (noise[..., None] > _level_edges(distribution)).sum(-1)


@to_noise.register
def _(distribution: OrderedLogistic, value: Tensor) -> Tensor:
    edges = _level_edges(distribution)
    is_below = torch.arange(edges.shape[-1], device=edges.device) < value[..., None]
    return _draw_between(torch.where(is_below, edges, -FAR).amax(-1), torch.where(is_below, FAR, edges).amin(-1))


def _logits(distribution: Categorical) -> Tensor:
    logits = distribution.logits.detach().double()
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
    logits = _logits(distribution)
    if noise.shape[-1:] != logits.shape[-1:]:
        raise ValueError(
            f"The noise of a choice among {logits.shape[-1]} categories needs a last axis of that size, "
            f"but its shape is {tuple(noise.shape)}."
        )
    return (logits + noise).argmax(-1)


@to_noise.register
def _(distribution: Categorical, value: Tensor) -> Tensor:
    # Gumbel-max is a race of exponential clocks. The winner rings first; by memorylessness the rest start afresh then.
    logits, winner = torch.broadcast_tensors(_logits(distribution), value[..., None])
    clocks = _exponentials(logits.shape, logits)
    first = clocks.gather(-1, winner[..., :1].long())
    won = winner == torch.arange(logits.shape[-1], device=logits.device)
    return -torch.where(won, first.log() + logits, (clocks + first * logits.exp()).log())


# Pyro's versions only compute the same log-probability faster.
share_rule(pyro.distributions.Categorical, Categorical)
share_rule(pyro.distributions.Poisson, Poisson)
