"""The standard normal as a common scale for noise, accurate in both tails."""

import torch
from torch import Tensor
from torch.special import erfc, log_ndtr, ndtri

__all__ = ["FAR", "in_lower_half", "inner_rank", "normal_between", "normal_cdf", "normal_log_mass", "normal_quantile"]

FAR = 40.0
"""Stands for infinite noise: no float64 probability names so far a quantile, and gradients stay finite."""


def normal_cdf(point: Tensor) -> Tensor:
    """Return the mass below a point. Unlike torch's `ndtr`, this keeps its digits in the lower tail."""
    return erfc(point * -(0.5**0.5)) / 2


def normal_log_mass(low: Tensor, high: Tensor) -> Tensor:
    """Return the log-probability of an interval, accurately in both tails."""
    _, low, high = in_lower_half(low, high)
    log_high = log_ndtr(high)
    return log_high + (-torch.expm1(log_ndtr(low) - log_high)).clamp(min=torch.finfo(low.dtype).tiny).log()


def normal_quantile(below: Tensor, above: Tensor) -> Tensor:
    """Return the point with these masses below and above it, computed from the smaller for accuracy."""
    distance = ndtri(torch.minimum(below, above).clamp(min=torch.finfo(below.dtype).tiny))
    return torch.where(below < above, distance, -distance)


def normal_between(low: Tensor, high: Tensor, rank: Tensor) -> Tensor:
    """Return the quantile `rank` of a standard normal that is known to lie between `low` and `high`."""
    side, low, high = in_lower_half(low, high)
    rank = inner_rank(torch.where(side > 0, rank, 1 - rank))
    noise = ndtri(torch.lerp(normal_cdf(low), normal_cdf(high), rank))
    # Where the mass underflows, nearly all of it lies at the inner end.
    inner_end = high - (high - low).clamp(max=1) * 1e-3
    return side * torch.where((noise > low) & (noise < high), noise, inner_end)


def inner_rank(rank: Tensor) -> Tensor:
    """Keep a rank off the ends of its interval, where rounding could carry it into the next."""
    margin = max(1e-9, 1000 * torch.finfo(rank.dtype).eps)
    return rank.clamp(margin, 1 - margin)


def in_lower_half(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Mirror intervals that lie mostly above zero, where a CDF has no digits left. Returns the sign used too."""
    mirrored = low + high > 0
    side = 1 - 2 * mirrored.to(low.dtype)
    return side, torch.where(mirrored, -high, low), torch.where(mirrored, -low, high)
