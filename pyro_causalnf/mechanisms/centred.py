"""The mechanism of a numeric node whose noise changes shape with its parents, with its mean set right."""

from collections.abc import Mapping

from torch import Tensor

from pyro_causalnf.mechanisms.base import Mechanism
from pyro_causalnf.mechanisms.numeric import Numeric, Staged
from pyro_causalnf.mechanisms.stages import Standardise

__all__ = ["Centred"]


class Centred(Mechanism):
    """`base` with its noise shifted by the mean of `error`, a least-squares fit to what the mean of `base` leaves.

    A varying shape is only ever approximate, and the likelihood will trade a biased mean for well-placed edges.
    Shifting the noise, not the value, leaves the edges and modes where they are.
    """

    def __init__(self, base: Numeric, error: Numeric) -> None:
        super().__init__(base.parents, base.domain)
        self.base = base
        self.error = error

    def forward(self, values: Mapping[str, Tensor]) -> Staged:
        # Unbounded, the shift would run into the noise's long tails off the data.
        law, shift = self.base(values), self.error(values).mean.clamp(-1, 1)
        return type(law)([*law.stages, Standardise(shift, shift.new_zeros(()))], self.domain, law.batch_shape, shift)

    def describe(self) -> str:
        return self.base.describe()
