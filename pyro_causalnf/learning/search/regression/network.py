"""A network with one hidden layer, fitted by Levenberg-Marquardt with penalties set by the evidence."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pyro_causalnf.learning.search.regression.evidence import Groups, cholesky
from pyro_causalnf.learning.search.regression.problem import Fit, Problem
from pyro_causalnf.mechanisms.scalar.terms import Affine, HiddenUnits
from pyro_causalnf.observations.sampling import draw_rows, reach

__all__ = ["Network", "Sample"]

# The curvature is summed in single precision.
_JITTER = 2e-6
_CURVATURE_ROWS = 2500


@dataclass(frozen=True)
class Sample:
    """A problem in single precision, with a row of ones under its inputs, and the rows that stand for its curvature."""

    inputs: Tensor
    target: Tensor
    weight: Tensor
    curvature_inputs: Tensor
    curvature_root_weight: Tensor
    problem: Problem

    @classmethod
    def stages(cls, problem: Problem, generator: torch.Generator) -> list["Sample"]:
        """Return the whole problem, preceded by a cheap part of it to start on if it is large."""
        inputs = torch.cat([problem.inputs, torch.ones_like(problem.target)[None]]).float()
        target, weight = problem.target.float(), problem.weight.float()
        if len(target) <= 1.5 * _CURVATURE_ROWS:
            return [cls(inputs, target, weight, inputs, weight.sqrt(), problem)]
        importance = reach(inputs[:-1])
        start, _ = draw_rows(importance, _CURVATURE_ROWS, generator)
        rows, inflation = draw_rows(importance * weight, _CURVATURE_ROWS, generator)
        share = len(start) / len(target)
        part = Problem(
            problem.inputs[:, start],
            problem.target[start],
            problem.weight[start],
            problem.num_rows * share,
            problem.known_variance,
        )
        first = inputs[:, start]
        return [
            cls(first, target[start], weight[start], first, weight[start].sqrt(), part),
            cls(inputs, target, weight, inputs[:, rows], (weight[rows] * inflation).sqrt(), problem),
        ]


class Network:
    """SiLU units beside a linear term. Training may go on, on another problem with the same inputs.

    The weights are one vector: each unit's input weights and offset, the output weights, the linear term.
    """

    def __init__(self, inputs: Tensor, width: int, hints: Tensor, generator: torch.Generator) -> None:
        """Start every other unit near one of the unit vectors `hints`, and the rest at random."""
        self.width, self.num_inputs = width, len(inputs)
        size = self.num_inputs + 1
        directions = torch.randn(width, self.num_inputs, generator=generator).to(inputs)
        guided = torch.arange(0, width, 2)
        directions[guided] = hints[guided // 2 % len(hints)] + 0.2 * directions[guided] / self.num_inputs**0.5
        sharpness = 0.7 + 1.8 * torch.rand(width, 1, generator=generator).to(inputs)
        directions *= sharpness / directions.norm(dim=1, keepdim=True)
        anchors = inputs[:, torch.randint(inputs.shape[1], (width,), generator=generator)]
        hidden = torch.cat([directions, -(directions * anchors.T).sum(1, keepdim=True)], 1)
        self.weight = torch.cat([hidden.flatten(), inputs.new_zeros(width + size)])

        # Groups: one per input, so that idle inputs fade; then offsets, output weights and the linear term.
        index = list(range(size)) * width + [size] * width + [size + 1] * size
        least = np.array([0.02] * size + [1e-2, 1e-2])
        most = np.array([1e4] * self.num_inputs + [1.0, 1e6, 1e4])
        self.groups = Groups(np.array(index), least, most, np.ones_like(least))
        self._set_precisions(np.array([self.num_inputs / 3] * self.num_inputs + [0.3, 1.0, 1.0]))
        self.dof = self.linear_dof = 0.0
        self.damping = 1e-2
        self.steps = 0

    def train(self, sample: Sample, max_steps: int) -> None:
        """Step until the penalised error stops falling by a statistically meaningful amount."""
        problem = sample.problem
        error, state = self._evaluate(self.weight, sample)
        idle = 0
        for _ in range(max_steps):
            variance = problem.variance(error, self.dof)
            gradient, curvature = self._gradient(sample, *state) / variance, self._curvature(sample) / variance
            self.steps += 1
            if self.steps % 3 == 0 and self.steps > 3:
                self._tune(curvature)
            gradient -= self.precision * self.weight
            loss = error / variance + float(self.precision @ self.weight.square())
            typical, gain = float(curvature.diagonal().mean()), 0.0
            for _ in range(8):
                root = cholesky(curvature, self.precision + self.damping * typical, _JITTER)
                trial = self.weight + torch.cholesky_solve(gradient[:, None], root)[:, 0]
                trial_error, trial_state = self._evaluate(trial, sample)
                gain = loss - trial_error / variance - float(self.precision @ trial.square())
                if gain > 0:
                    self.weight, error, state = trial, trial_error, trial_state
                    self.damping = max(self.damping / 3, 1e-9)
                    break
                self.damping = min(self.damping * 5, 1e2)
            idle = 0 if gain > 0.5 else idle + 1
            if idle >= 3 and self.steps > 9:
                break
        self._tune(self._curvature(sample) / problem.variance(error, self.dof))

    def fit(self, inputs: Tensor) -> Fit:
        hidden, output, linear = self._split(self.weight)
        _, output_precision, linear_precision = self._split(self.precision)
        ridges = HiddenUnits(output, output_precision, hidden[:, :-1].float(), hidden[:, -1].float())
        affine = Affine(linear.roll(1), linear_precision)
        return Fit.of([affine, ridges], inputs, self.dof)

    def _split(self, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        size = self.num_inputs + 1
        hidden, output, linear = weight.split([self.width * size, self.width, size])
        return hidden.view(self.width, size), output, linear

    def _evaluate(self, weight: Tensor, sample: Sample) -> tuple[float, tuple[Tensor, Tensor, Tensor]]:
        hidden, output, linear = self._split(weight.float())
        units, gates = _activate(hidden, sample.inputs)
        residual = sample.target - output @ units - linear @ sample.inputs
        pull = residual * sample.weight
        error = float((pull * residual).sum(dtype=torch.float64))
        return (error if math.isfinite(error) else math.inf), (units, gates, pull)

    def _gradient(self, sample: Sample, units: Tensor, gates: Tensor, pull: Tensor) -> Tensor:
        output = self._split(self.weight.float())[1]
        pulled = sample.inputs * pull
        hidden = output[:, None] * (_slopes(units, gates) @ pulled.T)
        return torch.cat([hidden.flatten(), units @ pull, pulled.sum(1)]).double()

    def _curvature(self, sample: Sample) -> Tensor:
        hidden, output, _ = self._split(self.weight.float())
        units, gates = _activate(hidden, sample.curvature_inputs)
        weighted = sample.curvature_inputs * sample.curvature_root_weight
        by_hidden = (_slopes(units, gates) * output[:, None])[:, None] * weighted
        jacobian = torch.cat([by_hidden.flatten(0, 1), units * sample.curvature_root_weight, weighted])
        return (jacobian @ jacobian.T).double()

    def _tune(self, curvature: Tensor) -> None:
        spread = torch.cholesky_inverse(cholesky(curvature, self.precision, _JITTER)).diagonal()
        determined = np.maximum(1 - (self.precision * spread).numpy(), 0)
        self.dof = float(determined.sum())
        self.linear_dof = float(determined[-1 - self.num_inputs :].sum())
        # Small moves, because the weights are not yet at their optimum.
        proposed = self.groups.update(self.weight.numpy(), determined)[0]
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
