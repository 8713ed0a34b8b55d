"""Model averaging over the forms that a function can take: a line, a polynomial, additive curves and networks.

Fits are compared by Mallows' Cp (Mallows, 1973): the squared error in units of the noise variance, plus a penalty per
effective weight. They are averaged with the shares that minimise it (Hansen, 2007, "Least squares model averaging").
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyro_causalnf.learning.search.regression.basis import fit_curves, fit_line
from pyro_causalnf.learning.search.regression.gram import GramCache
from pyro_causalnf.learning.search.regression.network import Network, TrainingSet
from pyro_causalnf.learning.search.regression.problem import Fit, Problem, average, corrected_dof

__all__ = ["FunctionSearch"]

_PENALTY = 3.0  # more than Mallows' 2, because the features were also searched for
# Networks find patterns in pure noise, so the first must lower Cp by a margin, under a higher penalty.
_FIRST_NETWORK_PENALTY, _FIRST_NETWORK_MARGIN = 4.5, 8
_LEAST_GAIN_PER_DOF = 0.1  # a further network must cut the estimation error, about 1 per weight, by a tenth
_WIDTHS = (4, 8, 8, 16, 16, 32)  # a repeated width is a second random start
_STEPS_ON_SUBSAMPLE, _STEPS_ON_ALL_ROWS = 40, 12
_MAX_WEIGHTS, _MAX_INPUTS_FOR_NETWORKS = 420, 100  # a step's time grows with the square of the weights
_MIN_ROWS_FOR_NETWORKS = 60  # a few rows per weight of the smallest network
_MAX_AVERAGED_FITS = 6  # each costs time in every query,
_LEAST_GAIN_PER_FIT = 0.5  # so it must lower Cp by this much


class FunctionSearch:
    """Fits functions of one matrix of inputs. Its networks carry on training from one problem to the next.

    With `sparse` the simplest form is a constant, and otherwise a line.
    """

    def __init__(self, generator: torch.Generator, sparse: bool = False, grams: GramCache | None = None) -> None:
        self.generator = generator
        self.sparse = sparse
        self.grams = grams or GramCache()
        self.networks_on_line: list[Network] = []
        self.networks_on_curves: list[Network] = []

    def restarted(self) -> "FunctionSearch":
        """Return a search on the same inputs, with no networks yet."""
        return FunctionSearch(self.generator, self.sparse, self.grams)

    @torch.no_grad()
    def fit(self, problem: Problem, networks: bool = True) -> Fit:
        """Return the simplest form unless another is clearly better, and then the best average of forms."""
        line = fit_line(problem, self.sparse)
        if not len(problem.inputs):
            return line
        fits = [line, *fit_curves(problem, line, self.sparse, self.grams)]
        # The curves cover any function of one input, but an interaction can hide from them.
        may_be_nonlinear = len(fits) > 1 or (len(problem.inputs) > 1 and not self.sparse)
        is_feasible = problem.num_rows >= _MIN_ROWS_FOR_NETWORKS and len(problem.inputs) <= _MAX_INPUTS_FOR_NETWORKS
        if networks and may_be_nonlinear and is_feasible:
            curves = _mallows_average(problem, fits)
            fits += self._fit_networks(problem, line, fits, self.networks_on_line)
            # With many inputs a sum of curves leaves far less for a network to find than a line does.
            if len(problem.inputs) > 2 and len(curves.terms) > 1:
                fits += self._fit_networks(problem, curves, fits, self.networks_on_curves)
        return _mallows_average(problem, fits) if len(fits) > 1 else line

    def _fit_networks(self, problem: Problem, base: Fit, rivals: list[Fit], trained: list[Network]) -> list[Fit]:
        """Train ever wider networks on the residual of `base`, while they improve the average with `rivals`."""
        residual = problem.target - base.prediction
        unit = (problem.squared_error(base.prediction) / float(problem.weight.sum())) ** 0.5 + 1e-12
        weight = problem.weight * unit**2 if problem.known_variance else problem.weight
        subsample, all_rows = TrainingSet.pair(replace(problem, target=residual / unit, weight=weight), self.generator)
        directions = _starting_directions(problem, base)
        fits: list[Fit] = []
        before = _mallows_average(problem, rivals)
        for position, width in enumerate(_WIDTHS):
            if position == len(trained):
                width = min(width, max(_MAX_WEIGHTS // (len(problem.inputs) + 2), 3))
                trained.append(Network(problem.inputs, width, directions, self.generator))
                trained[-1].train(subsample, _STEPS_ON_SUBSAMPLE if position else _STEPS_ON_SUBSAMPLE // 2)
            network = trained[position]
            network.train(all_rows, _STEPS_ON_ALL_ROWS)
            fit = average([(1.0, base), (unit, network.as_fit(problem.inputs))])
            fit = replace(fit, dof=base.dof + network.dof - min(network.linear_dof, base.dof))
            needs_proof = not position and (len(base.terms) > 1 or len(rivals) == 1)
            if needs_proof and _fall_in_cp(problem, base, fit, _FIRST_NETWORK_PENALTY) < _FIRST_NETWORK_MARGIN:
                break
            fits.append(fit)
            after = _mallows_average(problem, rivals + fits)
            if position and _fall_in_cp(problem, before, after, _PENALTY) < _LEAST_GAIN_PER_DOF * after.dof + 1:
                break
            before = after
        return fits


def _starting_directions(problem: Problem, base: Fit) -> Tensor:
    """Return the direction of the fit's slopes, and two principal Hessian directions of its residual (Li, 1992)."""
    inputs = problem.inputs
    bends, axes = torch.linalg.eigh((inputs * (problem.weight * (problem.target - base.prediction))) @ inputs.T)
    slopes = base.terms[0].weight[1:]
    return torch.cat([normalize(slopes, dim=0)[None], axes.T[bends.abs().argsort(descending=True)[:2]]])


def _fall_in_cp(problem: Problem, before: Fit, after: Fit, penalty: float) -> float:
    """Return by how much `after` lowers Cp, with the noise variance estimated from `after`."""
    error = problem.squared_error(after.prediction)
    added = corrected_dof(after.dof, problem.num_rows) - corrected_dof(before.dof, problem.num_rows)
    return (problem.squared_error(before.prediction) - error) / problem.variance(error, after.dof) - penalty * added


def _mallows_average(problem: Problem, fits: list[Fit]) -> Fit:
    """Minimise Cp greedily: add one fit at a time, repeats allowed, to an equally weighted average. Keep the best."""
    residuals = torch.stack([problem.target - fit.prediction for fit in fits])
    gram = ((residuals * problem.weight) @ residuals.T).numpy()
    variance = min(problem.variance(gram[k, k], fit.dof) for k, fit in enumerate(fits))
    penalties = np.array([_PENALTY * corrected_dof(fit.dof, problem.num_rows) for fit in fits])
    counts = best = np.zeros_like(penalties)
    least_cp = math.inf
    for size in range(1, _MAX_AVERAGED_FITS + 1):
        shares = (counts + np.eye(len(fits))) / size
        cp = ((shares @ gram) * shares).sum(1) / variance + shares @ penalties
        choice = cp.argmin()
        counts = shares[choice] * size
        if cp[choice] < least_cp - _LEAST_GAIN_PER_FIT:
            least_cp, best = cp[choice], shares[choice]
    return average([(share, fit) for share, fit in zip(best.tolist(), fits, strict=True) if share > 1e-9])
