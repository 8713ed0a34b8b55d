"""What the fit of a mechanism maximises, with its gradient and its curvature."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from pyro_causalnf.learning.learner import Reduce
from pyro_causalnf.learning.search.bordered import Curvature
from pyro_causalnf.learning.search.curvature import Linearisation
from pyro_causalnf.learning.search.design import Design
from pyro_causalnf.mechanisms.scalar.regression import RegressionMechanism
from pyro_causalnf.observations import Batches, Rows

__all__ = ["Objective", "in_blocks"]

# Enough rows for a curvature that only steers the steps. The gradient always uses all of them.
_SAMPLED_ROWS, _SAMPLED_ROWS_PER_WEIGHT = 2000, 15


def in_blocks(batches: Batches) -> Batches:
    """Split each batch into as many rows at a time as suit its device."""
    return lambda: (rows for batch in batches() for rows in batch.blocks())


class Objective:
    """A mechanism's log-density plus the log-prior of its weights, summed over all batches and processes."""

    def __init__(self, mechanism: RegressionMechanism, rows: Rows | Batches, reduce: Reduce | None) -> None:
        self.mechanism = mechanism
        self.batches = in_blocks((lambda: [rows]) if isinstance(rows, Rows) else rows)
        self.kept = list(self._designs()) if isinstance(rows, Rows) else []
        self.reduce = reduce
        blocks = mechanism.parameter_blocks()
        self.parameters = [block.weight for block in blocks]
        self.precision = torch.cat([block.precision for block in blocks])
        self.num_rows = 0.0

    def weights(self) -> Tensor:
        return self.mechanism.weights()

    def move(self, weights: Tensor) -> None:
        self.mechanism.set_weights(weights)

    def chain(self, gradient: Tensor) -> Tensor:
        """Turn a gradient by the mechanism's parameters into one by `weights()`."""
        return gradient

    def log_prior(self, weights: Tensor) -> float:
        return -float(self.precision @ weights.square()) / 2

    def at(self, weights: Tensor) -> tuple[float, Tensor]:
        """Move the mechanism to `weights`, and return the objective and its gradient."""
        self.move(weights)
        sums = self._sum(self._first_order, sum(map(len, self.parameters)) + 2)
        self.num_rows, log_density = sums[:2].tolist()
        value = log_density + self.log_prior(weights) if math.isfinite(sums.sum()) else -math.inf
        return value, self.chain(sums[2:]) - self.precision * weights

    def curvature(self, sampler: torch.Generator | None) -> Curvature:
        """With a `sampler`, estimate the curvature from some of the kept rows if they are many."""
        size, num_kept = len(self.precision), sum(len(design.rows) for design in self.kept)
        share = max(_SAMPLED_ROWS, _SAMPLED_ROWS_PER_WEIGHT * size) / max(num_kept, 1)

        def of_rows(design: Design) -> Tensor:
            sample = None if sampler is None or share > 0.5 else (share * len(design.rows), sampler)
            return Linearisation(design, sample).curvature()

        return Curvature.plain(self._sum(of_rows, size, size).nan_to_num() + self.precision.diag())

    @torch.enable_grad()
    def _first_order(self, design: Design) -> Tensor:
        counts = design.rows.counts
        total = counts @ design.log_prob(design.outputs())
        gradients = torch.autograd.grad(total, self.parameters, materialize_grads=True)
        return torch.cat([counts.sum()[None], total.detach()[None], *gradients])

    def _sum(self, of_rows: Callable[[Design], Tensor], *shape: int) -> Tensor:
        total = self.precision.new_zeros(shape)
        for design in self.kept or self._designs():
            total += of_rows(design)
        return total if self.reduce is None else self.reduce(total)

    def _designs(self) -> Iterator[Design]:
        return (Design(self.mechanism, rows) for rows in self.batches())
