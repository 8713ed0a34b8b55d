"""Ridge regression whose penalties, one per group of weights, are set by the marginal likelihood."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyro_causalnf.training.regression.problem import Problem

__all__ = ["Groups", "Ridge", "cholesky", "tune_ridge"]

_MAX_ROUNDS = 30
_ROUNDS_OF_LENIENCE = 6
# A group whose weights the data determine less than this, summed, is switched off.
_NEGLIGIBLE_FREEDOM = 0.02


@dataclass(frozen=True)
class Groups:
    """Weights that share a prior precision.

    Attributes:
        index: Each weight's group.
        least: Each group's least precision.
        most: Each group's greatest precision. Only a group with no such limit can be switched off.
        doubt: How many times larger than chance a group's effect must be to keep it; 1 is the plain evidence.
    """

    index: Tensor
    least: Tensor
    most: Tensor
    doubt: Tensor

    def sum(self, values: Tensor) -> Tensor:
        return torch.zeros_like(self.least).index_add_(0, self.index, values)

    def update(self, weight: Tensor, determined: Tensor, strictness: float = 1.0) -> tuple[Tensor, Tensor]:
        """Take one step of MacKay's fixed point. Returns each group's precision and its degrees of freedom."""
        freedom = self.sum(determined).clamp(min=1e-9)
        charged = freedom + strictness * (self.doubt - 1) * freedom.clamp(max=1)
        return (charged / (self.sum(weight.square()) + 1e-30)).clamp(self.least, self.most), freedom


@dataclass(frozen=True)
class Ridge:
    """The weights that stayed on, by position, with their prior precisions."""

    kept: Tensor
    weight: Tensor
    precision: Tensor
    freedom: float
    log_evidence: float


def cholesky(curvature: Tensor, precision: Tensor | float = 0.0, jitter: float = 1e-12) -> Tensor:
    """Factor curvature plus prior, inflating the diagonal by `jitter`, or by as much as rounding errors need."""
    while True:
        inflated = curvature + torch.diag(precision + jitter * curvature.diagonal())
        root, failure = torch.linalg.cholesky_ex(inflated, check_errors=jitter > 1)
        if not failure:
            return root
        jitter *= 10


def tune_ridge(problem: Problem, gram: Tensor, groups: Groups, offered: Tensor) -> Ridge:
    """Fit the `offered` features. `gram` holds the weighted products of all features and, last, the target."""
    kept, total = offered, float(gram[-1, -1])
    variance = problem.variance(total, 0)
    strength = groups.sum(gram.diagonal()[:-1]) / groups.sum(torch.ones_like(gram[0, :-1])).clamp(min=1)
    precisions = (strength / variance / problem.num_rows / 100).clamp(groups.least, groups.most)
    previous = -math.inf
    for round_ in range(_MAX_ROUNDS):
        block, moment, precision = gram[kept[:, None], kept], gram[kept, -1], precisions[groups.index[kept]]
        root = cholesky(block / variance, precision)
        covariance = torch.cholesky_inverse(root)
        weight = covariance @ moment / variance
        determined = (1 - precision * covariance.diagonal()).clamp(min=0)
        error, freedom = max(total - float(weight @ (2 * moment - block @ weight)), 0.0), float(determined.sum())
        occam = float(precision @ weight.square() - precision.log().sum() + 2 * root.diagonal().log().sum())
        log_evidence = -(error / variance + problem.num_rows * math.log(variance) + occam) / 2
        ridge = Ridge(kept, weight, precision, freedom, log_evidence)

        # Doubt grows slowly, because at first collinear features all look weak.
        active = Groups(groups.index[kept], groups.least, groups.most, groups.doubt)
        precisions, group_freedom = active.update(weight, determined, min(round_ / _ROUNDS_OF_LENIENCE, 1.0))
        alive = (group_freedom > _NEGLIGIBLE_FREEDOM) | groups.most.isfinite()
        kept = kept[alive[active.index]]
        variance = problem.variance(error, freedom)
        fading = bool(((group_freedom < 0.3) & groups.most.isinf())[active.index].any())
        is_strict = round_ > _ROUNDS_OF_LENIENCE or groups.most[active.index].isfinite().all()
        if abs(log_evidence - previous) < 0.05 and is_strict and not fading:
            break
        previous = log_evidence
    return ridge
