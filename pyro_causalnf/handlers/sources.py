"""Where a site's value comes from when it is not drawn afresh."""

from dataclasses import dataclass

from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.noise import Factual, from_noise

__all__ = ["FactualSite", "GivenNoise"]


@dataclass
class GivenNoise:
    noise: Tensor

    def under(self, distribution: Distribution) -> Tensor:
        """Return the site's value under this distribution."""
        return from_noise(distribution, self.noise)

    def like(self, distribution: Distribution) -> Tensor:
        """Return a tensor with the shape and dtype of the site's value."""
        return self.under(distribution)


@dataclass
class FactualSite(Factual):
    """What happened at a site. `unchanged` is its distribution in the counterfactual run, if known to be the same."""

    unchanged: Distribution | None = None

    def under(self, new: Distribution) -> Tensor:
        return self.value if new is self.unchanged else super().under(new)

    def like(self, distribution: Distribution) -> Tensor:
        return self.value
