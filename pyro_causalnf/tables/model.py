"""A structural model that knows the table it was fitted to."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, Self

import pandas as pd
import pyro
import torch
from pyro.distributions import Delta, Normal
from pyro.poutine.runtime import am_i_wrapped
from torch import Tensor

from pyro_causalnf.graph import CausalGraph
from pyro_causalnf.interventions import Intervention
from pyro_causalnf.learning.svi.screening import check_rowwise
from pyro_causalnf.mechanisms import Domain, Equation, Mechanism, Values
from pyro_causalnf.observations import Observations, Rows, chunks
from pyro_causalnf.observations.rows import MAX_DENSE_LEVELS
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.seeding import seeded
from pyro_causalnf.tables.frames import Table, to_pandas
from pyro_causalnf.tables.interventions import Do, read_do
from pyro_causalnf.tables.recoding import column_for, recoded, remember_columns
from pyro_causalnf.tables.schema import Schema
from pyro_causalnf.tables.setup import Setup
from pyro_causalnf.tables.study import Study
from pyro_causalnf.tables.support import CHECKED_ROWS, rows_to_check, warn_if_impossible, warn_if_unsupported

__all__ = ["TableModel"]

_CHUNK_CELLS = 2**24  # 128 MB of float64
_CHUNK_ROWS = 2**17
# A GPU needs long chunks to hide the time it takes to launch each step.
_GPU_FACTOR = 8
_PROBED_ROWS = 200
_SUMMARY = ["kind", "values", "parents", "mechanism"]
_PRINTED_NODES = 60
_PRINTED_WIDTH = 48


class TableModel(StructuralModel):
    """A `StructuralModel` that knows the table it was fitted to, and so can translate between tables and tensors.

    Attributes:
        schema: Each node's column: its kind, dtype, levels and range.
        setup: The seed and other arguments of the fit.
    """

    def __init__(self, graph: CausalGraph, mechanisms: Mapping[str, Mechanism], schema: Schema, setup: Setup) -> None:
        super().__init__(graph, mechanisms)
        self.schema = schema
        self.setup, self.copula = setup, setup.copula
        for node, mechanism in mechanisms.items():
            remember_columns(mechanism, node, schema.columns)

    @property
    def kinds(self) -> dict[Hashable, str]:
        """Each column's kind, as inferred or given.

        >>> import pyro_causalnf as cnf
        >>> table = pd.DataFrame({"answer": ["yes", "no"] * 10})
        >>> scm = cnf.fit(table, cnf.CausalGraph(nodes=["answer"]), progress=False)
        >>> scm.kinds
        {'answer': 'binary'}
        """
        return {column.label: column.kind for column in self.schema.columns.values()}

    def replace(self, name: str, mechanism: Mechanism | Equation, domain: Domain | None = None) -> Self:
        """Return a model with another mechanism at one node. It shares the rest with this one, which is unchanged.

        A mechanism from another fitted model keeps the meaning of its own labels and its parents'. If its levels or
        bounds differ from the column's, the new model has the mechanism's.

        Args:
            name: The node.
            mechanism: A `Mechanism`, or a function from a dict of the node's parents' values to a distribution.
            domain: The values that the function's distribution can take. The default is the old mechanism's.

        Raises:
            ValueError: A mechanism would meet a level of a parent that it was not fitted on, or mixes rows, as
                one that centres a parent by its mean does.

        >>> import numpy as np, pyro_causalnf as cnf
        >>> x, noise = np.random.default_rng(0).normal(size=(2, 200))
        >>> old, new = (cnf.fit(pd.DataFrame({"x": x, "y": x + noise + shift}), [("x", "y")], progress=False)
        ...             for shift in (0, 10))
        >>> round(old.replace("y", new.mechanism("y")).sample(500, seed=0).y.mean())
        10
        """
        model = super().replace(name, mechanism, domain)
        column = column_for(model.mechanism(name), name, self.schema.columns)
        model.schema = Schema({**self.schema.columns, name: column}, self.schema.backend)
        model._hold({node: recoded(model.mechanism(node), node, model.schema.columns) for node in self.nodes})
        # Inside a Pyro model this runs at every step, on that step's latent variables.
        if not model.mechanism(name).is_pure and not am_i_wrapped():
            _check_rowwise(model, name)
        return model

    def encode(self, data: Table) -> dict[str, Tensor]:
        """Turn a table into the values of the Pyro model's sites.

        Returns:
            A float64 tensor per node, with NaN for missing cells and absent columns.

        >>> import pyro_causalnf as cnf
        >>> table = pd.DataFrame({"answer": ["yes", "no"] * 10})
        >>> scm = cnf.fit(table, cnf.CausalGraph(nodes=["answer"]), progress=False)
        >>> scm.encode(table[:2])
        {'answer': tensor([1., 0.], dtype=torch.float64)}
        """
        values = self.schema.encode(self.schema.find(to_pandas(data)), self.device)
        warn_if_impossible(self.schema.columns, values)
        return values

    def decode(self, values: Mapping[str, Tensor], index: pd.Index | None = None) -> pd.DataFrame:
        """Turn the values of some or all of the Pyro model's sites, one per row, into a table.

        Returns:
            A pandas frame with the fitted names and dtypes.

        >>> import pyro_causalnf as cnf
        >>> table = pd.DataFrame({"answer": ["yes", "no"] * 10})
        >>> scm = cnf.fit(table, cnf.CausalGraph(nodes=["answer"]), progress=False)
        >>> scm.decode({"answer": torch.tensor([0, 1])}).answer.tolist()
        ['no', 'yes']
        """
        return self.schema.decode({node: value.reshape(-1).double() for node, value in values.items()}, index)

    def encode_do(self, do: Do | None, data: Table) -> dict[str, Intervention]:
        """Translate the `do` of a table query on `data`.

        Returns:
            The same interventions in codes and tensors, as the handlers take them.

        >>> import pyro_causalnf as cnf
        >>> table = pd.DataFrame({"answer": ["yes", "no"] * 10})
        >>> scm = cnf.fit(table, cnf.CausalGraph(nodes=["answer"]), progress=False)
        >>> scm.encode_do({"answer": "yes"}, table)
        {'answer': tensor(1., dtype=torch.float64)}
        """
        return read_do(self.schema, do, to_pandas(data).index, self.device)

    def dataset(self, data: Table, weights: Any = None, intervened: Any = None, counts: Any = None) -> Observations:
        """Encode a table as `fit` did. The other arguments default to the columns that it named, if present."""
        frame = to_pandas(data)
        arguments = self.setup.arguments(frame, weights=weights, intervened=intervened, counts=counts)
        return Study.read(frame, self.nodes, **arguments).observations(self.encode(frame))

    def warn_if_unsupported(
        self, world: Mapping[str, Tensor], targets: Iterable[str], factual: Mapping[str, Tensor] | None = None
    ) -> None:
        """Warn if an intervention left the range of the data, or set values that such rows never take.

        Args:
            world: Rows after the intervention, with at least the targets and their parents, all of one shape.
            targets: The nodes that were set.
            factual: The same rows before it, if there were any.
        """
        if not (targets := tuple(targets)):
            return
        factual, shape = factual or {}, world[targets[0]].shape
        if len(shape) != 1 or shape[0] > CHECKED_ROWS:
            world, factual = ({n: v.expand(shape).flatten() for n, v in side.items()} for side in (world, factual))
            rows = rows_to_check(world, targets, CHECKED_ROWS)
            world, factual = ({node: value[rows] for node, value in side.items()} for side in (world, factual))
        with torch.no_grad():
            warn_if_unsupported(self, self.schema.columns, world, targets, factual)

    def chunks(self, count: int) -> Iterator[slice]:
        """Split rows into slices that are small enough to sweep in bounded memory."""
        # A node with levels holds several numbers per level while it is evaluated.
        most_levels = min(max(len(column.domain.levels) for column in self.schema.columns.values()), MAX_DENSE_LEVELS)
        size = min(_CHUNK_ROWS, _CHUNK_CELLS // (len(self.nodes) + 4 * most_levels))
        return chunks(count, size if self.device.type == "cpu" else size * _GPU_FACTOR)

    def summary(self) -> pd.DataFrame:
        """Tabulate what was inferred and chosen for each node.

        Returns:
            A pandas frame with a row per node, and the columns `kind`, `values`, `parents` and `mechanism`.

        >>> import pyro_causalnf as cnf
        >>> table = pd.DataFrame({"answer": ["yes", "no"] * 10})
        >>> scm = cnf.fit(table, cnf.CausalGraph(nodes=["answer"]), progress=False)
        >>> scm.summary().loc["answer", "values"]
        "'no', 'yes'"
        """
        return pd.DataFrame(map(self._describe, self.nodes), self.schema.labels(self.nodes), _SUMMARY)

    def __repr__(self) -> str:
        rows = [("node", *_SUMMARY), *((node, *self._describe(node)) for node in self.nodes[:_PRINTED_NODES])]
        cells = [
            [text if len(text) <= _PRINTED_WIDTH else text[: _PRINTED_WIDTH - 3] + "..." for text in row[:-1]]
            for row in rows
        ]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join([*map(str.ljust, start, widths), row[-1]]) for start, row in zip(cells, rows, strict=True)]
        if len(self.nodes) > _PRINTED_NODES:
            lines.append(f"... and {len(self.nodes) - _PRINTED_NODES} more nodes: see summary()")
        title = f"{len(self.nodes)} nodes and {len(self.graph.edges)} edges, fitted to {self.setup.rows:,} rows"
        return "\n".join([f"{type(self).__name__} of {title}", *lines])

    def _describe(self, node: str) -> tuple[str, ...]:
        column, mechanism = self.schema.columns[node], self.mechanism(node)
        return column.kind, column.describe(), ", ".join(mechanism.parents), mechanism.describe()


@torch.no_grad()
def _check_rowwise(model: TableModel, node: str) -> None:
    """Screen a stated mechanism on simulated rows, leaving no trace in Pyro's parameter store."""
    mechanism, store = model.mechanism(node), pyro.get_param_store()

    def forget_params(known: set[str]) -> None:
        for name in set(store) - known:
            del store[name]

    def probe(parents: Values) -> Any:
        # A stated mechanism may draw a latent variable. A point mass has no density to compare.
        with seeded(0, model.device):
            found = mechanism(parents)
        return Normal(found.v.double(), 1.0).to_event(found.event_dim) if isinstance(found, Delta) else found

    with seeded(0, model.device), ExitStack() as stack:
        stack.callback(forget_params, set(store))
        try:
            parents = model.simulate(_PROBED_ROWS, outputs=mechanism.parents)
            distribution = probe(parents).expand((_PROBED_ROWS,))
            rows = Rows(parents, distribution.sample())
            rows = rows[distribution.log_prob(rows.value).isfinite()]
        except Exception:
            # It may need a parameter that is not set yet. If not, the first query raises the same error.
            return
        if parents and len(rows):
            check_rowwise(node, probe, rows)  # type: ignore[arg-type]
