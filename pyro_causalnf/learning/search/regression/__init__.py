"""Weighted least squares that chooses its own form. Every function of the parents is found this way, on the CPU."""

from pyro_causalnf.learning.search.regression.basis import fit_line
from pyro_causalnf.learning.search.regression.problem import Fit, Problem, corrected_dof
from pyro_causalnf.learning.search.regression.search import FunctionSearch

__all__ = ["Fit", "FunctionSearch", "Problem", "corrected_dof", "fit_line"]
