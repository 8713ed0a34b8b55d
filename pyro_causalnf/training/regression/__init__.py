"""Weighted least squares that chooses its own form. Every function of the parents is found this way."""

from pyro_causalnf.training.regression.basis import fit_line
from pyro_causalnf.training.regression.problem import Fit, Problem, charged_freedom, spread_rows
from pyro_causalnf.training.regression.search import Search

__all__ = ["Fit", "Problem", "Search", "charged_freedom", "fit_line", "spread_rows"]
