"""A table as tensors, with what the likelihood needs to know about its rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pyro_causalnf.observations.rows import Rows

__all__ = ["Observations", "chunks"]


def chunks(count: int, size: int) -> Iterator[slice]:
    """Split `range(count)` into slices of at most `size`."""
    size = max(size, 1)
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


@dataclass(frozen=True)
class Observations:
    """Encoded rows.

    Attributes:
        values: A float64 column per node, with NaN in missing cells.
        weight: Each row's weight in the likelihood.
        excluded: For some nodes, the rows that say nothing about that node's mechanism, as when an experiment set it.
        counts: How many independent rows each row stands for. `weight` includes them.
    """

    values: Mapping[str, Tensor]
    weight: Tensor | None = None
    excluded: Mapping[str, Tensor] = field(default_factory=dict)
    counts: Tensor | None = None

    def __len__(self) -> int:
        return len(next(iter(self.values.values())))

    def __getitem__(self, rows: slice | Tensor) -> "Observations":
        return Observations(
            {node: column[rows] for node, column in self.values.items()},
            None if self.weight is None else self.weight[rows],
            {node: mask[rows] for node, mask in self.excluded.items()},
            None if self.counts is None else self.counts[rows],
        )

    @property
    def device(self) -> torch.device:
        return next(iter(self.values.values())).device

    def missing(self) -> dict[str, Tensor]:
        """Mark the missing cells, for the nodes that have any."""
        # One transfer for all nodes, where a test of each would stall a GPU once per node.
        flags = torch.stack([column.sum() for column in self.values.values()]).isnan().tolist()
        return {node: column.isnan() for (node, column), flag in zip(self.values.items(), flags, strict=True) if flag}

    def rows(self, node: str, parents: Sequence[str]) -> Rows:
        """Gather what one node's mechanism is fitted to."""
        kept = ~self.excluded[node] if node in self.excluded else slice(None)
        weight = None if self.weight is None else self.weight[kept]
        return Rows({parent: self.values[parent][kept] for parent in parents}, self.values[node][kept], weight)
