"""One node of a causal flow over a table, as a mechanism that owns its weights."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from pyro_causalnf.flows.conditioner import Conditioner
from pyro_causalnf.flows.transformers import AffineTransformer, SplineTransformer
from pyro_causalnf.mechanisms.base import BuiltInMechanism
from pyro_causalnf.mechanisms.domain import Domain
from pyro_causalnf.mechanisms.scalar.distribution import ScalarDistribution
from pyro_causalnf.mechanisms.scalar.inputs import Inputs
from pyro_causalnf.mechanisms.scalar.levels import Levels, over_levels
from pyro_causalnf.mechanisms.scalar.numeric import Continuous, Rounded, Staged
from pyro_causalnf.mechanisms.scalar.stages import Link, LogTails, Stage
from pyro_causalnf.saving import saved_as

__all__ = ["FlowLevels", "FlowNode", "FlowNumeric", "NodeConditioner", "transformer_stages"]

# Hidden units read far inputs on a log scale, so that an outlier cannot swamp them or make a scale explode.
_FAR_INPUTS = LogTails(3.0)
# Where the spline ends. Beyond it a far outlier stays possible.
_FAR_NOISE = LogTails(4.0)


@saved_as("NodeConditioner")
class NodeConditioner(Conditioner):
    """A conditioner whose first outputs also get a linear term, `linear` of shape `(nodes, outputs, inputs)`."""

    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor], linear: Tensor) -> None:
        super().__init__(weights, biases, silu)
        self.linear = nn.Parameter(linear)

    def outputs(self, inputs: Tensor) -> Tensor:
        """Map standardised inputs `(nodes, inputs, rows)` to `(outputs, nodes, rows)`."""
        outputs = self(_FAR_INPUTS.apply(inputs).flatten(0, 1), None)
        linear = (self.linear @ inputs).transpose(0, 1)
        first, others = outputs.split([len(linear), len(outputs) - len(linear)])
        return torch.cat([first + linear, others])

    def units(self, inputs: Tensor) -> Tensor:
        """Map the same inputs to what the last layer reads, `(nodes, units, rows)`."""
        units = _FAR_INPUTS.apply(inputs)
        for weight, bias in self.layers()[:-1]:
            units = silu(torch.baddbmm(bias, weight, units))
        return units

    def last_layer(self) -> dict[str, Tensor]:
        """Return the weights in which the outputs are linear."""
        return {"weight": self.weights[-1], "bias": self.biases[-1], "linear": self.linear}


class FlowNode(BuiltInMechanism):
    """What the mechanisms of a `Flow` share.

    Attributes:
        precision: For each entry of the conditioner's `last_layer()`, in order, that of its zero-mean normal prior.
    """

    posterior_is_partial = True
    precision: Tensor

    def __init__(self, inputs: Inputs, domain: Domain, conditioner: NodeConditioner, precision: Tensor) -> None:
        super().__init__(inputs.parents, domain)
        self.inputs, self.conditioner = inputs, conditioner
        self.register_buffer("precision", precision)

    def forward(self, values: Mapping[str, Tensor]) -> ScalarDistribution:
        inputs, batch_shape = self.inputs(values)
        return self.distribution(inputs, self.conditioner.outputs(inputs[None])[:, 0], batch_shape)

    @abstractmethod
    def distribution(self, inputs: Tensor, outputs: Tensor, batch_shape: torch.Size) -> ScalarDistribution:
        """Build it from the conditioner's `(inputs, rows)` and `(outputs, rows)`, whose rows flatten the batch."""

    def log_prior(self) -> Tensor:
        """Return the log-prior of the last layer, up to a constant."""
        weights = torch.cat([weight.flatten() for weight in self.conditioner.last_layer().values()])
        return -self.precision @ weights.square() / 2


@saved_as("FlowNumeric")
class FlowNumeric(FlowNode):
    """A continuous or integer node: u = transformer((link(x) - line(parents)) / spread; conditioner(parents)).

    The line and the spread come from least squares. They only standardise, so that the conditioner starts near the
    answer. `line` holds the intercept, then a slope for each input. With 0 `bins` the transformer is affine.
    """

    line: Tensor

    def __init__(
        self,
        inputs: Inputs,
        domain: Domain,
        conditioner: NodeConditioner,
        precision: Tensor,
        link: Link,
        line: Tensor,
        spread: float,
        bins: int,
    ) -> None:
        super().__init__(inputs, domain, conditioner, precision)
        self.link, self.spread, self.bins = link, spread, bins
        self.register_buffer("line", line)

    def distribution(self, inputs: Tensor, outputs: Tensor, batch_shape: torch.Size) -> Staged:
        centre = (self.line[0] + self.line[1:] @ inputs).view(batch_shape)
        stages = transformer_stages(outputs.view(len(outputs), *batch_shape), self.bins)
        family = Rounded if self.domain.kind == "integer" else Continuous
        return family([self.link, _Residual(centre, self.spread), *stages], self.domain, batch_shape, centre)

    def describe(self) -> str:
        return "spline flow" if self.bins else "affine flow"


@saved_as("FlowLevels")
class FlowLevels(FlowNode):
    """A binary, ordinal, categorical or constant node: its logits are `offsets + contrasts @ conditioner(parents)`."""

    offsets: Tensor
    contrasts: Tensor

    def __init__(
        self,
        inputs: Inputs,
        domain: Domain,
        conditioner: NodeConditioner,
        precision: Tensor,
        offsets: Tensor,
        contrasts: Tensor,
    ) -> None:
        super().__init__(inputs, domain, conditioner, precision)
        self.register_buffer("offsets", offsets)
        self.register_buffer("contrasts", contrasts)

    def distribution(self, inputs: Tensor, outputs: Tensor, batch_shape: torch.Size) -> Levels:
        logits = torch.addmm(self.offsets[:, None], self.contrasts, outputs).log_softmax(0)
        return over_levels(logits.view(len(logits), *batch_shape).movedim(0, -1), self.domain, batch_shape)

    def describe(self) -> str:
        return "constant" if len(self.offsets) == 1 else "neural logits" if self.parents else "frequencies"


def transformer_stages(parameters: Tensor, bins: int) -> list[Stage]:
    """Return the stages from a standardised value to its noise, given the conditioner's outputs on the first axis."""
    if not bins:
        return [_Transformed(AffineTransformer(), parameters)]
    return [_Transformed(SplineTransformer(bins), parameters), _FAR_NOISE]


@dataclass(frozen=True)
class _Residual(Stage):
    centre: Tensor
    spread: float

    def __call__(self, inputs: Tensor, /) -> tuple[Tensor, Tensor]:
        return (inputs - self.centre) / self.spread, inputs.new_full((), -math.log(self.spread))

    def inverse(self, outputs: Tensor, /) -> Tensor:
        return torch.add(self.centre, outputs, alpha=self.spread)


@dataclass(frozen=True)
class _Transformed(Stage):
    transformer: AffineTransformer
    parameters: Tensor

    def __call__(self, inputs: Tensor, /) -> tuple[Tensor, Tensor]:
        return self.transformer.normalize(self._aligned(inputs), inputs)

    def inverse(self, outputs: Tensor, /) -> Tensor:
        return self.transformer.generate(self._aligned(outputs), outputs)

    def _aligned(self, value: Tensor) -> Tensor:
        return self.parameters[(slice(None), *[None] * (value.dim() + 1 - self.parameters.dim()))]
