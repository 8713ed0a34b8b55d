"""Fits that are linear in their weights: a line, a sparse polynomial, and a sum of one curve per input."""

import math
from collections.abc import Sequence

import torch

from pyro_causalnf.mechanisms.regressor import Affine, Term, subsets
from pyro_causalnf.training.regression.evidence import Groups, Ridge, tune_ridge
from pyro_causalnf.training.regression.features import Candidates, curves, monomials
from pyro_causalnf.training.regression.problem import Fit, Problem

__all__ = ["fit_curves", "fit_line"]

_ROWS_PER_BLOCK = 4096


def fit_line(problem: Problem, sparse: bool = False) -> Fit:
    """Fit the plainest form: a line, or only a constant if slopes must earn their place (`sparse`)."""
    basis = _Basis(problem, [], sparse)
    return basis.fit(basis.plainest())


def fit_curves(problem: Problem, line: Fit, sparse: bool) -> list[Fit]:
    """Return those richer fits that the evidence clearly prefers to `line`, which `fit_line` gave."""
    polynomial = monomials(problem, problem.target - line.prediction)
    basis = _Basis(problem, polynomial + curves(problem), sparse)
    # The more rows there are, the more plainly a curve that matters shows, so the higher the bar can be.
    bar = basis.plainest().log_evidence + math.log(problem.num_rows + 1) / 2
    ridges = []
    # Picking suits a few strong features. Pooling, with one penalty for each sort, suits many weak ones.
    if len(problem.inputs) > 2 and (pooled := basis.tune(basis.groups(pooled=True))).log_evidence > bar + 1.5:
        ridges.append(pooled)
    groups = basis.groups(pooled=False)
    for count in sorted({sum(basis.sizes[: 1 + len(polynomial)]), sum(basis.sizes)}):
        ridge = basis.tune(groups, count)
        num_picked = int(groups.most[groups.index[ridge.kept].unique()].isinf().sum())
        by_chance = num_picked * math.log(int(groups.index[count - 1]) + 1) / 2
        if num_picked and ridge.log_evidence > bar + by_chance:
            ridges.append(ridge)
    return [basis.fit(ridge) for ridge in ridges]


class _Basis:
    """An intercept, slopes and further candidates, with the one pass over the rows that all their fits share."""

    def __init__(self, problem: Problem, candidates: Sequence[Candidates], sparse: bool) -> None:
        self.problem = problem
        self.candidates = candidates
        self.sparse = sparse
        zeros = problem.target.new_zeros(len(problem.inputs) + 1)
        self.terms: list[Term] = [Affine(zeros, zeros), *(candidate.term for candidate in candidates)]
        self.sizes = [len(term.weight) for term in self.terms]
        self.gram = zeros.new_zeros(sum(self.sizes) + 1, sum(self.sizes) + 1)
        blocks = (part.split(_ROWS_PER_BLOCK, -1) for part in (problem.inputs, problem.target, problem.weight))
        for inputs, target, weight in zip(*blocks, strict=True):
            features = torch.cat([*(term.features(inputs) for term in self.terms), target[None]]).mul_(weight.sqrt())
            self.gram.addmm_(features, features.T)

    def groups(self, pooled: bool) -> Groups:
        problem, num_inputs = self.problem, len(self.problem.inputs)
        sizes = [1, *([1] * num_inputs if self.sparse and num_inputs and not pooled else [num_inputs])]
        for candidate in self.candidates:
            count = len(candidate.term.weight)
            sizes += [count] if pooled else [candidate.group_size] * (count // candidate.group_size)
        size = self.gram.new_tensor(sizes)
        # With a known variance the target is a logit or a log-scale, where a huge weight is never believable.
        least = torch.full_like(size, 0.02 if problem.known_variance else 1e-6)
        most = torch.full_like(size, math.inf)
        doubt = torch.where(size > 1, 2.0, 2 + math.log(len(size))).to(size)
        least[0] = most[0] = 1e-3
        if not self.sparse:
            # Shrinking a treatment's slope biases its effect, so the prior weighs at most one row per input.
            per_row = float(self.gram[0, 0]) / problem.num_rows / problem.variance(float(self.gram[-1, -1]), 0)
            most[1], doubt[1] = max(per_row * num_inputs, float(least[1])), 1.0
        return Groups(torch.repeat_interleave(size.long()), least, most, doubt)

    def plainest(self) -> Ridge:
        return self.tune(self.groups(pooled=False), 1 if self.sparse else self.sizes[0])

    def tune(self, groups: Groups, count: int | None = None) -> Ridge:
        """Fit the first `count` features, or all."""
        offered = torch.arange(len(groups.index), device=self.gram.device)[:count]
        return tune_ridge(self.problem, self.gram, groups, offered)

    def fit(self, ridge: Ridge) -> Fit:
        terms = subsets(self.terms, ridge.kept, ridge.weight, ridge.precision)
        return Fit.of(terms, self.problem.inputs, ridge.freedom)
