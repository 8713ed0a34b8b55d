"""A network with one hidden layer, fitted by Levenberg-Marquardt, with weight decay set by the evidence.

The scheme is that of Foresee and Hagan (1997, "Gauss-Newton approximation to Bayesian learning").
"""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pyro_causalnf.learning.search.regression.evidence import Groups, cholesky
from pyro_causalnf.learning.search.regression.problem import Fit, Problem
from pyro_causalnf.mechanisms.scalar.terms import Affine, HiddenUnits
from pyro_causalnf.observations.sampling import draw_rows, leverage

__all__ = ["Network", "TrainingSet"]

_JITTER = 2e-6  # the curvature is summed in single precision
_CURVATURE_ROWS = 2500  # several per weight of the widest network
_MAX_TRIALS = 8  # of one step, each with more damping
_RETUNE_EVERY = 3  # steps; also how many in a row must gain little before training stops
_LEAST_GAIN = 0.5  # in noise variances; fitting pure noise with one weight gains 1


@dataclass(frozen=True)
class TrainingSet:
    """A problem in single precision, with a row of ones under its inputs, and the rows that stand for its curvature."""

    inputs: Tensor
    target: Tensor
    weight: Tensor
    curvature_inputs: Tensor
    curvature_root_weight: Tensor
    problem: Problem

    @classmethod
    def pair(cls, problem: Problem, generator: torch.Generator) -> tuple["TrainingSet", "TrainingSet"]:
        """Return a subsample to start on, and all the rows. For a small problem they are the same."""
        if len(problem.target) <= 1.5 * _CURVATURE_ROWS:
            return (cls._of(problem),) * 2
        importance, whole = leverage(problem.inputs.float()), cls._of(problem)
        start, _ = draw_rows(importance, _CURVATURE_ROWS, generator)
        rows, inflation = draw_rows(importance * whole.weight, _CURVATURE_ROWS, generator)
        subsample = problem.on(start)
        root_weight = (whole.weight[rows] * inflation).sqrt()
        return cls._of(subsample), replace(
            whole, curvature_inputs=whole.inputs[:, rows], curvature_root_weight=root_weight
        )

    @classmethod
    def _of(cls, problem: Problem) -> "TrainingSet":
        inputs, weight = (
            torch.cat([problem.inputs, torch.ones_like(problem.target)[None]]).float(),
            problem.weight.float(),
        )
        return cls(inputs, problem.target.float(), weight, inputs, weight.sqrt(), problem)


class Network:
    """SiLU units beside a linear term. Training may go on, on another problem with the same inputs.

    The weights are one vector: each unit's input weights and offset, the output weights, the linear term.
    """

    def __init__(self, inputs: Tensor, width: int, starts: Tensor, generator: torch.Generator) -> None:
        """Start every other unit near one of the unit vectors `starts`, and the rest at random."""
        self.width, self.num_inputs = width, len(inputs)
        size = self.num_inputs + 1
        directions = torch.randn(width, self.num_inputs, generator=generator).to(inputs)
        guided = torch.arange(0, width, 2)
        directions[guided] = starts[guided // 2 % len(starts)] + 0.2 * directions[guided] / self.num_inputs**0.5
        sharpness = 0.7 + 1.8 * torch.rand(width, 1, generator=generator).to(inputs)
        directions *= sharpness / directions.norm(dim=1, keepdim=True)
        anchors = inputs[:, torch.randint(inputs.shape[1], (width,), generator=generator)]
        hidden = torch.cat([directions, -(directions * anchors.T).sum(1, keepdim=True)], 1)
        self.weight = torch.cat([hidden.flatten(), inputs.new_zeros(width + size)])

        # Groups: one per input, so that irrelevant inputs fade; then offsets, output weights and the linear term.
        index = list(range(size)) * width + [size] * width + [size + 1] * size
        least = np.array([0.02] * size + [1e-2, 1e-2])
        most = np.array([1e4] * self.num_inputs + [1.0, 1e6, 1e4])
        self.groups = Groups(np.array(index), least, most, np.ones_like(least))
        self._set_precisions(np.array([self.num_inputs / 3] * self.num_inputs + [0.3, 1.0, 1.0]))
        self.dof = self.linear_dof = self.last_gain = 0.0
        self.damping = 1e-2
        self.steps = 0

    def train(self, data: TrainingSet, max_steps: int) -> None:
        """Step until the penalised error stops falling by a statistically meaningful amount.

        `last_gain` is then the fall in the squared error over the second half of the steps, in noise variances.
        """
        problem = data.problem
        error, state = self._evaluate(self.weight, data)
        stalled, errors = 0, [error]
        for _ in range(max_steps):
            variance = problem.variance(error, self.dof)
            gradient, curvature = self._gradient(data, *state) / variance, self._curvature(data) / variance
            self.steps += 1
            if self.steps % _RETUNE_EVERY == 0 and self.steps > _RETUNE_EVERY:
                self._tune(curvature)
            gradient -= self.precision * self.weight
            loss = error / variance + float(self.precision @ self.weight.square())
            typical, gain = float(curvature.diagonal().mean()), 0.0
            for _ in range(_MAX_TRIALS):
                root = cholesky(curvature, self.precision + self.damping * typical, _JITTER)
                trial = self.weight + torch.cholesky_solve(gradient[:, None], root)[:, 0]
                trial_error, trial_state = self._evaluate(trial, data)
                gain = loss - trial_error / variance - float(self.precision @ trial.square())
                if gain > 0:
                    self.weight, error, state = trial, trial_error, trial_state
                    self.damping = max(self.damping / 3, 1e-9)
                    break
                self.damping = min(self.damping * 5, 1e2)
            errors.append(error)
            stalled = 0 if gain > _LEAST_GAIN else stalled + 1
            if stalled >= _RETUNE_EVERY and self.steps > 3 * _RETUNE_EVERY:
                break
        variance = problem.variance(error, self.dof)
        self.last_gain = (errors[len(errors) // 2] - error) / variance
        self._tune(self._curvature(data) / variance)

    def as_fit(self, inputs: Tensor) -> Fit:
        hidden, output, linear = self._split(self.weight)
        _, output_precision, linear_precision = self._split(self.precision)
        units = HiddenUnits(output, output_precision, hidden[:, :-1].float(), hidden[:, -1].float())
        affine = Affine(linear.roll(1), linear_precision)
        return Fit.of([affine, units], inputs, self.dof)

    def _split(self, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        size = self.num_inputs + 1
        hidden, output, linear = weight.split([self.width * size, self.width, size])
        return hidden.view(self.width, size), output, linear

    def _evaluate(self, weight: Tensor, data: TrainingSet) -> tuple[float, tuple[Tensor, Tensor, Tensor]]:
        hidden, output, linear = self._split(weight.float())
        units, gates = _activate(hidden, data.inputs)
        residual = data.target - output @ units - linear @ data.inputs
        weighted_residual = residual * data.weight
        error = float((weighted_residual * residual).sum(dtype=torch.float64))
        return (error if math.isfinite(error) else math.inf), (units, gates, weighted_residual)

    def _gradient(self, data: TrainingSet, units: Tensor, gates: Tensor, weighted_residual: Tensor) -> Tensor:
        output = self._split(self.weight.float())[1]
        weighted_inputs = data.inputs * weighted_residual
        hidden = output[:, None] * (_slopes(units, gates) @ weighted_inputs.T)
        return torch.cat([hidden.flatten(), units @ weighted_residual, weighted_inputs.sum(1)]).double()

    def _curvature(self, data: TrainingSet) -> Tensor:
        hidden, output, _ = self._split(self.weight.float())
        units, gates = _activate(hidden, data.curvature_inputs)
        weighted = data.curvature_inputs * data.curvature_root_weight
        by_hidden = (_slopes(units, gates) * output[:, None])[:, None] * weighted
        jacobian = torch.cat([by_hidden.flatten(0, 1), units * data.curvature_root_weight, weighted])
        return (jacobian @ jacobian.T).double()

    def _tune(self, curvature: Tensor) -> None:
        variances = torch.cholesky_inverse(cholesky(curvature, self.precision, _JITTER)).diagonal()
        dof_by_weight = np.maximum(1 - (self.precision * variances).numpy(), 0)
        self.dof = float(dof_by_weight.sum())
        self.linear_dof = float(dof_by_weight[-1 - self.num_inputs :].sum())
        # Small moves, because the weights are not yet at their optimum.
        proposed = self.groups.update(self.weight.numpy(), dof_by_weight)[0]
        self._set_precisions(proposed.clip(self.precisions / 4, self.precisions * 4))

    def _set_precisions(self, by_group: np.ndarray) -> None:
        self.precisions = by_group
        self.precision = torch.from_numpy(by_group[self.groups.index])


def _activate(hidden: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
    sums = hidden @ inputs
    gates = sums.sigmoid()
    return sums.mul_(gates), gates


def _slopes(units: Tensor, gates: Tensor) -> Tensor:
    """The derivative of SiLU: gate + unit (1 - gate)."""
    return torch.addcmul(gates + units, units, gates, value=-1)
