"""Columns: their kinds, and the encoding of their cells as a node's numbers."""

from pyro_causalnf.tables.columns.base import Cells, Column
from pyro_causalnf.tables.columns.dequantized import DequantizedColumn, dequantized
from pyro_causalnf.tables.columns.edges import with_edges
from pyro_causalnf.tables.columns.inference import (
    MAX_LEVELS,
    MAX_ORDERED_LEVELS,
    NUMBERS,
    Kind,
    impossible,
    infer_column,
)
from pyro_causalnf.tables.columns.labelled import LabelledColumn
from pyro_causalnf.tables.columns.numeric import NumericColumn, is_whole, to_numbers

__all__ = [
    "MAX_LEVELS",
    "MAX_ORDERED_LEVELS",
    "NUMBERS",
    "Cells",
    "Column",
    "DequantizedColumn",
    "Kind",
    "LabelledColumn",
    "NumericColumn",
    "dequantized",
    "impossible",
    "infer_column",
    "is_whole",
    "to_numbers",
    "with_edges",
]
