"""Structural causal models on tensors."""

from pyro_causalnf.scm.model import StructuralModel

__all__ = ["StructuralModel"]
