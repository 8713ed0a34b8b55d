"""Mechanisms: one node's distribution given its parents."""

from pyro_causalnf.mechanisms.base import Mechanism, Values
from pyro_causalnf.mechanisms.domain import Domain
from pyro_causalnf.mechanisms.written import Equation, WrittenMechanism

__all__ = ["Domain", "Equation", "Mechanism", "Values", "WrittenMechanism"]
