"""Scalar functions of the parents, as sums of terms that are linear in their weights."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from pyro_causalnf.mechanisms.part import Part

__all__ = ["Affine", "Monomials", "Regressor", "Ridges", "Term", "subsets"]

# Hidden activations held at once: few enough to stay in the processor's cache.
_ACTIVATIONS_PER_BLOCK = 1 << 17


class Term(Part):
    """A weighted sum of features of the (inputs, rows) matrix."""

    @abstractmethod
    def features(self, inputs: Tensor) -> Tensor:
        """Return a (weights, rows) matrix."""

    @abstractmethod
    def subset(self, kept: Tensor, weight: Tensor, precision: Tensor) -> "Term":
        """Return a term with only the features at the positions `kept`, and new weights for them."""

    def forward(self, inputs: Tensor) -> Tensor:
        return self.weight @ self.features(inputs)

    def jacobians(self, inputs: Tensor) -> tuple[Tensor, ...]:
        return (self.features(inputs).to(self.weight.dtype),)


class Affine(Term):
    """An intercept and a slope per input; with a single weight, a constant."""

    def features(self, inputs: Tensor) -> Tensor:
        return torch.cat([inputs.new_ones(1, inputs.shape[1]), inputs[: len(self.weight) - 1]])

    def subset(self, kept: Tensor, weight: Tensor, precision: Tensor) -> "Affine":
        # Every input keeps its place; a slope that was dropped is held at zero by its prior.
        zeros = torch.zeros_like(self.precision)
        return Affine(zeros.index_copy(0, kept, weight), (zeros + 1e12).index_copy(0, kept, precision))

    def forward(self, inputs: Tensor) -> Tensor:
        weight = self.weight
        return weight[0] if len(weight) == 1 else (weight[1:] @ inputs).add_(weight[0])


class Monomials(Term):
    """Products of inputs, continued along their tangent outside the box `low` to `high`.

    `factors` is a (degree, weights) matrix of input indices.
    """

    factors: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, weight: Tensor, precision: Tensor, factors: Tensor, low: Tensor, high: Tensor) -> None:
        super().__init__(weight, precision)
        self.register_buffer("factors", factors)
        self.register_buffer("low", low.clone())
        self.register_buffer("high", high.clone())

    def features(self, inputs: Tensor) -> Tensor:
        inside = inputs.clamp(self.low, self.high)
        first, *others = self.factors
        product, continued = inside.index_select(0, first), inputs.index_select(0, first)
        excess = inputs - inside
        for count, index in enumerate(others, start=1):
            factor = inside.index_select(0, index)
            continued = torch.addcmul(continued * factor, product, excess.index_select(0, index))
            if count < len(others):
                product = product * factor
        return continued

    def subset(self, kept: Tensor, weight: Tensor, precision: Tensor) -> "Monomials":
        return Monomials(weight, precision, self.factors[:, kept], self.low, self.high)


class Ridges(Term):
    """A layer of SiLU units, which grow at most linearly. They run in the precision of `directions`."""

    directions: Tensor
    offsets: Tensor

    def __init__(self, weight: Tensor, precision: Tensor, directions: Tensor, offsets: Tensor) -> None:
        super().__init__(weight, precision)
        self.register_buffer("directions", directions)
        self.register_buffer("offsets", offsets.reshape(-1, 1))

    def features(self, inputs: Tensor) -> Tensor:
        directions = self.directions
        return silu(torch.addmm(self.offsets, directions, inputs.to(directions.dtype)), inplace=True)

    def subset(self, kept: Tensor, weight: Tensor, precision: Tensor) -> "Ridges":
        return Ridges(weight, precision, self.directions[kept], self.offsets[kept])

    def forward(self, inputs: Tensor) -> Tensor:
        weight = self.weight.to(self.directions.dtype)
        block_size = _ACTIVATIONS_PER_BLOCK // len(weight) if inputs.is_cpu else inputs.shape[1]
        if inputs.shape[1] <= block_size:
            return (weight @ self.features(inputs)).to(inputs.dtype)
        return torch.cat([weight @ self.features(block) for block in inputs.split(block_size, 1)]).to(inputs.dtype)


def subsets(terms: Sequence[Term], kept: Tensor, weight: Tensor, precision: Tensor) -> list[Term]:
    """Keep some features of several terms, given by increasing position among all, and drop the emptied terms."""
    result, start = [], 0
    for term in terms:
        own = (kept >= start) & (kept < start + len(term.weight))
        if own.any():
            result.append(term.subset(kept[own] - start, weight[own], precision[own]))
        start += len(term.weight)
    return result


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
        total, *others = (term(inputs) for term in self.terms)
        total = sum(others, start=total)
        return total if self.is_constant else total.reshape(shape)

    def describe(self) -> str:
        """Name the form, such as "linear" or "polynomial + 12 units"."""
        units = sum(len(term.weight) for term in self.terms if isinstance(term, Ridges))
        words = ["polynomial"] * any(isinstance(term, Monomials) for term in self.terms)
        words += [f"{units} units"] * bool(units)
        return " + ".join(words) or ("constant" if self.is_constant else "linear")
