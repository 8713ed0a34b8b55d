"""Second-order maximisation of a mechanism's own log-density, over all of its weights at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import cast

import torch
from torch import Tensor

from pyro_causalnf.learning.learner import Reduce
from pyro_causalnf.learning.search.bordered import Curvature
from pyro_causalnf.learning.search.mixed import MixedObjective, all_values
from pyro_causalnf.learning.search.objective import Objective
from pyro_causalnf.mechanisms.scalar.block import ParameterBlock
from pyro_causalnf.mechanisms.scalar.numeric import Numeric
from pyro_causalnf.mechanisms.scalar.regression import RegressionMechanism
from pyro_causalnf.observations import Batches, Rows

__all__ = ["Optimum", "maximise", "maximise_nonzero"]

# The curvature is computed afresh once the log-density per row has risen by this much.
_STALE_AFTER = 0.05


@dataclass(frozen=True)
class Optimum:
    """The log-density reached, and each block's effective degrees of freedom, and those of the level effects.

    `level_penalty` is what the marginal likelihood charges for the level effects, in nats.
    """

    log_density: float
    dof: dict[ParameterBlock, float]
    has_converged: bool
    level_dof: float = 0.0
    level_penalty: float = 0.0


@torch.no_grad()
def maximise(
    mechanism: RegressionMechanism,
    rows: Rows | Batches,
    max_steps: int,
    tolerance: float,
    reduce: Reduce | None = None,
    sampler: torch.Generator | None = None,
    is_final: bool = True,
) -> Optimum:
    """Maximise in place by Gauss-Newton with BFGS corrections, and keep the Laplace posterior in the mechanism.

    Args:
        mechanism: The mechanism, whose weights are the starting point and must require gradients.
        rows: Few enough rows to keep their features in memory, or a function that gives all afresh on every call.
        max_steps: The most steps to try.
        tolerance: Stop when a step is predicted to gain fewer nats than this.
        reduce: Sums a tensor over the processes that each hold some of the rows.
        sampler: Picks some of many rows to estimate the curvature from, which leaves the posterior rough.
        is_final: Whether the posterior should cover the level effects. The search needs only that of the blocks.
    """
    # Processes cannot share the values that only some of them hold.
    if (effects := mechanism.by_value) is not None and is_final and reduce is None:
        mechanism.by_value = effects.regrouped(
            all_values(effects.grouping, [rows] if isinstance(rows, Rows) else rows())
        )
    objective = (Objective if effects is None else MixedObjective)(mechanism, rows, reduce)
    blocks = mechanism.parameter_blocks()
    value, curvature, has_converged = _ascend(objective, partial(objective.curvature, sampler), max_steps, tolerance)
    if curvature is None:
        return Optimum(-math.inf, dict.fromkeys(blocks, 0.0), True)
    precision = torch.cat([block.precision for block in blocks])
    mechanism.posterior_root = root = curvature.root()[-len(precision) :, -len(precision) :]
    by_weight = (1 - precision * root.square().sum(1)).split([len(block.weight) for block in blocks])
    dof = {block: float(share.sum()) for block, share in zip(blocks, by_weight, strict=True)}
    optimum = Optimum(value - objective.log_prior(objective.weights()), dof, has_converged)
    if isinstance(objective, MixedObjective):
        optimum = Optimum(optimum.log_density, dof, has_converged, *objective.complexity(curvature))
        if is_final:
            objective.keep_posterior(curvature)
            if isinstance(mechanism, Numeric):
                mechanism.log_scale.affine.weight[0] += math.log(objective.widening(curvature))
    return optimum


@torch.no_grad()
def maximise_nonzero(mechanism: RegressionMechanism, rows: Rows, max_steps: int, tolerance: float) -> None:
    """Maximise over the weights that are not zero, with the curvature of the posterior, which stays as it is."""
    inverse = torch.linalg.inv(cast(Tensor, mechanism.posterior_root))
    free = mechanism.weights() != 0
    curvature = Curvature.plain((inverse.T @ inverse)[free][:, free])
    _ascend(Objective(mechanism, rows, None), lambda: curvature, max_steps, tolerance, free)


def _ascend(
    objective: Objective,
    curvature: Callable[[], Curvature],
    max_steps: int,
    tolerance: float,
    free: Tensor | slice = slice(None),
) -> tuple[float, Curvature | None, bool]:
    """Move the `free` weights uphill. Returns the value, the last curvature computed, and whether it converged."""
    weights = objective.weights()
    value, gradient = objective.at(weights)
    if not math.isfinite(value):
        return value, None, True
    corrected = computed = curvature()
    value_when_computed, step_size, has_converged = value, 1.0, not max_steps
    for _ in range(max_steps):
        step = step_size * corrected.solve(gradient[free, None])[:, 0]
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
        change = corrected.eliminated((gradient - trial_gradient)[free])
        corrected = replace(corrected, dense=_bfgs(corrected.dense, step[: len(change)], change))
        weights, value, gradient, step_size = trial, trial_value, trial_gradient, min(3 * step_size, 1.0)
        if value - value_when_computed > _STALE_AFTER * objective.num_rows:
            corrected = computed = curvature()
            value_when_computed = value
    objective.move(weights)
    return value, computed, has_converged


def _bfgs(matrix: Tensor, step: Tensor, change: Tensor) -> Tensor:
    """Correct the curvature along a step, with Powell's damping to keep it positive definite."""
    expected = matrix @ step
    assumed, seen = float(step @ expected), float(step @ change)
    if seen < 0.2 * assumed:
        change = torch.lerp(expected, change, 0.8 * assumed / (assumed - seen))
    return matrix + change.outer(change) / (step @ change) - expected.outer(expected) / assumed
