"""Backdoor adjustment on a table's columns, with the adjustment set taken from a graph."""

import os
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch
from torch import Tensor

from pyro_causalnf.errors import listing, unknown
from pyro_causalnf.estimators.backdoor.blocks import Block
from pyro_causalnf.estimators.backdoor.bound import Bound
from pyro_causalnf.estimators.backdoor.estimator import VariationalBackdoor
from pyro_causalnf.estimators.backdoor.storage import read_record
from pyro_causalnf.graph import GraphLike, as_graph
from pyro_causalnf.graph.adjustment import adjustment_set, check_adjustment_set, read_nodes
from pyro_causalnf.mechanisms import Domain
from pyro_causalnf.saving.tensor_file import write_tensor_file
from pyro_causalnf.tables.columns import Kind
from pyro_causalnf.tables.columns.records import column_from_record, column_to_record
from pyro_causalnf.tables.frames import Table, backend_of, from_pandas, named_columns, series_from_pandas, to_pandas
from pyro_causalnf.tables.interventions import Do, read_do
from pyro_causalnf.tables.rowwise import whole_number
from pyro_causalnf.tables.schema import Schema

__all__ = ["TableBackdoor", "fit_backdoor"]

Labels = Hashable | Iterable[Hashable]


@dataclass(frozen=True)
class TableBackdoor:
    """A `VariationalBackdoor` that takes and returns tables. Get one from `fit_backdoor`.

    Attributes:
        estimator: The fitted estimator, on encoded columns.
        treatments: The columns that make up x.
        outcomes: Those of y.
        adjustment_set: Those of z.

    >>> table = pd.DataFrame(torch.randn(100, 3).numpy(), columns=["age", "t", "y"])
    >>> fitted = fit_backdoor(table, [("age", "t"), ("age", "y"), ("t", "y")], "t", "y")
    >>> fitted.log_prob(table, do={"t": 1.0}).shape, fitted.sample(5, do={"t": 1.0}).shape
    ((100,), (5, 1))
    """

    estimator: VariationalBackdoor
    treatments: tuple[str, ...]
    outcomes: tuple[str, ...]
    adjustment_set: tuple[str, ...]
    _schema: Schema

    def log_prob(self, data: Table, do: Do | None = None, num_samples: int = 100, *, seed: int | None = 0) -> Any:
        """Return log p(outcomes | do(treatments)) as a Series.

        Args:
            data: Rows with the outcomes. Confounders are not needed.
            do: A value, or one per row, for each treatment. By default each row's own treatment is set.
            num_samples: The number of draws of the confounders for each row.
            seed: Makes the draws repeatable.
        """
        return _series(self.bound(data, do, num_samples, seed=seed).log_prob, data)

    def bound(self, data: Table, do: Do | None = None, num_samples: int = 100, **options: Any) -> Bound:
        """Return `log_prob` with its diagnostics, as `VariationalBackdoor.bound` does."""
        frame = to_pandas(data)
        x = _encoded(self._schema, frame, self.treatments) if do is None else self._settings(do, frame.index)
        return self.estimator.bound(_encoded(self._schema, frame, self.outcomes), x, num_samples, **options)

    def observational_log_prob(self, data: Table) -> Any:
        """Return log p(outcomes | treatments) as a Series."""
        y, x = (_encoded(self._schema, to_pandas(data), nodes) for nodes in (self.outcomes, self.treatments))
        return _series(self.estimator.observational_log_prob(y, x), data)

    def sample(self, n: int, do: Do, *, seed: int | None = None) -> Table:
        """Return a table of `n` draws of the outcomes under an intervention on all treatments."""
        x = self._settings(do, pd.RangeIndex(whole_number(n, "n", least=1)), by_label=False)
        y = self.estimator.sample(x, seed=seed)
        return from_pandas(self._schema.decode(dict(zip(self.outcomes, y.T, strict=True))), self._schema.backend)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the estimator and its columns' descriptions to one file, with no pickled code."""
        record, tensors = self.estimator.to_record()
        columns = [column_to_record(column) for column in self._schema.columns.values()]
        roles = [self.treatments, self.outcomes, self.adjustment_set]
        table = {"roles": roles, "columns": columns, "backend": self._schema.backend}
        write_tensor_file(Path(path), record | {"table": table}, tensors)

    @classmethod
    def load(cls, path: str | os.PathLike[str], **own_parts: Any) -> Self:
        """Return what `save` wrote. `own_parts` is as for `VariationalBackdoor.load`."""
        record, tensors = read_record(path)
        if not (table := record.get("table")):
            raise ValueError(f"{os.fspath(path)!r} was fitted on arrays. Read it with VariationalBackdoor.load.")
        columns = {str(column.label): column for column in map(column_from_record, table["columns"])}
        treatments, outcomes, confounders = map(tuple, table["roles"])
        estimator = VariationalBackdoor.from_record(record, tensors, **own_parts)
        return cls(estimator, treatments, outcomes, confounders, Schema(columns, table["backend"]))

    def __repr__(self) -> str:
        return (
            f"TableBackdoor(treatments=[{listing(self.treatments)}], outcomes=[{listing(self.outcomes)}], "
            f"adjustment_set=[{listing(self.adjustment_set)}])"
        )

    def _settings(self, do: Do, index: pd.Index, by_label: bool = True) -> Tensor:
        values: Any = read_do(self._schema, do, index, self.estimator.encoder.device, by_label)
        if set(values) != set(self.treatments):
            raise ValueError(f"do must set exactly the treatments, {listing(self.treatments)}, not {listing(values)}.")
        if odd := [node for node, value in values.items() if not isinstance(value, Tensor)]:
            raise TypeError(f"Set {listing(odd)} to a value, or one per row: this takes no function or distribution.")
        return torch.stack([values[node].expand(len(index)) for node in self.treatments], 1)


def fit_backdoor(
    data: Table,
    graph: GraphLike,
    treatment: Labels,
    outcome: Labels,
    *,
    adjust: Labels | None = None,
    kinds: Mapping[Hashable, Kind] | None = None,
    estimator: VariationalBackdoor | None = None,
    **options: Any,
) -> TableBackdoor:
    """Fit variational backdoor adjustment (Israel, Grover and Van den Broeck, 2023) to a table.

    Only the treatments, the outcomes and the adjustment set are modelled.

    Args:
        data: A pandas or Polars DataFrame. Nodes that have no column count as unobserved.
        graph: The causal graph.
        treatment: The column or columns to set.
        outcome: The column or columns to predict.
        adjust: The adjustment set, which is checked against the graph. By default a minimal one is found.
        kinds: Overrides the kinds inferred for some of these columns, as in `cnf.fit`.
        estimator: An unfitted estimator with the parts you want.
        **options: Passed to `VariationalBackdoor.fit`.

    Returns:
        A `TableBackdoor`, whose queries take and return tables.

    >>> import numpy as np
    >>> age, noise, more = np.random.default_rng(0).normal(size=(3, 500))
    >>> table = pd.DataFrame({"age": age, "t": age + noise, "y": 2 * age + noise + more})
    >>> fit_backdoor(table, [("age", "t"), ("age", "y"), ("t", "y")], "t", "y")
    TableBackdoor(treatments=['t'], outcomes=['y'], adjustment_set=['age'])
    """
    frame, graph = to_pandas(data), as_graph(graph)
    if adjust is None:
        present = set(map(str, frame.columns))
        adjust = adjustment_set(graph, treatment, outcome, [node for node in graph.nodes if str(node) in present])
    else:
        check_adjustment_set(graph, treatment, outcome, adjust)
    x, y, z = (tuple(map(str, read_nodes(graph, labels))) for labels in (treatment, outcome, adjust))
    schema = Schema.infer(_complete(frame, x + y + z), kinds or {}, {}, False, backend_of(data))

    def block(nodes: Sequence[str]) -> Block:
        if not nodes:  # With nothing to adjust for, a constant stands in for z.
            return Block(torch.zeros(len(frame), 1, dtype=torch.float64), (1,), (Domain("ordinal", levels=(0.0,)),))
        domains = tuple(schema.columns[node].domain for node in nodes)
        return Block(_encoded(schema, frame, nodes), (len(nodes),), domains)

    fitted = (estimator or VariationalBackdoor()).fit(x=block(x), y=block(y), z=block(z), **options)
    return TableBackdoor(fitted, x, y, z, schema)


def _complete(frame: pd.DataFrame, nodes: Sequence[str]) -> dict[str, pd.Series]:
    cells = named_columns(frame, nodes)
    for node in nodes:
        if node not in cells:
            raise KeyError(unknown("column", node, frame.columns))
        if cells[node].isna().any():
            raise ValueError(f"Column {node!r} has missing values (NaN). Drop those rows or fill them in.")
    return cells


def _encoded(schema: Schema, frame: pd.DataFrame, nodes: Sequence[str]) -> Tensor:
    cells = _complete(frame, nodes)
    return torch.stack([torch.from_numpy(schema.columns[node].encode(cells[node])) for node in nodes], 1)


def _series(log_prob: Tensor, data: Table) -> Any:
    series = pd.Series(log_prob.cpu().numpy(), to_pandas(data).index, name="log_prob")
    return series_from_pandas(series, backend_of(data))
