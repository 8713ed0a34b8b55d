"""Any mechanism's distribution as a function of standard normal coordinates, and as a likelihood."""

import math
from contextlib import suppress
from functools import singledispatch
from typing import Any

import torch
from pyro.distributions import Delta
from torch import Tensor
from torch import distributions as dist

from pyro_causalnf.interventions import support_of
from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.mechanisms.scalar.distribution import MonotoneDistribution, normal_log_density, normal_log_mass
from pyro_causalnf.mechanisms.scalar.inflated import WithAtom
from pyro_causalnf.noise import from_noise, sample_noise, unwrapped
from pyro_causalnf.noise.normal import FAR, normal_cdf

__all__ = ["NO_QUANTILE", "log_likelihood", "point_width", "propose", "quantile", "smooth_coordinates"]

NO_QUANTILE = (NotImplementedError, TypeError)

# A point mass is scored as a normal this narrow, plus this share of its size: well above float64's rounding.
_POINT_WIDTH, _RELATIVE_POINT_WIDTH = 1e-9, 1e-11
# In such widths: a value this near is on the point and has its mass, and one this far contradicts it.
_ON_POINT, _OFF_POINT = 1e-4, 10.0


@singledispatch
def quantile(distribution: dist.Distribution, score: Tensor) -> Tensor:
    """Return the value whose normal score is given. Raises one of `NO_QUANTILE` for a family without such a map."""
    _require_noise_rule(distribution)
    return distribution.icdf(normal_cdf(score).clamp(2**-53, 1 - 2**-53))


for _family in (MonotoneDistribution, dist.Normal, dist.MultivariateNormal, dist.Gamma, dist.Beta, dist.StudentT):
    quantile.register(_family, from_noise)
quantile.register(Delta, lambda point, score: point.v + torch.zeros_like(score))
quantile.register(dist.Independent, lambda outer, score: quantile(unwrapped(outer.base_dist), score))


@quantile.register
def _(distribution: dist.TransformedDistribution, score: Tensor) -> Tensor:
    if distribution.base_dist.event_shape.numel() != distribution.event_shape.numel():
        raise NotImplementedError
    _require_noise_rule(distribution)
    return dist.ComposeTransform(distribution.transforms)(quantile(unwrapped(distribution.base_dist), score))


def _require_noise_rule(distribution: dist.Distribution) -> None:
    """A subclass that has another distribution than its family has no rule, and its inherited `icdf` is wrong too."""
    sample_noise(distribution, torch.Size())


def smooth_coordinates(domain: Domain) -> list[bool]:
    """Say, for each coordinate of a node, whether its value moves smoothly with it.

    A continuous node with atoms has a second one, which chooses between them and the rest.
    """
    is_continuous = domain.kind == "continuous"
    return [True, False] if is_continuous and domain.atoms else [is_continuous] * math.prod(domain.shape)


def propose(
    distribution: dist.Distribution, domain: Domain, scores: Tensor, evenness: float
) -> tuple[Tensor, Tensor | None]:
    """Turn normal scores, blocks by coordinates by particles, into values.

    Where the values do not follow the distribution itself, also return the log of its probability over theirs.
    """
    inner, support = unwrapped(distribution), support_of(distribution)
    levels, score = domain.levels, scores[:, : math.prod(domain.shape)].mT.reshape(len(scores), -1, *domain.shape)
    if domain.kind == "continuous" and isinstance(inner, WithAtom):
        return _atom_or_rest(inner, normal_cdf(scores[:, 1]), score, evenness)
    if levels or isinstance(inner, dist.Bernoulli | dist.Categorical):
        listed = score.new_tensor(levels) if levels else inner.enumerate_support(expand=False).flatten()
        return _level(distribution, listed, score, evenness)
    with suppress(*NO_QUANTILE):
        return quantile(inner, score), None
    with suppress(NotImplementedError):
        if support.is_discrete and hasattr(support, "lower_bound"):
            return _count(inner, score)
    # A fresh draw is a valid proposal for any family, though never a small move.
    return distribution.expand(score.shape[:2]).sample(), None


def _atom_or_rest(distribution: Any, rank: Tensor, score: Tensor, evenness: float) -> tuple[Tensor, Tensor]:
    if not isinstance(distribution, WithAtom):
        return quantile(distribution, score), torch.zeros_like(score)
    chance = distribution.log_atom.exp() * (1 - evenness) + evenness / 2
    rest, correction = _atom_or_rest(distribution.rest, (rank - chance) / (1 - chance), score, evenness)
    correction += distribution.log_rest - (-chance).log1p()
    is_rest = rank > chance
    return rest.where(is_rest, distribution.atom), correction.where(is_rest, distribution.log_atom - chance.log())


def _level(distribution: dist.Distribution, levels: Tensor, score: Tensor, evenness: float) -> tuple[Tensor, Tensor]:
    """Give the share `evenness` to all levels alike, so that none is too rare to be tried."""
    log_probs = log_likelihood(distribution, levels.view(-1, 1, 1))[0].to(score)
    chances = log_probs.exp() * (1 - evenness) + evenness / len(levels)
    ends, rank = chances[:-1].cumsum(0), normal_cdf(score)
    # A root's chances are the same for all particles, and it may have thousands of levels.
    codes = torch.bucketize(rank.contiguous(), ends.flatten()) if ends.numel() == len(ends) else (ends < rank).sum(0)
    return levels.to(score)[codes], (log_probs - chances.log()).expand(-1, *codes.shape).gather(0, codes[None])[0]


def _count(distribution: Any, score: Tensor) -> tuple[Tensor, Tensor]:
    """Round a long-tailed number with about the count's mean and spread."""
    centre, scale = distribution.mean.double(), distribution.stddev.double() * 1.5 + 0.5
    bounds = (distribution.support.lower_bound, getattr(distribution.support, "upper_bound", math.inf))
    lower, upper = (torch.as_tensor(bound).to(score) for bound in bounds)
    value = (centre + scale * (score / 1.5).sinh()).round().clamp(lower, upper)
    low, high = (((value + edge - centre) / scale).asinh() * 1.5 for edge in (-0.5, 0.5))
    log_chance = normal_log_mass(low.where(value > lower, -FAR), high.where(value < upper, FAR))
    return value, distribution.log_prob(value) - log_chance


def log_likelihood(distribution: dist.Distribution, value: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the log-probability of a value, and for a point mass also where the value contradicts it."""
    if isinstance(point := unwrapped(distribution), Delta):
        width = point_width(value)
        gap, rows = (value - point.v).abs() / width, max(value.dim(), point.v.dim()) - point.event_dim
        score = normal_log_density(gap, -width.log()).masked_fill(gap < _ON_POINT, 0)
        return score[..., None].flatten(rows).sum(-1), (gap > _OFF_POINT)[..., None].flatten(rows).any(-1)
    # A distribution that checks its arguments would raise, and a particle that misses its support is no mistake.
    if distribution._validate_args and not (possible := support_of(distribution).check(value)).all():
        stand_in = torch.where(possible[(..., *[None] * len(distribution.event_shape))], value, distribution.sample())
        return distribution.log_prob(stand_in).masked_fill(~possible, -math.inf), None
    return distribution.log_prob(value), None


def point_width(value: Tensor) -> Tensor:
    return _POINT_WIDTH + _RELATIVE_POINT_WIDTH * value.abs()
