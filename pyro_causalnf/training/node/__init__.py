"""Fitting one node's mechanism."""

from pyro_causalnf.training.node.fit import fit_mechanism, refit_mechanism
from pyro_causalnf.training.node.rows import Rows

__all__ = ["Rows", "fit_mechanism", "refit_mechanism"]
