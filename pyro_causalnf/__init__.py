"""Causal normalizing flows for Pyro."""

from pyro_causalnf import noise, plots
from pyro_causalnf.errors import CausalWarning
from pyro_causalnf.estimators.backdoor import VariationalBackdoor, fit_backdoor
from pyro_causalnf.flows import CAREFL, CausalFlow, ConditionalCausalFlow
from pyro_causalnf.graph import CausalGraph, UnidentifiedError, read_graph
from pyro_causalnf.handlers import abduct, counterfactual, do, exogenous
from pyro_causalnf.learning.svi import Flow, HandWritten
from pyro_causalnf.mechanisms import Domain, Mechanism
from pyro_causalnf.model import FlowSCM, fit, load
from pyro_causalnf.scm import StructuralModel

__version__ = "0.2.0.dev0"

__all__ = [
    "CAREFL",
    "CausalFlow",
    "CausalGraph",
    "CausalWarning",
    "ConditionalCausalFlow",
    "Domain",
    "Flow",
    "FlowSCM",
    "HandWritten",
    "Mechanism",
    "StructuralModel",
    "UnidentifiedError",
    "VariationalBackdoor",
    "abduct",
    "counterfactual",
    "do",
    "exogenous",
    "fit",
    "fit_backdoor",
    "load",
    "noise",
    "plots",
    "read_graph",
]
