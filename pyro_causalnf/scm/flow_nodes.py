"""One column of a `CausalFlow` as a mechanism."""

from collections.abc import Mapping

import torch
from pyro.distributions import TransformedDistribution
from torch import Tensor
from torch.distributions import Transform, constraints

from pyro_causalnf.flows import CausalFlow
from pyro_causalnf.flows.transformers import AffineTransformer
from pyro_causalnf.mechanisms import Domain, Mechanism

__all__ = ["FlowMechanism"]


class FlowMechanism(Mechanism):
    """Shares the flow's weights, so it follows the flow's training."""

    is_pure = True

    def __init__(self, flow: CausalFlow, column: int) -> None:
        super().__init__([str(parent) for parent in flow.graph.parents(flow.nodes[column])], Domain())
        self.flow, self.column = flow, column

    def forward(self, values: Mapping[str, Tensor]) -> TransformedDistribution:
        network = self.flow.network
        parameters = network.parameters_of(self.column, [values[parent] for parent in self.parents])
        base = self.flow.base(self.column).expand(parameters.shape[1:])
        return TransformedDistribution(base, [_Column(network.transformer, parameters)], validate_args=False)

    def describe(self) -> str:
        return "a column of a CausalFlow"


class _Column(Transform):
    domain = constraints.real
    codomain = constraints.real
    bijective = True
    sign = 1

    def __init__(self, transformer: AffineTransformer, parameters: Tensor) -> None:
        super().__init__()
        self.transformer, self.parameters = transformer, parameters

    def _call(self, u: Tensor) -> Tensor:
        return self.transformer.generate(*self._aligned(u))

    def _inverse(self, x: Tensor) -> Tensor:
        return self.transformer.normalize(*self._aligned(x))[0]

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self.transformer.normalize(*self._aligned(y))[1].expand_as(x)

    def _aligned(self, value: Tensor) -> tuple[Tensor, Tensor]:
        value = torch.as_tensor(value, dtype=self.parameters.dtype, device=self.parameters.device)
        missing = max(0, value.dim() + 1 - self.parameters.dim())
        return self.parameters[(slice(None), *[None] * missing)], value
