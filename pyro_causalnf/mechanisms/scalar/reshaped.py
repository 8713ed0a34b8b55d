"""The mechanism of a continuous node whose location is its mean, whatever the shape of its noise."""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from pyro_causalnf.mechanisms.memo import until_changed
from pyro_causalnf.mechanisms.scalar.counterfactual import staged_counterfactual
from pyro_causalnf.mechanisms.scalar.numeric import Numeric, Staged
from pyro_causalnf.mechanisms.scalar.regression import Regression, SearchedMechanism
from pyro_causalnf.mechanisms.scalar.stages import Stage
from pyro_causalnf.saving import saved_as

__all__ = ["Reshaped"]


@saved_as("Reshaped")
class Reshaped(SearchedMechanism):
    """`base` is fitted as if the noise were normal; `noise`, which has no parents, to the noise that it leaves.

    Fitted together with heavy tails, a location follows the middle of the rows, and so misses a cause that moves
    the mean through the tails. Fitting them apart costs little where the noise is nearly normal.
    """

    counterfactual_shortcut = staged_counterfactual

    def __init__(self, base: Numeric, noise: Numeric) -> None:
        super().__init__(base.parents, base.domain)
        self.base = base
        self.noise = noise

    def forward(self, values: Mapping[str, Tensor]) -> Staged:
        return self.base(values).followed_by(_stages(self.noise))

    def regressions(self) -> Iterator[Regression]:
        yield from self.base.regressions()
        yield self.noise, self.base.spread_noise

    def describe(self) -> str:
        return self.base.describe().replace("normal noise", self.noise.describe())


@until_changed
def _stages(noise: Numeric) -> Sequence[Stage]:
    return noise({}).stages
