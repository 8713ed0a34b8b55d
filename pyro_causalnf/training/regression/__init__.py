"""Weighted least squares that chooses its own form. Every function of the parents is found this way, on the CPU."""

from pyro_causalnf.training.regression.basis import fit_line
from pyro_causalnf.training.regression.problem import Fit, Problem, charged_freedom
from pyro_causalnf.training.regression.sampling import draw_rows, reach, spread_rows
from pyro_causalnf.training.regression.search import Search

__all__ = ["Fit", "Problem", "Search", "charged_freedom", "draw_rows", "fit_line", "reach", "spread_rows"]
