"""Tell the table that a model was fitted to from any other. The model keeps none of its rows."""

import numpy as np

from pyro_causalnf.observations import Observations
from pyro_causalnf.tables.columns import DequantizedColumn
from pyro_causalnf.tables.model import TableModel

__all__ = ["is_fitted_table"]


def is_fitted_table(model: TableModel, data: Observations) -> bool:
    """Compare rows with all that the model remembers of its own: their number, ranges and shares of levels."""
    if len(data) != model.setup.rows:
        return False
    counted = data if data.weight is None else data[data.weight > 0]
    for node, column in model.schema.columns.items():
        seen = counted.values[node][~counted.values[node].isnan()]
        if not len(seen):
            return False
        if column.shares:
            found, fitted = [(seen == level).double().mean().item() for level in column.domain.levels], column.shares
        else:
            found, fitted = [seen.min().item(), seen.max().item()], column.span
        if not isinstance(column, DequantizedColumn) and not np.allclose(found, fitted, rtol=1e-5, atol=0):
            return False
    return True
