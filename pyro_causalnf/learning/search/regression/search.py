"""Model averaging over the forms that a function can take: a line, a polynomial, curves, networks, ramps, cycles."""

import copy
from dataclasses import replace

import torch

from pyro_causalnf.learning.search.regression.bagging import RampSearch
from pyro_causalnf.learning.search.regression.basis import fit_curves, fit_line
from pyro_causalnf.learning.search.regression.cycles import find_waves, fit_waves
from pyro_causalnf.learning.search.regression.gram import GramCache
from pyro_causalnf.learning.search.regression.mallows import (
    LEAST_GAIN_PER_FIT,
    RAMP_MARGIN,
    fall_in_cp,
    mallows_average,
)
from pyro_causalnf.learning.search.regression.network import Network
from pyro_causalnf.learning.search.regression.problem import Fit, Problem, average
from pyro_causalnf.learning.search.regression.widening import fit_networks

__all__ = ["MANY_INPUTS", "FunctionSearch"]

_MAX_INPUTS_FOR_NETWORKS = 100  # beyond this even the narrowest has too many weights
_MIN_ROWS_FOR_NETWORKS = 60  # a few rows per weight of the smallest network
_MARGIN_OVER_LINE = 16  # more, since the best of all products gains about 10 on pure noise
_MAX_INPUTS_FOR_RAMPS = 300  # their dictionary takes a megabyte per input
# Among this many inputs a new row often lies where no row did, and a single smooth fit can go far astray there. So
# ramps are averaged even if one fit of them is no use, and the smooth fits' further weights are charged more.
MANY_INPUTS, _WIDE_DOF_FACTOR = 6, 3.0
_MOST_ROWS_PER_CELL = 1.5
_DOF_PER_CYCLE = 3  # amplitude, phase and frequency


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
        curves = mallows_average(problem, fits)
        if not networks or problem.num_rows < _MIN_ROWS_FOR_NETWORKS:
            return curves
        is_wide = self.averages_ramps and len(problem.inputs) >= MANY_INPUTS
        has_ramps = (self.may_be_sharp or is_wide) and not self.sparse and len(problem.inputs) <= _MAX_INPUTS_FOR_RAMPS
        sharp = [fit for fit in [self.ramps.single(problem, line)] if len(fit.terms) > 1] if has_ramps else []
        # The curves cover any function of one input, but an interaction can hide from them.
        may_be_nonlinear = len(fits) > 1 or (len(problem.inputs) > 1 and not self.sparse)
        if may_be_nonlinear and len(problem.inputs) <= _MAX_INPUTS_FOR_NETWORKS:
            fits += fit_networks(problem, line, fits, sharp, self.networks_on_line, self.generator)
            # With many inputs a sum of curves leaves far less for a network to find than a line does.
            if len(problem.inputs) > 2 and len(curves.terms) > 1:
                fits += fit_networks(problem, curves, fits, sharp, self.networks_on_curves, self.generator)
        smooth = mallows_average(problem, fits)
        return self._with_ramps(problem, fits, smooth, sharp[0], is_wide) if sharp else smooth

    def _with_ramps(self, problem: Problem, fits: list[Fit], smooth: Fit, sharp: Fit, is_wide: bool) -> Fit:
        """Average the fits with ramps if those are of use, and otherwise return `smooth`, the average without."""
        line = fits[0]
        with_ramps = mallows_average(problem, [*fits, sharp])
        # Ramps that are simpler than the smooth fit need no margin. The data often cannot tell a corner from a bend.
        margin = RAMP_MARGIN if sharp.dof > smooth.dof else LEAST_GAIN_PER_FIT
        margin = _MARGIN_OVER_LINE if len(smooth.terms) == 1 else margin
        self.may_be_sharp = fall_in_cp(problem, smooth, with_ramps) > margin
        if not (self.may_be_sharp or is_wide):
            return smooth
        # The rows of a frequency table are cells, which a subsample cannot split.
        if not self.averages_ramps or problem.num_rows > _MOST_ROWS_PER_CELL * len(problem.target):
            return with_ramps
        bag = self.ramps.bagged(problem, line)
        if is_wide:
            fits = [line, *(replace(fit, dof=line.dof + _WIDE_DOF_FACTOR * (fit.dof - line.dof)) for fit in fits[1:])]
        return mallows_average(problem, [*fits, bag])
