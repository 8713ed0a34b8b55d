"""Stepwise fits of ramps, averaged over subsamples that each choose their products afresh (Breiman, 1996).

One stepwise fit is erratic: a little noise changes which products it picks. The average is steadier, and its posterior
covers every product that some subsample chose.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from pyro_causalnf.learning.search.regression.dictionary import Dictionary, dictionary
from pyro_causalnf.learning.search.regression.problem import Fit, Problem, average
from pyro_causalnf.learning.search.regression.selection import DOF_PER_PRODUCT
from pyro_causalnf.learning.search.regression.stepwise import Stepwise
from pyro_causalnf.mechanisms.scalar.ramps import Product, Ramps
from pyro_causalnf.mechanisms.scalar.terms import Affine, Term

__all__ = ["RampSearch"]

# A ramp's price, over what the best of all ramps would explain of pure noise. Averaging can afford a lower one.
_SINGLE_PRICE, _PRICES = 1.3, (0.9, 0.6)
# Ramps overlap. They count as about this many independent tries per input, and the moving of thresholds as more.
_TRIES_PER_INPUT, _FURTHER_TRIES = 8, 100
_SUBSAMPLES, _LEFT_OUT_OF = 6, 2
_SEARCH_ROWS = 5000  # products are chosen on at most this many; their weights and thresholds are fitted on all
_REACH = 2.0  # a product levels off at this multiple of its greatest value on the rows
# Other fits count nominal degrees of freedom, which are charged this much more for the search.
_SEARCH_FACTOR = 1.5


class RampSearch:
    """Fits functions of one matrix of inputs. Each fit starts from the products, and the price, of the last."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator
        self.entries: Dictionary = []
        self.products: list[list[Product]] = [[] for _ in range(1 + _SUBSAMPLES)]
        self.prices: tuple[float, ...] = _PRICES
        self.is_left_out = torch.empty(0, dtype=torch.bool)

    def single(self, problem: Problem, line: Fit) -> Fit:
        """Return one fit to all the rows."""
        self.entries = self.entries or dictionary(problem)
        return self._fit(0, problem, problem, line, _SINGLE_PRICE) if self.entries else line

    def bagged(self, problem: Problem, line: Fit) -> Fit:
        """Return the average over subsamples, lowering the price while that helps on the rows left out."""
        if not len(self.is_left_out):
            ranks = torch.rand(_SUBSAMPLES, len(problem.target), generator=self.generator).argsort(0)
            self.is_left_out = ranks < _LEFT_OUT_OF
        subsamples = list(enumerate((problem.on(~left_out) for left_out in self.is_left_out), start=1))
        least_error, best, products = math.inf, line, self.products
        for price in self.prices:
            error, bag = self._average(problem, [self._fit(*rows, problem, line, price) for rows in subsamples])
            if not error < least_error:
                break
            least_error, best, products, self.prices = error, bag, list(self.products), (price,)
        self.products = products
        return best

    def _fit(self, at: int, rows: Problem, problem: Problem, line: Fit, price: float) -> Fit:
        """Carry on the search at position `at`, on some of the problem's rows."""
        slope_precision = line.terms[0].precision
        prior = slope_precision * problem.variance(problem.squared_error(line.prediction), line.dof)
        price *= 2 * math.log(_TRIES_PER_INPUT * len(self.entries) + _FURTHER_TRIES)
        few = rows
        if len(rows.target) > _SEARCH_ROWS:
            few = rows.on(torch.randperm(len(rows.target), generator=self.generator)[:_SEARCH_ROWS])
        selection = Stepwise(few, prior, price).search(self.entries, self.products[at])
        if few is not rows:
            selection = Stepwise(rows, prior, price).refitted(selection.products)
        self.products[at] = selection.products
        slopes, weight = selection.weight.tensor_split([selection.line_size])
        terms: list[Term] = [Affine(slopes, slope_precision)]
        if selection.products:
            box = problem.inputs.aminmax(dim=1, keepdim=True)
            terms.append(Ramps.of(weight, _precision(weight), selection.products, _REACH * selection.sizes, *box))
        return Fit.of(terms, problem.inputs, line.dof + DOF_PER_PRODUCT * len(weight))

    def _average(self, problem: Problem, fits: list[Fit]) -> tuple[float, Fit]:
        """Return the average's error on rows left out, and the average with the dof that this implies (Efron, 2004)."""
        bag, predictions = average([(1 / len(fits), fit) for fit in fits]), torch.stack([f.prediction for f in fits])
        for term in bag.terms[1:]:
            term.precision = _precision(term.weight.detach())
        unseen = (predictions * self.is_left_out).sum(0) / _LEFT_OUT_OF
        # Few fits left out each row, so their mean scatters more than the mean of all.
        scatter = ((predictions - unseen).square() * self.is_left_out).sum(0) / (_LEFT_OUT_OF - 1)
        error = problem.squared_error(unseen) - float(problem.weight @ scatter) * (1 / _LEFT_OUT_OF - 1 / _SUBSAMPLES)
        seen_error = problem.squared_error(bag.prediction)
        dof = (error - seen_error) / 2 / problem.variance((error + seen_error) / 2, 0)
        return error, replace(bag, dof=max(dof / _SEARCH_FACTOR, min(fit.dof for fit in fits) / _SEARCH_FACTOR))


def _precision(weight: Tensor) -> Tensor:
    """Return a prior under which a later refit keeps small the products that few subsamples chose."""
    return 1 / weight.square().clamp(min=1e-12)
