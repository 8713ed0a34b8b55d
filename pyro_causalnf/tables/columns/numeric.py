"""Columns of numbers and bools, whose cells stand for themselves."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_bool_dtype, is_numeric_dtype

from pyro_causalnf.errors import listing
from pyro_causalnf.tables.columns.base import Cells, Column

__all__ = ["NumericColumn", "is_whole", "number_dtype", "to_numbers"]

MAX_MAGNITUDE = 1e100  # so that squares and cubes stay finite
_LEVEL_TOLERANCE = 2e-7  # lets 0.1 name the level that float32 stored


def is_whole(values: np.ndarray) -> bool:
    """Whether all are whole numbers, small enough for float64 to tell them from their neighbours."""
    return bool(((values == np.rint(values)) & (np.abs(values) <= 2**53)).all())


def to_numbers(cells: Cells, label: object) -> np.ndarray:
    """Copy cells into float64, with NaN where they are missing."""
    is_plain = isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf"
    values = (
        cells.astype(np.float64) if is_plain else _converted(pd.Series(cells, dtype=cells.dtype, copy=False), label)
    )
    if np.count_nonzero(huge := np.abs(values) > MAX_MAGNITUDE):
        raise ValueError(
            f"Column {label!r} holds {values[huge][0]}, but values must be finite and at most {MAX_MAGNITUDE} in size. "
            "The likely cause is a division by zero or a log of zero. Set such cells to NaN to treat them as missing."
        )
    return values


def _converted(cells: pd.Series, label: object) -> np.ndarray:
    if not is_numeric_dtype(cells.dtype):
        cells = cells.astype(object)
        if text := next(([cell] for cell in cells if isinstance(cell, str)), None):
            raise ValueError(f"Column {label!r} takes numbers, but got the text {listing(text)}. Use pd.to_numeric.")
    try:
        return cells.to_numpy(dtype=np.float64, na_value=np.nan, copy=True)
    except (TypeError, ValueError) as error:
        raise TypeError(f"Column {label!r} takes numbers: {error}") from None


def number_dtype(dtype: Any) -> Any:
    """The dtype in which to return numbers that came in `dtype`: itself, unless it is sparse, decimal or a category."""
    if isinstance(dtype, pd.SparseDtype):
        return dtype.subtype
    if isinstance(dtype, pd.CategoricalDtype):
        return dtype.categories.dtype
    return dtype if dtype == np.object_ or dtype.kind in "biuf" else np.dtype(np.float64)


def _plain(value: float) -> float:
    return int(value) if float(value).is_integer() and abs(value) < 1e15 else float(f"{value:.7g}")


def _narrowed(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast to `dtype` if no value would overflow or be truncated, and otherwise to int64 or float64."""
    with np.errstate(all="ignore"):
        cast = values.astype(dtype, copy=False)
    if dtype.kind == "f":
        intact = cast is values or (np.isfinite(cast) & ((cast != 0) | (values == 0))).all()
        return cast if intact else values
    if (cast == values).all():
        return cast
    return values.astype(np.int64) if is_whole(values) else values


@dataclass(frozen=True)
class NumericColumn(Column):
    """A column whose encoded values are its own, in the data's units.

    Attributes:
        wild: Values of the fitted table that are read as missing, since they lie far beyond all others.
    """

    is_coded = False

    wild: tuple[float, ...] = ()

    @property
    def choices(self) -> list[float]:
        return list(map(bool if is_bool_dtype(self.dtype) else float, self.domain.levels))

    def encode(self, cells: Cells) -> np.ndarray:
        values = to_numbers(cells, self.label)
        if self.wild:
            values[np.isin(values, self.wild)] = np.nan
        return self._snapped(values) if self.domain.levels else values

    def encode_setting(self, cells: Cells) -> np.ndarray:
        # A constant has no range to hold a setting to. The query warns instead.
        values = to_numbers(cells, self.label)
        return self._snapped(values) if len(self.domain.levels) > 1 else values

    def decode(self, values: np.ndarray, dtype: Any = None) -> Any:
        if dtype is values.dtype:
            return values
        dtype = number_dtype(dtype) if dtype is not None and is_numeric_dtype(dtype) else self.dtype
        storage = getattr(dtype, "numpy_dtype", dtype)
        if storage == np.object_:
            return (values if self.domain.kind == "continuous" else _narrowed(values, np.dtype(int))).astype(object)
        cast = _narrowed(values, storage)
        if isinstance(dtype, np.dtype):
            return cast
        return pd.array(cast, dtype=dtype if cast.dtype == storage else None)

    def readable(self, values: np.ndarray) -> pd.Series:
        return pd.Series(values.astype(bool if is_bool_dtype(self.dtype) else np.float64), name=self.label)

    def describe(self) -> str:
        domain = self.domain
        if domain.levels:
            return self._listed(limit=6)
        parts = [f"{self.span[0]:.4g} to {self.span[1]:.4g}"]
        for bound, word in ((domain.lower, "at least"), (domain.upper, "at most")):
            if math.isfinite(bound):
                parts.append(f"{word} {_plain(bound)}")
        if domain.atoms:
            parts.append(f"mass at {listing(map(_plain, domain.atoms))}")
        return "; ".join(parts)

    def wild_message(self, consequence: str) -> str:
        """Name the wild values, what follows from them, and the remedies."""
        return (
            f"Column {self.label!r} holds {listing(map(_plain, self.wild))}, far beyond its other values "
            f"({self.span[0]:.4g} to {self.span[1]:.4g}). {consequence} If it is an error or a missing-value code, "
            f"correct it or make it NaN, and fit again. If it is real, fit with kinds={{{self.label!r}: cnf.Domain()}}."
        )

    def _listed(self, limit: int = 20) -> str:
        return listing(self.choices if is_bool_dtype(self.dtype) else map(_plain, self.choices), limit)

    def _snapped(self, values: np.ndarray) -> np.ndarray:
        nearest = self.domain.nearest(torch.from_numpy(values)).numpy()
        tolerance = np.where(nearest == np.rint(nearest), 0, _LEVEL_TOLERANCE * np.abs(nearest))
        if (unseen := np.abs(values - nearest) > tolerance).any() and not self.domain.is_open:
            raise ValueError(
                f"Column {self.label!r} is {self.kind} and cannot be {_plain(values[unseen][0])}. Valid choices: "
                f"{self._listed()}. If other values can occur, fit with kinds={{{self.label!r}: 'integer'}} "
                "or 'continuous'."
            )
        return np.where(unseen | np.isnan(values), values, nearest)
