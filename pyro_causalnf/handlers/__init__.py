"""Effect handlers for interventions and counterfactuals on any Pyro model."""

from pyro_causalnf.handlers.abduction import abduct, counterfactual
from pyro_causalnf.handlers.draws import Draws
from pyro_causalnf.handlers.messengers import do, exogenous
from pyro_causalnf.interventions import Intervention

__all__ = ["Draws", "Intervention", "abduct", "counterfactual", "do", "exogenous"]
