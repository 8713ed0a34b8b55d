"""Functions of the parents that are linear in their weights."""

import math
from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import lru_cache, partial, reduce
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import silu

from pyro_causalnf.mechanisms.scalar.block import ParameterBlock
from pyro_causalnf.saving import saved_as

__all__ = [
    "HELD_AT_ZERO",
    "Affine",
    "Function",
    "HiddenUnits",
    "Monomials",
    "Term",
    "Waves",
    "continued_products",
    "in_blocks",
    "subsets",
]

HELD_AT_ZERO = 1e12  # the prior precision of a weight that must not move
_ACTIVATIONS_PER_BLOCK = 1 << 18  # few enough to stay in the processor's cache

Function = Callable[[Tensor], Tensor]
"""From the (inputs, rows) matrix to a (1, rows) one."""


class Term(ParameterBlock):
    """A weighted sum of features of the (inputs, rows) matrix."""

    @abstractmethod
    def features(self, inputs: Tensor) -> Tensor:
        """Return a (weights, rows) matrix."""

    @abstractmethod
    def function(self) -> Function:
        """Return the quickest way to `weight @ features(inputs)`."""

    @abstractmethod
    def subset(self, kept: Tensor, weight: Tensor, precision: Tensor) -> "Term":
        """Return a term with only the features at the positions `kept`, and new weights for them."""

    @classmethod
    @abstractmethod
    def joined(cls, terms: Sequence[Self], weight: Tensor, variance: Tensor) -> Self:
        """Return one term with the features of all, given their weights and prior variances in a row."""

    def forward(self, inputs: Tensor) -> Tensor:
        return self.function()(inputs)[0]

    def jacobians(self, inputs: Tensor) -> tuple[Tensor, ...]:
        return (self.features(inputs).to(self.weight.dtype),)


@saved_as("Affine")
class Affine(Term):
    """An intercept and a slope per input; with a single weight, a constant."""

    def features(self, inputs: Tensor) -> Tensor:
        return torch.cat([inputs.new_ones(1, inputs.shape[1]), inputs[: len(self.weight) - 1]])

    def subset(self, kept: Tensor, weight: Tensor, precision: Tensor) -> "Affine":
        # Every input keeps its place; a slope that was dropped is held at zero by its prior.
        zeros = torch.zeros_like(self.precision)
        return Affine(zeros.index_copy(0, kept, weight), (zeros + HELD_AT_ZERO).index_copy(0, kept, precision))

    def function(self) -> Function:
        return partial(torch.addmm, self.weight[0], self.weight[None, 1:])

    @classmethod
    def joined(cls, terms: Sequence["Affine"], weight: Tensor, variance: Tensor) -> "Affine":
        return Affine(weight.view(len(terms), -1).sum(0), 1 / variance.view(len(terms), -1).sum(0))


@saved_as("Monomials")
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

    @property
    def products(self) -> tuple[tuple[int, ...], ...]:
        """Each feature's factors."""
        return tuple(map(tuple, self.factors.T.tolist()))

    def features(self, inputs: Tensor) -> Tensor:
        return continued_products(inputs, inputs.clamp(self.low, self.high), self.factors)

    def function(self) -> Function:
        if not self.weight.is_cpu:  # Reading the factors would stall a GPU.
            return lambda inputs: self.weight[None].mm(self.features(inputs))
        # By Euler's identity the sum is gradient . inside / degree, so the gradient alone gives the tangent too.
        low, high, degree = self.low, self.high, len(self.factors)
        lower, count, places = _derivatives(self.products, len(low))
        spread = self.weight[:, None].expand(-1, degree).flatten()
        coefficients = low.new_zeros(len(low) * count).index_add(0, places, spread)
        coefficients, ones = coefficients.view(len(low), count), low.new_ones(1, len(low))

        def evaluate(inputs: Tensor) -> Tensor:
            inside = inputs.clamp(low, high)
            products = reduce(torch.mul, [inside.index_select(0, index) for index in lower] or [inside])
            return ones.mm(coefficients.mm(products).mul(torch.add(inputs, inside, alpha=1 / degree - 1)))

        return evaluate

    def subset(self, kept: Tensor, weight: Tensor, precision: Tensor) -> "Monomials":
        return Monomials(weight, precision, self.factors[:, kept], self.low, self.high)

    @classmethod
    def joined(cls, terms: Sequence["Monomials"], weight: Tensor, variance: Tensor) -> "Monomials":
        factors, slot = torch.cat([term.factors for term in terms], 1).unique(dim=1, return_inverse=True)
        weight, variance = (each.new_zeros(factors.shape[1]).index_add(0, slot, each) for each in (weight, variance))
        return Monomials(weight, 1 / variance, factors, terms[0].low, terms[0].high)


def continued_products(values: Tensor, inside: Tensor, factors: Tensor) -> Tensor:
    """Multiply the rows of `inside` that each column of `factors` names, and follow the tangent on to `values`."""
    first, *others = factors
    product, continued, excess = inside.index_select(0, first), values.index_select(0, first), values - inside
    for count, index in enumerate(others, start=1):
        factor = inside.index_select(0, index)
        continued = torch.addcmul(continued * factor, product, excess.index_select(0, index))
        if count < len(others):
            product = product * factor
    return continued


@lru_cache(maxsize=4096)
@torch.inference_mode(False)
def _derivatives(products: tuple[tuple[int, ...], ...], num_inputs: int) -> tuple[tuple[Tensor, ...], int, Tensor]:
    """Differentiate products of inputs by each of their factors, which gives products of one factor fewer.

    Returns:
        The factors of those (none if they are the inputs themselves), their count, and each derivative's place in
        a flattened (inputs, count) matrix.
    """
    entries = [(factor, product[:at] + product[at + 1 :]) for product in products for at, factor in enumerate(product)]
    is_quadratic = len(products[0]) == 2
    lower = sorted({rest for _, rest in entries}.union((index,) for index in range(num_inputs) if is_quadratic))
    places = torch.tensor([factor * len(lower) + lower.index(rest) for factor, rest in entries], device="cpu")
    return () if is_quadratic else torch.tensor(lower, device="cpu").T.contiguous().unbind(), len(lower), places


class _Layer(Term):
    """An activation of affine functions of the inputs. They run in the precision of `directions`."""

    activation: ClassVar[Callable[[Tensor], Tensor]]
    directions: Tensor
    offsets: Tensor

    def __init__(self, weight: Tensor, precision: Tensor, directions: Tensor, offsets: Tensor) -> None:
        super().__init__(weight, precision)
        self.register_buffer("directions", directions)
        self.register_buffer("offsets", offsets.reshape(-1, 1))

    def features(self, inputs: Tensor) -> Tensor:
        return type(self).activation(torch.addmm(self.offsets, self.directions, inputs.to(self.directions.dtype)))

    def subset(self, kept: Tensor, weight: Tensor, precision: Tensor) -> Self:
        return type(self)(weight, precision, self.directions[kept], self.offsets[kept])

    def function(self) -> Function:
        directions, offsets, dtype = self.directions, self.offsets, self.directions.dtype
        weight, activation = self.weight[None].to(dtype), type(self).activation
        if weight.is_cpu and not weight.requires_grad and not weight.all():
            # Some units are kept only for the posterior.
            used = weight[0].nonzero()[:, 0]
            directions, offsets, weight = directions[used], offsets[used], weight[:, used]
        return in_blocks(lambda inputs: weight.mm(activation(offsets.addmm(directions, inputs.type(dtype)))), weight)

    @classmethod
    def joined(cls, terms: Sequence[Self], weight: Tensor, variance: Tensor) -> Self:
        directions, offsets = torch.cat([term.directions for term in terms]), torch.cat([t.offsets for t in terms])
        return cls(weight, 1 / variance, directions, offsets)


@saved_as("Ridges")
class HiddenUnits(_Layer):
    """A layer of SiLU units, which grow at most linearly."""

    activation = partial(silu, inplace=True)


@saved_as("Waves")
class Waves(_Layer):
    """Cosines, whose frequencies are the `directions` and whose phases the `offsets`."""

    activation = torch.cos


def in_blocks(function: Function, weight: Tensor) -> Function:
    """Apply a function with these weights to as many rows at a time as suit its device."""
    size = _ACTIVATIONS_PER_BLOCK // max(weight.numel(), 1) if weight.is_cpu else math.inf

    def evaluate(inputs: Tensor) -> Tensor:
        return function(inputs) if inputs.shape[1] <= size else torch.cat([*map(function, inputs.split(size, 1))], 1)

    return evaluate


def subsets(terms: Sequence[Term], kept: Tensor, weight: Tensor, precision: Tensor) -> list[Term]:
    """Keep some features of several terms, given by increasing position among all, and drop the emptied terms."""
    result, start, positions = [], 0, kept.tolist()
    for term in terms:
        stop = start + len(term.weight)
        own = slice(bisect_left(positions, start), bisect_left(positions, stop))
        if positions[own]:
            result.append(term.subset(kept[own] - start, weight[own], precision[own]))
        start = stop
    return result
