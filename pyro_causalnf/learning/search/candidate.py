"""A mechanism in the making: the moves that every kind of node shares."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from pyro_causalnf.learning.search.derivatives import working_response
from pyro_causalnf.learning.search.design import Design
from pyro_causalnf.learning.search.newton import maximise
from pyro_causalnf.learning.search.pruning import prune
from pyro_causalnf.learning.search.regression import Fit, FunctionSearch, Problem, charged_dof
from pyro_causalnf.mechanisms.scalar.regression import RegressionMechanism
from pyro_causalnf.mechanisms.scalar.regressor import Regressor
from pyro_causalnf.observations import Rows

__all__ = ["Candidate"]

MechanismT = TypeVar("MechanismT", bound=RegressionMechanism)

# Nats charged per effective weight: more than Akaike's one, because the weights were also searched for.
_PRICE = 1.5
_TOLERANCE = 0.2


@dataclass(frozen=True)
class Candidate(Generic[MechanismT]):
    """A mechanism fitted to rows. Moves return new candidates, which are compared by `score`.

    Attributes:
        inputs: The parents' standardised matrix.
        search: Finds the location.
        noise_search: Finds the other regressors.
        location_dof: The location's effective number of weights, hidden ones included.
        score: The log-density, less a price for each effective weight.
    """

    mechanism: MechanismT
    rows: Rows
    inputs: Tensor
    search: FunctionSearch
    noise_search: FunctionSearch
    location_dof: float = 1.0
    score: float = -math.inf

    @classmethod
    def of(cls, mechanism: MechanismT, rows: Rows, generator: torch.Generator) -> Self:
        inputs = mechanism.inputs(rows.parents)[0].expand(-1, len(rows))
        return cls(mechanism, rows, inputs, FunctionSearch(generator), FunctionSearch(generator, sparse=True))

    def changed(self, step: str, max_steps: int = 25, **modules: nn.Module | None) -> Self:
        """Copy the mechanism with some of its modules replaced, and maximise over all its weights."""
        # The inputs never change and the replaced modules are not wanted, so neither is copied.
        kept = {id(module): module for name, module in self.mechanism.named_children() if name in {"inputs", *modules}}
        mechanism = copy.deepcopy(self.mechanism, kept)
        for name, module in modules.items():
            setattr(mechanism, name, module)
        optimum = maximise(mechanism, self.rows, max_steps, _TOLERANCE, sampler=self.search.generator)
        in_location = set(mechanism.location.terms)
        dof = self.location_dof + sum(f for part, f in optimum.dof.items() if part not in in_location)
        mechanism.history += ((step, optimum.log_density / self.rows.total),)
        return replace(
            self, mechanism=mechanism, score=optimum.log_density - _PRICE * charged_dof(dof, self.rows.total)
        )

    def located(self, fit: Fit, max_steps: int = 25, **modules: nn.Module | None) -> Self:
        """Take the fit as the location."""
        candidate = replace(self, location_dof=fit.dof)
        return candidate.changed("location", max_steps, location=fit.regressor(), **modules)

    def location(self) -> Tensor:
        return self.mechanism.location(self.inputs, self.rows.value.shape).detach()

    def location_problem(self, known_variance: bool = True) -> Problem:
        """Return the least-squares problem that matches the log-density around the present location."""
        step, curvature = working_response(Design(self.mechanism, self.rows))
        weight = curvature * self.rows.counts
        return Problem(self.inputs, self.location() + step, weight, self.rows.total, known_variance)

    def relocated(self, known_variance: bool = True) -> Self:
        """Search for the location afresh."""
        return self.located(self.search.fit(self.location_problem(known_variance)))

    def finished(self) -> MechanismT:
        """Return the mechanism, pruned, with a posterior from all the rows."""
        maximise(self.mechanism, self.rows, 0, _TOLERANCE)
        for regressor in self.mechanism.components().values():
            if isinstance(regressor, Regressor):
                inputs = self.mechanism.view(regressor)(self.inputs)
                prune(self.mechanism, regressor, inputs, self.search.generator)
        return self.mechanism

    def or_better(self, rival: Self, margin: float = 0.0) -> Self:
        """Keep this candidate unless the rival beats it by `margin` nats."""
        return rival if rival.score > self.score + margin else self

    def or_richer(self, rival: Self) -> Self:
        """Keep this candidate unless a rival with richer noise clearly beats it.

        Noise that narrows around the rows which a flexible location runs through gains density without end, so the
        margin grows with the location's flexibility.
        """
        return self.or_better(rival, 2 + 6 * self.location_dof**2 / self.rows.total)
