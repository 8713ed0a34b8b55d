"""Model averaging over the forms that a function can take: a line, a polynomial, curves, networks, ramps, cycles.

Fits are compared by Mallows' Cp (Mallows, 1973): the squared error in units of the noise variance, plus a penalty per
effective weight. They are averaged with the shares that minimise it (Hansen, 2007, "Least squares model averaging").
"""

import copy
import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from pyro_causalnf.learning.search.regression.bagging import RampSearch
from pyro_causalnf.learning.search.regression.basis import fit_curves, fit_line
from pyro_causalnf.learning.search.regression.cycles import find_waves, fit_waves
from pyro_causalnf.learning.search.regression.gram import GramCache
from pyro_causalnf.learning.search.regression.network import Network, TrainingSet
from pyro_causalnf.learning.search.regression.problem import Fit, Problem, average, corrected_dof

__all__ = ["MANY_INPUTS", "FunctionSearch"]

_PENALTY = 3.0  # more than Mallows' 2, because the features were also searched for
# Networks find patterns in pure noise, so the first must lower Cp by a margin, under a higher penalty.
_FIRST_NETWORK_PENALTY, _FIRST_NETWORK_MARGIN = 4.5, 8
_LEAST_GAIN_PER_DOF = 0.1  # a further network must cut the estimation error, about 1 per weight, by a tenth
_LEAST_SHARE_OF_LAG = 0.1  # and make up this share of what the ramps are ahead
_RETRIES, _MAX_INPUTS_FOR_RETRIES = 2, 8  # small networks are cheap, and often end in a poor optimum
_WIDTHS = (4, 8, 8, 16, 16, 32)  # a repeated width is a second random start
_STEPS_ON_SUBSAMPLE, _STEPS_ON_ALL_ROWS, _MAX_FURTHER_ROUNDS = 40, 12, 8
_MAX_WEIGHTS, _MAX_INPUTS_FOR_NETWORKS = 420, 100  # a step's time grows with the square of the weights
_MIN_ROWS_FOR_NETWORKS = 60  # a few rows per weight of the smallest network
_RAMP_MARGIN = 8  # the fall in Cp that one fit of ramps must bring before several are averaged
_MARGIN_OVER_LINE = 16  # more, since the best of all products gains about 10 on pure noise
_MAX_INPUTS_FOR_RAMPS = 300  # their dictionary takes a megabyte per input
# Among this many inputs a new row often lies where no row did, and a single smooth fit can go far astray there. So
# ramps are averaged even if one fit of them is no use, and the smooth fits' further weights are charged more.
MANY_INPUTS, _WIDE_DOF_FACTOR = 6, 3.0
_MOST_ROWS_PER_CELL = 1.5
_DOF_PER_CYCLE = 3  # amplitude, phase and frequency
_MAX_AVERAGED_FITS = 6  # each costs time in every query,
_LEAST_GAIN_PER_FIT = 0.5  # so it must lower Cp by this much


class FunctionSearch:
    """Fits functions of one matrix of inputs. Its networks carry on training from one problem to the next.

    With `sparse` the simplest form is a constant, and otherwise a line. Once `averages_ramps` is set, ramps that are of
    use are averaged over subsamples.
    """

    def __init__(self, generator: torch.Generator, sparse: bool = False) -> None:
        self.generator = generator
        self.sparse = sparse
        self.grams = GramCache()
        self.ramps = RampSearch(generator)
        self.may_be_sharp, self.averages_ramps = True, False
        self.networks_on_line: list[Network] = []
        self.networks_on_curves: list[Network] = []

    def restarted(self) -> "FunctionSearch":
        """Return a search on the same inputs, with no networks yet."""
        search = copy.copy(self)
        search.networks_on_line, search.networks_on_curves, search.may_be_sharp = [], [], True
        return search

    @torch.no_grad()
    def fit(self, problem: Problem, networks: bool = True) -> Fit:
        """Return the simplest form unless another is clearly better, and then the best average of forms.

        Without `networks`, only the quick forms are tried: those that need no search for their features.
        """
        line = fit_line(problem, self.sparse)
        if not len(problem.inputs):
            return line
        if self.sparse or not (waves := find_waves(problem, line)):
            return self._acyclic(problem, line, networks)
        # One round of backfitting: the cycles beside a line, the rest without them, then the cycles again.
        first = fit_waves(problem, waves)
        cycles = first.prediction - Fit.of(first.terms[:1], problem.inputs, 0).prediction
        rest = replace(problem, target=problem.target - cycles)
        trend = self._acyclic(rest, fit_line(rest), networks)
        both = average(
            [(1.0, trend), (1.0, fit_waves(replace(problem, target=problem.target - trend.prediction), waves))]
        )
        return replace(both, dof=trend.dof + _DOF_PER_CYCLE * len(waves))

    def _acyclic(self, problem: Problem, line: Fit, networks: bool) -> Fit:
        fits = [line, *fit_curves(problem, line, self.sparse, self.grams)]
        curves = _mallows_average(problem, fits)
        if not networks or problem.num_rows < _MIN_ROWS_FOR_NETWORKS:
            return curves
        is_wide = self.averages_ramps and len(problem.inputs) >= MANY_INPUTS
        has_ramps = (self.may_be_sharp or is_wide) and not self.sparse and len(problem.inputs) <= _MAX_INPUTS_FOR_RAMPS
        sharp = [fit for fit in [self.ramps.single(problem, line)] if len(fit.terms) > 1] if has_ramps else []
        # The curves cover any function of one input, but an interaction can hide from them.
        may_be_nonlinear = len(fits) > 1 or (len(problem.inputs) > 1 and not self.sparse)
        if may_be_nonlinear and len(problem.inputs) <= _MAX_INPUTS_FOR_NETWORKS:
            fits += self._fit_networks(problem, line, fits, sharp, self.networks_on_line)
            # With many inputs a sum of curves leaves far less for a network to find than a line does.
            if len(problem.inputs) > 2 and len(curves.terms) > 1:
                fits += self._fit_networks(problem, curves, fits, sharp, self.networks_on_curves)
        smooth = _mallows_average(problem, fits)
        if not sharp:
            return smooth
        with_ramps = _mallows_average(problem, fits + sharp)
        # Ramps that are simpler than the smooth fit need no margin. The data often cannot tell a corner from a bend.
        margin = _RAMP_MARGIN if sharp[0].dof > smooth.dof else _LEAST_GAIN_PER_FIT
        margin = _MARGIN_OVER_LINE if len(smooth.terms) == 1 else margin
        self.may_be_sharp = _fall_in_cp(problem, smooth, with_ramps, _PENALTY) > margin
        if not (self.may_be_sharp or is_wide):
            return smooth
        # The rows of a frequency table are cells, which a subsample cannot split.
        if not self.averages_ramps or problem.num_rows > _MOST_ROWS_PER_CELL * len(problem.target):
            return with_ramps
        bag = self.ramps.bagged(problem, line)
        if is_wide:
            fits = [line, *(replace(fit, dof=line.dof + _WIDE_DOF_FACTOR * (fit.dof - line.dof)) for fit in fits[1:])]
        return _mallows_average(problem, [*fits, bag])

    def _fit_networks(
        self, problem: Problem, base: Fit, rivals: list[Fit], sharp: list[Fit], trained: list[Network]
    ) -> list[Fit]:
        """Train ever wider networks on the residual of `base`, while they improve the average with `rivals`.

        They must also gain on any `sharp` fit quickly enough to catch up with it.
        """
        residual = problem.target - base.prediction
        unit = (problem.squared_error(base.prediction) / float(problem.weight.sum())) ** 0.5 + 1e-12
        weight = problem.weight * unit**2 if problem.known_variance else problem.weight
        subsample, all_rows = TrainingSet.pair(replace(problem, target=residual / unit, weight=weight), self.generator)
        directions = _starting_directions(problem, base)
        fits: list[Fit] = []
        before = _mallows_average(problem, rivals)

        def with_base(network: Network) -> Fit:
            fit = average([(1.0, base), (unit, network.as_fit(problem.inputs))])
            return replace(fit, dof=base.dof + network.dof - min(network.linear_dof, base.dof))

        def lag(fit: Fit) -> float:
            """Return by how much the sharp fit would lower Cp."""
            return _fall_in_cp(problem, fit, _mallows_average(problem, [fit, *sharp]), _PENALTY)

        def least_gain(fit: Fit) -> float:
            return max(_LEAST_GAIN_PER_DOF * fit.dof + 1, _LEAST_SHARE_OF_LAG * lag(fit))

        retries = _RETRIES if len(problem.inputs) <= _MAX_INPUTS_FOR_RETRIES else 0
        for position, width in enumerate(_WIDTHS):
            if position == len(trained):
                width = min(width, max(_MAX_WEIGHTS // (len(problem.inputs) + 2), 3))
                trained.append(Network(problem.inputs, width, directions, self.generator))
                trained[-1].train(subsample, _STEPS_ON_SUBSAMPLE if position else _STEPS_ON_SUBSAMPLE // 2)
            network = trained[position]
            network.train(all_rows, _STEPS_ON_ALL_ROWS)
            fit = with_base(network)
            needs_proof = not position and (len(base.terms) > 1 or len(rivals) == 1)
            if needs_proof and _fall_in_cp(problem, base, fit, _FIRST_NETWORK_PENALTY) < _FIRST_NETWORK_MARGIN:
                break
            fits.append(fit)
            after = _mallows_average(problem, rivals + fits)
            if position and _fall_in_cp(problem, before, after, _PENALTY) < least_gain(after):
                # Where ramps still find something, the networks may only have been unlucky in their starts.
                if not retries or lag(after) < _RAMP_MARGIN:
                    break
                retries -= 1
            before = after
        if fits:
            # Training was cut short, so the best network goes on for as long as it gains much.
            best = max(range(len(fits)), key=lambda at: _fall_in_cp(problem, base, fits[at], _PENALTY))
            for _ in range(_MAX_FURTHER_ROUNDS):
                if trained[best].last_gain < least_gain(fits[best]):
                    break
                trained[best].train(all_rows, _STEPS_ON_ALL_ROWS)
                fits[best] = with_base(trained[best])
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
    if len(fits) == 1:
        return fits[0]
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
