"""Fits that are linear in their weights: a line, a sparse polynomial, and a sum of one curve per input."""

import math
from functools import cached_property

import torch
from torch import Tensor

from pyro_causalnf.mechanisms.regressor import Affine, Monomials, Ridges, Term
from pyro_causalnf.training.regression.evidence import Groups, Ridge, tune_ridge
from pyro_causalnf.training.regression.problem import Fit, Problem

__all__ = ["Basis"]

_UNITS_PER_CURVE = (3, 6, 12, 24)
_MAX_UNITS = 360
_MAX_PRODUCTS = 60
_MAX_INPUTS_FOR_TRIPLES = 4
_ROWS_PER_BLOCK = 4096
_OFF = 1e12


class Basis:
    """Features of one problem's inputs, and fits on subsets of them.

    Args:
        problem: What to fit.
        sparse: Whether slopes must earn their place like any other feature. Otherwise they are only shrunk, and
            by little unless inputs are many and rows few, since shrinking a treatment's slope biases its effect.
        curved: Whether to offer anything beyond the slopes.
    """

    def __init__(self, problem: Problem, sparse: bool, curved: bool = True) -> None:
        self.problem = problem
        self.sparse = sparse
        inputs = problem.inputs
        self.terms: list[Term] = [Affine(*self._blank(len(inputs) + 1))]
        slope_groups = list(range(1, len(inputs) + 1)) if sparse else [1] * len(inputs)
        self.group_index = [0, *slope_groups]
        self.num_linear = self.num_polynomial = len(self.group_index)
        if curved:
            self._add_monomials()
            self.num_polynomial = len(self.group_index)
            self._add_curves()

    def linear(self) -> Fit:
        """Fit a line, or only a constant if the basis is sparse."""
        return self._fit(self._baseline)

    def nonlinear(self) -> list[Fit]:
        """Return those richer fits that the evidence clearly prefers to `linear()`."""
        fits, best = [], self._baseline.log_evidence
        for count in sorted({self.num_polynomial, len(self.group_index)}):
            ridge = self._tune(count)
            # Picking a few groups out of many finds some by chance.
            picked = self._groups.index[ridge.kept].unique()
            chance = math.log(self.group_index[count - 1] + 1) * int(self._groups.most[picked].isinf().sum())
            if chance and ridge.log_evidence - chance / 2 > best + 2.5:
                fits.append(self._fit(ridge))
        return fits

    @cached_property
    def _baseline(self) -> Ridge:
        return self._tune(1 if self.sparse else self.num_linear)

    @cached_property
    def _gram(self) -> Tensor:
        problem = self.problem
        gram = problem.target.new_zeros(2 * [len(self.group_index) + 1])
        for inputs, target, weight in zip(
            *(part.split(_ROWS_PER_BLOCK, -1) for part in (problem.inputs, problem.target, problem.weight)), strict=True
        ):
            features = torch.cat([*(term.features(inputs) for term in self.terms), target[None]]).mul_(weight.sqrt())
            gram.addmm_(features, features.T)
        return gram

    @cached_property
    def _groups(self) -> Groups:
        problem = self.problem
        index = torch.tensor(self.group_index, device=problem.target.device)
        sizes = index.bincount(minlength=2).to(problem.target.dtype)
        # With a known variance the target is a logit or a log-scale, where a huge weight is never believable.
        least = torch.full_like(sizes, 0.02 if problem.known_variance else 1e-6)
        most = torch.full_like(sizes, math.inf)
        doubt = torch.where(sizes > 1, 2.0, 2 + math.log(len(sizes))).to(sizes.dtype)
        least[0] = most[0] = 1e-3
        if not self.sparse:
            total, weight = float(self._gram[-1, -1]), float(self._gram[0, 0])
            per_row = weight / problem.num_rows / problem.variance(total, 0)
            most[1], doubt[1] = max(per_row * len(problem.inputs), float(least[1])), 1.0
        return Groups(index, least, most, doubt)

    def _tune(self, count: int) -> Ridge:
        return tune_ridge(self.problem, self._gram, self._groups, torch.arange(count, device=self._gram.device))

    def _fit(self, ridge: Ridge) -> Fit:
        sizes = [len(term.weight) for term in self.terms]
        weights = ridge.weight.new_zeros(sum(sizes)).index_copy(0, ridge.kept, ridge.weight)
        precisions = torch.full_like(weights, _OFF).index_copy(0, ridge.kept, ridge.precision)
        terms: list[Term] = []
        for term, weight, precision in zip(self.terms, weights.split(sizes), precisions.split(sizes), strict=True):
            on = precision != _OFF
            if isinstance(term, Affine):
                terms.append(Affine(weight, precision))
            elif isinstance(term, Monomials) and on.any():
                terms.append(Monomials(weight[on], precision[on], term.factors[:, on], term.low, term.high))
            elif isinstance(term, Ridges) and on.any():
                terms.append(Ridges(weight[on], precision[on], term.directions[on], term.offsets[on]))
        return Fit.of(terms, self.problem.inputs, ridge.freedom)

    def _blank(self, count: int) -> tuple[Tensor, Tensor]:
        zeros = self.problem.target.new_zeros(count)
        return zeros, zeros

    def _add_group(self, size: int) -> None:
        self.group_index += [self.group_index[-1] + 1] * size

    @cached_property
    def _sorted_sample(self) -> Tensor:
        inputs = self.problem.inputs
        return inputs[:, :: max(inputs.shape[1] // 2000, 1)].sort(1).values

    @cached_property
    def _num_values(self) -> Tensor:
        return (self._sorted_sample.diff() > 0).sum(1) + 1

    def _add_monomials(self) -> None:
        index = torch.arange(len(self.problem.inputs), device=self.problem.inputs.device)
        pairs = self._promising_pairs()
        squares, cubes = (index[self._num_values > degree].expand(degree, -1) for degree in (2, 3))
        if len(index) <= _MAX_INPUTS_FOR_TRIPLES:
            triples = torch.combinations(index, 3, with_replacement=True).T
            repeats = (triples == triples[1]).sum(0)
            cubes = triples[:, (repeats == 1) | (self._num_values[triples[1]] > repeats)]
        for factors in (torch.cat([squares, pairs], 1), cubes):
            if factors.shape[1]:
                self.terms.append(Monomials(*self._blank(factors.shape[1]), factors, *self.problem.box))
                for _ in factors[0]:
                    self._add_group(1)

    def _promising_pairs(self) -> Tensor:
        """List pairs of inputs; if they are many, those whose product best matches the residual of a line."""
        problem = self.problem
        inputs = problem.inputs
        pairs = torch.triu_indices(len(inputs), len(inputs), 1, device=inputs.device)
        if pairs.shape[1] <= _MAX_PRODUCTS:
            return pairs
        residual = problem.target - Basis(problem, sparse=False, curved=False).linear().prediction
        centred = inputs - inputs.mean(1, keepdim=True)
        match = (centred * (problem.weight * residual)) @ centred.T
        size = (centred.square() * problem.weight) @ centred.square().T
        promise = (match.square() / (size + 1e-12))[pairs[0], pairs[1]]
        return pairs[:, promise.topk(_MAX_PRODUCTS).indices]

    def _add_curves(self) -> None:
        """Give each input bends at several resolutions, each of which the evidence may switch off."""
        inputs, sample = self.problem.inputs, self._sorted_sample
        curved = (self._num_values > 3).nonzero()[:, 0]
        budget = min(_MAX_UNITS / max(len(curved), 1), math.sqrt(self.problem.num_rows))
        directions, offsets = [], []
        for count in _UNITS_PER_CURVE:
            budget -= count
            chosen = curved[self._num_values[curved] > count]
            if budget < 0 or not len(chosen):
                break
            # Centres lie halfway between evenly spaced and evenly populated.
            ranks = torch.linspace(0.002, 0.998, count + 2, dtype=inputs.dtype, device=inputs.device)
            quantiles = sample[chosen][:, (ranks * sample.shape[1]).long()]
            even = torch.lerp(quantiles[:, :1], quantiles[:, -1:], ranks)
            points = (quantiles + even) / 2
            sharpness = 3 / (points[:, 2:] - points[:, :-2]).clamp(min=1e-2)
            axes = torch.eye(len(inputs), dtype=inputs.dtype, device=inputs.device)[chosen]
            directions.append((sharpness[..., None] * axes[:, None]).flatten(0, 1))
            offsets.append((-sharpness * points[:, 1:-1]).flatten())
            for _ in chosen:
                self._add_group(count)
        if directions:
            offset = torch.cat(offsets).float()
            self.terms.append(Ridges(*self._blank(len(offset)), torch.cat(directions).float(), offset))
