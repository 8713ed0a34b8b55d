"""The posterior of a row's unknown nodes given the rest, and the likelihood with them integrated out."""

from pyro_causalnf.inference.pattern import Pattern
from pyro_causalnf.inference.posterior import Posterior, complete, infer, marginal_log_prob

__all__ = ["Pattern", "Posterior", "complete", "infer", "marginal_log_prob"]
