"""Collect a query's answer chunk by chunk, and put it back into the table it came from."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_causalnf.tables.columns import Cells
from pyro_causalnf.tables.devices import moved
from pyro_causalnf.tables.frames import as_array, assemble
from pyro_causalnf.tables.model import TableModel
from pyro_causalnf.tables.support import CHECKED_ROWS, rows_to_check, warn_if_unsupported

__all__ = ["Results"]

Values = Mapping[str, Tensor]


class Results:
    """The encoded columns that a query has computed, and a few of its rows by which to judge its support."""

    def __init__(self, model: TableModel, count: int) -> None:
        self.values: dict[str, np.ndarray] = {}
        self._model = model
        self._count = count
        self._targets: Collection[str] = ()
        self._witnesses: list[tuple[Values, Values]] = []

    def write(self, rows: slice, world: Values, nodes: Iterable[str], cells: Mapping[str, Cells] | None = None) -> None:
        """Store a chunk of `nodes`, and of any stored before. Rows before a node's first chunk come from `cells`."""
        for node, column in moved({node: world[node] for node in {*nodes, *self.values}}, "cpu").items():
            if node not in self.values:
                self.values[node] = np.empty(self._count)
                if rows.start and cells:
                    self.values[node][: rows.start] = self._model.schema.columns[node].encode(cells[node][: rows.start])
            self.values[node][rows] = column.numpy()

    def witness(self, world: Values, targets: Collection[str], factual: Values) -> None:
        """Keep this chunk's share of the rows that `warn` looks at."""
        if not targets:
            return
        self._targets = targets
        if self._count > CHECKED_ROWS:
            share = len(world[next(iter(targets))]) / self._count
            rows = rows_to_check(world, targets, math.ceil(share * CHECKED_ROWS))
            world, factual = ({node: value[rows] for node, value in side.items()} for side in (world, factual))
        self._witnesses.append((world, factual))

    def warn(self) -> None:
        """Warn, once for all chunks, if the query left the data."""
        if self._witnesses:
            world, factual = map(_joined, zip(*self._witnesses, strict=True))
            warn_if_unsupported(self._model, self._model.schema.columns, world, self._targets, factual)

    def merged(
        self, frame: pd.DataFrame, cells: Mapping[str, Cells], nodes: Sequence[str], keep_others: bool
    ) -> pd.DataFrame:
        """Return the `nodes` as a table like `frame`, whose columns for nodes are `cells`."""
        schema = self._model.schema

        def array(node: str) -> Any:
            if node in cells and node not in self.values:
                return cells[node].copy()
            values = self.values.get(node, np.empty(0))
            return schema.columns[node].decode(values, cells[node].dtype if node in cells else None)

        if not keep_others:
            return assemble(map(array, nodes), schema.labels(nodes), frame.index)
        arrays = [
            array(str(label)) if str(label) in cells else as_array(frame.iloc[:, at]).copy()
            for at, label in enumerate(frame.columns.tolist())
        ]
        absent = [node for node in nodes if node not in cells]
        columns = frame.columns.append(schema.labels(absent)) if absent else frame.columns
        return assemble([*arrays, *map(array, absent)], columns, frame.index)


def _joined(parts: Sequence[Values]) -> Values:
    return parts[0] if len(parts) == 1 else {node: torch.cat([part[node] for part in parts]) for node in parts[0]}
