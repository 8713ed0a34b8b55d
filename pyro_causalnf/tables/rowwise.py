"""Arguments that count rows, or hold one entry per row of a table."""

import operator
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from torch import Tensor

from pyro_causalnf.tables.frames import readable

__all__ = ["per_row", "whole_number"]


def whole_number(given: Any, name: str, least: int) -> int:
    """Check an argument that counts something."""
    if isinstance(given, bool) or not hasattr(given, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {given!r:.60}.")
    if given < least:
        raise ValueError(f"{name} must be at least {least}, not {given}.")
    return operator.index(given)


def per_row(given: Any, index: pd.Index, what: str, by_label: bool = True) -> pd.Series:
    """Line entries up with a table's rows: a pandas Series by its index, anything else by position.

    Args:
        given: A Series, an array, a tensor or a list.
        index: The table's index.
        what: The argument, as an error message should name it.
        by_label: Whether the index means anything. If not, a Series is taken by position too.
    """
    if isinstance(given, pd.Series) and by_label and not given.index.equals(index):
        if not given.index.is_unique or not index.isin(given.index).all():
            raise ValueError(
                f"The index of {what} does not match the table's, so its entries cannot be paired with rows. "
                "Give it the table's index, or pass .to_numpy() to pair them by position."
            )
        given = given.reindex(index)
    if isinstance(given, Tensor):
        given = given.detach().cpu().numpy()
    elif not isinstance(given, pd.Series) and nw.dependencies.is_into_series(given):
        given = nw.from_native(given, series_only=True).to_numpy()
    if np.shape(given) != (len(index),):
        raise ValueError(f"Expected one entry per row ({len(index)}) in {what}, but its shape is {np.shape(given)}.")
    return readable(pd.Series(given))
