"""Causal normalizing flows as Pyro transforms."""

from pyro_causalnf.flows.causal_flow import CAREFL, CausalFlow, ConditionalCausalFlow
from pyro_causalnf.flows.triangular import TriangularTransform

__all__ = ["CAREFL", "CausalFlow", "ConditionalCausalFlow", "TriangularTransform"]
