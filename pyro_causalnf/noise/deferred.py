"""A node's distribution that is computed only if something needs it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor
from torch.distributions import constraints

__all__ = ["Deferred"]

# Saves a query one evaluation of each mechanism that it does not reach.
_EXAMPLES: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class Deferred(TorchDistribution):
    """Stands for `mechanism(parents)`. Making one costs next to nothing.

    Args:
        mechanism: A `Mechanism`.
        parents: Its parents' values.
        event_dims: The number of event dimensions of each parent that has any.
        rows: A batch shape to broadcast to.
    """

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    _validate_args = False

    def __init__(
        self, mechanism: Any, parents: Mapping[str, Tensor], event_dims: Mapping[str, int], rows: Sequence[int] = ()
    ) -> None:
        self.mechanism, self.parents, self.event_dims, self._rows = mechanism, parents, event_dims, rows
        self._event_shape = torch.Size(mechanism.domain.shape)

    @cached_property
    def _batch_shape(self) -> torch.Size:  # type: ignore[override]
        rows = torch.Size(self._rows)
        for name, parent in self.parents.items():
            shape = parent.shape[: -self.event_dims[name]] if name in self.event_dims else parent.shape
            if shape and shape != rows:
                # NumPy's, because torch's takes a third of a second to import sympy.
                rows = torch.Size(np.broadcast_shapes(rows, shape)) if rows else shape
        return rows

    @cached_property
    def base_dist(self) -> TorchDistribution:
        computed = self.mechanism(self.parents)
        if computed.batch_shape == self.batch_shape:
            return computed
        return computed.expand(np.broadcast_shapes(computed.batch_shape, self.batch_shape))

    @cached_property
    def first_row(self) -> TorchDistribution:
        """The distribution at one row: enough for its support and the distribution of its noise."""
        if self.batch_shape.numel() == 1:
            return self.base_dist
        return self.mechanism(self._first_parents())

    @cached_property
    def example(self) -> TorchDistribution:
        """A distribution with the same support, dtype and device. A learnt mechanism's depend on no parent."""
        mechanism = self.mechanism
        weight, key, example = _EXAMPLES.get(mechanism, (None, None, None))
        if weight is None or key != (weight.dtype, weight.device, id(mechanism.domain)):
            weight = next(mechanism.parameters(), None) if mechanism.support_is_inferred else None
            if weight is None:
                return self.first_row
            with torch.no_grad():
                example = mechanism({name: x.clone() for name, x in self._first_parents().items()})
            _EXAMPLES[mechanism] = weight, (weight.dtype, weight.device, id(mechanism.domain)), example
        return example

    def same_parents(self, other: "Deferred") -> Tensor | None:
        """Mark the values whose parents equal the other's. Returns None if they are the very same tensors."""
        same = None
        for name, parent in self.parents.items():
            if parent is not other.parents[name]:
                equal = parent == other.parents[name]
                if name in self.event_dims:
                    equal = equal.flatten(-self.event_dims[name]).all(-1)
                same = equal if same is None else same & equal
        return same[(..., *[None] * len(self._event_shape))] if same is not None and self._event_shape else same

    @cached_property
    def has_rsample(self) -> bool:  # type: ignore[override]
        return not self.mechanism.domain.discrete if self.mechanism.is_pure else self.first_row.has_rsample

    @property
    def has_enumerate_support(self) -> bool:  # type: ignore[override]
        return self.example.has_enumerate_support

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self.base_dist.enumerate_support(expand)

    @property
    def support(self) -> constraints.Constraint | None:
        return self.example.support

    def expand(self, batch_shape: Sequence[int], _instance: None = None) -> "Deferred":
        if batch_shape == self.batch_shape:
            return self
        expanded = Deferred(self.mechanism, self.parents, self.event_dims, batch_shape)
        if "first_row" in vars(self):
            expanded.first_row = self.first_row
        return expanded

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.sample(torch.Size(sample_shape))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.base_dist.rsample(torch.Size(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.base_dist.log_prob(value)

    def _first_parents(self) -> dict[str, Tensor]:
        return {name: x[(slice(1),) * self._batch_dims(name)] for name, x in self.parents.items()}

    def _batch_dims(self, parent: str) -> int:
        return self.parents[parent].dim() - self.event_dims.get(parent, 0)
