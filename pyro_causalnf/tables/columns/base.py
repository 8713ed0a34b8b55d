"""What every column does: turn a table's cells into a node's numbers, and back."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np
import pandas as pd

from pyro_causalnf.mechanisms import Domain

__all__ = ["Cells", "Column"]

Cells: TypeAlias = Any
"""One column of a table: a Series, or the NumPy or pandas array inside it."""


@dataclass(frozen=True)
class Column(ABC):
    """One column of the fitted table. Encoded values are float64, with NaN for a missing cell.

    Attributes:
        label: The column's name in the table. Its node is named `str(label)`.
        dtype: The column's dtype in the table.
        domain: The encoded values that the node can take.
        span: The least and greatest encoded values in the data.
        shares: The share of rows at each of `domain.levels`.
        is_coded: Whether the node's values stand for the cells, rather than being the cells.
    """

    is_coded: ClassVar[bool] = True

    label: Hashable
    dtype: Any
    domain: Domain
    span: tuple[float, float] = (-math.inf, math.inf)
    shares: tuple[float, ...] = ()

    @property
    def kind(self) -> str:
        """One of constant, binary, ordinal, categorical, integer and continuous."""
        return {1: "constant", 2: "binary"}.get(len(self.domain.levels), self.domain.kind)

    @property
    @abstractmethod
    def choices(self) -> Sequence[Hashable]:
        """The cell that each level stands for, or nothing if the column has no levels."""

    @abstractmethod
    def encode(self, cells: Cells) -> np.ndarray:
        """Encode observed cells into a new array, refusing a level that the data did not hold."""

    @abstractmethod
    def decode(self, values: np.ndarray, dtype: Any = None) -> Any:
        """Decode into an array of `dtype` (by default the fitted one), or of another where that cannot hold them."""

    @abstractmethod
    def describe(self) -> str:
        """Say in a few words which values the column takes."""

    def encode_setting(self, cells: Cells) -> np.ndarray:
        """Encode the values of an intervention."""
        return self.encode(cells)

    def readable(self, values: np.ndarray) -> pd.Series:
        """Decode for a user's function or a message, in a dtype on which arithmetic is safe."""
        return pd.Series(self.decode(values), name=self.label)

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # it never changes
