"""Where a site's value comes from when it is not drawn afresh."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.mechanisms.twins import can_carry, carry
from pyro_causalnf.noise import from_noise, keep_where, to_noise
from pyro_causalnf.noise.deferred import Deferred

__all__ = ["Factual", "GivenNoise"]


@dataclass
class GivenNoise:
    noise: Tensor

    def under(self, law: Distribution) -> Tensor:
        """Return the site's value under this distribution."""
        return from_noise(law, self.noise)

    def like(self, law: Distribution) -> Tensor:
        """Return a tensor with the shape and dtype of the site's value."""
        return self.under(law)


@dataclass
class Factual:
    """What happened at a site. Its noise is abducted only if something needs it.

    Attributes:
        unchanged: The site's distribution in the counterfactual run, if that is known to equal `law`.
    """

    name: str
    law: Distribution
    value: Tensor
    unchanged: Distribution | None = None

    @cached_property
    def noise(self) -> Tensor:
        noise = to_noise(self.law, self.value)
        if noise.detach().sum().isnan() and noise.isnan().any():
            raise ValueError(f"The data for {self.name!r} holds values that its distribution cannot produce.")
        return noise

    def under(self, law: Distribution) -> Tensor:
        if law is self.unchanged:
            return self.value
        if isinstance(law, Deferred) and isinstance(self.law, Deferred) and law.mechanism is self.law.mechanism:
            if (moved := law.moved_from(self.law)) is None:
                return self.value
            if can_carry(law.mechanism):
                return keep_where(~moved, self.value, carry(law.mechanism, self.value, self.law.parents, law.parents))
            return keep_where(~moved, self.value, from_noise(law, self.noise))
        try:
            noise = self.noise
        except TypeError:
            # A site needs no noise rule as long as the intervention does not reach it.
            if self._has_same_density(law):
                return self.value
            raise
        recomputed = from_noise(law, noise)
        # Equal parents give equal bits, so this finds the rows that nothing reached.
        return keep_where(recomputed == from_noise(self.law, noise), self.value, recomputed)

    def like(self, law: Distribution) -> Tensor:
        return self.value

    def _has_same_density(self, law: Distribution) -> bool:
        points = (self.value, law.sample())
        return all(torch.eq(law.log_prob(point), self.law.log_prob(point)).all() for point in points)
