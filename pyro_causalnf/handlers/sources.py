"""Where a site's value comes from when it is not drawn afresh."""

from dataclasses import dataclass, replace
from typing import Protocol

from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.noise import Factual, from_noise, sample_noise
from pyro_causalnf.noise.gradients import given_noise
from pyro_causalnf.noise.wrappers import innermost

__all__ = ["AnyValue", "FactualSite", "GivenNoise", "Source", "UnscoredSite"]


class Source(Protocol):
    def under(self, distribution: Distribution, /) -> Tensor:
        """Return the site's value under this distribution."""

    def like(self, distribution: Distribution) -> Tensor:
        """Return a tensor with the shape and dtype of the site's value."""


@dataclass
class GivenNoise:
    name: str
    noise: Tensor

    def under(self, distribution: Distribution) -> Tensor:
        return given_noise(self.name, distribution, self.noise)

    def like(self, distribution: Distribution) -> Tensor:
        return from_noise(distribution, self.noise)


@dataclass
class FactualSite(Factual):
    """What happened at a site. `unchanged` is its distribution in the counterfactual run, if known to be the same."""

    unchanged: Distribution | None = None

    def under(self, new: Distribution) -> Tensor:
        return self.value if new is self.unchanged else self._moved(new)

    def like(self, distribution: Distribution) -> Tensor:
        return self.value

    def _moved(self, new: Distribution) -> Tensor:
        return super().under(new)


class UnscoredSite(FactualSite):
    """An `obs=` under `mask(False)`. It is an input of the model, and says nothing of the site's noise."""

    def _moved(self, new: Distribution) -> Tensor:
        if replace(self, distribution=innermost(self.distribution)).is_same(innermost(new)):
            return self.value
        rows = self.value.shape[: self.value.dim() - len(new.event_shape)]
        return GivenNoise(self.name, sample_noise(new, rows)).under(new)


class AnyValue(FactualSite):
    """A latent site in a run that Pyro makes only to learn shapes."""

    def _moved(self, new: Distribution) -> Tensor:
        return new.sample()
