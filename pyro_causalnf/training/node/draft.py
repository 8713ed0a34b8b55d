"""A leaf in the making: the moves that every kind of node shares."""

import copy
from dataclasses import dataclass, replace
from typing import Generic, Self, TypeVar

from torch import Tensor, nn

from pyro_causalnf.mechanisms.leaf import Leaf
from pyro_causalnf.training.node.newton import maximise, working_response
from pyro_causalnf.training.node.rows import Rows
from pyro_causalnf.training.regression import Fit, Problem, Search

__all__ = ["Draft"]

LeafT = TypeVar("LeafT", bound=Leaf)
import os
_PRICE = 1.5


@dataclass(frozen=True)
class Draft(Generic[LeafT]):
    """A leaf fitted to rows. Moves return new drafts, which are compared by `score`.

    Attributes:
        inputs: The parents' standardised matrix.
        search: Finds the location.
        location_freedom: The location's effective number of weights, hidden ones included.
        score: The log-density, less a price for each effective weight.
    """

    leaf: LeafT
    rows: Rows
    inputs: Tensor
    search: Search
    location_freedom: float = 0.0
    score: float = -float("inf")

    def changed(self, step: str, max_steps: int = 25, **modules: nn.Module | None) -> Self:
        """Copy the leaf with some of its modules replaced, and maximise over all its weights."""
        leaf = copy.deepcopy(self.leaf)
        for name, module in modules.items():
            setattr(leaf, name, module)
        optimum = maximise(leaf, lambda: [self.rows], max_steps=max_steps, tolerance=0.3)
        in_location = set(leaf.location.terms)
        freedom = self.location_freedom + sum(f for part, f in optimum.freedom.items() if part not in in_location)
        leaf.history.append((step, optimum.log_density / self.rows.total))
        if os.environ.get("V"):
            import time; print(f"{time.process_time():.2f}", step, round(optimum.log_density - _PRICE * freedom, 1), round(freedom, 1), leaf.describe())
        return replace(self, leaf=leaf, score=optimum.log_density - _PRICE * freedom)

    def located(self, fit: Fit, max_steps: int = 25, **modules: nn.Module | None) -> Self:
        return replace(self, location_freedom=fit.freedom).changed(
            "location", max_steps, location=fit.regressor(), **modules
        )

    def location_problem(self, known_variance: bool = True) -> Problem:
        """Return the least-squares problem that matches the log-density around the present location."""
        step, curvature = working_response(self.leaf, self.rows)
        target = self.leaf.location(self.inputs, self.rows.value.shape).detach() + step
        return Problem(self.inputs, target, curvature * self.rows.counts, self.rows.total, known_variance)

    def relocated(self, known_variance: bool = True) -> Self:
        """Search for the location afresh."""
        return self.located(self.search.fit(self.location_problem(known_variance)))

    def or_better(self, rival: Self, margin: float = 0.0) -> Self:
        """Keep this draft unless the rival beats it by `margin` nats."""
        return rival if rival.score > self.score + margin else self
