"""The distribution of a flow's values."""

from collections.abc import Sequence

import torch
from pyro.distributions import TorchDistribution, TransformedDistribution
from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.flows.bases import Base
from pyro_causalnf.flows.triangular import TriangularTransform

__all__ = ["FlowDistribution"]


class FlowDistribution(TransformedDistribution):
    """`TransformedDistribution(base, [transform])`, with a density that does not expand the base.

    Inside a plate, the stock class would take the square and the logarithm of the base's scale once for every row.
    """

    has_rsample = True

    def __init__(self, base: Base, transform: TriangularTransform, batch_shape: Sequence[int] = ()) -> None:
        self._base, self._transform, self.transforms = base, transform, [transform]
        Distribution.__init__(self, torch.Size(batch_shape), torch.Size([len(transform.nodes)]), validate_args=False)

    @property
    def base_dist(self) -> TorchDistribution:
        base = self._base()
        return (base.expand(self.shape()) if self.batch_shape else base).to_event(1)

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "FlowDistribution":
        shape = self._transform.inverse_shape((*batch_shape, *self.event_shape))
        expanded = FlowDistribution(self._base, self._transform, shape[:-1])
        expanded.has_rsample = self.has_rsample
        return expanded

    def log_prob(self, value: Tensor) -> Tensor:
        noise, log_slopes = self._transform.normalize(self._transform.checked(value))
        density = (self._base.log_prob(noise) + log_slopes).sum(-1)
        if self.batch_shape and self.batch_shape != density.shape:
            return density.expand(torch.broadcast_shapes(density.shape, self.batch_shape)).contiguous()
        return density
