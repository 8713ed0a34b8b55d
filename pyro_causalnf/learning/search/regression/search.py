"""Choosing, and averaging, among the forms a function can take."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyro_causalnf.learning.search.regression.basis import fit_curves, fit_line
from pyro_causalnf.learning.search.regression.network import Network, Sample
from pyro_causalnf.learning.search.regression.problem import Fit, Problem, average, charged_dof
from pyro_causalnf.learning.search.regression.products import Products

__all__ = ["FunctionSearch"]

# Squared error charged per effective weight: more than Mallows' two, because the weights were also searched for.
_PRICE = 3.0
_PRICE_OF_FIRST_NETWORK = 4.5
_WIDTHS = (4, 8, 8, 16, 16, 32)
_STEPS_ON_SAMPLE = 40
_STEPS_ON_ALL_ROWS = 12
_MAX_WEIGHTS = 420
_MIN_ROWS_FOR_NETWORKS = 60
_MAX_INPUTS_FOR_NETWORKS = 100
_SHARES = 6


class FunctionSearch:
    """Fits functions of one matrix of inputs, perhaps several as a problem is refined. Networks carry over."""

    def __init__(self, generator: torch.Generator, sparse: bool = False, products: Products | None = None) -> None:
        self.generator = generator
        self.sparse = sparse
        self.products = products or Products()
        self.whole: list[Network] = []
        self.remainder: list[Network] = []

    def afresh(self) -> "FunctionSearch":
        """Return a search on the same inputs, with no networks yet."""
        return FunctionSearch(self.generator, self.sparse, self.products)

    @torch.no_grad()
    def fit(self, problem: Problem, networks: bool = True) -> Fit:
        """Return a line unless something richer is clearly better, and then the best mixture of forms."""
        linear = fit_line(problem, self.sparse)
        if not len(problem.inputs):
            return linear
        fits = [linear, *fit_curves(problem, linear, self.sparse, self.products)]
        # The curves cover any function of one input, but products of several can hide from them.
        may_bend = len(fits) > 1 or (len(problem.inputs) > 1 and not self.sparse)
        is_feasible = problem.num_rows >= _MIN_ROWS_FOR_NETWORKS and len(problem.inputs) <= _MAX_INPUTS_FOR_NETWORKS
        if networks and may_bend and is_feasible:
            best = _mixture(problem, fits)
            fits += self._networks(problem, linear, fits, self.whole)
            # With many inputs a sum of curves leaves far less for a network to find than a line does.
            if len(problem.inputs) > 2 and len(best.terms) > 1:
                fits += self._networks(problem, best, fits, self.remainder)
        return _mixture(problem, fits) if len(fits) > 1 else linear

    def _networks(self, problem: Problem, base: Fit, rivals: list[Fit], trained: list[Network]) -> list[Fit]:
        """Train ever wider networks on what `base` leaves, for as long as they help."""
        residual = problem.target - base.prediction
        unit = (problem.squared_error(base.prediction) / float(problem.weight.sum())) ** 0.5 + 1e-12
        weight = problem.weight * unit**2 if problem.known_variance else problem.weight
        stages = Sample.stages(replace(problem, target=residual / unit, weight=weight), self.generator)
        hints = _promising_directions(problem, base)
        fits: list[Fit] = []
        before = _mixture(problem, rivals)
        for position, width in enumerate(_WIDTHS):
            if position == len(trained):
                width = min(width, max(_MAX_WEIGHTS // (len(problem.inputs) + 2), 3))
                trained.append(Network(problem.inputs, width, hints, self.generator))
                trained[-1].train(stages[0], _STEPS_ON_SAMPLE if position else _STEPS_ON_SAMPLE // 2)
            network = trained[position]
            network.train(stages[-1], _STEPS_ON_ALL_ROWS)
            fit = average([(1.0, base), (unit, network.fit(problem.inputs))])
            fit = replace(fit, dof=base.dof + network.dof - min(network.linear_dof, base.dof))
            # Networks find patterns in pure noise, so the first must show that there is something to find.
            is_unproven = not position and (len(base.terms) > 1 or len(rivals) == 1)
            if is_unproven and _gain(problem, base, fit, _PRICE_OF_FIRST_NETWORK) < 8:
                break
            fits.append(fit)
            after = _mixture(problem, rivals + fits)
            if position and _gain(problem, before, after, _PRICE) < 0.1 * after.dof + 1:
                break
            before = after
        return fits


def _promising_directions(problem: Problem, linear: Fit) -> Tensor:
    """Return the line's direction, and the two along which its residual curves most."""
    inputs = problem.inputs
    bends, axes = torch.linalg.eigh((inputs * (problem.weight * (problem.target - linear.prediction))) @ inputs.T)
    slopes = linear.terms[0].weight[1:]
    return torch.cat([normalize(slopes, dim=0)[None], axes.T[bends.abs().argsort(descending=True)[:2]]])


def _gain(problem: Problem, before: Fit, after: Fit, price: float) -> float:
    """Return the fall in Mallows' estimate of the error on new rows, in units of the variance that `after` leaves."""
    error = problem.squared_error(after.prediction)
    added = charged_dof(after.dof, problem.num_rows) - charged_dof(before.dof, problem.num_rows)
    return (problem.squared_error(before.prediction) - error) / problem.variance(error, after.dof) - price * added


def _mixture(problem: Problem, fits: list[Fit]) -> Fit:
    """Deal out equal shares, each to the fit that lowers the risk most. Few fits get any, which keeps queries fast."""
    residuals = torch.stack([problem.target - fit.prediction for fit in fits])
    products = ((residuals * problem.weight) @ residuals.T).numpy()
    variance = min(problem.variance(products[k, k], fit.dof) for k, fit in enumerate(fits))
    costs = np.array([_PRICE * charged_dof(fit.dof, problem.num_rows) for fit in fits])
    counts = best = np.zeros_like(costs)
    least = math.inf
    for dealt in range(1, _SHARES + 1):
        options = (counts + np.eye(len(fits))) / dealt
        risks = ((options @ products) * options).sum(1) / variance + options @ costs
        choice = risks.argmin()
        counts = options[choice] * dealt
        if risks[choice] < least - 0.5:
            least, best = risks[choice], options[choice]
    return average([(share, fit) for share, fit in zip(best.tolist(), fits, strict=True) if share > 1e-9])
