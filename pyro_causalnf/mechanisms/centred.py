"""The mechanism of a continuous node whose noise changes shape with its parents, with its mean set right."""

from collections.abc import Mapping

from torch import Tensor

from pyro_causalnf.mechanisms.base import Mechanism
from pyro_causalnf.mechanisms.numeric import Continuous, Numeric
from pyro_causalnf.mechanisms.stages import Standardise

__all__ = ["Centred"]


class Centred(Mechanism):
    """`base`, shifted by the mean of `error`, which is fitted by least squares to what the mean of `base` leaves.

    A varying shape is only ever approximate, and the likelihood will trade a biased mean for well-placed edges.
    """

    def __init__(self, base: Numeric, error: Numeric) -> None:
        super().__init__(base.parents, base.domain)
        self.base = base
        self.error = error

    def forward(self, values: Mapping[str, Tensor]) -> Continuous:
        law, shift = self.base(values), self.error(values).mean
        return Continuous([Standardise(shift, shift.new_zeros(())), *law.stages], self.domain, law.batch_shape, shift)

    def describe(self) -> str:
        return self.base.describe()
