"""The likelihood of some nodes' rows as a Pyro model, and its maximum."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyro
import torch
from pyro.infer import SVI
from torch import Tensor

from pyro_causalnf.learning.learner import Reduce
from pyro_causalnf.learning.svi.loop import Loss, no_guide, private_store
from pyro_causalnf.learning.svi.quasi_newton import QuasiNewton
from pyro_causalnf.mechanisms import Mechanism
from pyro_causalnf.observations import Batches, Rows

__all__ = ["Likelihood", "converge"]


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
                pyro.sample(node, distribution, obs=rows.value)

    def blocks(self) -> Iterator[tuple[str, Rows]]:
        """Yield all rows that count, in blocks of bounded size."""
        for node, batches in self.batches.items():
            for rows in batches():
                counted = rows if rows.weight is None or bool(rows.weight.all()) else rows[rows.weight > 0]
                yield from ((node, block) for block in counted.blocks())

    def totals(self) -> tuple[float, float]:
        """Return how many rows there are in all processes, and the number of processes."""
        own = torch.tensor([sum(rows.total for _, rows in self.blocks()), 1], dtype=torch.float64)
        device = next(iter(self.mechanisms.values())).parameters().__next__().device
        rows, processes = (self.reduce(own.to(device)) if self.reduce else own).tolist()
        return rows, processes

    @torch.no_grad()
    def mean(self) -> float:
        """Return the log-likelihood per row."""
        sums = [
            torch.stack(
                [rows.counts @ self.mechanisms[node](rows.parents).log_prob(rows.value).double(), rows.counts.sum()]
            )
            for node, rows in self.blocks()
        ]
        weight = next(next(iter(self.mechanisms.values())).parameters())
        total = sum(sums, weight.new_zeros(2, dtype=torch.float64))
        log_likelihood, count = self.reduce(total) if self.reduce else total
        return float(log_likelihood / count)

    def selected(self, select: Callable[[Rows], Rows]) -> "Likelihood":
        """Return the likelihood of some of the rows of each batch."""
        return replace(self, batches={node: _mapped(select, batches) for node, batches in self.batches.items()})

    def optimizer(
        self, weights: Mapping[str, Tensor], nats: float, loss: Loss | None, scales: Tensor | None = None
    ) -> QuasiNewton:
        """Make an optimizer over all rows, which has converged when a step gains less than `nats`."""
        count, processes = self.totals()
        scale = 1 / (count or 1)

        def batches() -> Iterator[tuple[Any, ...]]:
            share = scale / processes
            for node, rows in self.blocks():
                yield {node: rows}, {node: scale}, share
                share = 0.0
            if share and self.log_prior is not None:
                yield {}, {}, share

        scales = None if scales is None else scales / scale**0.5
        # On very many rows, rounding hides a gain of a fixed size.
        return QuasiNewton(self, weights, batches, max(nats * scale, 1e-13), loss, self.reduce, scales)


def converge(optimizer: QuasiNewton, weights: Mapping[str, Tensor], most_steps: int) -> None:
    """Step SVI until the optimizer has converged, or the steps are spent."""
    with private_store(weights.values()):
        svi = SVI(optimizer.model, no_guide, optimizer, optimizer.loss_and_grads)
        for _ in optimizer.steps(most_steps):
            svi.step()


def _mapped(select: Callable[[Rows], Rows], batches: Batches) -> Batches:
    return lambda: map(select, batches())
