"""A scalar function of the parents, as a sum of terms."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn

from pyro_causalnf.mechanisms.scalar.ramps import Ramps
from pyro_causalnf.mechanisms.scalar.terms import Affine, Function, HiddenUnits, Monomials, Term, Waves
from pyro_causalnf.saving import saved_as

__all__ = ["Regressor"]


@saved_as("Regressor")
class Regressor(nn.Module):
    """The sum of an `Affine` term and any others."""

    def __init__(self, terms: Iterable[Term]) -> None:
        super().__init__()
        self.terms = nn.ModuleList(terms)
        self.is_constant = len(self.terms) == len(self.affine.weight) == 1

    @classmethod
    def constant(cls, value: Tensor) -> "Regressor":
        """A learnable constant with a vague prior."""
        return cls([Affine(value.reshape(1), value.new_full((1,), 1e-3))])

    @property
    def affine(self) -> Affine:
        return cast(Affine, self.terms[0])

    def forward(self, inputs: Tensor, shape: torch.Size) -> Tensor:
        """Evaluate on an (inputs, rows) matrix and give the rows `shape`. A constant stays a scalar."""
        return self.affine.weight[0] if self.is_constant else self.function()(inputs).view(shape)

    def function(self) -> Function:
        """Return the sum at the present weights, as a plain function that is cheaper to call than a module."""
        first, *others = (cast(Term, term).function() for term in self.terms)

        def evaluate(inputs: Tensor) -> Tensor:
            total = first(inputs)
            for function in others:
                total += function(inputs)
            return total

        return evaluate

    def describe(self) -> str:
        """Name the form, such as "linear" or "polynomial + 12 units"."""
        words = ["polynomial"] * any(isinstance(term, Monomials) for term in self.terms)
        for kind, name in ((HiddenUnits, "units"), (Ramps, "steps and hinges"), (Waves, "waves")):
            count = sum(len(term.weight) for term in self.terms if isinstance(term, kind))
            words += [f"{count} {name}"] * bool(count)
        return " + ".join(words) or ("constant" if self.is_constant else "linear")
