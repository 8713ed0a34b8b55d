"""Parquet files and folders, read batch by batch. Each file is read with its own schema."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset

from pyro_causalnf.learning.cluster import Cluster
from pyro_causalnf.tables.arrow import from_arrow
from pyro_causalnf.tables.columns.categories import sorted_dtype
from pyro_causalnf.tables.frames import as_array, assemble

__all__ = ["parquet_batches"]

_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# A leading zero marks a code, such as a postcode, which stays text.
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(?P<fraction>(\.\d+)?([eE][-+]\d+)?)")
_NULLABLE = re.compile(r"(U?Int|Float)\d+|boolean")


def parquet_batches(
    source: str | os.PathLike[str], names: Collection[str], size: int, cluster: Cluster
) -> Iterator[pd.DataFrame]:
    """Yield this process's share of the row groups at a path or URI. Columns outside `names` hold only nulls."""
    try:
        files = list(pyarrow.dataset.dataset(source, format="parquet").get_fragments())
        groups = ((file, group) for file in files for group in file.split_by_row_group())
        for number, (file, group) in enumerate(groups):
            if number % cluster.size == cluster.rank:
                yield from _batches(group, file.physical_schema, _partition_keys(file.path), names, size)
    except pa.ArrowInvalid as error:
        raise ValueError(
            f"{os.fspath(source)!r} is not Parquet. Read other formats into a DataFrame first. ({error})"
        ) from None


def _partition_keys(path: str) -> dict[str, str]:
    """Read the `column=value` folders of a Hive partition."""
    pairs = (folder.split("=", 1) for folder in path.split("/")[:-1] if "=" in folder)
    return {unquote(name): unquote(text) for name, text in pairs}


def _batches(
    group: Any, schema: pa.Schema, keys: Mapping[str, str], names: Collection[str], size: int
) -> Iterator[pd.DataFrame]:
    # What pandas noted of each column, if it wrote the file.
    notes = {note["field_name"]: note for note in (schema.pandas_metadata or {}).get("columns", ())}
    stored = [name for name in schema.names if name in names]
    labels = list(dict.fromkeys([*schema.names, *keys]))

    def cells(batch: pa.RecordBatch, label: str) -> Any:
        note = notes.get(label, {})
        if label in stored:
            return _as_written(batch[label], schema.field(label).metadata, note)
        if label in names:
            return _as_written(pa.repeat(_key_value(keys[label], note), len(batch)), None, note)
        return from_arrow(pa.nulls(len(batch)))

    for batch in group.to_batches(schema, columns=stored, batch_size=size, batch_readahead=1):
        yield assemble((cells(batch, label) for label in labels), pd.Index(labels), pd.RangeIndex(len(batch)))


def _key_value(text: str, note: Mapping[str, Any]) -> Any:
    if text == _HIVE_NULL:
        return None
    if note.get("pandas_type") == "unicode" or note.get("numpy_type") in ("str", "string"):
        return text
    if number := _NUMBER.fullmatch(text):
        return float(text) if number["fraction"] or "float" in note.get("pandas_type", "") else int(text)
    return {"true": True, "false": False, "nan": np.nan}.get(text.lower(), text)


def _as_written(column: pa.Array, metadata: Any, note: Mapping[str, Any]) -> Any:
    """Restore the dtype that a column had before it was written."""
    is_categorical = note.get("pandas_type") == "categorical"
    if pa.types.is_dictionary(column.type):
        return column.to_pandas().array if is_categorical else from_arrow(column, metadata)
    cells = column.to_pandas()
    if is_categorical:
        # Neither a folder's name nor a Parquet column of numbers keeps the list of categories.
        cells = cells.astype(sorted_dtype(column.drop_null().unique().to_pylist(), note["metadata"]["ordered"]))
    elif _NULLABLE.fullmatch(note.get("numpy_type", "")):
        cells = cells.astype(note["numpy_type"])
    return as_array(cells)
