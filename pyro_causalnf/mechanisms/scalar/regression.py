"""A mechanism that is fitted in one piece, with a Laplace posterior of its weights."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from pyro_causalnf.mechanisms.base import BuiltInMechanism, Values
from pyro_causalnf.mechanisms.domain import Domain
from pyro_causalnf.mechanisms.memo import until_changed
from pyro_causalnf.mechanisms.scalar.block import ParameterBlock
from pyro_causalnf.mechanisms.scalar.inputs import Inputs, Reader
from pyro_causalnf.mechanisms.scalar.level_effects import LevelEffects
from pyro_causalnf.mechanisms.scalar.regressor import Regressor
from pyro_causalnf.mechanisms.scalar.terms import Function

__all__ = ["Regression", "RegressionMechanism", "Response", "SearchedMechanism"]


Response = Callable[[Values, Tensor], Tensor]
"""From the parents' and the node's values to what a regression is fitted to; NaN in rows that do not bear on it."""

Regression = tuple["RegressionMechanism", Response]


class SearchedMechanism(BuiltInMechanism):
    """A mechanism that the search builds, out of regressions that are fitted one after another."""

    @abstractmethod
    def regressions(self) -> Iterator[Regression]:
        """Yield each regression with its response, which may depend on the fits of those before it."""


class RegressionMechanism(SearchedMechanism):
    """A mechanism made of `ParameterBlock`s. The search's other mechanisms are made of these.

    Attributes:
        location: The function of the parents that shifts the node's latent number.
        by_value: Level effects that add to the location, if any parent has them.
        posterior_root: R such that R R' is the Laplace covariance of any level effects and then of `weights()`.
    """

    saved_attributes = (*BuiltInMechanism.saved_attributes, "by_value")
    posterior_root: Tensor | None

    def __init__(self, inputs: Inputs, domain: Domain, location: Regressor, posterior_root: Tensor | None) -> None:
        super().__init__(inputs.parents, domain)
        self.inputs = inputs
        self.location = location
        self.by_value: LevelEffects | None = None
        self.register_buffer("posterior_root", posterior_root)

    def forward(self, values: Mapping[str, Tensor]) -> Any:
        read, functions, fixed = _prepared(self)
        inputs, batch_shape = read(values)
        outputs = fixed | {name: function(view(inputs)).view(batch_shape) for name, view, function in functions}
        if self.by_value is not None:
            effect, doubt = (part.expand(batch_shape) for part in self.by_value(values))
            outputs |= self.with_effect(outputs, effect, doubt)
        return self.distribution(batch_shape, **outputs)

    @abstractmethod
    def distribution(self, batch_shape: torch.Size, *outputs: Any, **named_outputs: Any) -> TorchDistribution:
        """Build the distribution from each of `components()`: a regressor's values, or a block's `function()`."""

    def with_effect(self, outputs: Mapping[str, Any], effect: Tensor, doubt: Tensor) -> dict[str, Any]:
        """Return the outputs that change when a normal effect, of variance `doubt`, is added to the location."""
        log_scale = torch.logaddexp(2 * outputs["log_scale"], doubt.log()) / 2
        return {"location": outputs["location"] + effect, "log_scale": log_scale}

    def regressions(self) -> Iterator[Regression]:
        yield self, lambda parents, value: value

    def describe_location(self) -> str:
        """Name the location's form, such as "linear + effect per firm"."""
        grouped = () if self.by_value is None else self.by_value.grouping.parents
        return " + ".join([self.location.describe(), *(f"effect per {parent}" for parent in grouped)])

    def components(self) -> dict[str, Regressor | ParameterBlock]:
        """Return the members that hold weights, by name."""
        return {name: child for name, child in self.named_children() if isinstance(child, Regressor | ParameterBlock)}

    def view(self, regressor: Regressor) -> Function:
        """Return the map from the inputs to what one of the regressors reads."""
        # The others act through exp, so following a trend off the data would explode.
        return (lambda inputs: inputs) if regressor is self.location else self.inputs.confine

    def parameter_blocks(self) -> list[ParameterBlock]:
        """List the blocks by name, so that the order does not depend on when each was added."""
        return [
            block
            for _, block in sorted(self.named_modules(), key=lambda item: item[0])
            if isinstance(block, ParameterBlock)
        ]

    def weights(self) -> Tensor:
        """Return a copy of the blocks' weights as one vector."""
        return parameters_to_vector(block.weight for block in self.parameter_blocks()).detach()

    def set_weights(self, weights: Tensor) -> None:
        blocks = self.parameter_blocks()
        for block, weight in zip(blocks, weights.split([len(block.weight) for block in blocks]), strict=True):
            block.weight.detach().copy_(weight)


@until_changed
def _prepared(mechanism: RegressionMechanism) -> tuple[Reader, list[tuple[str, Function, Function]], dict[str, Any]]:
    """Return the reader of the parents, the components that depend on them, and the outputs of the others."""
    functions, fixed = [], {}
    for name, component in mechanism.components().items():
        if isinstance(component, ParameterBlock):
            fixed[name] = component.function()
        elif component.is_constant:
            fixed[name] = component.affine.weight[0]
        else:
            functions.append((name, mechanism.view(component), component.function()))
    return mechanism.inputs.function(), functions, fixed
