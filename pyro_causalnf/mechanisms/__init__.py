"""Mechanisms: one node's distribution given its parents."""

from pyro_causalnf.mechanisms.base import Mechanism
from pyro_causalnf.mechanisms.domain import Domain
from pyro_causalnf.mechanisms.leaf import draw_mechanism
from pyro_causalnf.mechanisms.records import from_record, to_record

__all__ = ["Domain", "Mechanism", "draw_mechanism", "from_record", "to_record"]
