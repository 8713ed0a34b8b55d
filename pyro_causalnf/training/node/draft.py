"""A leaf in the making: the moves that every kind of node shares."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from pyro_causalnf.mechanisms.leaf import Leaf
from pyro_causalnf.mechanisms.regressor import Regressor
from pyro_causalnf.training.node.derivatives import working_response
from pyro_causalnf.training.node.design import Design
from pyro_causalnf.training.node.newton import maximise
from pyro_causalnf.training.node.pruning import prune
from pyro_causalnf.training.node.rows import Rows
from pyro_causalnf.training.regression import Fit, Problem, Search, charged_freedom

__all__ = ["Draft"]

LeafT = TypeVar("LeafT", bound=Leaf)

# Nats charged per effective weight: more than Akaike's one, because the weights were also searched for.
_PRICE = 1.5
_TOLERANCE = 0.2


@dataclass(frozen=True)
class Draft(Generic[LeafT]):
    """A leaf fitted to rows. Moves return new drafts, which are compared by `score`.

    Attributes:
        inputs: The parents' standardised matrix.
        search: Finds the location.
        noise_search: Finds the other regressors.
        location_freedom: The location's effective number of weights, hidden ones included.
        score: The log-density, less a price for each effective weight.
    """

    leaf: LeafT
    rows: Rows
    inputs: Tensor
    search: Search
    noise_search: Search
    location_freedom: float = 1.0
    score: float = -math.inf

    @classmethod
    def of(cls, leaf: LeafT, rows: Rows, generator: torch.Generator) -> Self:
        inputs = leaf.inputs(rows.parents)[0].expand(-1, len(rows))
        return cls(leaf, rows, inputs, Search(generator), Search(generator, sparse=True))

    def changed(self, step: str, max_steps: int = 25, **modules: nn.Module | None) -> Self:
        """Copy the leaf with some of its modules replaced, and maximise over all its weights."""
        # The inputs never change and the replaced modules are not wanted, so neither is copied.
        kept = {id(module): module for name, module in self.leaf.named_children() if name in {"inputs", *modules}}
        leaf = copy.deepcopy(self.leaf, kept)
        for name, module in modules.items():
            setattr(leaf, name, module)
        optimum = maximise(leaf, self.rows, max_steps, _TOLERANCE, sampler=self.search.generator)
        in_location = set(leaf.location.terms)
        freedom = self.location_freedom + sum(f for part, f in optimum.freedom.items() if part not in in_location)
        leaf.history.append((step, optimum.log_density / self.rows.total))
        return replace(self, leaf=leaf, score=optimum.log_density - _PRICE * charged_freedom(freedom, self.rows.total))

    def located(self, fit: Fit, max_steps: int = 25, **modules: nn.Module | None) -> Self:
        """Take the fit as the location."""
        draft = replace(self, location_freedom=fit.freedom)
        return draft.changed("location", max_steps, location=fit.regressor(), **modules)

    def location(self) -> Tensor:
        return self.leaf.location(self.inputs, self.rows.value.shape).detach()

    def location_problem(self, known_variance: bool = True) -> Problem:
        """Return the least-squares problem that matches the log-density around the present location."""
        step, curvature = working_response(Design(self.leaf, self.rows))
        weight = curvature * self.rows.counts
        return Problem(self.inputs, self.location() + step, weight, self.rows.total, known_variance)

    def relocated(self, known_variance: bool = True) -> Self:
        """Search for the location afresh."""
        return self.located(self.search.fit(self.location_problem(known_variance)))

    def finished(self) -> LeafT:
        """Return the leaf, pruned, with a posterior from all the rows."""
        maximise(self.leaf, self.rows, 0, _TOLERANCE)
        for regressor in self.leaf.components().values():
            if isinstance(regressor, Regressor):
                inputs = self.leaf.view(regressor)(self.inputs)
                prune(self.leaf, regressor, inputs, self.search.generator)
        return self.leaf

    def or_better(self, rival: Self, margin: float = 0.0) -> Self:
        """Keep this draft unless the rival beats it by `margin` nats."""
        return rival if rival.score > self.score + margin else self

    def or_richer(self, rival: Self) -> Self:
        """Keep this draft unless a rival with richer noise clearly beats it.

        Noise that narrows around the rows which a flexible location runs through gains density without end, so the
        margin grows with the location's flexibility.
        """
        return self.or_better(rival, 2 + 6 * self.location_freedom**2 / self.rows.total)
