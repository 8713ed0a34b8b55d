"""Effect handlers for interventions and counterfactuals on any Pyro model."""

from pyro_causalnf.handlers.abduction import abduct, counterfactual
from pyro_causalnf.handlers.interventions import Intervention
from pyro_causalnf.handlers.messengers import do, exogenous

__all__ = ["Intervention", "abduct", "counterfactual", "do", "exogenous"]
