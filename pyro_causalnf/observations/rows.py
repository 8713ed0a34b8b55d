"""The data that one node is fitted on."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from pyro_causalnf.mechanisms import Domain, Mechanism
from pyro_causalnf.mechanisms.scalar.inputs import LEFT_OUT, Inputs
from pyro_causalnf.observations.sampling import spread_rows

__all__ = ["MAX_DENSE_LEVELS", "MAX_INDICATORS", "Batches", "Rows", "bulk_range", "centre_and_spread"]

# The search gives a category an input per level up to here, so that levels can interact. More get level effects.
MAX_INDICATORS = 32
# Sparse levels show no interactions, and the ridge on their indicators would leave confounding in the slopes.
_ROWS_PER_INDICATOR, _FEW_LEVELS = 20, 12
MAX_DENSE_LEVELS = 200  # beyond this, nothing may have the size of rows times levels
_EXTREME_ROWS = 12  # too few to show a trend beyond the others
_ROWS_PER_BLOCK = 25_000  # few enough to stay in the processor's cache
_ROWS_PER_BLOCK_ON_GPU = 500_000  # enough to outweigh the launch of each kernel


@dataclass(frozen=True)
class Rows:
    """Complete float64 columns of a node and its parents. `weight` says how many rows each row stands for."""

    parents: Mapping[str, Tensor]
    value: Tensor
    weight: Tensor | None = None

    def __len__(self) -> int:
        return len(self.value)

    def __getitem__(self, index: Tensor | slice) -> "Rows":
        return self._mapped(lambda column: column[index])

    def to(self, device: torch.device | str) -> "Rows":
        return self._mapped(lambda column: column.to(device))

    def _mapped(self, change: Callable[[Tensor], Tensor]) -> "Rows":
        parents = {name: change(column) for name, column in self.parents.items()}
        return Rows(parents, change(self.value), None if self.weight is None else change(self.weight))

    def with_parents(self, names: Iterable[str]) -> "Rows":
        """Keep only some of the parents."""
        return Rows({name: self.parents[name] for name in names}, self.value, self.weight)

    def with_value(self, value: Tensor) -> "Rows":
        """Replace the node's values, and drop the rows where the new one is NaN."""
        rows, absent = Rows(self.parents, value, self.weight), value.isnan()
        return rows[~absent] if absent.any() else rows

    @property
    def counts(self) -> Tensor:
        return torch.ones_like(self.value) if self.weight is None else self.weight

    @property
    def total(self) -> float:
        return len(self) if self.weight is None else float(self.weight.sum())

    def blocks(self) -> Iterator["Rows"]:
        """Split the rows into as many at a time as suit their device."""
        size = _ROWS_PER_BLOCK if self.value.is_cpu else _ROWS_PER_BLOCK_ON_GPU
        return (self[start : start + size] for start in range(0, len(self), size))

    def tallied(self) -> "Rows":
        """Merge the equal rows of a node that has no parents."""
        if self.parents:
            return self
        value, slot = self.value.unique(return_inverse=True)
        return Rows({}, value, torch.zeros_like(value).index_add_(0, slot, self.counts))

    def mean_log_density(self, mechanism: Mechanism) -> float:
        return float(self.counts @ mechanism(self.parents).log_prob(self.value)) / self.total

    def quantiles(self, column: Tensor, ranks: Tensor) -> Tensor:
        """Return the weighted quantiles of any column of these rows."""
        ordered, order = column.sort()
        reached = self.counts[order].cumsum(0)
        return ordered[torch.searchsorted(reached, ranks * reached[-1]).clamp(max=len(self) - 1)]

    def inputs(self, domains: Mapping[str, Domain], max_indicators: int | None = None) -> Inputs:
        """Choose how to standardise the parents. A category with more levels than `max_indicators` is left out."""
        if max_indicators is None:
            max_indicators = min(max(int(self.total / _ROWS_PER_INDICATOR), _FEW_LEVELS), MAX_INDICATORS)
        num_levels = [len(domain.levels) if domain.kind == "categorical" else 0 for domain in domains.values()]
        num_levels = [LEFT_OUT if count > max_indicators else count for count in num_levels]
        entries: list[tuple[float, ...]] = []
        for name, count in zip(domains, num_levels, strict=True):
            column = self.parents[name]
            if count > 0:
                shares = column.long().bincount(minlength=count) / len(self)
                entries += [(share, 1.0, -share, 1 - share) for share in shares.tolist()]
            elif count != LEFT_OUT:
                centre, spread = centre_and_spread(column)
                entries.append((centre, spread, *((end - centre) / spread for end in bulk_range(column))))
        return Inputs(list(domains), num_levels, *self.value.new_tensor(entries).reshape(-1, 4).T)


Batches = Callable[[], Iterable[Rows]]
"""Gives all of a node's rows afresh on every call, in batches of any size."""


def bulk_range(column: Tensor) -> tuple[float, float]:
    """Return the range of a column without its few most extreme rows."""
    count = min(_EXTREME_ROWS, len(column) // 40) + 1
    return float(column.topk(count, largest=False).values[-1]), float(column.topk(count).values[-1])


def centre_and_spread(column: Tensor) -> tuple[float, float]:
    """Measure a column's place and width in a way that a few outliers do not sway."""
    ordered = column[spread_rows(len(column), 2000)].sort().values
    trim = len(ordered) // 50
    bulk = ordered.clamp(ordered[trim], ordered[-1 - trim])
    # A rare value is the whole variation of a column that is mostly one value.
    half_range = float(column.max() - column.min()) / 2
    is_two_valued = int((ordered.diff() > 0).sum()) <= 1
    spread = half_range if is_two_valued else float(bulk.std()) or half_range
    return float(bulk.mean()), spread or abs(float(ordered[0])) or 1.0
