"""For each kind of mechanism, per-row quantities whose gradients' outer products sum to its curvature."""

import math
from collections.abc import Mapping
from functools import singledispatch
from typing import Any

import torch
from torch import Tensor

from pyro_causalnf.mechanisms.scalar.cumulative import Cumulative
from pyro_causalnf.mechanisms.scalar.distribution import normal_log_density, normal_log_mass
from pyro_causalnf.mechanisms.scalar.numeric import Continuous, Numeric
from pyro_causalnf.mechanisms.scalar.regression import RegressionMechanism

__all__ = ["curvature_factors"]


@singledispatch
def curvature_factors(mechanism: RegressionMechanism, outputs: Mapping[str, Any], value: Tensor) -> list[Tensor]:
    """Return the factors, each a value per row, given the regressors' values and the other components themselves."""
    raise TypeError(f"A {type(mechanism).__name__} cannot be fitted by Gauss-Newton.")


@curvature_factors.register
def _(mechanism: Numeric, outputs: Mapping[str, Any], value: Tensor) -> list[Tensor]:
    distribution = mechanism.distribution(value.shape, **outputs)
    if isinstance(distribution, Continuous):
        # For any increasing flow to a normal u with log-slope l, the Fisher information is E[du du' + dl dl'].
        return list(distribution.normalise(value))

    # An interval tells as much as a point when it is narrow, and less as the noise inside it spreads.
    low, high = distribution.noise_interval(value)
    with torch.no_grad():
        log_mass = normal_log_mass(low, high)
        at_low, at_high = ((normal_log_density(end) - log_mass).clamp(max=30).exp() for end in (low, high))
        exact = (at_low - at_high).square() + high * at_high - low * at_low
        information = torch.where(high - low < 0.1, 1.0, exact.clamp(1e-6, 1)).sqrt()
        share = (at_high + 1e-30) / (at_low + at_high + 2e-30)
    width = (high - low).clamp(min=math.ulp(1.0))
    return [information * torch.lerp(low, high, share), information * width.log()]


@curvature_factors.register
def _(mechanism: Cumulative, outputs: Mapping[str, Any], value: Tensor) -> list[Tensor]:
    # The three terms of a level's log-probability each depend on one of: its low end, its high end, its width.
    last = len(mechanism.domain.levels) - 1
    codes = mechanism.domain.codes(value)
    location, cutpoints = outputs["location"], outputs["cutpoints"]
    low = cutpoints((codes - 1).clamp(min=0)) - location
    high = cutpoints(codes.clamp(max=last - 1)) - location
    has_low, has_high = codes > 0, codes < last
    factors = [end * (has / 2 / (end / 2).cosh()).detach() for end, has in ((low, has_low), (high, has_high))]
    if last > 1:
        gap = torch.where(has_low & has_high, high - low, 40.0)
        factors.append(gap / 2 / (gap / 2).sinh().detach())
    return factors
