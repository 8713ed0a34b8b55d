"""Second-order maximisation of a mechanism's own log-density, over all of its weights at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

import torch
from torch import Tensor

from pyro_causalnf.learning.learner import Reduce
from pyro_causalnf.learning.search.objective import Objective
from pyro_causalnf.learning.search.regression.evidence import cholesky
from pyro_causalnf.mechanisms.scalar.block import ParameterBlock
from pyro_causalnf.mechanisms.scalar.regression import RegressionMechanism
from pyro_causalnf.observations import Batches, Rows

__all__ = ["Optimum", "maximise", "maximise_nonzero"]

# The curvature is computed afresh once the log-density per row has risen by this much.
_STALE_AFTER = 0.05


@dataclass(frozen=True)
class Optimum:
    """The log-density reached, and each block's effective degrees of freedom."""

    log_density: float
    dof: dict[ParameterBlock, float]
    has_converged: bool


@torch.no_grad()
def maximise(
    mechanism: RegressionMechanism,
    rows: Rows | Batches,
    max_steps: int,
    tolerance: float,
    reduce: Reduce | None = None,
    sampler: torch.Generator | None = None,
) -> Optimum:
    """Maximise in place by Gauss-Newton with BFGS corrections, and keep the Laplace posterior in the mechanism.

    Args:
        mechanism: The mechanism, whose weights are the starting point and must require gradients.
        rows: Few enough rows to keep their features in memory, or a function that gives all afresh on every call.
        max_steps: The most steps to try.
        tolerance: Stop when a step is predicted to gain fewer nats than this.
        reduce: Sums a tensor over the processes that each hold some of the rows.
        sampler: Picks some of many rows to estimate the curvature from, which leaves the posterior rough.
    """
    objective, blocks = Objective(mechanism, rows, reduce), mechanism.parameter_blocks()
    value, curvature, has_converged = _ascend(objective, partial(objective.curvature, sampler), max_steps, tolerance)
    if curvature is None:
        return Optimum(-math.inf, dict.fromkeys(blocks, 0.0), True)
    identity = torch.eye(len(curvature), dtype=curvature.dtype, device=curvature.device)
    mechanism.posterior_root = root = torch.linalg.solve_triangular(cholesky(curvature).T, identity, upper=True)
    by_weight = (1 - objective.precision * root.square().sum(1)).split([len(block.weight) for block in blocks])
    dof = {block: float(share.sum()) for block, share in zip(blocks, by_weight, strict=True)}
    return Optimum(value - objective.log_prior(mechanism.weights()), dof, has_converged)


@torch.no_grad()
def maximise_nonzero(mechanism: RegressionMechanism, rows: Rows, max_steps: int, tolerance: float) -> None:
    """Maximise over the weights that are not zero, with the curvature of the posterior, which stays as it is."""
    inverse = torch.linalg.inv(cast(Tensor, mechanism.posterior_root))
    free = mechanism.weights() != 0
    _ascend(Objective(mechanism, rows, None), lambda: (inverse.T @ inverse)[free][:, free], max_steps, tolerance, free)


def _ascend(
    objective: Objective,
    curvature: Callable[[], Tensor],
    max_steps: int,
    tolerance: float,
    free: Tensor | slice = slice(None),
) -> tuple[float, Tensor | None, bool]:
    """Move the `free` weights uphill. Returns the value, the last curvature computed, and whether it converged."""
    weights = objective.mechanism.weights()
    value, gradient = objective.at(weights)
    if not math.isfinite(value):
        return value, None, True
    corrected = computed = curvature()
    value_when_computed, step_size, has_converged = value, 1.0, not max_steps
    for _ in range(max_steps):
        step = step_size * torch.cholesky_solve(gradient[free, None], cholesky(corrected))[:, 0]
        slope = float(gradient[free] @ step)
        if slope / 2 < tolerance:
            has_converged = slope / step_size / 2 < tolerance
            break
        trial = weights.clone()
        trial[free] += step
        trial_value, trial_gradient = objective.at(trial)
        if trial_value <= value:
            # Backtrack to the top of the interpolating parabola.
            step_size *= max(slope / 2 / (slope + value - trial_value), 0.2)
            continue
        corrected = _bfgs(corrected, step, (gradient - trial_gradient)[free])
        weights, value, gradient, step_size = trial, trial_value, trial_gradient, min(3 * step_size, 1.0)
        if value - value_when_computed > _STALE_AFTER * objective.num_rows:
            corrected = computed = curvature()
            value_when_computed = value
    objective.mechanism.set_weights(weights)
    return value, computed, has_converged


def _bfgs(matrix: Tensor, step: Tensor, change: Tensor) -> Tensor:
    """Correct the curvature along a step, with Powell's damping to keep it positive definite."""
    expected = matrix @ step
    assumed, seen = float(step @ expected), float(step @ change)
    if seen < 0.2 * assumed:
        change = torch.lerp(expected, change, 0.8 * assumed / (assumed - seen))
    return matrix + change.outer(change) / (step @ change) - expected.outer(expected) / assumed
