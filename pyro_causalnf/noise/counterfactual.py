"""The counterfactual rule: abduct a node's noise from what happened, and apply it to the node's new distribution."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.noise.deferred import Deferred
from pyro_causalnf.noise.protocol import from_noise, to_noise

__all__ = ["Factual"]


@dataclass
class Factual:
    """What happened at one node: its distribution and its value. The noise is abducted only if something needs it."""

    name: str
    distribution: Distribution
    value: Tensor

    @cached_property
    def noise(self) -> Tensor:
        """A draw from the noise's posterior. Assign to it to use one that was drawn before."""
        noise = to_noise(self.distribution, self.value)
        if not isinstance(self.distribution, Deferred) and noise.isnan().any():
            raise ValueError(f"The data for {self.name!r} holds values that its distribution cannot produce.")
        return noise

    def under(self, new: Distribution) -> Tensor:
        """Return the value that the node would have had under a new distribution. Untouched rows keep every digit."""
        old = self.distribution
        if isinstance(new, Deferred) and isinstance(old, Deferred) and new.mechanism is old.mechanism:
            if (unchanged := new.same_parents(old)) is None:
                return self.value
            value = (
                new.mechanism.counterfactual_shortcut(self.value, old.parents, new.parents)
                if "noise" not in vars(self)
                else None
            )
            value = from_noise(new, self.noise) if value is None else value
            return _keep_where(unchanged[(..., *[None] * len(new.event_shape))], self.value, value)
        try:
            noise = self.noise
        except TypeError:
            # A site needs no noise rule as long as the intervention does not reach it.
            if all(torch.eq(new.log_prob(x), old.log_prob(x)).all() for x in (self.value, new.sample())):
                return self.value
            raise
        value = from_noise(new, noise)
        # Equal parents give equal bits, so this finds the rows that nothing reached.
        return _keep_where(value == from_noise(old, noise), self.value, value)


def _keep_where(unchanged: Tensor, factual: Tensor, recomputed: Tensor) -> Tensor:
    """The gradient is always the recomputed value's, so that an optimizer can start from the null intervention."""
    factual = factual.to(recomputed.dtype)
    if recomputed.requires_grad:
        factual = factual.detach() + (recomputed - recomputed.detach())
    return torch.where(unchanged, factual, recomputed)
