"""The likelihood of some nodes' rows as a Pyro model, and its maximum."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyro
import torch
from torch import Tensor

from pyro_causalnf.learning.learner import Reduce
from pyro_causalnf.learning.svi.loop import Loss
from pyro_causalnf.learning.svi.quasi_newton import Preconditioner, QuasiNewton
from pyro_causalnf.mechanisms import Mechanism
from pyro_causalnf.observations import Batches, Rows

__all__ = ["Likelihood", "is_frequency_table"]

# A smaller gain per row is lost to rounding.
_ROUNDING = 1e-13


@dataclass(frozen=True)
class Likelihood:
    """A model with a sample site for each of some nodes, whose log-density is their log-likelihood per row.

    Attributes:
        mechanisms: The nodes' mechanisms.
        batches: Each node's rows.
        reduce: Sums a tensor over the processes that each hold some of the rows.
        log_prior: Gives the log-prior of the weights, up to a constant.
    """

    mechanisms: Mapping[str, Mechanism]
    batches: Mapping[str, Batches]
    reduce: Reduce | None = None
    log_prior: Callable[[], Tensor] | None = None

    def __call__(self, rows_of: Mapping[str, Rows], scales: Mapping[str, float], prior_scale: float = 0.0) -> None:
        if prior_scale and self.log_prior is not None:
            pyro.factor("prior of the weights", prior_scale * self.log_prior())
        for node, rows in rows_of.items():
            with pyro.poutine.block():
                distribution = self.mechanisms[node](rows.parents)
            scale = scales[node] if rows.weight is None else scales[node] * rows.weight
            with (
                pyro.plate(f"rows of {node}", len(rows), device=str(rows.value.device)),
                pyro.poutine.scale(scale=scale),
            ):
                # Sites and params share their names, and a slope may well be named after its node.
                pyro.sample(f"values of {node}", distribution, obs=rows.value)

    def blocks(self) -> Iterator[tuple[str, Rows]]:
        """Yield all rows that count, in blocks of bounded size."""
        for node, batches in self.batches.items():
            for rows in batches():
                counted = rows if rows.weight is None or bool(rows.weight.all()) else rows[rows.weight > 0]
                yield from ((node, block) for block in counted.blocks())

    def log_densities(self) -> Iterator[tuple[Tensor, Rows]]:
        """Yield each block's log-densities, and the block."""
        for node, rows in self.blocks():
            with pyro.poutine.block():
                distribution = self.mechanisms[node](rows.parents)
            yield distribution.log_prob(rows.value).double(), rows

    def mean(self) -> float:
        """Return the log-likelihood per row."""
        total = sum(float(log_density @ rows.counts) for log_density, rows in self.log_densities())
        return self._number(total) / (self.count() or 1)

    def count(self) -> float:
        """Return the rows' total weight."""
        return self._number(sum(rows.total for _, rows in self.blocks()))

    def sum(self, own: Tensor) -> Tensor:
        """Add a tensor up over the processes."""
        return own if self.reduce is None else self.reduce(own)

    def selected(self, select: Callable[[Rows], Rows]) -> "Likelihood":
        """Return the likelihood of some of the rows of each batch."""
        return replace(self, batches={node: _mapped(select, batches) for node, batches in self.batches.items()})

    def optimizer(
        self,
        weights: Mapping[str, Tensor],
        loss: Loss | None,
        preconditioners: Sequence[Preconditioner] = (),
        nats: float = 0.0,
        renew_every: int = 200,
    ) -> QuasiNewton:
        """Make an optimizer over all rows, which has converged when a step gains less than `nats`."""
        scale, processes = 1 / (self.count() or 1), self._number(1)

        def batches() -> Iterator[tuple[Any, ...]]:
            prior_scale = scale / processes
            for node, rows in self.blocks():
                yield {node: rows}, {node: scale}, prior_scale
                prior_scale = 0.0
            if prior_scale and self.log_prior is not None:
                yield {}, {}, prior_scale

        tolerance = max(nats * scale, _ROUNDING)
        return QuasiNewton(self, weights, batches, preconditioners, tolerance, renew_every, loss, self.reduce)

    def _number(self, own: float) -> float:
        device = next(next(iter(self.mechanisms.values())).parameters()).device
        return float(self.sum(torch.tensor(own, dtype=torch.float64, device=device)))


def is_frequency_table(rows: Rows) -> bool:
    """Whether rows stand for so many each that holding some out would hold out whole cells."""
    return rows.total > 1.5 * len(rows)


def _mapped(select: Callable[[Rows], Rows], batches: Batches) -> Batches:
    return lambda: map(select, batches())
