"""Tables: column kinds, encoding, queries on tables, and storage."""

from pyro_causalnf.tables.frames import Table
from pyro_causalnf.tables.interventions import Do
from pyro_causalnf.tables.model import TableModel

__all__ = ["Do", "Table", "TableModel"]
