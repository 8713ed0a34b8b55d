"""Structural causal models on tensors."""

from pyro_causalnf.scm.model import StructuralModel
from pyro_causalnf.scm.written import WrittenMechanism

__all__ = ["StructuralModel", "WrittenMechanism"]
