"""The mechanism of a binary or ordinal node whose parents shift all its levels together."""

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

    def function(self) -> tuple[Tensor, Tensor]:
        """Return the cutpoints, and for each level log(1 - exp(-width))."""
        gaps = self.weight.exp()
        return pad(gaps.cumsum(0), (1, 0)), pad((-torch.expm1(-gaps)).log(), (1, 1))

    def forward(self, index: Tensor) -> Tensor:
        return self.function()[0][index]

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

    def distribution(self, batch_shape: torch.Size, location: Tensor, cutpoints: tuple[Tensor, Tensor]) -> Levels:
        cuts, log_widths = cutpoints
        margins = cuts - location[..., None]
        log_below = logsigmoid(margins)
        # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)), which loses no digits.
        logits = pad(log_below, (0, 1)) + pad(log_below - margins, (1, 0)) + log_widths
        return over_levels(logits, self.domain, batch_shape)

    def describe(self) -> str:
        return f"{self.location.describe()} logit" if self.parents else "frequencies"
