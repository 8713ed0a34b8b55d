"""Plots. Each returns its matplotlib axes, and matplotlib is imported only when one is drawn."""

from pyro_causalnf.plots.checks import checks
from pyro_causalnf.plots.effects import dose_response, sensitivity
from pyro_causalnf.plots.graph import graph
from pyro_causalnf.plots.rows import counterfactual, pairs
from pyro_causalnf.plots.training import training

__all__ = ["checks", "counterfactual", "dose_response", "graph", "pairs", "sensitivity", "training"]
