"""A part made of the package's learnt mechanisms, one per column."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor, nn

from pyro_causalnf.estimators.backdoor.parts.base import Part, under
from pyro_causalnf.learning.search import fit_mechanism, refit_mechanism
from pyro_causalnf.mechanisms import Domain, Mechanism
from pyro_causalnf.noise import to_noise
from pyro_causalnf.observations import Rows
from pyro_causalnf.saving import from_record, to_record
from pyro_causalnf.seeding import new_seed

__all__ = ["Chain"]


class Chain(Part):
    """Each column has a mechanism that reads the context and the columns before it, as a node does in `cnf.fit`."""

    def __init__(self, mechanisms: Sequence[Mechanism], context_features: int) -> None:
        super().__init__(len(mechanisms), context_features)
        self.mechanisms = nn.ModuleList(mechanisms).requires_grad_(False)

    @classmethod
    def fit(cls, value: Tensor, context: Tensor, domains: Sequence[Domain]) -> Self:
        """Choose and fit the mechanisms. `domains` describes the columns of the context, then those of the value."""
        mechanisms = []
        for rows in _regressions(value, context):
            parents = dict(zip(rows.parents, domains, strict=False))
            mechanisms.append(fit_mechanism(domains[len(parents)], parents, rows, new_seed()))
        return cls(mechanisms, context.shape[1])

    def refit(self, value: Tensor, context: Tensor) -> None:
        """Fit the weights to other rows, keeping the forms."""
        for mechanism, rows in zip(self._mechanisms(), _regressions(value, context), strict=True):
            refit_mechanism(mechanism, [rows].copy)

    def log_prob(self, value: Tensor, context: Tensor) -> Tensor:
        return torch.stack(
            [distribution.log_prob(column) for distribution, column in self._distributions(value, context)]
        ).sum(0)

    def noise(self, value: Tensor, context: Tensor) -> Tensor:
        """Return each column's standard normal noise. An unordered category has none, and gets a fresh draw."""
        noises = [
            (to_noise(distribution, column), column) for distribution, column in self._distributions(value, context)
        ]
        return torch.stack([u if u.shape == column.shape else torch.randn_like(column) for u, column in noises], -1)

    def sample(self, context: Tensor, shape: torch.Size) -> Tensor:
        columns = _named(context)
        for mechanism in self._mechanisms():
            columns[str(len(columns))] = mechanism(columns).expand(shape).sample()
        return torch.stack(list(columns.values())[self.context_features :], -1)

    def to_record(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        records, tensors = zip(*map(to_record, self._mechanisms()), strict=True)
        flat = {f"{index}/{key}": tensor for index, own in enumerate(tensors) for key, tensor in own.items()}
        return {"mechanisms": records, "context_features": self.context_features}, flat

    @classmethod
    def from_record(cls, record: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        mechanisms = [from_record(own, under(index, tensors)) for index, own in enumerate(record["mechanisms"])]
        return cls(mechanisms, record["context_features"])

    def _mechanisms(self) -> Iterator[Mechanism]:
        return (mechanism for mechanism in self.mechanisms if isinstance(mechanism, Mechanism))

    def _distributions(self, value: Tensor, context: Tensor) -> Iterator[tuple[TorchDistribution, Tensor]]:
        columns = _named(context, value)
        for index, mechanism in enumerate(self._mechanisms(), self.context_features):
            yield mechanism(columns), columns[str(index)]


def _named(*blocks: Tensor) -> dict[str, Tensor]:
    columns = (column for block in blocks for column in block.movedim(-1, 0).contiguous())
    return {str(index): column for index, column in enumerate(columns)}


def _regressions(value: Tensor, context: Tensor) -> Iterator[Rows]:
    columns = list(_named(context, value).items())
    return (Rows(dict(columns[:index]), columns[index][1]) for index in range(context.shape[1], len(columns)))
