"""Ridge regression whose penalties, one per group of weights, maximise the marginal likelihood (the evidence).

This is the evidence framework of MacKay (1992, "Bayesian interpolation"). A group whose penalty grows without bound is
dropped, as in sparse Bayesian learning (Tipping, 2001). Vectors are short, so NumPy is quicker here than torch.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pyro_causalnf.learning.search.regression.problem import Problem

__all__ = ["Groups", "Ridge", "cholesky", "tune_ridge"]

_MAX_ROUNDS = 30
_WARM_UP_ROUNDS = 6  # thresholds rise gradually, because at first collinear features all look weak
_NEGLIGIBLE_DOF = 0.02  # a group with fewer degrees of freedom is dropped,
_SETTLED_DOF = 0.3  # and one with fewer than this may be on its way out
_TOLERANCE = 0.05  # in nats of evidence


@dataclass(frozen=True)
class Groups:
    """Weights that share a prior precision.

    Attributes:
        index: Each weight's group.
        least: The least precision of each group.
        most: The greatest precision of each group. Only a group with no such limit can be dropped.
        threshold: The squared z-score that a group needs to stay. The plain evidence has 1.
    """

    index: np.ndarray
    least: np.ndarray
    most: np.ndarray
    threshold: np.ndarray

    def sum(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.index, values, len(self.least))

    def limit(self, precisions: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(precisions, self.least), self.most)

    def update(self, weight: np.ndarray, dof_by_weight: np.ndarray, strictness: float = 1.0) -> tuple[np.ndarray, ...]:
        """Take one step of MacKay's fixed point. Returns each group's precision and its degrees of freedom."""
        dof = np.maximum(self.sum(dof_by_weight), 1e-9)
        inflated_dof = dof + strictness * (self.threshold - 1) * np.minimum(dof, 1)
        return self.limit(inflated_dof / (self.sum(weight * weight) + 1e-30)), dof


@dataclass(frozen=True)
class Ridge:
    """The weights that were kept, by position, with their prior precisions."""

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
    """Fit the first `count` features. `gram` is the Gram matrix of all features and, last, the target."""
    kept, total = np.arange(count), float(gram[-1, -1])
    block, moment = gram[:count, :count], gram[:count, -1]
    variance = problem.variance(total, 0)
    strength = groups.sum(gram.diagonal()[:-1]) / np.maximum(groups.sum(np.ones(len(gram) - 1)), 1)
    precisions, is_optional = groups.limit(strength / variance / problem.num_rows / 100), np.isinf(groups.most)
    previous = -math.inf
    for round_ in range(_MAX_ROUNDS):
        active = Groups(groups.index[kept], groups.least, groups.most, groups.threshold)
        precision = precisions[active.index]
        root = cholesky(torch.from_numpy(block / variance), torch.from_numpy(precision))
        covariance = torch.cholesky_inverse(root).numpy()
        # Unlike `@`, einsum starts no threads of its own.
        weight = np.einsum("ij,j", covariance, moment) / variance
        error = max(total - float(weight @ (2 * moment - np.einsum("ij,j", block, weight))), 0.0)
        dof_by_weight = np.maximum(1 - precision * covariance.diagonal(), 0)
        dof = float(dof_by_weight.sum())
        occam = float((precision * weight * weight + np.log(root.numpy().diagonal() ** 2 / precision)).sum())
        log_evidence = -(error / variance + problem.num_rows * math.log(variance) + occam) / 2
        ridge = Ridge(kept, weight, precision, dof, log_evidence)

        precisions, group_dof = active.update(weight, dof_by_weight, min(round_ / _WARM_UP_ROUNDS, 1.0))
        support = np.where(is_optional, group_dof, math.inf)[active.index]
        if (weakest := support.min()) <= _NEGLIGIBLE_DOF:
            alive = support > _NEGLIGIBLE_DOF
            kept, block, moment = kept[alive], block[alive][:, alive], moment[alive]
        variance = problem.variance(error, dof)
        is_strict = round_ > _WARM_UP_ROUNDS or weakest == math.inf
        if abs(log_evidence - previous) < _TOLERANCE and is_strict and weakest >= _SETTLED_DOF:
            break
        previous = log_evidence
    return ridge
