"""The mechanism of a continuous node whose location is its mean, whatever the shape of its noise."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from pyro_causalnf.mechanisms.base import Mechanism
from pyro_causalnf.mechanisms.memo import until_changed
from pyro_causalnf.mechanisms.numeric import Continuous, Numeric
from pyro_causalnf.mechanisms.stages import Stage

__all__ = ["Reshaped"]


class Reshaped(Mechanism):
    """`base` is fitted as if the noise were normal; `noise`, which has no parents, to the noise that it leaves.

    Fitted together with heavy tails, a location follows the middle of the rows, and so misses a cause that moves
    the mean through the tails. Fitting them apart costs little where the noise is nearly normal.
    """

    def __init__(self, base: Numeric, noise: Numeric) -> None:
        super().__init__(base.parents, base.domain)
        self.base = base
        self.noise = noise

    def forward(self, values: Mapping[str, Tensor]) -> Continuous:
        law = self.base(values)
        return Continuous([*law.stages, *_stages(self.noise)], self.domain, law.batch_shape, law.like)

    def describe(self) -> str:
        return self.base.describe().replace("normal noise", self.noise.describe())


@until_changed
def _stages(noise: Numeric) -> Sequence[Stage]:
    return noise({}).stages
