"""Tables of any library in, and the same library's out. In between they are pandas frames."""

import re
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

import narwhals as nw
import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from pyro_causalnf.tables.columns import Cells

__all__ = [
    "Table",
    "as_array",
    "assemble",
    "backend_of",
    "from_pandas",
    "named_arrays",
    "named_columns",
    "readable",
    "series_from_pandas",
    "to_pandas",
]

T = TypeVar("T")

_FEW_ROWS = 1000  # up to here, pandas' work per column outweighs copying the cells
_FLOAT = np.dtype(float)
# Dtypes of Polars that Arrow cannot hold, alone or nested.
_NOT_IN_ARROW = re.compile("Int128|Object")
_ENCODED = re.compile("dictionary|string_view|run_end_encoded")

Table: TypeAlias = Any
"""A pandas or Polars DataFrame, or a pyarrow Table or RecordBatch. Queries also take one row as a Series or a dict."""


def backend_of(table: Table) -> str:
    """Name the library that a table belongs to."""
    if isinstance(table, pd.DataFrame | pd.Series | Mapping):
        return "pandas"
    if (pyarrow := nw.dependencies.get_pyarrow()) and isinstance(table, pyarrow.Table | pyarrow.RecordBatch):
        return "pyarrow"
    frame = nw.from_native(table, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        return str(frame.implementation.value)
    hint = "Collect it first." if isinstance(frame, nw.LazyFrame) else "Its columns must be named after the nodes."
    raise TypeError(f"Expected a pandas or Polars DataFrame, not a {type(table).__name__}. {hint}")


def to_pandas(table: Table) -> pd.DataFrame:
    """View a table as a pandas frame."""
    if isinstance(table, pd.DataFrame):
        return table
    if isinstance(table, pd.Series):
        return table.to_frame().T.infer_objects()
    if isinstance(table, Mapping):
        return pd.DataFrame(dict(table), index=None if any(map(np.ndim, table.values())) else [0])
    from pyro_causalnf.tables.arrow import from_arrow

    if backend_of(table) == "pyarrow":
        arrays = map(from_arrow, table.columns, (field.metadata for field in table.schema))
        return assemble(arrays, pd.Index(table.column_names), pd.RangeIndex(len(table)))
    frame = nw.from_native(table, eager_only=True)
    if not (foreign := _not_in_arrow(table)):
        return to_pandas(frame.to_arrow())
    objects = {label: np.fromiter(frame[label].to_list(), object) for label in foreign}
    rest = named_arrays(to_pandas(frame.drop(foreign).to_arrow()), frame.columns)
    return assemble(map((rest | objects).get, frame.columns), pd.Index(frame.columns), pd.RangeIndex(len(frame)))


def _not_in_arrow(table: Table) -> list[str]:
    return [label for label, dtype in getattr(table, "schema", {}).items() if _NOT_IN_ARROW.search(str(dtype))]


def from_pandas(frame: pd.DataFrame, backend: str, source: Table = None) -> Table:
    """Convert a result to a library's table. Those have no index, so the number of a draw becomes a column.

    Args:
        frame: The result.
        backend: The library.
        source: The table whose columns the result passes through, if any.
    """
    if backend == "pandas":
        return frame
    if frame.index.names[-1] == "draw":
        frame = frame.reset_index("draw", allow_duplicates=True)
    frame = frame.reset_index(drop=True)
    if backend != "polars":
        arrow = nw.from_native(frame, eager_only=True).to_arrow()
        return nw.from_arrow(arrow, backend=backend).to_native()  # type: ignore[arg-type]
    import polars as pl

    def column(label: str, cells: pd.Series) -> Any:
        if label in foreign and infer_dtype(cells) != "floating":
            return pl.Series(label, cells.tolist(), source.schema[label])
        series = pl.from_pandas(cells.rename(label))
        is_enum = getattr(cells.dtype, "ordered", False) and cells.cat.categories.inferred_type == "string"
        return series.cast(pl.Enum(list(cells.cat.categories))) if is_enum else series

    foreign = _not_in_arrow(source)
    return pl.DataFrame([column(str(label), cells) for label, cells in frame.items()])


def series_from_pandas(series: pd.Series, backend: str) -> Any:
    """Convert a result to a library's column."""
    return series if backend == "pandas" else from_pandas(series.to_frame(), backend)[series.name]


def named_columns(frame: pd.DataFrame, nodes: Collection[str]) -> dict[str, pd.Series]:
    """Find the columns that belong to nodes, in the table's order. A node's name is `str` of its column's."""
    return {node: readable(cells) for node, cells in _of_nodes(frame.items(), nodes).items()}


def readable(cells: pd.Series) -> pd.Series:
    """Convert the Arrow dtypes that pandas can hold but hardly work with, such as dictionaries."""
    if not isinstance(cells.dtype, pd.ArrowDtype) or not _ENCODED.match(str(cells.dtype)):
        return cells
    from pyro_causalnf.tables.arrow import from_arrow

    return pd.Series(from_arrow(cells.array.__arrow_array__()), cells.index, name=cells.name)


def named_arrays(frame: pd.DataFrame, nodes: Collection[str]) -> dict[str, Cells]:
    """The same, as arrays that may be views of the table."""
    if len(frame) <= _FEW_ROWS and all(dtype is _FLOAT for dtype in frame.dtypes.tolist()):
        return _of_nodes(zip(frame.columns.tolist(), frame.to_numpy().T, strict=True), nodes)
    return {node: as_array(cells) for node, cells in named_columns(frame, nodes).items()}


def as_array(cells: pd.Series) -> Cells:
    """Drop a column's index and keep its dtype."""
    return cells.to_numpy() if isinstance(cells.dtype, np.dtype) and cells.dtype.kind not in "mM" else cells.array


def _of_nodes(columns: Iterable[tuple[Hashable, T]], nodes: Collection[str]) -> dict[str, T]:
    found: dict[str, T] = {}
    for label, cells in columns:
        if (node := str(label)) in found:
            raise ValueError(
                f"The table has more than one column named {label!r}. The likely cause is a join or a concat: "
                "rename or drop the extra ones."
            )
        if node in nodes:
            found[node] = cells
    return found


def assemble(arrays: Iterable[Any], columns: pd.Index, index: pd.Index) -> pd.DataFrame:
    """Put arrays side by side, with no alignment and no change of dtype."""
    arrays = list(arrays)
    if len(index) <= _FEW_ROWS and all(isinstance(array, np.ndarray) and array.dtype == float for array in arrays):
        return pd.DataFrame(np.array(arrays).T, index, columns, copy=False)
    # pandas would turn a bare array of objects into strings.
    kept = (pd.Series(array, dtype=object) if array.dtype.type is np.object_ else array for array in arrays)
    frame = pd.DataFrame(dict(enumerate(kept)), copy=False)
    frame.columns, frame.index = columns, index
    return frame
