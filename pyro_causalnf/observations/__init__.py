"""What models are fitted to: values as tensors, with what is missing, weighted or set by an experiment."""

from pyro_causalnf.observations.order import canonical_order
from pyro_causalnf.observations.rows import Batches, Rows
from pyro_causalnf.observations.table import Observations, chunks

__all__ = ["Batches", "Observations", "Rows", "canonical_order", "chunks"]
