"""A user's own distribution, conditional distribution or flow, seen as a part."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from pyro.distributions import ConditionalDistribution, ConditionalTransform
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal, Transform, TransformedDistribution

from pyro_causalnf.estimators.backdoor.parts.base import Part

__all__ = ["Adapter"]

_CONTAINERS = (Distribution, Transform, ConditionalDistribution, ConditionalTransform)


class Adapter(Part):
    """Wraps a distribution, a transform of standard normal noise, or anything that maps a context to either.

    That covers `CausalFlow`, Pyro's conditional distributions and transforms, zuko's flows, modules and functions.
    The wrapped object sees flat rows in the data's own units, in the dtype of its weights.

    >>> Adapter(lambda context: Normal(2 * context, 1.0), 3, 3)(torch.zeros(5, 3)).sample().shape
    torch.Size([5, 3])
    """

    learning_rate = 5e-3
    batch_size = 256

    def __init__(self, given: Any, features: int, context_features: int) -> None:
        super().__init__(features, context_features)
        if not (callable(given) or isinstance(given, _CONTAINERS)):
            raise TypeError(f"A part must be a name, a distribution, a flow or a function, not {given!r:.60}.")
        # In a tuple, so that a module is registered only once, among the others.
        self._given = (given,)
        self.holders = nn.ModuleList(_modules_in(given, set()))

    @torch.no_grad()
    def start(self, value: Tensor, context: Tensor) -> None:
        self.has_rsample = self._distribution(context[:2], context[:2].shape[:-1]).has_rsample

    def describe(self) -> str:
        return type(self._given[0]).__name__

    def log_prob(self, value: Tensor, context: Tensor) -> Tensor:
        distribution = self._distribution(context, torch.broadcast_shapes(value.shape[:-1], context.shape[:-1]))
        value = value.to(self._dtype)
        # An encoder may propose values outside a bounded prior. They have no weight, and must not fail validation.
        with suppress(NotImplementedError):
            if distribution.support is not None and not (inside := distribution.support.check(value)).all():
                value = torch.where(inside[..., None], value, distribution.sample())
                return distribution.log_prob(value).double().masked_fill(~inside, -torch.inf)
        return distribution.log_prob(value).double()

    def sample(self, context: Tensor, shape: torch.Size) -> Tensor:
        distribution = self._distribution(context, shape)
        return (distribution.rsample() if distribution.has_rsample else distribution.sample()).double()

    @property
    def _dtype(self) -> torch.dtype:
        weights = (tensor for tensor in chain(self.parameters(), self.buffers()) if tensor.is_floating_point())
        return next((tensor.dtype for tensor in weights), torch.get_default_dtype())

    def _distribution(self, context: Tensor, shape: torch.Size) -> Distribution:
        (distribution,), context = self._given, context.to(self._dtype).expand(*shape, -1)
        arguments = [context] if self.context_features else []
        if hasattr(distribution, "distribution"):
            distribution = distribution.distribution(*arguments)
        elif hasattr(distribution, "condition") and not isinstance(distribution, Distribution):
            distribution = distribution.condition(context)
        elif not isinstance(distribution, Distribution | Transform):
            distribution = distribution(*arguments)
        elif arguments:
            raise TypeError(f"A {type(distribution).__name__} reads no context, so it can only be the prior.")
        if isinstance(distribution, Transform):
            noise = Independent(Normal(context.new_zeros(self.features), 1.0), 1)
            distribution = TransformedDistribution(noise, distribution)
        if not isinstance(distribution, Distribution):
            raise TypeError(f"{self.describe()} must give a distribution, but gave a {type(distribution).__name__}.")
        if not distribution.event_shape and distribution.batch_shape[-1:] in ((), (self.features,)):
            distribution = Independent(distribution.expand((*shape, self.features)), 1)
        if distribution.event_shape != (self.features,):
            raise ValueError(
                f"{self.describe()} must give a distribution over rows of {self.features} numbers, on a last axis, "
                f"but its shape is {tuple(distribution.batch_shape)} + {tuple(distribution.event_shape)}."
            )
        return distribution if distribution.batch_shape == shape else distribution.expand(shape)


def _modules_in(item: object, seen: set[int]) -> Iterator[nn.Module]:
    """Find the modules that hold an object's weights. Pyro's transformed distributions are not modules themselves."""
    if id(item) in seen:
        return
    seen.add(id(item))
    if isinstance(item, nn.Module):
        yield item
    elif isinstance(item, (*_CONTAINERS, list, tuple)):
        for inner in item if isinstance(item, list | tuple) else vars(item).values():
            yield from _modules_in(inner, seen)
