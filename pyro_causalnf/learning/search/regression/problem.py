"""A weighted least-squares problem, and a function fitted to it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pyro_causalnf.mechanisms.scalar.regressor import Regressor
from pyro_causalnf.mechanisms.scalar.terms import Monomials, Term
from pyro_causalnf.observations.sampling import spread_rows

__all__ = ["Fit", "Problem", "average", "corrected_dof"]

_LEAST_VARIANCE = 1e-14  # a standardised target that its inputs determine still needs a density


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
    def sorted_inputs(self) -> Tensor:
        """Each input's values on a few thousand of the rows, in order."""
        return self.inputs[:, spread_rows(len(self.target), 2000)].sort(1).values

    @cached_property
    def num_values(self) -> Tensor:
        """How many distinct values each input has there."""
        return (self.sorted_inputs.diff() > 0).sum(1) + 1

    def on(self, rows: Tensor) -> "Problem":
        """Return the problem on some of its rows."""
        inputs, target, weight = self.inputs[:, rows], self.target[rows], self.weight[rows]
        return Problem(inputs, target, weight, self.num_rows * (len(target) / len(self.target)), self.known_variance)

    def squared_error(self, prediction: Tensor) -> float:
        return float(self.weight @ (self.target - prediction).square())

    def variance(self, squared_error: float, dof: float) -> float:
        """Estimate the variance of a row of unit weight."""
        if self.known_variance:
            return 1.0
        estimate = squared_error / max(self.num_rows - dof, self.num_rows / 10)
        # With about a weight per row, a perfect fit is no evidence of small noise.
        saturation = min(2 * dof / self.num_rows - 1, 1)
        return max(estimate, saturation * self._variance_of_target if saturation > 0 else 0, _LEAST_VARIANCE)

    @cached_property
    def _variance_of_target(self) -> float:
        return self.squared_error(self.weight @ self.target / self.weight.sum()) / self.num_rows or 1.0


@dataclass(frozen=True)
class Fit:
    """Terms that start with an `Affine` one, their values on the rows, and their effective degrees of freedom."""

    terms: Sequence[Term]
    prediction: Tensor
    dof: float

    @classmethod
    def of(cls, terms: Sequence[Term], inputs: Tensor, dof: float) -> "Fit":
        return cls(terms, Regressor(terms)(inputs, inputs.shape[1:]).expand(inputs.shape[1]), dof)

    def regressor(self) -> Regressor:
        """Build a regressor that shares no weights with this fit, with like terms merged."""
        return Regressor(_merge([(1.0, term) for term in self.terms]))


def corrected_dof(dof: float, num_rows: float) -> float:
    """Inflate an effective number of weights as it nears the number of rows, as AICc does (Hurvich and Tsai, 1989)."""
    return dof * num_rows / max(num_rows - dof, num_rows / 100)


def average(members: Sequence[tuple[float, Fit]]) -> Fit:
    """Return the weighted sum of fits, given as (share, fit) pairs."""
    terms = _merge([(share, term) for share, fit in members for term in fit.terms])
    prediction = torch.stack([share * fit.prediction for share, fit in members]).sum(0)
    return Fit(terms, prediction, sum(share * fit.dof for share, fit in members))


def _merge(shared_terms: Sequence[tuple[float, Term]]) -> list[Term]:
    # A prior variance scales with the share, not its square, so that the sum is as uncertain as one member.
    groups: dict[object, list[tuple[Term, Tensor, Tensor]]] = {}
    for share, term in shared_terms:
        key = len(term.factors) if isinstance(term, Monomials) else type(term)
        groups.setdefault(key, []).append((term, share * term.weight.detach(), share / term.precision))
    columns = (zip(*group, strict=True) for group in groups.values())
    return [terms[0].joined(terms, torch.cat(weights), torch.cat(variances)) for terms, weights, variances in columns]
