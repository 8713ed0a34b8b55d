"""Each leaf's log-density, with per-row quantities whose gradients' outer products sum to its curvature."""

import math
from functools import singledispatch

import torch
from torch import Tensor

from pyro_causalnf.mechanisms.cumulative import Cumulative, level_log_mass
from pyro_causalnf.mechanisms.leaf import Leaf
from pyro_causalnf.mechanisms.numeric import Continuous, Numeric
from pyro_causalnf.mechanisms.scalar import normal_log_density, normal_log_mass
from pyro_causalnf.training.node.rows import Rows

__all__ = ["log_density_and_factors"]


@singledispatch
def log_density_and_factors(leaf: Leaf, rows: Rows) -> tuple[Tensor, list[Tensor]]:
    """Return the log-density of each row, as the node's Pyro site has it, and the factors of its curvature."""
    raise TypeError(f"A {type(leaf).__name__} cannot be fitted by Gauss-Newton.")


@log_density_and_factors.register
def _(leaf: Numeric, rows: Rows) -> tuple[Tensor, list[Tensor]]:
    distribution = leaf(rows.parents)
    if isinstance(distribution, Continuous):
        # For any increasing flow to a normal, the Fisher information is E[du du' + dl dl'], with l its log-slope.
        noise, log_slope = distribution.normalise(rows.value)
        return normal_log_density(noise) + log_slope, [noise, log_slope]

    # An interval tells as much as a point when it is narrow, and less as the noise inside it spreads.
    low, high = distribution.noise_interval(rows.value)
    log_mass = normal_log_mass(low, high)
    with torch.no_grad():
        at_low, at_high = ((normal_log_density(end) - log_mass).clamp(max=30).exp() for end in (low, high))
        exact = (at_low - at_high).square() + high * at_high - low * at_low
        information = torch.where(high - low < 0.1, 1.0, exact.clamp(1e-6, 1)).sqrt()
        share = (at_high + 1e-30) / (at_low + at_high + 2e-30)
    width = (high - low).clamp(min=math.ulp(1.0))
    return log_mass, [information * torch.lerp(low, high, share), information * width.log()]


@log_density_and_factors.register
def _(leaf: Cumulative, rows: Rows) -> tuple[Tensor, list[Tensor]]:
    last = len(leaf.domain.levels) - 1
    codes = torch.bucketize(rows.value.contiguous(), rows.value.new_tensor(leaf.domain.levels))
    location = leaf.location(*leaf.inputs(rows.parents))
    low, high = leaf.cutpoints((codes - 1).clamp(min=0)), leaf.cutpoints(codes.clamp(max=last - 1))
    has_low, has_high = codes > 0, codes < last
    gap = torch.where(has_low & has_high, high - low, 40.0)
    low, high = low - location, high - location
    log_mass = level_log_mass(torch.where(has_low, low, -torch.inf), torch.where(has_high, high, torch.inf), gap)
    factors = [end * (has / 2 / (end / 2).cosh()).detach() for end, has in ((low, has_low), (high, has_high))]
    return log_mass, [*factors, gap / 2 / (gap / 2).sinh().detach()] if last > 1 else factors
