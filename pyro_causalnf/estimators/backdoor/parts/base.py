"""What every part does: score and draw a vector given a context vector."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn
from torch.distributions import constraints

__all__ = ["CACHED_ROWS", "Part", "Scaling", "join", "under"]

# Passes over many rows take them in pieces that fit the processor's cache.
CACHED_ROWS = 1024


def join(*blocks: Tensor) -> Tensor:
    """Put blocks side by side, broadcasting their batch shapes."""
    shape = torch.broadcast_shapes(*(block.shape[:-1] for block in blocks))
    return torch.cat([block.expand(*shape, -1) for block in blocks], -1)


def under(prefix: object, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Pick out the tensors that are named `prefix/...`, under the rest of their names."""
    return {key.removeprefix(f"{prefix}/"): tensor for key, tensor in tensors.items() if key.startswith(f"{prefix}/")}


class Part(nn.Module, ABC):
    """A distribution over `features` numbers given `context_features` others, all float64 in the data's own units.

    Calling it on a context gives a Pyro distribution. A prior is a part whose context is empty.
    """

    has_rsample = False
    learning_rate = 2e-3
    batch_size = 128
    _anchor: Tensor

    def __init__(self, features: int, context_features: int) -> None:
        super().__init__()
        self.features = features
        self.context_features = context_features
        # Follows `to(device)`, even in a part that has no weights.
        self.register_buffer("_anchor", torch.empty(0, dtype=torch.bool), persistent=False)

    @abstractmethod
    def log_prob(self, value: Tensor, context: Tensor) -> Tensor:
        """Score rows. The batch shapes of the two arguments broadcast."""

    @abstractmethod
    def sample(self, context: Tensor, shape: torch.Size) -> Tensor:
        """Draw rows of batch shape `shape`, to which the context's broadcasts."""

    def start(self, value: Tensor, context: Tensor) -> None:
        """Set whatever has a closed form from the rows, before any gradient step."""

    def penalty(self) -> Tensor:
        """Return what to take off the mean log-likelihood in training."""
        return torch.zeros((), device=self.device)

    def describe(self) -> str:
        """Say in a few words what form the part has."""
        return type(self).__name__

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    def forward(self, context: Tensor | None = None) -> TorchDistribution:
        context = torch.empty(0, device=self.device) if context is None else context
        return _Conditioned(self, context, context.shape[:-1])

    def to_record(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the constructor's arguments, ready for JSON, and the weights."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}, self.state_dict()

    @classmethod
    def from_record(cls, record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        """Rebuild the part that `to_record` took apart."""
        part = cls(**record)
        part.load_state_dict(tensors)
        return part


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
        pieces = rows.split(CACHED_ROWS)
        self.centre = rows[0] + torch.stack([(piece - rows[0]).sum(0) for piece in pieces]).sum(0) / len(rows)
        spread = (torch.stack([(piece - self.centre).square().sum(0) for piece in pieces]).sum(0) / len(rows)).sqrt()
        if pooled:
            spread = torch.where(((rows >= 0) & (rows <= 1)).all(0), spread.clamp(min=0.25), spread)
        self.spread = torch.where(spread > 0, spread, 1)

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.centre) / self.spread

    def restore(self, rows: Tensor) -> Tensor:
        return self.centre + self.spread * rows

    @property
    def log_volume(self) -> Tensor:
        return self.spread.log().sum()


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

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        shape = torch.broadcast_shapes(value.shape[:-1], self.batch_shape)
        return self.part.log_prob(value.double().expand(*shape, -1), self.context).double()
