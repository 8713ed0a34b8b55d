"""Noise by rank: the standard normal that has as much mass below it as the value has. It serves any univariate family.

A value with mass of its own owns an interval of the noise, from which abduction draws. Masses are held as probits,
their standard normal quantiles, in float64: one such number keeps the digits of both tails.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.errors import warn
from pyro_causalnf.noise.normal import inner_rank
from pyro_causalnf.noise.protocol import by_family, from_noise, no_rule, register, sample_noise, to_noise
from pyro_causalnf.noise.special import on_cpu
from pyro_causalnf.seeding import normal, uniform

__all__ = ["NEVER", "UNDERFLOW", "ByRank", "Cdf", "cdf_of", "least_count", "probit_of", "solve"]

NEVER = 1e5
"""The probit of all the mass. It is finite, so that gradients are."""
UNDERFLOW = float(-special.ndtri(np.finfo(np.float64).tiny))
"""The greatest probit that a mass can name without logarithms: 37.5."""

# Bisection alone crosses all of float64 in 64 steps, and every third step of `solve` is one.
_MOST_STEPS = 200
_MOST_SECANTS = 16
_TOLERANCE, _STEEP = 1e-11, 3.0


class Cdf(NamedTuple):
    """A univariate distribution function and its inverse. Both broadcast, and are differentiable where smooth.

    Attributes:
        probit: From any real number to the probit of the mass at or below it.
        quantile: From a probit to the least value that reaches it.
        like: A tensor with the values' dtype and device.
        below: The probit of the mass strictly below a number, if some values have mass of their own.
        is_count: Whether all values are integers.
        ends: A quicker way to `below` and `probit` together, for a value that is possible.
    """

    probit: Callable[[Tensor], Tensor]
    quantile: Callable[[Tensor], Tensor]
    like: Tensor
    below: Callable[[Tensor], Tensor] | None = None
    is_count: bool = False
    ends: Callable[[Tensor], Any] | None = None

    def interval(self, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return the least and the greatest noise that give a value."""
        if self.ends is not None:
            return tuple(self.ends(value))
        high = self.probit(value := value.double())
        return high if self.below is None else self.below(value), high

    def sample_noise(self, shape: torch.Size) -> Tensor:
        # Rounding the noise could change a discrete value.
        return normal(shape, self.like if self.below is None else self.like.new_empty((), dtype=torch.float64))

    def from_noise(self, noise: Tensor) -> Tensor:
        return self.quantile(noise.double()).to(self.like.dtype)

    def to_noise(self, value: Tensor) -> Tensor:
        low, high = self.interval(value)
        if self.below is None:
            noise = high.to(self.like.dtype)
        else:
            rank = inner_rank(uniform(high.shape, high))
            noise = on_cpu(_between, low, high, rank)
            if not self.is_count and (low.requires_grad or high.requires_grad):
                # The draw keeps its rank within the interval as the ends move.
                for end, share in ((low, 1 - rank), (high, rank)):
                    slope = share * ((noise**2 - end**2) / 2).clamp(max=50).exp()
                    noise = noise + slope.detach() * (end - end.detach())
        if not self.is_count and on_cpu(lambda ends: (abs(abs(ends) - UNDERFLOW) < _TOLERANCE).any(), high):
            warn("A value is too far in its distribution's tail for its noise to be recovered exactly.")
        return noise


@by_family
def cdf_of(distribution: Distribution) -> Cdf:
    """Return the distribution function of a univariate distribution, or raise `TypeError`."""
    no_rule(distribution)


class ByRank:
    """The rule of this module. It is the default of every family that has no other."""

    def sample_noise(self, distribution: Distribution, shape: torch.Size) -> Tensor:
        return cdf_of(distribution).sample_noise(shape)

    def from_noise(self, distribution: Distribution, noise: Tensor) -> Tensor:
        return cdf_of(distribution).from_noise(noise)

    def to_noise(self, distribution: Distribution, value: Tensor) -> Tensor:
        return cdf_of(distribution).to_noise(value)


register(object, ByRank())
sample_noise.register(Cdf, Cdf.sample_noise)
from_noise.register(Cdf, Cdf.from_noise)
to_noise.register(Cdf, Cdf.to_noise)


def _between(low: Any, high: Any, rank: Any) -> Any:
    """Return a quantile of the standard normal between two points. Logarithms keep it exact in any tail."""
    side = np.where(low + high > 0, -1.0, 1.0)
    outer, inner = (
        special.log_ndtr(np.minimum(side * low, side * high)),
        special.log_ndtr(side * np.where(side > 0, high, low)),
    )
    rank = np.where(side > 0, rank, 1 - rank)
    noise = side * special.ndtri_exp(inner + np.log(rank + (1 - rank) * np.exp(outer - inner)))
    return np.minimum(np.maximum(noise, np.nextafter(low, np.inf)), high)


def probit_of(log_below: Tensor, log_above: Tensor) -> Tensor:
    """Return the probit with these log-masses on its two sides, computed from the smaller."""
    is_low = log_below < log_above
    log_mass = torch.where(is_low, log_below, log_above).clamp(-(NEVER**2) / 2, math.log(0.5) + 1e-6)
    probit = on_cpu(special.ndtri_exp, log_mass)
    if log_mass.requires_grad:
        mills_ratio = torch.special.erfcx(-probit / 2**0.5) * (math.pi / 2) ** 0.5
        probit = probit + mills_ratio * (log_mass - log_mass.detach())
    return torch.where(is_low, probit, -probit)


def least_count(probit: Callable[[Any], Any], noise: Any, guess: Any) -> Any:
    """Find the least integer whose probit reaches the noise, from a guess, by secants, doubling steps and bisection.

    It works on arrays. Entries that are found are NaN in later calls of `probit`, which makes them cheap.
    """
    noise = np.minimum(np.maximum(noise, 1 - NEVER), NEVER - 1)
    count, low, high = guess + 0 * noise, np.array(-np.inf), np.array(np.inf)
    last = last_found = np.array(np.nan)
    for step in range(_MOST_STEPS):
        found = probit(count)
        is_short = found < noise
        low, high = np.where(is_short, count, low), np.where(found >= noise, count, high)
        is_open = (high - low > 1) & (found == found)
        if not is_open.any():
            break
        trial = count + np.where(is_short, 1, -1) * 2.0**step
        if step:
            trial = np.where((low < trial) & (trial < high), trial, (low + high) // 2)
        if step % 4 and step < _MOST_SECANTS:
            secant = np.ceil(count + (noise - found) * (count - last) / (found - last_found))
            is_sound = (low <= secant) & (secant <= high) & (abs(found) + abs(last_found) < NEVER) & np.isfinite(secant)
            trial = np.where(is_sound, np.minimum(np.maximum(secant, low + 1), high - 1), trial)
        count, last, last_found = np.where(is_open, trial, np.nan), count, found
    return np.where(high < np.inf, high, np.nan) + 0.0


def solve(
    probit: Callable[[Tensor], Tensor], noise: Tensor, low: Tensor, high: Tensor, is_count: bool = False
) -> Tensor:
    """Invert a distribution function between two bounds. The gradient is that of the implicit function."""

    def on_arrays(point: Any) -> Any:
        return probit(torch.as_tensor(np.asarray(point), device=noise.device)).numpy(force=True)

    with torch.no_grad():
        if is_count:
            return on_cpu(lambda z, a, b: least_count(on_arrays, z, (a + b) // 2), noise, low, high)
        root = on_cpu(lambda *arrays: _root(on_arrays, *arrays), noise, low, high)
    if not torch.is_grad_enabled() or not (miss := probit(root) - noise).requires_grad:
        return root
    point = root.clone().requires_grad_()
    (slope,) = torch.autograd.grad(probit(point).sum(), point)
    # At a value with mass of its own the function jumps over the noise, and the value stays.
    return root - (miss - miss.detach()) * torch.where(miss.abs() < 1e-3, 1 / slope, 0).nan_to_num(0, 0, 0)


def _root(probit: Callable[[Any], Any], noise: Any, low: Any, high: Any) -> Any:
    """The Anderson-Bjorck method, which is quick since a probit is nearly a line. Bisection guards it."""
    short, over = probit(low) - noise, probit(high) - noise
    low, high = low + 0 * short, high + 0 * over
    root, is_open, was_short = np.where(short >= 0, low, high), (short < 0) & (over > 0), None
    for step in range(_MOST_STEPS):
        if not is_open.any():
            break
        # A probit falls steeply at a bound, which would hold the secant at the other end.
        point = low + (high - low) / (1 + np.minimum(over, _STEEP) / np.minimum(-short, _STEEP))
        middle = _middle(low, high) if step > 8 else (low + high) / 2
        point = np.where((low < point) & (point < high) & (step < 8 or step % 3 > 0), point, middle)
        miss = probit(point) - noise
        is_short = miss < 0
        gain = 1 - miss / np.where(is_short, short, over)
        weight = np.where(is_short == was_short, np.where(gain > 0, gain, 0.5), 1.0)
        low, short = np.where(is_short, point, low), np.where(is_short, miss, short * weight)
        high, over = np.where(is_short, high, point), np.where(is_short, over * weight, miss)
        root, was_short = np.where(is_open, np.where(abs(miss) < _TOLERANCE, point, high), root), is_short
        is_open = is_open & (abs(miss) >= _TOLERANCE) & (np.nextafter(low, np.inf) < high)
    return root


def _middle(low: Any, high: Any) -> Any:
    """Return the float that has as many floats between it and either end."""
    first, second = (np.sign(end).astype(np.int64) * np.asarray(abs(end)).view(np.int64) for end in (low, high))
    middle = first // 2 + second // 2 + (first & second & 1)
    return np.sign(middle) * np.asarray(abs(middle)).view(np.float64)
