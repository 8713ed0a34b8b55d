"""Columns of labels, whose cells are encoded as the codes 0, 1, ..."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pyro_causalnf.errors import listing, unknown
from pyro_causalnf.tables.columns.base import Cells, Column

__all__ = ["LabelledColumn"]


@dataclass(frozen=True)
class LabelledColumn(Column):
    """A column of strings or categories.

    Attributes:
        labels: What each code stands for.
    """

    labels: tuple[Hashable, ...] = ()

    @property
    def choices(self) -> tuple[Hashable, ...]:
        return self.labels

    def encode(self, cells: Cells) -> np.ndarray:
        positions, distinct = pd.factorize(cells)
        codes = map(self._code, distinct.tolist())
        return np.array([*codes, np.nan])[positions]  # a missing cell has position -1

    def decode(self, values: np.ndarray, dtype: Any = None) -> Any:
        labels = pd.array(list(self.labels), dtype=dtype) if self._holds_labels(dtype) else self._label_array
        codes = values.clip(0, len(labels) - 1).astype(np.intp)
        if (strays := values[codes != values]).size:
            raise ValueError(f"{strays[0]} is no code of column {self.label!r}: 0, 1, ... stand for {self.describe()}.")
        return labels.take(codes)

    def describe(self) -> str:
        return listing(self.labels, limit=6)

    def _code(self, label: Hashable) -> float:
        if pd.isna(label):  # in an Arrow column, NaN is a value apart from null
            return np.nan
        # Survey codes are often stored as text, so 1 may name the level "1".
        code = self._codes.get(label, self._codes.get(str(label)))
        if code is None:
            raise ValueError(f"Column {self.label!r}: {unknown('level', label, self.labels)}")
        return code

    @cached_property
    def _codes(self) -> dict[Hashable, int]:
        return {label: code for code, label in enumerate(self.labels)}

    @cached_property
    def _label_array(self) -> Any:
        return pd.array(list(self.labels), dtype=self.dtype)

    def _holds_labels(self, dtype: Any) -> bool:
        if isinstance(dtype, pd.CategoricalDtype):
            return set(self.labels) <= set(dtype.categories)
        is_text = dtype is not None and dtype.type is str and all(isinstance(label, str) for label in self.labels)
        return is_text or dtype == np.object_
