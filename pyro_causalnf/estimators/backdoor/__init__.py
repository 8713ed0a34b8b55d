"""Variational backdoor adjustment: log p(y | do(x)) when x, y and the confounder z are all wide."""

from pyro_causalnf.estimators.backdoor.bound import Bound, bound_loss
from pyro_causalnf.estimators.backdoor.estimator import VariationalBackdoor
from pyro_causalnf.estimators.backdoor.parts import Part
from pyro_causalnf.estimators.backdoor.table import TableBackdoor, fit_backdoor
from pyro_causalnf.tables.queries import marginal_log_prob

__all__ = ["Bound", "Part", "TableBackdoor", "VariationalBackdoor", "bound_loss", "fit_backdoor", "marginal_log_prob"]
