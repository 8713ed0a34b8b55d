"""The candidate features of a problem's inputs: monomials, and SiLU units along each single input."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from pyro_causalnf.learning.search.regression.problem import Problem
from pyro_causalnf.mechanisms.scalar.terms import HiddenUnits, Monomials, Term

__all__ = ["FeatureSet", "curves", "monomials"]

_UNITS_PER_CURVE = (3, 6, 12, 24)  # from coarse to fine
# The time of a fit grows with the square of the number of features.
_MAX_UNITS, _MAX_PRODUCTS, _MAX_INPUTS_FOR_TRIPLES = 360, 60, 4


@dataclass(frozen=True)
class FeatureSet:
    """Features of one sort, as a term with zero weights. Each run of `group_size` is kept or dropped together."""

    term: Term
    group_size: int = 1


def monomials(problem: Problem, residual: Tensor) -> list[FeatureSet]:
    """Return squares, products and cubes. `residual` is what a line leaves."""
    index = torch.arange(len(problem.inputs))
    num_values = problem.num_values
    squares, cubes = (index[num_values > degree].expand(degree, -1) for degree in (2, 3))
    if len(index) <= _MAX_INPUTS_FOR_TRIPLES:
        triples = torch.combinations(index, 3, with_replacement=True).T
        cubes = triples[:, num_values[triples[1]] > (triples == triples[1]).sum(0)]
    box = problem.inputs.aminmax(dim=1, keepdim=True)
    return [
        FeatureSet(Monomials(zeros, zeros, factors.contiguous(), *box))
        for factors in (squares, _screened_pairs(problem, residual), cubes)
        if len(zeros := residual.new_zeros(factors.shape[1]))
    ]


def _screened_pairs(problem: Problem, residual: Tensor) -> Tensor:
    """List pairs of inputs; if they are many, those whose product best matches the residual."""
    inputs = problem.inputs
    pairs = torch.triu_indices(len(inputs), len(inputs), 1)
    if pairs.shape[1] <= _MAX_PRODUCTS:
        return pairs
    centred = inputs - inputs.mean(1, keepdim=True)
    match = (centred * (problem.weight * residual)) @ centred.T
    size = (centred.square() * problem.weight) @ centred.square().T
    strength = (match.square() / (size + 1e-12))[pairs[0], pairs[1]]
    return pairs[:, strength.topk(_MAX_PRODUCTS).indices]


def curves(problem: Problem) -> list[FeatureSet]:
    """Return a basis for a smooth curve of each input at several resolutions, as many as the rows can support."""
    inputs, sample, num_values = problem.inputs, problem.sorted_inputs, problem.num_values
    budget = min(_MAX_UNITS / max(int((num_values > 3).sum()), 1), math.sqrt(problem.num_rows))
    offered = []
    for count in _UNITS_PER_CURVE:
        budget -= count
        chosen = num_values > count
        if budget < 0 or not chosen.any():
            break
        # Centres lie halfway between evenly spaced and evenly populated.
        ranks = torch.linspace(0.002, 0.998, count + 2).to(inputs)
        quantiles = sample[chosen][:, (ranks * sample.shape[1]).long()]
        points = (quantiles + torch.lerp(quantiles[:, :1], quantiles[:, -1:], ranks)) / 2
        sharpness = 3 / (points[:, 2:] - points[:, :-2]).clamp(min=1e-2)
        directions = (sharpness[..., None] * torch.eye(len(inputs)).to(inputs)[chosen][:, None]).flatten(0, 1)
        offsets = (-sharpness * points[:, 1:-1]).flatten()
        zeros = torch.zeros_like(offsets)
        offered.append(FeatureSet(HiddenUnits(zeros, zeros, directions.float(), offsets.float()), count))
    return offered
