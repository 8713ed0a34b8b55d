"""The mechanism of a node that its parents determine."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from pyro_causalnf.mechanisms.base import Values
from pyro_causalnf.mechanisms.domain import Domain
from pyro_causalnf.mechanisms.scalar.counterfactual import staged_counterfactual
from pyro_causalnf.mechanisms.scalar.distribution import ScalarDistribution
from pyro_causalnf.mechanisms.scalar.inflated import WithAtom
from pyro_causalnf.mechanisms.scalar.levels import over_levels
from pyro_causalnf.mechanisms.scalar.numeric import Numeric
from pyro_causalnf.mechanisms.scalar.regression import Regression, SearchedMechanism
from pyro_causalnf.saving import saved_as

__all__ = ["Exact"]

_LOG_CHANCE_OF_MISS = -25.0  # never drawn, but keeps the log-density of a row that breaks the relation finite
_ATOM_WIDTH = 10  # in standard deviations of the rounding error


@saved_as("Exact")
class Exact(SearchedMechanism):
    """A polynomial of the parents, with only rounding error for noise. It snaps to levels and atoms."""

    counterfactual_shortcut = staged_counterfactual

    def __init__(self, domain: Domain, base: Numeric) -> None:
        super().__init__(base.parents, domain)
        self.base = base

    def forward(self, values: Values) -> ScalarDistribution:
        distribution, levels, atoms = self.base(values), self.domain.levels, self.domain.atoms
        if not levels and not atoms:
            return distribution
        value = distribution.from_noise(0.0)
        if levels:
            distances = (self.domain.codes(value)[..., None] - torch.arange(len(levels), device=value.device)).abs()
            return over_levels(_LOG_CHANCE_OF_MISS * distances.to(value.dtype), self.domain, value.shape)
        width = _ATOM_WIDTH * self.base.link.spread * math.exp(self.base.log_scale_range[0])
        for first in reversed(range(len(atoms))):
            is_atom = (value - atoms[first]).abs() < width
            logits = _LOG_CHANCE_OF_MISS * torch.stack([is_atom, ~is_atom], -1).to(value.dtype)
            distribution = WithAtom(logits, distribution, replace(self.domain, atoms=atoms[first:]))
        return distribution

    def regressions(self) -> Iterator[Regression]:
        return iter(())

    def describe(self) -> str:
        return f"exact, {self.base.location.describe()}"
