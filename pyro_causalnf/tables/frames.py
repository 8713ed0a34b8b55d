"""Tables of any library in, and the same library's out. In between they are pandas frames."""

from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import Any, TypeAlias, TypeVar

import narwhals as nw
import numpy as np
import pandas as pd

from pyro_causalnf.tables.columns import Cells

__all__ = [
    "Table",
    "as_array",
    "assemble",
    "backend_of",
    "from_pandas",
    "named_arrays",
    "named_columns",
    "series_from_pandas",
    "to_pandas",
]

T = TypeVar("T")

_FEW_ROWS = 1000
_FLOAT = np.dtype(float)

Table: TypeAlias = Any
"""A pandas or Polars DataFrame, or a pyarrow Table. Queries also take one row as a Series or a dict."""


def backend_of(table: Table) -> str:
    """Name the library that a table belongs to."""
    if isinstance(table, pd.DataFrame | pd.Series | Mapping):
        return "pandas"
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
    backend_of(table)
    # Arrow dtypes keep whole numbers whole when some are missing. Dictionaries become pandas categories.
    arrow = nw.from_native(table, eager_only=True).to_arrow()
    return arrow.to_pandas(types_mapper=lambda dtype: None if hasattr(dtype, "index_type") else pd.ArrowDtype(dtype))


def from_pandas(frame: pd.DataFrame, backend: str) -> Table:
    """Convert a result to a library's table. Those have no index, so the number of a draw becomes a column."""
    if backend == "pandas":
        return frame
    if frame.index.names[-1] == "draw":
        frame = frame.reset_index("draw", allow_duplicates=True)
    arrow = nw.from_native(frame.reset_index(drop=True), eager_only=True).to_arrow()
    result = nw.from_arrow(arrow, backend=nw.Implementation.from_string(backend))  # type: ignore[arg-type]
    if backend == "polars":
        ordered = {label: dtype for label, dtype in frame.dtypes.items() if getattr(dtype, "ordered", False)}
        result = result.with_columns(nw.col(label).cast(nw.Enum(dtype.categories)) for label, dtype in ordered.items())
    return result.to_native()


def series_from_pandas(series: pd.Series, backend: str) -> Any:
    """Convert a result to a library's column."""
    return series if backend == "pandas" else from_pandas(series.to_frame(), backend)[series.name]


def named_columns(frame: pd.DataFrame, nodes: Collection[str]) -> dict[str, pd.Series]:
    """Find the columns that belong to nodes, in the table's order. A node's name is `str` of its column's."""
    return _of_nodes(frame.items(), nodes)


def named_arrays(frame: pd.DataFrame, nodes: Collection[str]) -> dict[str, Cells]:
    """The same, as arrays that may be views of the table."""
    # For a few rows, making a Series of each column costs more than all the rest.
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
    # For a few rows, pandas' work per column costs more than copying them into one block.
    if len(index) <= _FEW_ROWS and all(isinstance(array, np.ndarray) and array.dtype == float for array in arrays):
        return pd.DataFrame(np.array(arrays).T, index, columns, copy=False)
    # pandas would turn a bare array of objects into strings.
    kept = (pd.Series(array, dtype=object) if array.dtype.type is np.object_ else array for array in arrays)
    frame = pd.DataFrame(dict(enumerate(kept)), copy=False)
    frame.columns, frame.index = columns, index
    return frame
