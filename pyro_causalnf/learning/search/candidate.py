"""The state of the stepwise search for one mechanism, and the steps that every kind of node shares."""

import copy
import math
from dataclasses import dataclass, replace
from typing import Generic, Self, TypeVar

import torch
from torch import Tensor, nn

from pyro_causalnf.learning.search.curvature import scoring_step
from pyro_causalnf.learning.search.design import Design
from pyro_causalnf.learning.search.mixed import MixedObjective
from pyro_causalnf.learning.search.newton import maximise, maximise_nonzero
from pyro_causalnf.learning.search.pruning import prune
from pyro_causalnf.learning.search.random_effects import LocationSearch, MixedFit
from pyro_causalnf.learning.search.regression import Fit, FunctionSearch, Problem, corrected_dof
from pyro_causalnf.mechanisms.scalar.regression import RegressionMechanism
from pyro_causalnf.mechanisms.scalar.regressor import Regressor
from pyro_causalnf.observations import Rows

__all__ = ["MAX_STEPS", "Candidate"]

MechanismT = TypeVar("MechanismT", bound=RegressionMechanism)
ModuleT = TypeVar("ModuleT", bound=nn.Module)

_PENALTY = 1.5  # nats per degree of freedom: more than AIC's 1, because the features were also searched for
_TOLERANCE = 0.2  # nats; sampling error alone is worth 0.5 per weight
MAX_STEPS = 25  # enough to compare forms
# Sharp edges in the noise force many small steps, which only the chosen form is worth.
_MAX_FINAL_STEPS, _FINAL_TOLERANCE = 100, 0.01
# The nats by which a more flexible noise must win. Noise can narrow without end around the rows that a flexible
# location runs through, so the margin grows with the location's dof squared over the rows.
_NOISE_MARGIN, _OVERFIT_MARGIN = 2, 6


@dataclass(frozen=True)
class Candidate(Generic[MechanismT]):
    """A mechanism fitted to rows. Steps return new candidates, which are compared by `score`.

    Attributes:
        inputs: The parents' standardised matrix.
        search: Finds the location.
        noise_search: Finds the other regressors.
        smooth_dof: The effective degrees of freedom of the location's regressor, hidden units' directions included.
        level_dof: Those of the level effects.
        score: An information criterion: the log-likelihood, less a penalty per degree of freedom.
        has_converged: Whether the last maximisation ran to its end.
        is_robust: Whether the first location was fitted with outliers set aside.
        keeps_average: Whether the location is an average of fits, whose weights must stay as they are.
    """

    mechanism: MechanismT
    rows: Rows
    inputs: Tensor
    search: LocationSearch
    noise_search: FunctionSearch
    smooth_dof: float = 1.0
    level_dof: float = 0.0
    score: float = -math.inf
    has_converged: bool = True
    is_robust: bool = False
    keeps_average: bool = False

    @classmethod
    def of(cls, mechanism: MechanismT, rows: Rows, generator: torch.Generator) -> Self:
        inputs = mechanism.inputs(rows.parents)[0].expand(-1, len(rows))
        search = LocationSearch.of(mechanism.inputs, rows, generator)
        return cls(mechanism, rows, inputs, search, FunctionSearch(generator, sparse=True))

    @property
    def location_dof(self) -> float:
        return self.smooth_dof + self.level_dof

    def changed(self, step: str, max_steps: int = MAX_STEPS, **modules: nn.Module | None) -> Self:
        """Copy the mechanism with some of its modules replaced, and maximise over all its weights."""
        mechanism = _with_own_weights(self.mechanism)
        for name, module in modules.items():
            setattr(mechanism, name, module)
        optimum = maximise(mechanism, self.rows, max_steps, _TOLERANCE, sampler=self.search.generator, is_final=False)
        in_location = set(mechanism.location.terms)
        dof = self.smooth_dof + sum(own for block, own in optimum.dof.items() if block not in in_location)
        mechanism.history += ((step, optimum.log_density / self.rows.total),)
        score = optimum.log_density - optimum.level_penalty - _PENALTY * corrected_dof(dof, self.rows.total)
        return replace(
            self, mechanism=mechanism, score=score, level_dof=optimum.level_dof, has_converged=optimum.has_converged
        )

    def with_location(self, fit: Fit, max_steps: int = MAX_STEPS, **modules: nn.Module | None) -> Self:
        """Take the fit as the location. One that has no level effects keeps the present ones."""
        if isinstance(fit, MixedFit):
            modules["by_value"], fit, max_steps = fit.effects, fit.smooth, MAX_STEPS
        candidate = replace(self, smooth_dof=fit.dof)
        return candidate.changed("location", max_steps, location=fit.regressor(), **modules)

    def location(self) -> Tensor:
        return self.mechanism.location(self.inputs, self.rows.value.shape).detach() + self.offset()

    def offset(self) -> Tensor | float:
        """Return the level effects' part in the location."""
        effects = self.mechanism.by_value
        return 0.0 if effects is None else effects(self.rows.parents)[0].detach()

    def location_problem(self, known_variance: bool = True) -> Problem:
        """Return the working regression of iteratively reweighted least squares, at the present location."""
        step, curvature = scoring_step(Design(self.mechanism, self.rows))
        weight = curvature * self.rows.counts
        return Problem(self.inputs, self.location() + step, weight, self.rows.total, known_variance)

    def with_new_location(self, known_variance: bool = True) -> Self:
        """Search for the location's form again, under the present noise."""
        return self.with_location(self.search.fit(self.location_problem(known_variance)))

    def finished(self) -> MechanismT:
        """Return the mechanism, pruned, with a posterior from all the rows."""
        mechanism = self.mechanism
        maximise(mechanism, self.rows, 0 if self.has_converged else _MAX_FINAL_STEPS, _FINAL_TOLERANCE, is_final=False)
        before = mechanism.weights()
        for regressor in mechanism.components().values():
            if isinstance(regressor, Regressor):
                prune(mechanism, regressor, mechanism.view(regressor)(self.inputs), self.search.generator)
        if not self.keeps_average and not torch.equal(mechanism.weights(), before):
            maximise_nonzero(mechanism, self.rows, MAX_STEPS, _TOLERANCE)
        if mechanism.by_value is not None:
            objective = MixedObjective(mechanism, self.rows, None)
            objective.keep_posterior(objective.curvature(None))
        return mechanism

    def unless_beaten(self, rival: Self, margin: float = 0.0) -> Self:
        """Return the rival if it scores `margin` nats more, and otherwise this candidate."""
        return rival if rival.score > self.score + margin else self

    def unless_clearly_beaten(self, rival: Self) -> Self:
        """The same, with the margin that a rival with more flexible noise needs."""
        return self.unless_beaten(rival, _NOISE_MARGIN + _OVERFIT_MARGIN * self.location_dof**2 / self.rows.total)


def _with_own_weights(module: ModuleT) -> ModuleT:
    """Copy a module but share its buffers, which no step writes to. That is many times quicker than a deep copy."""
    copied = copy.copy(module)
    copied._buffers = dict(module._buffers)
    copied._parameters = {name: nn.Parameter(weight.clone()) for name, weight in module.named_parameters(recurse=False)}
    copied._modules = module._modules | {name: _with_own_weights(child) for name, child in module.named_children()}
    return copied
