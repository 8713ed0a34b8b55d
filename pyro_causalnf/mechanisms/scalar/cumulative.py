"""The proportional-odds model of a binary or ordinal node (McCullagh, 1980)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from pyro_causalnf.mechanisms.domain import Domain
from pyro_causalnf.mechanisms.scalar.block import ParameterBlock
from pyro_causalnf.mechanisms.scalar.inputs import Inputs
from pyro_causalnf.mechanisms.scalar.levels import Levels, over_levels
from pyro_causalnf.mechanisms.scalar.regression import RegressionMechanism
from pyro_causalnf.mechanisms.scalar.regressor import Regressor
from pyro_causalnf.saving import saved_as

__all__ = ["Cumulative", "Cutpoints"]

# Normal noise of variance v flattens a logit by 1 / sqrt(1 + this * v) (Zeger, Liang and Albert, 1988).
_FLATTENING = 0.346


@saved_as("Cutpoints")
class Cutpoints(ParameterBlock):
    """Increasing cutpoints that start at zero. The weights are the logs of the distances between them."""

    def function(self) -> tuple[Tensor, Tensor]:
        """Return the cutpoints, and log(1 - exp(-width)) for the width between each two."""
        widths = self.weight.exp()
        return pad(widths.cumsum(0), (1, 0)), (-torch.expm1(-widths)).log()

    def forward(self, index: Tensor) -> Tensor:
        return self.function()[0][index]

    def jacobians(self, inputs: Tensor) -> tuple[Tensor, ...]:
        position = torch.arange(len(self.weight), device=inputs.device)
        return (self.weight.exp()[:, None] * (position[:, None] < inputs),)


@saved_as("Cumulative")
class Cumulative(RegressionMechanism):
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

    def with_effect(self, outputs: Mapping[str, Any], effect: Tensor, doubt: Tensor) -> dict[str, Any]:
        return {"location": outputs["location"] + effect, "slope": (1 + _FLATTENING * doubt).rsqrt()}

    def distribution(
        self, batch_shape: torch.Size, location: Tensor, cutpoints: tuple[Tensor, Tensor], slope: Tensor | None = None
    ) -> Levels:
        cuts, log_widths = cutpoints
        # Levels come first in memory, since passes along a short last axis are slow.
        by_level = (-1,) + (1,) * location.dim()
        margins, log_widths = cuts.view(by_level) - location, log_widths.view(by_level)
        if slope is not None:
            margins, log_widths = margins * slope, (-torch.expm1(-cuts.diff().view(by_level) * slope)).log()
        log_below = logsigmoid(margins)
        # sigmoid(b) - sigmoid(a) = sigmoid(b) sigmoid(-a) (1 - exp(a - b)), which loses no digits.
        log_above = log_below - margins
        inner = log_below[1:] + log_above[:-1] + log_widths
        logits = torch.cat([log_below[:1], inner, log_above[-1:]]).movedim(0, -1)
        return over_levels(logits, self.domain, batch_shape)

    def describe(self) -> str:
        return f"{self.describe_location()} logit" if self.parents else "frequencies"
