"""Fits that are linear in their weights: a line, a sparse polynomial, and a sum of one curve per input."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from pyro_causalnf.learning.search.regression.evidence import Groups, Ridge, tune_ridge
from pyro_causalnf.learning.search.regression.features import FeatureSet, curves, monomials
from pyro_causalnf.learning.search.regression.gram import GramCache
from pyro_causalnf.learning.search.regression.problem import Fit, Problem
from pyro_causalnf.mechanisms.scalar.terms import Affine, Monomials, Term, subsets

__all__ = ["fit_curves", "fit_features", "fit_line"]

_POOLING_MARGIN = 1.5  # nats of evidence, for the penalties that a pooled fit tunes
_INTERCEPT_PRECISION = 1e-3  # vague, for a standardised target
# With a known variance the target is a logit or a log-scale, where a huge weight is never believable.
_LEAST_PRECISION_IF_VARIANCE_KNOWN, _LEAST_PRECISION = 0.02, 1e-6


def fit_line(problem: Problem, sparse: bool = False) -> Fit:
    """Fit the simplest form: a line, or with `sparse` a constant."""
    basis = _Basis(problem, [], sparse, GramCache())
    return basis.fit(basis.simplest())


def fit_features(problem: Problem, features: FeatureSet) -> Fit:
    """Fit a line, and those of the features that the evidence keeps."""
    basis = _Basis(problem, [features], False, GramCache())
    return basis.fit(tune_ridge(problem, basis.gram, basis.groups(pooled=False), sum(basis.sizes)))


def fit_curves(problem: Problem, line: Fit, sparse: bool, grams: GramCache) -> list[Fit]:
    """Return those nonlinear fits that the evidence clearly prefers to `line`, which `fit_line` gave."""
    polynomial = monomials(problem, problem.target - line.prediction)
    basis = _Basis(problem, polynomial + curves(problem), sparse, grams)
    # A curve must beat the line by what BIC charges for one weight.
    bar = basis.simplest().log_evidence + math.log(problem.num_rows + 1) / 2
    ridges = []
    # One pooled penalty per sort of feature suits many weak features. Selection, below, suits a few strong ones.
    if len(problem.inputs) > 2:
        pooled = tune_ridge(problem, basis.gram, basis.groups(pooled=True), sum(basis.sizes))
        ridges += [pooled] * (pooled.log_evidence > bar + _POOLING_MARGIN)
    groups = basis.groups(pooled=False)
    for count in sorted({sum(basis.sizes[: 1 + len(polynomial)]), sum(basis.sizes)}):
        ridge = tune_ridge(problem, basis.gram, groups, count)
        num_selected = np.isinf(groups.most[np.unique(groups.index[ridge.kept])]).sum()
        multiplicity = num_selected * math.log(groups.index[count - 1] + 1) / 2
        if num_selected and ridge.log_evidence > bar + multiplicity:
            ridges.append(ridge)
    return [basis.fit(ridge) for ridge in ridges]


class _Basis:
    """An intercept, slopes and further candidates, with the Gram matrix that all their fits share."""

    def __init__(self, problem: Problem, candidates: Sequence[FeatureSet], sparse: bool, grams: GramCache) -> None:
        self.problem = problem
        self.candidates = candidates
        self.sparse = sparse
        zeros = problem.target.new_zeros(len(problem.inputs) + 1)
        self.terms: list[Term] = [Affine(zeros, zeros), *(candidate.term for candidate in candidates)]
        self.sizes = [len(term.weight) for term in self.terms]
        chosen = [term.products for term in self.terms if isinstance(term, Monomials)]
        self.gram = grams.of(problem, self.terms, (*self.sizes, *chosen))

    def groups(self, pooled: bool) -> Groups:
        problem, num_inputs = self.problem, len(self.problem.inputs)
        sizes = [1, *([1] * num_inputs if self.sparse and num_inputs and not pooled else [num_inputs])]
        for candidate, count in zip(self.candidates, self.sizes[1:], strict=True):
            sizes += [count] if pooled else [candidate.group_size] * (count // candidate.group_size)
        least = np.full(len(sizes), _LEAST_PRECISION_IF_VARIANCE_KNOWN if problem.known_variance else _LEAST_PRECISION)
        most = np.full(len(sizes), math.inf)
        # A group needs what AIC asks. A single feature needs more, as it is the best of many.
        threshold = np.where(np.array(sizes) > 1, 2.0, 2 + math.log(len(sizes)))
        least[0] = most[0] = _INTERCEPT_PRECISION
        if not self.sparse:
            # Shrinking a treatment's slope biases its effect, so the prior weighs at most one row per input.
            per_row = self.gram[0, 0] / problem.num_rows / problem.variance(self.gram[-1, -1], 0)
            most[1], threshold[1] = max(per_row * num_inputs, least[1]), 1.0
        return Groups(np.arange(len(sizes)).repeat(sizes), least, most, threshold)

    def simplest(self) -> Ridge:
        return tune_ridge(self.problem, self.gram, self.groups(pooled=False), 1 if self.sparse else self.sizes[0])

    def fit(self, ridge: Ridge) -> Fit:
        terms = subsets(self.terms, *map(torch.from_numpy, (ridge.kept, ridge.weight, ridge.precision)))
        return Fit.of(terms, self.problem.inputs, ridge.dof)
