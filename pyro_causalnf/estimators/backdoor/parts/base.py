"""Vector-valued mechanisms that read their parents as one context vector."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
import torch
from pyro.distributions import ImproperUniform, TorchDistribution
from torch import Tensor, nn
from torch.distributions import constraints

from pyro_causalnf.mechanisms import Domain, Mechanism, Values
from pyro_causalnf.saving import from_record, to_record
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.scm.evaluator import Source
from pyro_causalnf.seeding import normal

__all__ = ["CACHED_ROWS", "Given", "Part", "Scaling", "from_draws", "join"]

# Passes over many rows take them in pieces that fit the processor's cache.
CACHED_ROWS = 1024


def join(*blocks: Tensor) -> Tensor:
    """Put blocks side by side, broadcasting their batch shapes."""
    shape = np.broadcast_shapes(*(block.shape[:-1] for block in blocks))
    return torch.cat([block.expand(*shape, -1) for block in blocks], -1)


def from_draws(scm: StructuralModel, shape: torch.Size) -> Source:
    """Draw each node from its distribution. Unlike `simulate`, this needs no noise rule, which users' parts lack."""
    return lambda node, world, _: scm.mechanism(node)(world).expand(shape).sample()


class Part(Mechanism):
    """A `Mechanism` of `features` numbers given `context_features` others, all float64 in the data's own units.

    The context is its parents' values side by side, and a prior's is empty. Calling a part on a dict of the parents, or
    on the context itself, returns a Pyro distribution. A subclass writes `log_prob` and `sample`.

    >>> class Shift(Part):
    ...     def log_prob(self, value, context):
    ...         return torch.distributions.Normal(context, 1.0).log_prob(value).sum(-1)
    ...     def sample(self, context, shape):
    ...         return context + torch.randn(*shape, self.features)
    >>> Shift(2, 2)(torch.zeros(5, 2)).sample().shape
    torch.Size([5, 2])
    """

    has_rsample = False
    learning_rate = 2e-3
    batch_size = 128
    saved_attributes: ClassVar[tuple[str, ...]] = ("saved_weights",)
    to_record, from_record = to_record, staticmethod(from_record)
    _anchor: Tensor

    def __init__(self, features: int, context_features: int) -> None:
        super().__init__(["context"] if context_features else [], Domain(shape=(features,)))
        self.features, self.context_features = features, context_features
        # An empty context that follows `to(device)`, even in a part that has no weights.
        self.register_buffer("_anchor", torch.empty(0, dtype=torch.bool), persistent=False)

    @abstractmethod
    def log_prob(self, value: Tensor, context: Tensor) -> Tensor:
        """Return each row's log-density. The batch shapes of the two arguments broadcast."""

    @abstractmethod
    def sample(self, context: Tensor, shape: torch.Size) -> Tensor:
        """Return draws of batch shape `shape`, to which the context's broadcasts."""

    def start(self, value: Tensor, context: Tensor) -> None:
        """Set whatever has a closed form from the rows, before any gradient step."""

    def penalty(self) -> Tensor:
        """Return what to take off the mean log-likelihood in training."""
        return torch.zeros((), device=self.device)

    def forward(self, values: Values | Tensor | None = None) -> TorchDistribution:
        if isinstance(values, Mapping):
            values = join(*(values[parent] for parent in self.parents)) if self.parents else None
        context = self._anchor if values is None else values
        return _Conditioned(self, context, context.shape[:-1])

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    @property
    def saved_weights(self) -> Sequence[tuple[str, Tensor]]:
        return list(self.state_dict().items())

    @saved_weights.setter
    def saved_weights(self, weights: Sequence[tuple[str, Tensor]]) -> None:
        self.load_state_dict(dict(weights))

    def _normal(self, *shape: int) -> Tensor:
        # Drawing in single precision is five times faster.
        return normal(shape, self._anchor.float()).double()


class Given(Mechanism):
    """A node that has no model, because every query gives its value."""

    def __init__(self, *shape: int) -> None:
        super().__init__([], Domain(shape=shape))
        self.distribution = ImproperUniform(constraints.real, (), shape)

    def forward(self, values: Values) -> TorchDistribution:
        return self.distribution


class Scaling(nn.Module):
    """Standardises columns in double precision, so that networks may work in single."""

    centre: Tensor
    spread: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(features, dtype=torch.float64))
        self.register_buffer("spread", torch.ones(features, dtype=torch.float64))

    def measure(self, rows: Tensor, pooled: bool = False) -> None:
        """Take centres and spreads from rows. `pooled` keeps a rarely lit pixel from being blown up."""
        # Measuring from the first row gives a constant column a spread of exactly zero.
        offsets = (piece - rows[0] for piece in rows.split(CACHED_ROWS))
        sums = [torch.stack([offset.sum(0), offset.square_().sum(0)]) for offset in offsets]
        mean, square = torch.stack(sums).sum(0) / len(rows)
        self.centre, spread = rows[0] + mean, (square - mean.square()).sqrt()
        if pooled:
            spread = torch.where(((rows >= 0) & (rows <= 1)).all(0), spread.clamp(min=0.25), spread)
        self.spread = torch.where(spread > 0, spread, 1)

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.centre) / self.spread

    def restore(self, rows: Tensor) -> Tensor:
        return self.centre + self.spread * rows


class _Conditioned(TorchDistribution):
    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    support = constraints.real_vector

    def __init__(self, part: Part, context: Tensor, batch_shape: Sequence[int]) -> None:
        super().__init__(torch.Size(batch_shape), torch.Size([part.features]), validate_args=False)
        self.part, self.context, self.has_rsample = part, context.double(), part.has_rsample

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "_Conditioned":
        return _Conditioned(self.part, self.context, batch_shape)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.part.sample(self.context, torch.Size(sample_shape) + self.batch_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        shape = np.broadcast_shapes(value.shape[:-1], self.batch_shape)
        return self.part.log_prob(value.double().expand(*shape, -1), self.context).double()
