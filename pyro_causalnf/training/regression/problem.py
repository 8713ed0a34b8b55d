"""A weighted least-squares problem, and a function fitted to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pyro_causalnf.mechanisms.regressor import Affine, Monomials, Regressor, Ridges, Term

__all__ = ["Fit", "Problem", "average"]


@dataclass(frozen=True)
class Problem:
    """Fit `target` from the (inputs, rows) matrix `inputs`.

    Attributes:
        weight: Each row's precision, times the number of rows it stands for.
        num_rows: How many rows they stand for in all.
        known_variance: Whether the precisions are absolute, or only known up to a factor.
    """

    inputs: Tensor
    target: Tensor
    weight: Tensor
    num_rows: float
    known_variance: bool = False

    @cached_property
    def box(self) -> tuple[Tensor, Tensor]:
        return self.inputs.amin(1, keepdim=True), self.inputs.amax(1, keepdim=True)

    def squared_error(self, prediction: Tensor) -> float:
        return float(self.weight @ (self.target - prediction).square())

    def variance(self, squared_error: float, freedom: float) -> float:
        """Estimate the variance of a row of unit weight."""
        if self.known_variance:
            return 1.0
        return max(squared_error / max(self.num_rows - freedom, self.num_rows / 10), 1e-14)


@dataclass(frozen=True)
class Fit:
    """Terms that start with an `Affine` one, their values on the rows, and their effective number of weights."""

    terms: Sequence[Term]
    prediction: Tensor
    freedom: float

    @classmethod
    def of(cls, terms: Sequence[Term], inputs: Tensor, freedom: float) -> "Fit":
        return cls(terms, Regressor(terms)(inputs, inputs.shape[1:]).expand(inputs.shape[1]), freedom)

    def regressor(self) -> Regressor:
        """Build a regressor that shares no weights with this fit, with like terms merged."""
        return Regressor(_merge([(1.0, term) for term in self.terms]))


def average(members: Sequence[tuple[float, Fit]]) -> Fit:
    """Add up fits, each times its share."""
    terms = _merge([(share, term) for share, fit in members for term in fit.terms])
    prediction = torch.stack([share * fit.prediction for share, fit in members]).sum(0)
    return Fit(terms, prediction, sum(share * fit.freedom for share, fit in members))


def _merge(shared_terms: Sequence[tuple[float, Term]]) -> list[Term]:
    # A prior variance scales with the share, not its square, so that the sum is as uncertain as one member.
    groups: dict[object, list[tuple[Term, Tensor, Tensor]]] = {}
    for share, term in shared_terms:
        key = len(term.factors) if isinstance(term, Monomials) else type(term)
        groups.setdefault(key, []).append((term, share * term.weight.detach(), share / term.precision))
    merged: list[Term] = []
    for group in groups.values():
        terms, weights, variances = zip(*group, strict=True)
        if isinstance(terms[0], Affine):
            merged.append(Affine(torch.stack(weights).sum(0), 1 / torch.stack(variances).sum(0)))
        elif isinstance(terms[0], Ridges):
            directions, offsets = torch.cat([t.directions for t in terms]), torch.cat([t.offsets for t in terms])
            merged.append(Ridges(torch.cat(weights), 1 / torch.cat(variances), directions, offsets))
        else:
            factors, slot = torch.cat([t.factors for t in terms], 1).unique(dim=1, return_inverse=True)
            zeros = weights[0].new_zeros(factors.shape[1])
            weight, variance = (zeros.index_add(0, slot, torch.cat(pieces)) for pieces in (weights, variances))
            merged.append(Monomials(weight, 1 / variance, factors, terms[0].low, terms[0].high))
    return merged
