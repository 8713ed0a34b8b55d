"""The mechanism of a numeric node whose noise changes shape with its parents, with its mean set right."""

from collections.abc import Mapping

from torch import Tensor

from pyro_causalnf.mechanisms.base import BuiltInMechanism
from pyro_causalnf.mechanisms.scalar.counterfactual import staged_counterfactual
from pyro_causalnf.mechanisms.scalar.numeric import Numeric, Staged
from pyro_causalnf.mechanisms.scalar.stages import Standardise
from pyro_causalnf.saving import saved_as

__all__ = ["Centred"]


@saved_as("Centred")
class Centred(BuiltInMechanism):
    """`base` with its noise shifted by the mean of `error`, a least-squares fit to what the mean of `base` leaves.

    A varying shape is only ever approximate, and the likelihood will trade a biased mean for well-placed edges.
    Shifting the noise, not the value, leaves the edges and modes where they are.
    """

    counterfactual_shortcut = staged_counterfactual

    def __init__(self, base: Numeric, error: Numeric) -> None:
        super().__init__(base.parents, base.domain)
        self.base = base
        self.error = error

    def forward(self, values: Mapping[str, Tensor]) -> Staged:
        # Unbounded, the shift would run into the noise's long tails off the data.
        distribution, shift = self.base(values), self.error(values).mean.clamp(-1, 1)
        return type(distribution)(
            [*distribution.stages, Standardise(shift, shift.new_zeros(()))],
            self.domain,
            distribution.batch_shape,
            shift,
        )

    def describe(self) -> str:
        return self.base.describe()
