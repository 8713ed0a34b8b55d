"""Arrow columns as pandas arrays. Only tables that need pyarrow import this module."""

import re
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from pyro_causalnf.tables.columns.categories import common_dtype, sorted_dtype

__all__ = ["from_arrow"]

_NOT_IN_PANDAS = re.compile("_view|_union|_interval")


def from_arrow(column: Any, metadata: dict[bytes, bytes] | None = None) -> Any:
    """Turn a dictionary into a Categorical. Other columns keep an Arrow dtype, so that nulls leave integers whole.

    Args:
        column: An Array or a ChunkedArray.
        metadata: That of the column's field, which is where older releases of Polars mark an Enum.
    """
    if pa.types.is_dictionary(column.type) and not pa.types.is_nested(column.type.value_type):
        ordered = column.type.ordered or any(key.startswith(b"_PL_ENUM") for key in metadata or ())
        return _categorical(getattr(column, "chunks", [column]) or [column.combine_chunks()], ordered)
    if pa.types.is_run_end_encoded(column.type):
        column = pc.run_end_decode(column)
    if column.type == pa.string_view():
        # Few of Arrow's functions take views, and older releases cannot even cast them.
        column = pa.array(column.to_numpy(zero_copy_only=False), pa.large_string())
    if _NOT_IN_PANDAS.search(str(column.type)):
        return np.fromiter(column.to_pylist(), object)
    return pd.arrays.ArrowExtensionArray(column)


def _categorical(chunks: list[pa.DictionaryArray], ordered: bool) -> pd.Categorical:
    if ordered:
        orders = {tuple(chunk.dictionary.drop_null().unique().to_pylist()) for chunk in chunks}
        dtype = common_dtype([pd.CategoricalDtype(list(order), ordered=True) for order in orders])
    else:
        # A dictionary may be shared with other columns, so only the entries in use are this column's.
        used = (chunk.dictionary.to_numpy(zero_copy_only=False)[chunk.indices.unique().drop_null()] for chunk in chunks)
        dtype = sorted_dtype(label for labels in used for label in labels[pd.notna(labels)].tolist())
    codes = []
    for chunk in chunks:
        code_of_entry = np.append(dtype.categories.get_indexer(chunk.dictionary.to_pylist()), -1)
        codes.append(code_of_entry[chunk.indices.cast(pa.int64()).fill_null(-1).to_numpy()])
    return pd.Categorical.from_codes(np.concatenate(codes), dtype=dtype)
