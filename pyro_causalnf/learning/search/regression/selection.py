"""Forward selection and backward elimination, on a Gram matrix alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pyro_causalnf.learning.search.regression.evidence import cholesky
from pyro_causalnf.learning.search.regression.problem import Problem
from pyro_causalnf.mechanisms.scalar.ramps import Product

__all__ = ["DOF_PER_PRODUCT", "Selection"]

DOF_PER_PRODUCT = 3.0  # its weight, and the choice of its inputs and knots (Friedman, 1991)
_MAX_PRODUCTS, _ADDED_PER_ROUND = 100, 10
_COLLINEAR = 1e-6  # the share of a feature's size that the others must leave unexplained
_JITTER = 1e-10


@dataclass(frozen=True)
class Selection:
    """A least-squares fit of a line and some products.

    Attributes:
        gram: The Gram matrix of the line's features, the products and, last, the target. It includes the line's prior.
        prices: The squared error that each product must explain, in noise variances.
        sizes: Each product's greatest absolute value.
    """

    problem: Problem
    products: list[Product]
    gram: Tensor
    prices: np.ndarray
    sizes: Tensor

    @property
    def line_size(self) -> int:
        return len(self.problem.inputs) + 1

    @cached_property
    def _inverse(self) -> Tensor:
        return torch.cholesky_inverse(cholesky(self.gram[:-1, :-1], jitter=_JITTER))

    @cached_property
    def weight(self) -> Tensor:
        return self._inverse @ self.gram[:-1, -1]

    @cached_property
    def error(self) -> float:
        return max(float(self.gram[-1, -1] - self.weight @ self.gram[:-1, -1]), 0.0)

    @property
    def variance(self) -> float:
        return self._variance(self.error, len(self.products))

    def _variance(self, error: float, count: int) -> float:
        return self.problem.variance(error, self.line_size + DOF_PER_PRODUCT * count)

    def cost(self, variance: float) -> float:
        return self.error / variance + float(self.prices.sum())

    def only(self, kept: Sequence[int]) -> "Selection":
        """Keep the products at these positions."""
        kept = list(kept)
        index = torch.tensor([*range(self.line_size), *(self.line_size + at for at in kept), len(self.gram) - 1])
        products = [self.products[at] for at in kept]
        return Selection(self.problem, products, self.gram[index][:, index], self.prices[kept], self.sizes[kept])

    def pruned(self) -> "Selection":
        """Drop products one at a time, until each is worth its price."""
        own = slice(self.line_size, None)
        inverse, weight = self._inverse[own, own].numpy().copy(), self.weight[own].numpy().copy()
        kept, prices = np.ones(len(weight), bool), self.prices * self.variance
        while kept.any():
            worth = np.where(kept, weight**2 / np.maximum(inverse.diagonal(), 1e-100) - prices, np.inf)
            if worth[pick := worth.argmin()] > 0:
                break
            share, kept[pick] = inverse[pick] / inverse[pick, pick], False
            weight -= share * weight[pick]
            inverse -= np.outer(share, inverse[pick])
        return self.only(np.flatnonzero(kept).tolist())

    def grown(self, count: int) -> "Selection":
        """Keep the first `count` products, and add a few of the others, each time the one that is worth most."""
        size = self.line_size + count
        root = cholesky(self.gram[:size, :size], jitter=_JITTER)
        explained = torch.linalg.solve_triangular(root, self.gram[:size, size:], upper=False)
        left = (self.gram[size:, size:] - explained.T @ explained).numpy()
        kept, least = list(range(count)), _COLLINEAR * self.gram.diagonal()[size:-1].numpy()
        while len(kept) < min(count + _ADDED_PER_ROUND, _MAX_PRODUCTS, len(self.products)):
            gains = left[-1, :-1] ** 2 / np.where(left.diagonal()[:-1] > least, left.diagonal()[:-1], np.inf)
            # Some products pay only together, so they come in at half price.
            worth = gains / self._variance(left[-1, -1], len(kept)) - self.prices[count:] / 2
            if worth[pick := worth.argmax()] <= 0:
                break
            kept.append(count + int(pick))
            left = left - np.outer(left[pick], left[pick] / left[pick, pick])
        return self.only(kept)
