"""The columns of a fitted table, which translate between tables and the model's tensors."""

import difflib
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_list_like, is_numeric_dtype
from torch import Tensor

from pyro_causalnf.errors import listing, unknown, warn
from pyro_causalnf.graph import CausalGraph
from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.tables.columns import (
    Cells,
    Column,
    Kind,
    NumericColumn,
    dequantized,
    infer_column,
    to_numbers,
    with_edges,
)
from pyro_causalnf.tables.columns.numeric import number_dtype
from pyro_causalnf.tables.columns.wild import wild_values
from pyro_causalnf.tables.devices import moved
from pyro_causalnf.tables.frames import assemble, named_arrays

__all__ = ["Schema"]


@dataclass(frozen=True)
class Schema:
    """Translates between tables and tensors.

    Attributes:
        columns: Each node's column, in the order of the fitted table.
        backend: The library of the fitted table.
    """

    columns: Mapping[str, Column]
    backend: str = "pandas"

    @classmethod
    def infer(
        cls,
        cells: Mapping[str, pd.Series],
        kinds: Mapping[Hashable, Kind],
        intervened: Mapping[str, np.ndarray],
        dequantize: bool,
        backend: str,
        counts: np.ndarray | None = None,
        graph: CausalGraph | None = None,
    ) -> "Schema":
        """Describe each node's column.

        Args:
            cells: The column of each node.
            kinds: The kinds that the user gave.
            intervened: For some nodes, the rows in which an experiment set them.
            dequantize: Whether to spread discrete columns by uniform noise.
            backend: The library of the table.
            counts: How many rows each row stands for.
            graph: Without it, a column's own edges cannot be told from those of its noise, so none becomes a bound.
                Nor is the schema then one of mechanisms that can take wild cells as missing, or unseen numbers.
        """
        named = {str(label): kind for label, kind in kinds.items()}
        if strays := [label for label in kinds if str(label) not in cells]:
            raise KeyError(f"In kinds: {unknown('node', strays[0], cells)}")
        columns, repeats = {}, np.ones(len(next(iter(cells.values())))) if counts is None else counts
        for node, own in cells.items():
            kind, is_natural = named.get(node), ~intervened.get(node, np.False_)
            wild = () if graph is None else _wild(own, kind, repeats * is_natural)
            own = own.mask(np.isin(to_numbers(own, own.name), wild)) if wild else own
            column = infer_column(own, kind, repeats)
            if node in intervened and not column.choices:
                # The values that an experiment chose would pass for atoms and bounds of the node's own mechanism.
                natural = infer_column(own, kind, repeats * is_natural)
                column = column if natural.choices else replace(natural, span=column.span)
            if wild and isinstance(column, NumericColumn):
                column = replace(column, dtype=number_dtype(cells[node].dtype), wild=wild)
                warn(column.wild_message("It is read as a missing cell."))
            columns[node] = column
        for node, column in columns.items():
            if graph is not None and not dequantize and node not in named and _is_scale(column):
                columns[node] = replace(column, domain=replace(column.domain, is_open=True))
            elif graph is not None and not column.choices and not isinstance(named.get(node), Domain):
                natural_rows = repeats * ~intervened.get(node, np.False_)
                parents = (columns[parent].encode(cells[parent]) for parent in sorted(map(str, graph.parents(node))))
                domain = with_edges(column.domain, column.encode(cells[node]), parents, natural_rows)
                columns[node] = replace(column, domain=domain)
        return cls({node: dequantized(column) for node, column in columns.items()} if dequantize else columns, backend)

    def node(self, label: Hashable) -> str:
        """Return the name of the node that a column label refers to."""
        if str(label) not in self.columns:
            raise KeyError(unknown("node", label, (column.label for column in self.columns.values())))
        return str(label)

    def outcomes(self, outcomes: Iterable[Hashable] | None) -> list[str]:
        """Return the nodes that a query's `outcomes` names: by default, all."""
        if outcomes is None:
            return list(self.columns)
        if not (nodes := list(map(self.node, outcomes if is_list_like(outcomes) else [outcomes]))):
            raise ValueError("outcomes must name at least one node.")
        return list(dict.fromkeys(nodes))

    def find(self, frame: pd.DataFrame) -> dict[str, Cells]:
        """Pick the nodes' columns out of a table. Some may be absent."""
        cells = named_arrays(frame, self.columns)
        if not cells:
            raise KeyError(f"The table has none of the model's columns, which are {listing(self.columns)}.")
        if len(cells) < min(len(self.columns), frame.shape[1]):
            extras = {str(label).casefold(): label for label in frame.columns if str(label) not in cells}
            for node in (node for node in self.columns if node not in cells):
                if near := difflib.get_close_matches(node.casefold(), extras, n=1, cutoff=0.8):
                    warn(f"The table has no column {node!r}, so it counts as missing. Is it {extras[near[0]]!r}?")
        return cells

    def encode(self, cells: Mapping[str, Cells], device: torch.device | str = "cpu") -> dict[str, Tensor]:
        """Encode what `find` found as a float64 tensor per node, with NaN for missing cells and absent columns."""
        count = len(next(iter(cells.values())))
        arrays = {
            node: column.encode(cells[node]) if node in cells else np.full(count, np.nan)
            for node, column in self.columns.items()
        }
        return moved({node: torch.from_numpy(array) for node, array in arrays.items()}, device)

    def decode(self, values: Mapping[str, Tensor], index: pd.Index | None = None) -> pd.DataFrame:
        """Decode some nodes' values, one per row, into a pandas frame with the fitted names and dtypes."""
        nodes = [node for node in self.columns if node in values]
        arrays = [self.columns[node].decode(values[node].detach().cpu().contiguous().numpy()) for node in nodes]
        return assemble(arrays, self.labels(nodes), pd.RangeIndex(len(arrays[0])) if index is None else index)

    def require_no_wild(self, values: Mapping[str, Tensor], nodes: Iterable[str], counts: Tensor | None) -> None:
        """Raise if new rows hold a value of one of `nodes` that would rule an average over them."""
        for node in nodes:
            column, cells = self.columns[node], values[node].cpu().numpy()
            if isinstance(column, NumericColumn) and ((cells < column.span[0]) | (cells > column.span[1])).any():
                wild = wild_values(cells, np.ones(len(cells)) if counts is None else counts.cpu().numpy())
                if strays := [value for value in wild if not column.span[0] <= value <= column.span[1]]:
                    raise ValueError(
                        f"Column {column.label!r} holds {strays[0]:.7g}, far beyond its other values and the fitted "
                        "data, so it would rule the average. Correct it, make it NaN, or leave its row out."
                    )

    def labels(self, nodes: Iterable[str]) -> pd.Index:
        """Return the labels of the nodes' columns."""
        return pd.Index([self.columns[node].label for node in nodes])


def _wild(cells: pd.Series, kind: Kind | None, repeats: np.ndarray) -> tuple[float, ...]:
    """Find the wild values of a column of numbers, unless the user has said which values it takes."""
    is_numeric = is_numeric_dtype(cells.dtype) and cells.dtype.kind != "c"
    if not is_numeric or kind not in (None, "continuous", "integer"):
        return ()
    return wild_values(to_numbers(cells, cells.name), repeats)


def _is_scale(column: Column) -> bool:
    """Whether a column's levels are numbers that others may lie between. Two numbers are codes."""
    return column.kind == "ordinal" and not column.is_coded
