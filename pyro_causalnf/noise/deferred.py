"""A node's distribution that is computed only if something needs it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any, ClassVar

import numpy as np
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints

__all__ = ["Deferred"]


class Deferred(TorchDistribution):
    """Stands for `mechanism(parents)`, a distribution of one number per row of the parents."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}

    def __init__(
        self, mechanism: Callable[[Mapping[str, Tensor]], Any], parents: Mapping[str, Tensor], rows: Sequence[int] = ()
    ) -> None:
        # NumPy's, because torch's takes a third of a second to import sympy.
        shape = np.broadcast_shapes(tuple(rows), *(value.shape for value in parents.values()))
        super().__init__(torch.Size(shape), validate_args=False)
        self.mechanism, self.parents = mechanism, parents

    @cached_property
    def base_dist(self) -> TorchDistribution:
        law = self.mechanism(self.parents)
        return (
            law
            if law.batch_shape == self.batch_shape
            else law.expand(np.broadcast_shapes(law.batch_shape, self.batch_shape))
        )

    @cached_property
    def first_row(self) -> TorchDistribution:
        """The distribution at one row: enough for its support and the law of its noise."""
        if self.batch_shape.numel() == 1:
            return self.base_dist
        return self.mechanism({name: value[(slice(1),) * value.dim()] for name, value in self.parents.items()})

    def moved_from(self, other: "Deferred") -> Tensor | None:
        """Mark the rows whose parents differ from the other's. Returns None if they are the very same tensors."""
        moved = [
            value != other.parents[name] for name, value in self.parents.items() if value is not other.parents[name]
        ]
        return reduce(torch.logical_or, moved) if moved else None

    @cached_property
    def has_rsample(self) -> bool:  # type: ignore[override]
        return self.first_row.has_rsample

    @property
    def support(self) -> constraints.Constraint | None:
        return self.first_row.support

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "Deferred":
        if batch_shape == self.batch_shape:
            return self
        expanded = Deferred(self.mechanism, self.parents, batch_shape)
        # Every plate asks both for this, and it may have been worked out from the first row.
        expanded.has_rsample = self.has_rsample
        if "first_row" in vars(self):
            expanded.first_row = self.first_row
        return expanded

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.sample(torch.Size(sample_shape))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.rsample(torch.Size(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.base_dist.log_prob(value)
