"""Columns as JSON. The keys here are part of the saved format."""

from collections.abc import Hashable
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import pandas_dtype

from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.tables.columns.base import Column
from pyro_causalnf.tables.columns.dequantized import DequantizedColumn, dequantized
from pyro_causalnf.tables.columns.labelled import LabelledColumn
from pyro_causalnf.tables.columns.numeric import NumericColumn

__all__ = ["column_from_record", "column_to_record"]


def column_to_record(column: Column) -> dict[str, Any]:
    """Describe a column in JSON's types."""
    if isinstance(column, DequantizedColumn):
        return column_to_record(replace(column.discrete, label=column.label)) | {"dequantized": True}
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        # Unused categories may name the records that were filtered out of the table.
        is_used = [category in column.choices for category in dtype.categories]
        dtype = pd.CategoricalDtype(dtype.categories[is_used], dtype.ordered)
    try:
        record = {"label": _write_label(column.label), "dtype": _write_dtype(dtype)}
        if column.is_coded:
            record["labels"] = list(map(_write_label, column.choices))
        if isinstance(column, NumericColumn) and column.wild:
            record["wild"] = column.wild
        _read_dtype(record["dtype"])  # never write what cannot be read back
    except (TypeError, ValueError) as error:
        raise TypeError(f"Cannot save column {column.label!r}: {error}") from None
    return record | {"domain": asdict(column.domain), "span": column.span, "shares": column.shares}


def column_from_record(record: dict[str, Any]) -> Column:
    """Undo `column_to_record`."""
    fields: dict[str, Any] = {
        key: tuple(item) if isinstance(item, list) else item for key, item in record["domain"].items()
    }
    label, dtype = _read_label(record["label"]), _read_dtype(record["dtype"])
    shared = (label, dtype, Domain(**fields), tuple(record["span"]), tuple(record["shares"]))
    labels = tuple(map(_read_label, record.get("labels", ())))
    column = LabelledColumn(*shared, labels) if labels else NumericColumn(*shared, tuple(record.get("wild", ())))
    return dequantized(column) if record.get("dequantized") else column


def _write_label(label: Hashable) -> Any:
    if isinstance(label, np.generic):
        label = label.item()
    if isinstance(label, tuple):
        return list(map(_write_label, label))
    if isinstance(label, pd.Interval):
        return {"left": _write_label(label.left), "right": _write_label(label.right), "closed": label.closed}
    if label is None or type(label) in (str, int, float, bool):
        return label
    raise TypeError(f"{label!r} is not text, a number or an interval. Convert it to text before fitting.")


def _read_label(item: Any) -> Hashable:
    if isinstance(item, list):
        return tuple(map(_read_label, item))
    return pd.Interval(**item) if isinstance(item, dict) else item


def _write_dtype(dtype: Any) -> Any:
    if isinstance(dtype, pd.CategoricalDtype):
        categories = dtype.categories
        return {
            "categories": list(map(_write_label, categories)),
            "dtype": _write_dtype(categories.dtype),
            "ordered": bool(dtype.ordered),
        }
    if isinstance(dtype, pd.ArrowDtype):
        return {"arrow": str(dtype.pyarrow_dtype)}
    return str(dtype)


def _read_dtype(item: Any) -> Any:
    if isinstance(item, str):
        dtype = pandas_dtype(item)
        # Before pandas 3, "str" names NumPy's fixed-width text.
        return np.dtype(object) if isinstance(dtype, np.dtype) and dtype.kind == "U" else dtype
    if "arrow" in item:
        import pyarrow

        return pd.ArrowDtype(pyarrow.type_for_alias(item["arrow"]))
    categories = pd.Index(list(map(_read_label, item["categories"])), _read_dtype(item["dtype"]), tupleize_cols=False)
    return pd.CategoricalDtype(categories, item["ordered"])
