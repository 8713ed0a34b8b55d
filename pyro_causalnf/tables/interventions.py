"""Read `do=` in a table's own terms, and restate it in codes and tensors."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_list_like
from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.interventions import Intervention, intervened_value, named
from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.mechanisms.scalar.levels import over_levels
from pyro_causalnf.tables.columns import Cells, Column, DequantizedColumn, NumericColumn
from pyro_causalnf.tables.rowwise import per_row
from pyro_causalnf.tables.schema import Schema

__all__ = ["Do", "at_rows", "keeping_noise", "read_do"]

Do: TypeAlias = Mapping[Any, Any]
"""For each node to set: a value, one value per row, a function of the natural values, or a distribution."""


def read_do(
    schema: Schema, do: Do | None, index: pd.Index, device: torch.device, by_label: bool = True
) -> dict[str, Intervention]:
    """Encode and check interventions on the rows of `index`. A tensor in the result has no axis, or one for rows."""
    settings = {}
    for label, given in named({} if do is None else do, "do").items():
        node = schema.node(label)
        settings[node] = _read(schema.columns[node], given, index, device, by_label)
    return settings


def at_rows(do: Mapping[str, Intervention], rows: slice | Tensor) -> dict[str, Intervention]:
    """Restrict the result of `read_do` to some of its rows."""
    return {
        node: given[rows] if isinstance(given, _Function) or (isinstance(given, Tensor) and given.dim()) else given
        for node, given in do.items()
    }


def keeping_noise(schema: Schema, do: Mapping[str, Intervention]) -> dict[str, Intervention]:
    """Let dequantized nodes keep each row's uniform noise, so that setting the factual value changes nothing."""

    def keep(node: str, natural: Tensor) -> Tensor:
        return intervened_value(node, do[node], natural).floor() + natural % 1

    return {
        node: partial(keep, node) if isinstance(schema.columns[node], DequantizedColumn) else do[node] for node in do
    }


def _read(column: Column, given: Any, index: pd.Index, device: torch.device, by_label: bool) -> Intervention:
    what = f"do[{column.label!r}]"
    if isinstance(given, Mapping):
        return _distribution_over(column, given, device)
    if isinstance(given, Distribution):
        if not isinstance(column, NumericColumn) and column.kind != "binary":
            raise TypeError(f"Give the distribution of {what} as a dict from levels to their probabilities.")
        if not given.batch_shape and not given.event_shape:
            return given
        given = given.sample()
    elif callable(given):
        return _Function(column, given, index, np.arange(len(index)))
    if _is_per_row(given):
        return _encoded(column, per_row(given, index, what, by_label), device)
    given = given.item() if hasattr(given, "item") else given
    return _encoded(column, np.array([given]) if isinstance(given, float) else pd.Series([given]), device)[0]


def _encoded(column: Column, cells: Cells, device: torch.device) -> Tensor:
    values = column.encode_setting(cells)
    if np.isnan(values).any():
        raise ValueError(
            f"Cannot set {column.label!r} to a missing value. To leave some rows as they are, give a function of the "
            "natural values."
        )
    return torch.from_numpy(values).to(device)


@dataclass(frozen=True)
class _Function:
    """A user's function of a Series, as a function of encoded values whose last axis is these `rows` of `index`."""

    column: Column
    function: Callable[[pd.Series], Any]
    index: pd.Index
    rows: np.ndarray

    def __getitem__(self, rows: slice | Tensor) -> "_Function":
        return replace(self, rows=self.rows[rows if isinstance(rows, slice) else rows.cpu().numpy()])

    def __call__(self, natural: Tensor) -> Tensor:
        if natural.dim() > 1:
            return torch.stack([self(scenario) for scenario in natural])
        values = natural.detach().cpu().numpy().ravel()
        # A query may have sorted the rows, but the function sees them in the table's order.
        order = self.rows.argsort(kind="stable") if len(values) == len(self.rows) else np.arange(len(values))
        cells = self.column.readable(values[order])
        if len(cells) == len(self.rows):
            cells.index = self.index[self.rows[order]]
        result = self.function(cells)
        if not _is_per_row(result):
            result = np.full(len(cells), result)
        result = per_row(result, cells.index, f"the result of do[{self.column.label!r}]")
        return _encoded(self.column, result, natural.device)[order.argsort(kind="stable")].reshape(natural.shape)


def _is_per_row(given: Any) -> bool:
    return is_list_like(given) and getattr(given, "ndim", 1) > 0


def _distribution_over(column: Column, chances: Mapping[Hashable, float], device: torch.device) -> Distribution:
    probs = torch.tensor(list(chances.values()), dtype=torch.float64, device=device)
    if not (probs >= 0).all() or abs(probs.sum() - 1) > 1e-6:
        raise ValueError(f"The probabilities in do[{column.label!r}] must be at least 0 and add up to 1.")
    values, order = _encoded(column, pd.Series(list(chances)), device).sort()
    return over_levels(probs[order].log(), Domain("ordinal", levels=tuple(values.tolist())), torch.Size())
