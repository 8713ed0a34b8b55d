"""The automatic search for one node's mechanism."""

from pyro_causalnf.learning.search.fit import fit_mechanism, refit_mechanism
from pyro_causalnf.learning.search.learner import Search

__all__ = ["Search", "fit_mechanism", "refit_mechanism"]
