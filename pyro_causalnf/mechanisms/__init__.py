"""Mechanisms: one node's distribution given its parents."""

from pyro_causalnf.mechanisms.base import Mechanism
from pyro_causalnf.mechanisms.domain import Domain

__all__ = ["Domain", "Mechanism"]
