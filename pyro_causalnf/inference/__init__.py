"""The posterior of a row's unknown nodes given the rest, and the likelihood with them integrated out."""

from pyro_causalnf.inference.marginal import marginal_log_prob
from pyro_causalnf.inference.pattern import Pattern
from pyro_causalnf.inference.posterior import complete

__all__ = ["Pattern", "complete", "marginal_log_prob"]
