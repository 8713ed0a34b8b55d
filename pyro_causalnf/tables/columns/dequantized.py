"""Discrete columns treated as the paper treats them: spread by uniform noise, and floored on the way out."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch

from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.seeding import generator
from pyro_causalnf.tables.columns.base import Cells, Column

__all__ = ["DequantizedColumn", "dequantized"]


@dataclass(frozen=True)
class DequantizedColumn(Column):
    """A discrete column whose node is continuous: the rank of the level (or the integer) plus uniform noise.

    Attributes:
        discrete: The column as it would be without the noise.
    """

    discrete: Column = field(kw_only=True)

    @property
    def kind(self) -> str:
        return f"{self.discrete.kind}, dequantized"

    @property
    def choices(self) -> Sequence[Hashable]:
        return self.discrete.choices

    def encode(self, cells: Cells) -> np.ndarray:
        return self._ranks(cells) + torch.rand(len(cells), dtype=torch.float64, generator=generator()).numpy()

    def encode_setting(self, cells: Cells) -> np.ndarray:
        return self._ranks(cells) + 0.5

    def decode(self, values: np.ndarray, dtype: Any = None) -> Any:
        return self.discrete.decode(self._floored(values), dtype)

    def readable(self, values: np.ndarray) -> pd.Series:
        return self.discrete.readable(self._floored(values))

    def describe(self) -> str:
        return self.discrete.describe()

    def _ranks(self, cells: Cells) -> np.ndarray:
        values, levels = self.discrete.encode(cells), self.discrete.domain.levels
        return np.where(np.isnan(values), np.nan, np.searchsorted(levels, values)) if levels else values

    def _floored(self, values: np.ndarray) -> np.ndarray:
        domain = self.discrete.domain
        if domain.levels:
            return np.take(domain.levels, np.floor(values).astype(np.intp), mode="clip")
        return np.floor(values).clip(domain.lower, domain.upper)


def dequantized(column: Column) -> Column:
    """Wrap a discrete column. Continuous and constant ones are returned as they are."""
    if column.kind in ("continuous", "constant"):
        return column
    low, high = (0, len(column.domain.levels) - 1) if column.domain.levels else column.span
    return DequantizedColumn(column.label, column.dtype, Domain(), (low, high + 1), discrete=column)
