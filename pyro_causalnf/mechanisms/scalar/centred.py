"""The mechanism of a numeric node whose mean is set right by a second regression."""

import copy
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from pyro_causalnf.mechanisms.base import Values
from pyro_causalnf.mechanisms.scalar.counterfactual import staged_counterfactual
from pyro_causalnf.mechanisms.scalar.numeric import Numeric, Staged
from pyro_causalnf.mechanisms.scalar.regression import Regression, SearchedMechanism
from pyro_causalnf.mechanisms.scalar.stages import Link, Standardise
from pyro_causalnf.saving import saved_as

__all__ = ["Centred", "mean_residual"]

_MAX_SHIFT = 1.0  # in standard deviations of the noise; off the data, more would run into its long tails
_VALUES_AT_ONCE = 2**15  # few enough to stay in the processor's cache
_LEAST_SLOPE = 1e-3  # in standard deviations of the node, for a row whose value hardly moves with its noise


@saved_as("Centred")
class Centred(SearchedMechanism):
    """`base` with its noise shifted by the mean of `error`, so that the node's residuals have mean zero.

    The likelihood will trade a biased mean for well-placed edges and modes. Shifting the noise, not the value, mends
    the mean and leaves those where they are. The shift is fitted by quasi-likelihood (Wedderburn, 1974).
    """

    counterfactual_shortcut = staged_counterfactual

    def __init__(self, base: SearchedMechanism, error: Numeric) -> None:
        super().__init__(base.parents, base.domain)
        self.base = base
        self.error = error

    def forward(self, values: Values) -> Staged:
        shift = self.shift(values)
        return self.base(values).followed_by([Standardise(shift, shift.new_zeros(()))])

    def shift(self, values: Values) -> Tensor:
        return self.error(values).mean.clamp(-_MAX_SHIFT, _MAX_SHIFT)

    def regressions(self) -> Iterator[Regression]:
        yield from self.base.regressions()
        yield self.scoring_step()

    def scoring_step(self) -> Regression:
        """Return the regression that takes the shift one step of Fisher scoring from where it is now."""
        now = Centred(self.base, copy.deepcopy(self.error))
        return self.error, lambda parents, value: now.shift(parents) + mean_residual(now(parents), value)

    def describe(self) -> str:
        return self.base.describe()


def mean_residual(distribution: Staged, value: Tensor) -> Tensor:
    """Return the value less its mean, over the slope of that mean in a shift of the noise."""
    grid, masses = distribution.quadrature()
    # By Stein's lemma the slope is the mean of the value times its noise.
    moments, size = value.new_zeros(2, 1), max(_VALUES_AT_ONCE // max(len(value), 1), 1)
    for noise, mass in zip(grid.split(size), masses.split(size), strict=True):
        moments = moments + torch.stack([mass, mass * noise]) @ distribution.from_noise(noise[:, None])
    # The mean covers only the grid, so a wild value counts as lying at its end.
    (mean, slope), value = moments, value.clamp(*distribution.from_noise(grid[[0, -1], None]))
    return (value - mean) / slope.clamp(min=_LEAST_SLOPE * cast(Link, distribution.stages[0]).spread)
