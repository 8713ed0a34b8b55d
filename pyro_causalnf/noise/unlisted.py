"""The distribution function of a family that is not listed, from its own `cdf` or by summing its `log_prob`."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.noise.counts import tabulated
from pyro_causalnf.noise.normal import normal_cdf, normal_quantile
from pyro_causalnf.noise.protocol import no_rule
from pyro_causalnf.noise.rank import NEVER, Cdf, cdf_of, solve
from pyro_causalnf.seeding import seeded

__all__ = ["inside"]

# Counts without an upper bound are listed until their masses fall below exp(-80), or up to the last of these sizes.
_SIZES, _NEGLIGIBLE = (2**6, 2**9, 2**12, 2**16), -80.0
# The error that float32 can leave in the sum of the masses.
_SLACK = 1e-3
_HUGE = 1e38


def inside(support: Any, value: Tensor) -> tuple[Tensor, Tensor]:
    """Replace values beyond a support by one within it. Also returns -1 where they were below it, and 1 where above."""
    low: Any = getattr(support, "lower_bound", None)
    high: Any = getattr(support, "upper_bound", None)
    if low is None and high is None:
        return value, torch.zeros_like(value)
    safe = high - 1 if low is None else low + 1 if high is None else low if support.is_discrete else (low + high) / 2
    is_inside = support.check(value)
    return torch.where(is_inside, value, safe), torch.where(is_inside, 0, (value - safe).sign())


@cdf_of.register(object)
def _(distribution: Distribution) -> Cdf:
    classes = type(distribution).__mro__
    sample, rsample, log_prob, cdf, icdf = (
        next(
            (depth for depth, base in enumerate(classes) if name in vars(base) and base is not Distribution),
            len(classes),
        )
        for name in ("sample", "rsample", "log_prob", "cdf", "icdf")
    )
    # Pyro's base class only declares the methods.
    sampler = min((d for d in (sample, rsample) if d < classes.index(Distribution)), default=log_prob)
    if sampler != log_prob and not distribution.event_shape:
        no_rule(distribution, ", which takes its sampler and its log_prob from different classes")
    if distribution.event_shape:
        no_rule(distribution)
    try:
        support: Any = distribution.support
    except NotImplementedError:
        support = None
    if cdf <= log_prob and cdf < len(classes):
        return _from_cdf(distribution, support, has_icdf=icdf <= cdf)
    if not getattr(support, "is_discrete", False):
        no_rule(distribution)
    return _from_masses(distribution, support)


def _like(distribution: Distribution) -> Tensor:
    try:
        with seeded(0):
            return distribution.sample(torch.Size([0]))
    except (NotImplementedError, RuntimeError, ValueError):
        return next((item for item in vars(distribution).values() if isinstance(item, Tensor)), torch.empty(0))


def _from_cdf(distribution: Distribution, support: Any, has_icdf: bool) -> Cdf:
    like, is_count = _like(distribution), getattr(support, "is_discrete", False)
    rows = like.new_zeros(distribution.batch_shape, dtype=torch.float64)

    def probit(value: Tensor) -> Tensor:
        value, side = inside(support, rows + (value.floor() if is_count else value).nan_to_num())
        mass = distribution.cdf(value).double()
        return torch.where(side == 0, normal_quantile(mass, 1 - mass), side * NEVER)

    def below(value: Tensor) -> Tensor:
        return probit(value.ceil() - 1 if is_count else value - value.detach().abs().clamp(min=1e-290) * 2**-50)

    def quantile(noise: Tensor) -> Tensor:
        if has_icdf:
            return distribution.icdf(rows + normal_cdf(noise).clamp(1e-300, 1 - 2**-53))
        low, high = rows + getattr(support, "lower_bound", -_HUGE), rows + getattr(support, "upper_bound", _HUGE)
        # A count is found by steps of growing size, so it needs only a start.
        return solve(probit, noise, rows, rows, True) if is_count else solve(probit, noise, low, high)

    return Cdf(probit, quantile, like, below, is_count)


def _from_masses(distribution: Distribution, support: Any) -> Cdf:
    like = _like(distribution)
    for size in _SIZES:
        if is_listed := not hasattr(support, "lower_bound"):
            if not distribution.has_enumerate_support:
                no_rule(distribution)
            values = distribution.enumerate_support(expand=False).sort(0).values
        else:
            steps = torch.arange(size, dtype=like.dtype, device=like.device)
            values = support.lower_bound + steps.reshape(-1, *[1] * len(distribution.batch_shape))
        safe, side = inside(support, values)
        logits = distribution.log_prob(safe).masked_fill(side != 0, -torch.inf)
        is_whole = (logits.logsumexp(0).abs() < _SLACK).all()
        if is_listed or (is_whole and (logits[-1] < _NEGLIGIBLE).all()):
            break
    if not is_whole:
        no_rule(distribution, f", whose first {len(values)} masses do not sum to one")
    return tabulated(logits.movedim(0, -1), like, values.movedim(0, -1))
