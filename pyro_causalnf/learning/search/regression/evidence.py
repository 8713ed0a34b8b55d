"""Ridge regression whose penalties, one per group of weights, are set by the marginal likelihood.

The vectors here are short, and on those NumPy is several times quicker than torch.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pyro_causalnf.learning.search.regression.problem import Problem

__all__ = ["Groups", "Ridge", "cholesky", "tune_ridge"]

_MAX_ROUNDS = 30
_ROUNDS_OF_LENIENCE = 6
# A group whose weights the data determine less than this, summed, is switched off.
_NEGLIGIBLE_DOF = 0.02


@dataclass(frozen=True)
class Groups:
    """Weights that share a prior precision.

    Attributes:
        index: Each weight's group.
        least: Each group's least precision.
        most: Each group's greatest precision. Only a group with no such limit can be switched off.
        doubt: How many times larger than chance a group's effect must be to keep it; 1 is the plain evidence.
    """

    index: np.ndarray
    least: np.ndarray
    most: np.ndarray
    doubt: np.ndarray

    def sum(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.index, values, len(self.least))

    def limit(self, precisions: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(precisions, self.least), self.most)

    def update(self, weight: np.ndarray, determined: np.ndarray, strictness: float = 1.0) -> tuple[np.ndarray, ...]:
        """Take one step of MacKay's fixed point. Returns each group's precision and its degrees of freedom."""
        dof = np.maximum(self.sum(determined), 1e-9)
        charged = dof + strictness * (self.doubt - 1) * np.minimum(dof, 1)
        return self.limit(charged / (self.sum(weight * weight) + 1e-30)), dof


@dataclass(frozen=True)
class Ridge:
    """The weights that stayed on, by position, with their prior precisions."""

    kept: np.ndarray
    weight: np.ndarray
    precision: np.ndarray
    dof: float
    log_evidence: float


def cholesky(curvature: Tensor, precision: Tensor | float = 0.0, jitter: float = 1e-12) -> Tensor:
    """Factor curvature plus prior, inflating the diagonal by `jitter`, or by as much as rounding errors need."""
    while True:
        inflated = curvature.clone()
        (diagonal := inflated.diagonal()).add_(diagonal, alpha=jitter).add_(precision)
        root, failure = torch.linalg.cholesky_ex(inflated, check_errors=jitter > 1)
        if not failure:
            return root
        jitter *= 10


def tune_ridge(problem: Problem, gram: np.ndarray, groups: Groups, count: int) -> Ridge:
    """Fit the first `count` features. `gram` holds the weighted products of all features and, last, the target."""
    kept, total = np.arange(count), float(gram[-1, -1])
    block, moment = gram[:count, :count], gram[:count, -1]
    variance = problem.variance(total, 0)
    strength = groups.sum(gram.diagonal()[:-1]) / np.maximum(groups.sum(np.ones(len(gram) - 1)), 1)
    precisions, is_optional = groups.limit(strength / variance / problem.num_rows / 100), np.isinf(groups.most)
    previous = -math.inf
    for round_ in range(_MAX_ROUNDS):
        active = Groups(groups.index[kept], groups.least, groups.most, groups.doubt)
        precision = precisions[active.index]
        root = cholesky(torch.from_numpy(block / variance), torch.from_numpy(precision))
        covariance = torch.cholesky_inverse(root).numpy()
        # Unlike `@`, einsum starts no threads of its own.
        weight = np.einsum("ij,j", covariance, moment) / variance
        error = max(total - float(weight @ (2 * moment - np.einsum("ij,j", block, weight))), 0.0)
        determined = np.maximum(1 - precision * covariance.diagonal(), 0)
        dof = float(determined.sum())
        occam = float((precision * weight * weight + np.log(root.numpy().diagonal() ** 2 / precision)).sum())
        log_evidence = -(error / variance + problem.num_rows * math.log(variance) + occam) / 2
        ridge = Ridge(kept, weight, precision, dof, log_evidence)

        # Doubt grows slowly, because at first collinear features all look weak.
        precisions, group_dof = active.update(weight, determined, min(round_ / _ROUNDS_OF_LENIENCE, 1.0))
        support = np.where(is_optional, group_dof, math.inf)[active.index]
        if (weakest := support.min()) <= _NEGLIGIBLE_DOF:
            alive = support > _NEGLIGIBLE_DOF
            kept, block, moment = kept[alive], block[alive][:, alive], moment[alive]
        variance = problem.variance(error, dof)
        is_strict = round_ > _ROUNDS_OF_LENIENCE or weakest == math.inf
        if abs(log_evidence - previous) < 0.05 and is_strict and weakest >= 0.3:
            break
        previous = log_evidence
    return ridge
