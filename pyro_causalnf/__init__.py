"""Causal normalizing flows for Pyro."""

from pyro_causalnf.errors import CausalWarning
from pyro_causalnf.flows import CAREFL, CausalFlow, ConditionalCausalFlow
from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.model import FlowSCM, fit, load

__all__ = ["CAREFL", "CausalFlow", "CausalWarning", "ConditionalCausalFlow", "Domain", "FlowSCM", "fit", "load"]
