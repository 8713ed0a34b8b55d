"""The standard normal as a common scale for noise, accurate in both tails."""

import torch
from torch import Tensor
from torch.special import log_ndtr, ndtri

__all__ = ["in_lower_half", "normal_between", "normal_quantile"]


def normal_quantile(below: Tensor, above: Tensor) -> Tensor:
    """Return the point with these masses below and above it, computed from the smaller for accuracy."""
    distance = ndtri(torch.minimum(below, above).clamp(min=torch.finfo(below.dtype).tiny))
    return torch.where(below < above, distance, -distance)


def normal_between(low: Tensor, high: Tensor, rank: Tensor) -> Tensor:
    """Return the quantile `rank` of a standard normal that is known to lie between `low` and `high`."""
    side, low, high = in_lower_half(low, high)
    rank = torch.where(side > 0, rank, 1 - rank).clamp(1e-9, 1 - 1e-9)
    noise = ndtri(torch.lerp(log_ndtr(low).exp(), log_ndtr(high).exp(), rank))
    # Where the mass underflows, nearly all of it lies at the inner end.
    inner_end = high - (high - low).clamp(max=1) * 1e-3
    return side * torch.where((noise > low) & (noise < high), noise, inner_end)


def in_lower_half(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Mirror intervals that lie mostly above zero, where a CDF has no digits left. Returns the sign used too."""
    mirrored = low + high > 0
    side = 1 - 2 * mirrored.to(low.dtype)
    return side, torch.where(mirrored, -high, low), torch.where(mirrored, -low, high)
