"""Weighted least squares that chooses its own form. Every function of the parents is found this way."""

from pyro_causalnf.training.regression.problem import Fit, Problem
from pyro_causalnf.training.regression.search import Search

__all__ = ["Fit", "Problem", "Search"]
