"""Between a table's cells and the flat rows that the bound is computed on."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyro_causalnf.errors import unknown
from pyro_causalnf.tables.frames import Table, backend_of, named_columns, series_from_pandas, to_pandas
from pyro_causalnf.tables.interventions import Do, read_do
from pyro_causalnf.tables.schema import Schema

__all__ = ["as_series", "complete_cells", "fixed_values", "observed_values"]


def observed_values(schema: Schema, frame: pd.DataFrame, nodes: Sequence[str]) -> Tensor:
    """Encode some complete columns side by side."""
    cells = complete_cells(frame, nodes)
    return torch.stack([torch.from_numpy(schema.columns[node].encode(cells[node])) for node in nodes], 1)


def fixed_values(
    schema: Schema, do: Do, index: pd.Index, device: torch.device, by_label: bool = True
) -> dict[str, Tensor]:
    """Encode an intervention as one value per row for each node that it sets."""
    values = {}
    for node, given in read_do(schema, do, index, device, by_label).items():
        if not isinstance(given, Tensor):
            raise TypeError(
                f"Set {node!r} to a value, or to one per row. This query takes no function or distribution."
            )
        values[node] = given.expand(len(index))
    return values


def as_series(log_prob: Tensor, data: Table) -> Any:
    """Return one log-probability per row as a Series of the table's library."""
    series = pd.Series(log_prob.cpu().numpy(), to_pandas(data).index, name="log_prob")
    return series_from_pandas(series, backend_of(data))


def complete_cells(frame: pd.DataFrame, nodes: Sequence[str]) -> dict[str, pd.Series]:
    """Find the nodes' columns, refusing absent ones and missing cells."""
    cells = named_columns(frame, nodes)
    for node in nodes:
        if node not in cells:
            raise KeyError(unknown("column", node, frame.columns))
        if cells[node].isna().any():
            raise ValueError(f"Column {node!r} has missing values (NaN). Drop those rows or fill them in.")
    return cells
