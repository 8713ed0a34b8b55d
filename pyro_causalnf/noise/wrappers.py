"""Noise for distributions built on another: it is the inner one's noise."""

from typing import Any

import numpy as np
import torch
from pyro.contrib.zuko import ZukoToPyro
from pyro.distributions import Delta, MaskedDistribution
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch.distributions import Distribution, Independent, Transform, TransformedDistribution

from pyro_causalnf.noise.deferred import Deferred
from pyro_causalnf.noise.protocol import from_noise, sample_noise, to_noise
from pyro_causalnf.noise.rank import cdf_of

__all__ = ["WRAPPERS", "bijections", "innermost", "representative", "spread", "unwrapped"]

WRAPPERS = (MaskedDistribution, ExpandedDistribution, Deferred)
"""The distributions that change neither the values nor the event shape of their `base_dist`."""


def unwrapped(distribution: Any) -> Distribution:
    """Strip the wrappers that change neither the values nor the event shape."""
    while isinstance(distribution, WRAPPERS):
        distribution = distribution.base_dist
    if not isinstance(distribution, ZukoToPyro):
        return distribution
    inner: Any = distribution.dist
    # A zuko flow holds its transform from values to noise. Importing zuko for its class would change global settings.
    is_flow = hasattr(inner, "transform") and hasattr(inner, "base")
    return TransformedDistribution(inner.base, inner.transform.inv, validate_args=False) if is_flow else inner


def innermost(distribution: Any) -> Distribution:
    """Also strip `to_event`, which leaves the distribution of each independent entry."""
    distribution = unwrapped(distribution)
    return innermost(distribution.base_dist) if isinstance(distribution, Independent) else distribution


def representative(distribution: Any) -> Distribution:
    """Return an unwrapped distribution of the same family and support, without computing a deferred one in full."""
    return unwrapped(distribution.example if isinstance(distribution, Deferred) else distribution)


def spread(distribution: Distribution, value: Tensor) -> Tensor:
    shape = distribution.batch_shape + distribution.event_shape
    return value if value.shape == shape else value.expand(np.broadcast_shapes(value.shape, shape))


def _inner(wrapper: Any) -> Distribution:
    return unwrapped(wrapper) if isinstance(wrapper, ZukoToPyro) else wrapper.base_dist


for _wrapper in (*WRAPPERS, ZukoToPyro):
    sample_noise.register(_wrapper, lambda outer, shape: sample_noise(_inner(outer), shape))
    from_noise.register(_wrapper, lambda outer, noise: from_noise(_inner(outer), noise))
    to_noise.register(_wrapper, lambda outer, value: to_noise(_inner(outer), spread(outer, value)))
    cdf_of.register(_wrapper, lambda outer: cdf_of(_inner(outer)))


@sample_noise.register
def _(distribution: Independent, shape: torch.Size) -> Tensor:
    reinterpreted = distribution.event_shape[: distribution.reinterpreted_batch_ndims]
    return sample_noise(distribution.base_dist, torch.Size((*shape, *reinterpreted)))


from_noise.register(Independent, lambda outer, noise: from_noise(outer.base_dist, noise))
to_noise.register(Independent, lambda outer, value: to_noise(outer.base_dist, value))


def bijections(distribution: TransformedDistribution) -> list[Transform]:
    for transform in distribution.transforms:
        if not transform.bijective:
            raise TypeError(
                f"The noise of a {type(distribution).__name__} cannot be recovered through {type(transform).__name__}, "
                "which is not bijective. Write a distribution class for the site and register it with "
                "cnf.noise.sample_noise, from_noise and to_noise."
            )
    return distribution.transforms


@sample_noise.register
def _(distribution: TransformedDistribution, shape: torch.Size) -> Tensor:
    return sample_noise(distribution.base_dist, shape)


@from_noise.register
def _(distribution: TransformedDistribution, noise: Tensor) -> Tensor:
    value = from_noise(distribution.base_dist, noise)
    for transform in bijections(distribution):
        value = transform(value)
    return value


@to_noise.register
def _(distribution: TransformedDistribution, value: Tensor) -> Tensor:
    for transform in reversed(bijections(distribution)):
        value = transform.inv(value)
    return to_noise(distribution.base_dist, value)


# A deterministic site ignores its noise.
sample_noise.register(Delta, lambda delta, shape: delta.v.new_zeros(shape))
from_noise.register(Delta, lambda delta, noise: delta.v)
to_noise.register(Delta, lambda delta, value: delta.v.new_zeros(value.shape[: value.dim() - delta.event_dim]))
