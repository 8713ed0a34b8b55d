"""Conditional distributions of a vector given a vector, from which the estimator is built."""

from pyro_causalnf.estimators.backdoor.parts.adapter import Adapter
from pyro_causalnf.estimators.backdoor.parts.base import Part
from pyro_causalnf.estimators.backdoor.parts.chain import Chain
from pyro_causalnf.estimators.backdoor.parts.linear import LinearGaussian
from pyro_causalnf.estimators.backdoor.parts.mixture import Mixture
from pyro_causalnf.estimators.backdoor.parts.neural import VAE, BernoulliMLP, Flow, GaussianMLP

__all__ = ["VAE", "Adapter", "BernoulliMLP", "Chain", "Flow", "GaussianMLP", "LinearGaussian", "Mixture", "Part"]
