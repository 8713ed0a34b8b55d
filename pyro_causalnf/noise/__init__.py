"""Exogenous noise: how each distribution maps noise to a value, and back."""

from pyro_causalnf.noise.protocol import StructuralDistribution, from_noise, sample_noise, to_noise

__all__ = ["StructuralDistribution", "from_noise", "sample_noise", "to_noise"]
