"""Exogenous noise: how each distribution maps noise to a value, and back."""

# Importing these modules registers their rules, and those of the modules that they import.
from pyro_causalnf.noise import directions, location_scale, stable, vectors  # noqa: F401
from pyro_causalnf.noise.choice import with_rule
from pyro_causalnf.noise.counterfactual import Factual
from pyro_causalnf.noise.protocol import StructuralDistribution, from_noise, sample_noise, to_noise
from pyro_causalnf.noise.wrappers import unwrapped

__all__ = ["Factual", "StructuralDistribution", "from_noise", "sample_noise", "to_noise", "unwrapped", "with_rule"]
