"""The distribution functions of univariate distributions that are built from others."""

import math
from collections.abc import Callable
from typing import Any

import pyro.distributions
import torch
from pyro.distributions import FoldedDistribution, MaskedMixture, ZeroInflatedDistribution
from torch import Tensor
from torch.distributions import MixtureSameFamily, TransformedDistribution
from torch.nn.functional import logsigmoid
from torch.special import log_ndtr

from pyro_causalnf.noise.counts import log_odds, tabulated
from pyro_causalnf.noise.gumbel import logits_of
from pyro_causalnf.noise.normal import normal_log_mass
from pyro_causalnf.noise.protocol import no_rule, register
from pyro_causalnf.noise.rank import NEVER, ByRank, Cdf, cdf_of, probit_of, solve
from pyro_causalnf.noise.unlisted import inside
from pyro_causalnf.noise.wrappers import bijections

__all__ = ["either", "mixture"]

_Function = Callable[[Tensor], Tensor]


def _sides(probit: Tensor) -> tuple[Tensor, Tensor]:
    return log_ndtr(probit), log_ndtr(-probit)


def mixture(log_weights: Tensor, parts: Cdf) -> Cdf:
    """Mix the distributions on a last axis."""
    log_weights = log_weights.double().log_softmax(-1)

    def mixed(probit: _Function) -> _Function:
        return lambda value: probit_of(
            *((log_weights + side).logsumexp(-1) for side in _sides(probit(value[..., None])))
        )

    def quantile(noise: Tensor) -> Tensor:
        ends = parts.quantile(noise.detach()[..., None])
        return solve(mixed(parts.probit), noise, ends.amin(-1), ends.amax(-1), parts.is_count)

    return Cdf(mixed(parts.probit), quantile, parts.like, parts.below and mixed(parts.below), parts.is_count)


def either(mask: Tensor, first: Cdf, second: Cdf) -> Cdf:
    """Take the first distribution where the mask is set, and the second elsewhere."""

    def chosen(one: _Function, other: _Function) -> _Function:
        return lambda x: torch.where(mask, one(x), other(x))

    has_atoms = first.below is not None or second.below is not None
    return Cdf(
        chosen(first.probit, second.probit),
        chosen(first.quantile, second.quantile),
        first.like if first.like.is_floating_point() else second.like,
        chosen(first.below or first.probit, second.below or second.probit) if has_atoms else None,
        first.is_count and second.is_count,
    )


@cdf_of.register
def _(distribution: MixtureSameFamily) -> Cdf:
    return mixture(logits_of(distribution.mixture_distribution), cdf_of(distribution.component_distribution))


@cdf_of.register
def _(distribution: MaskedMixture) -> Cdf:
    return either(vars(distribution)["mask"], cdf_of(distribution.component1), cdf_of(distribution.component0))


@cdf_of.register
def _(distribution: pyro.distributions.LogNormalNegativeBinomial) -> Cdf:
    return mixture(distribution.log_weights, cdf_of(distribution.nb_dist))


@cdf_of.register
def _(distribution: pyro.distributions.Delta) -> Cdf:
    if distribution.event_shape:
        no_rule(distribution)
    return tabulated(distribution.v.new_zeros(1), distribution.v, distribution.v[..., None])


@cdf_of.register
def _(distribution: pyro.distributions.Empirical) -> Cdf:
    if distribution.event_shape:
        no_rule(distribution)
    values, order = distribution.enumerate_support().sort(-1)
    return tabulated(distribution.log_weights.gather(-1, order), values, values)


@cdf_of.register
def _(distribution: ZeroInflatedDistribution) -> Cdf:
    base, logit = cdf_of(distribution.base_dist), log_odds(distribution, "gate", "gate_logits")
    log_gate, log_rest = logsigmoid(logit), logsigmoid(-logit)

    def inflated(probit: Tensor, has_zero: Tensor) -> Tensor:
        below, above = (log_rest + side for side in _sides(probit))
        return probit_of(
            torch.where(has_zero, below.logaddexp(log_gate), below),
            torch.where(has_zero, above, above.logaddexp(log_gate)),
        )

    def quantile(noise: Tensor) -> Tensor:
        # On either side of the zeros, the mass beyond a value is all the base's.
        below, above = ((side - log_rest).clamp(max=-1e-300) for side in _sides(noise))
        upper = base.quantile(probit_of((-above.expm1()).log(), above)).clamp(min=0)
        if getattr(distribution.support, "lower_bound", None) == 0:
            return torch.where(above < -1e-300, upper, 0)
        lower = base.quantile(probit_of(below, (-below.expm1()).log())).clamp(max=0)
        return torch.where(above < -1e-300, upper, 0) + torch.where(below < -1e-300, lower, 0)

    return Cdf(
        lambda value: inflated(base.probit(value), value >= 0),
        quantile,
        base.like,
        lambda value: inflated((base.below or base.probit)(value), value > 0),
        base.is_count,
    )


@cdf_of.register
def _(distribution: FoldedDistribution) -> Cdf:
    base = cdf_of(distribution.base_dist)

    def folded(left: _Function, right: _Function) -> _Function:
        def probit(value: Tensor) -> Tensor:
            low, high = left(-value), right(value)
            return torch.where(
                value < 0, -NEVER, probit_of(normal_log_mass(low, high), log_ndtr(low).logaddexp(log_ndtr(-high)))
            )

        return probit

    probit = folded(base.below or base.probit, base.probit)

    def quantile(noise: Tensor) -> Tensor:
        # Neither tail alone may hold more than the mass above the value, and one holds at least half of it.
        half = log_ndtr(-noise.detach()) - math.log(2)
        reach = torch.stack([noise.detach(), -probit_of(half, torch.zeros_like(half))])
        reach = reach.reshape(2, *[1] * (len(distribution.batch_shape) - noise.dim()), *noise.shape)
        least, most = torch.maximum(base.quantile(reach), -base.quantile(-reach)).clamp(min=0)
        return solve(probit, noise, least, most, base.is_count)

    return Cdf(probit, quantile, base.like, base.below and folded(base.probit, base.below), base.is_count)


def _transformed(base: Cdf, transform: Any) -> Cdf:
    sign = torch.as_tensor(transform.sign, device=base.like.device)

    def through(rising: _Function, falling: _Function) -> _Function:
        def probit(value: Tensor) -> Tensor:
            value, side = inside(transform.codomain, value)
            point = transform.inv(value)
            inner = rising(point) * sign if rising is falling else torch.where(sign > 0, rising(point), -falling(point))
            return torch.where(side == 0, inner, side * NEVER)

        return probit

    probit, below = through(base.probit, base.below or base.probit), base.below and through(base.below, base.probit)
    return Cdf(probit, lambda noise: transform(base.quantile(sign * noise)), base.like, below)


@cdf_of.register
def _(distribution: TransformedDistribution) -> Cdf:
    if distribution.event_shape:
        no_rule(distribution)
    cdf = cdf_of(distribution.base_dist)
    for transform in bijections(distribution):
        for part in getattr(transform, "parts", [transform]):
            try:
                cdf = _transformed(cdf, part)
            except NotImplementedError:
                no_rule(distribution, f", since {type(part).__name__} has no `sign` to say whether it rises or falls")
    return cdf


register(FoldedDistribution, ByRank())
