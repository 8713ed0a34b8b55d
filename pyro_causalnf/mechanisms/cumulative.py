"""The mechanism of a binary or ordinal node whose parents shift all its levels together."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from pyro_causalnf.mechanisms.domain import Domain
from pyro_causalnf.mechanisms.inputs import Inputs
from pyro_causalnf.mechanisms.leaf import Leaf
from pyro_causalnf.mechanisms.levels import Levels, over_levels
from pyro_causalnf.mechanisms.part import Part
from pyro_causalnf.mechanisms.regressor import Regressor

__all__ = ["Cumulative", "Cutpoints"]


class Cutpoints(Part):
    """Increasing cutpoints that start at zero. The weights are the logs of the gaps between them."""

    def all(self) -> Tensor:
        return pad(self.weight.exp().cumsum(0), (1, 0))

    def forward(self, index: Tensor) -> Tensor:
        return self.all()[index]

    def jacobians(self, inputs: Tensor) -> tuple[Tensor, ...]:
        gap_index = torch.arange(len(self.weight), device=inputs.device)
        return (self.weight.exp()[:, None] * (gap_index[:, None] < inputs),)


class Cumulative(Leaf):
    """P(level <= k) = sigmoid(cutpoint[k] - location(parents)). With two levels, a logistic regression."""

    def __init__(
        self,
        inputs: Inputs,
        domain: Domain,
        location: Regressor,
        cutpoints: Cutpoints,
        posterior_root: Tensor | None = None,
    ) -> None:
        super().__init__(inputs, domain, location, posterior_root)
        self.cutpoints = cutpoints

    def forward(self, values: Mapping[str, Tensor]) -> Levels:
        inputs, batch_shape = self.inputs(values)
        margins = self.cutpoints.all() - self.location(inputs, batch_shape)[..., None]
        log_below = logsigmoid(margins)
        # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)), which loses no digits.
        log_gaps = (-torch.expm1(-self.cutpoints.weight.exp())).log()
        logits = pad(log_below, (0, 1)) + pad(log_below - margins, (1, 0)) + pad(log_gaps, (1, 1))
        return over_levels(logits, self.domain, batch_shape)

    def describe(self) -> str:
        return f"{self.location.describe()} logit" if self.parents else "frequencies"
