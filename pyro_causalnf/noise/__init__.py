"""Exogenous noise: how each distribution maps noise to a value, and back."""

# Importing these modules registers their rules.
from pyro_causalnf.noise import continuous, counts, gumbel, location_scale  # noqa: F401
from pyro_causalnf.noise.counterfactual import Factual
from pyro_causalnf.noise.protocol import StructuralDistribution, from_noise, sample_noise, to_noise
from pyro_causalnf.noise.wrappers import unwrapped

__all__ = ["Factual", "StructuralDistribution", "from_noise", "sample_noise", "to_noise", "unwrapped"]
