"""Missing cells as latent variables of the model: their posterior, and the likelihood with them integrated out."""

from pyro_causalnf.training.gaps.em import expectation_maximisation, starting_rows
from pyro_causalnf.training.gaps.marginal import marginal_log_prob
from pyro_causalnf.training.gaps.pattern import Pattern
from pyro_causalnf.training.gaps.posterior import complete

__all__ = ["Pattern", "complete", "expectation_maximisation", "marginal_log_prob", "starting_rows"]
