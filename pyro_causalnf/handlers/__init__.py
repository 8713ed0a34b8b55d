"""Effect handlers for interventions and counterfactuals on any Pyro model."""

from pyro_causalnf.handlers.interventions import Intervention

__all__ = ["Intervention"]
