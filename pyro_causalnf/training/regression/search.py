"""Choosing, and averaging, among the forms a function can take."""

from dataclasses import replace

import torch

from pyro_causalnf.training.regression.basis import Basis
from pyro_causalnf.training.regression.network import Network, Sample
from pyro_causalnf.training.regression.problem import Fit, Problem, average

__all__ = ["Search"]

import os
_PRICE = float(os.environ.get("PRICE", 3.0))
_WIDTHS = eval(os.environ.get("WIDTHS", "(4, 8, 8, 16, 16, 32)"))
_STEPS = eval(os.environ.get("STEPS", "(40, 12)"))
_MAX_WEIGHTS = 420
_MIN_ROWS_FOR_NETWORKS = 60
_MAX_INPUTS_FOR_NETWORKS = 100
_SHARES = 6


class Search:
    """Fits one function, perhaps several times as its problem is refined; networks carry over between times."""

    def __init__(self, generator: torch.Generator, sparse: bool = False) -> None:
        self.generator = generator
        self.sparse = sparse
        self.networks: list[Network] = []

    @torch.no_grad()
    def fit(self, problem: Problem, networks: bool = True) -> Fit:
        """Return a line unless something richer is clearly better, and then the best mixture of forms."""
        basis = Basis(problem, self.sparse, curved=len(problem.inputs) > 0)
        linear = basis.linear()
        fits = [linear, *basis.nonlinear()]
        # The curves cover any function of one input, but products of several can hide from them.
        may_bend = len(fits) > 1 or (len(problem.inputs) > 1 and not self.sparse)
        is_feasible = problem.num_rows >= _MIN_ROWS_FOR_NETWORKS and len(problem.inputs) <= _MAX_INPUTS_FOR_NETWORKS
        if networks and may_bend and is_feasible:
            fits += self._networks(problem, fits)
        return _mixture(problem, fits) if len(fits) > 1 else linear

    def _networks(self, problem: Problem, rivals: list[Fit]) -> list[Fit]:
        """Train ever wider networks on what a line leaves, for as long as they help."""
        linear = rivals[0]
        residual = problem.target - linear.prediction
        unit = (problem.squared_error(linear.prediction) / float(problem.weight.sum())) ** 0.5 + 1e-12
        weight = problem.weight * unit**2 if problem.known_variance else problem.weight
        stages = Sample.stages(replace(problem, target=residual / unit, weight=weight), self.generator)
        fits: list[Fit] = []
        for position, width in enumerate(_WIDTHS):
            if position == len(self.networks):
                width = min(width, max(_MAX_WEIGHTS // (len(problem.inputs) + 2), 3))
                self.networks.append(Network(problem.inputs, width, self.generator))
                self.networks[-1].train(stages[0], _STEPS[0] if position else _STEPS[0] // 2)
            network = self.networks[position]
            network.train(stages[-1], _STEPS[1])
            fit = average([(1.0, linear), (unit, network.fit(problem.inputs))])
            fit = replace(fit, freedom=network.freedom)
            before = _mixture(problem, rivals + fits)
            if len(rivals + fits) == 1 and _risk(problem, fit, fit, 2 * _PRICE) > _risk(problem, linear, fit, 2 * _PRICE) - 8:
                break
            fits.append(fit)
            after = _mixture(problem, rivals + fits)
            gain = _risk(problem, before, after) - _risk(problem, after, after)
            if os.environ.get("V"): print("   net", network.width, network.steps, round(network.freedom,1), "risk", round(_risk(problem, fit, after)-_risk(problem, after, after),1), "gain", round(gain,1), "df", round(after.freedom,1))
            if position and gain < 0.1 * after.freedom + 1:
                break
        return fits


def _risk(problem: Problem, fit: Fit, best: Fit, price: float = _PRICE) -> float:
    """Mallows' estimate of the error on new rows, in units of the variance that the `best` fit leaves."""
    variance = problem.variance(problem.squared_error(best.prediction), best.freedom)
    return problem.squared_error(fit.prediction) / variance + price * fit.freedom


def _mixture(problem: Problem, fits: list[Fit]) -> Fit:
    """Deal out equal shares, each to the fit that lowers the risk most. Few fits get any, which keeps queries fast."""
    residuals = torch.stack([problem.target - fit.prediction for fit in fits])
    products = (residuals * problem.weight) @ residuals.T
    variance = min(problem.variance(float(products[k, k]), fit.freedom) for k, fit in enumerate(fits))
    costs = products.new_tensor([_PRICE * fit.freedom for fit in fits])
    counts = best = torch.zeros_like(costs)
    least = torch.inf
    for dealt in range(1, _SHARES + 1):
        options = (counts + torch.eye(len(fits)).to(costs)) / dealt
        risk, choice = (((options @ products) * options).sum(1) / variance + options @ costs).min(0)
        counts = options[choice] * dealt
        if risk < least - 0.5:
            least, best = float(risk), options[choice]
    return average([(share, fit) for share, fit in zip(best.tolist(), fits, strict=True) if share > 1e-9])
