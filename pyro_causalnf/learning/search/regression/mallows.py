"""Comparing and averaging fits by Mallows' Cp (Mallows, 1973; Hansen, 2007, "Least squares model averaging").

Cp is the squared error in units of the noise variance, plus a penalty per effective weight.
"""

import math

import numpy as np
import torch

from pyro_causalnf.learning.search.regression.problem import Fit, Problem, average, corrected_dof

__all__ = ["LEAST_GAIN_PER_FIT", "PENALTY", "RAMP_MARGIN", "fall_in_cp", "mallows_average"]

PENALTY = 3.0  # more than Mallows' 2, because the features were also searched for
RAMP_MARGIN = 8  # the fall in Cp that one fit of ramps must bring before several are averaged
_MAX_AVERAGED_FITS = 6  # each costs time in every query,
LEAST_GAIN_PER_FIT = 0.5  # so it must lower Cp by this much


def fall_in_cp(problem: Problem, before: Fit, after: Fit, penalty: float = PENALTY) -> float:
    """Return by how much `after` lowers Cp, with the noise variance estimated from `after`."""
    error = problem.squared_error(after.prediction)
    added = corrected_dof(after.dof, problem.num_rows) - corrected_dof(before.dof, problem.num_rows)
    return (problem.squared_error(before.prediction) - error) / problem.variance(error, after.dof) - penalty * added


def mallows_average(problem: Problem, fits: list[Fit]) -> Fit:
    """Minimise Cp greedily: add one fit at a time, repeats allowed, to an equally weighted average. Keep the best."""
    if len(fits) == 1:
        return fits[0]
    residuals = torch.stack([problem.target - fit.prediction for fit in fits])
    gram = ((residuals * problem.weight) @ residuals.T).numpy()
    variance = min(problem.variance(gram[k, k], fit.dof) for k, fit in enumerate(fits))
    penalties = np.array([PENALTY * corrected_dof(fit.dof, problem.num_rows) for fit in fits])
    counts = best = np.zeros_like(penalties)
    least_cp = math.inf
    for size in range(1, _MAX_AVERAGED_FITS + 1):
        shares = (counts + np.eye(len(fits))) / size
        cp = ((shares @ gram) * shares).sum(1) / variance + shares @ penalties
        choice = cp.argmin()
        counts = shares[choice] * size
        if cp[choice] < least_cp - LEAST_GAIN_PER_FIT:
            least_cp, best = cp[choice], shares[choice]
    return average([(share, fit) for share, fit in zip(best.tolist(), fits, strict=True) if share > 1e-9])
