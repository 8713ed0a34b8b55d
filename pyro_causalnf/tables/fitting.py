"""From a table or a stream of them, and a graph, to the parts of a fitted model."""

from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch

from pyro_causalnf.errors import listing, unknown, warn
from pyro_causalnf.graph import CausalGraph
from pyro_causalnf.inference import complete
from pyro_causalnf.inference.copula import fit_copula
from pyro_causalnf.learning.checkpoint import Checkpoint
from pyro_causalnf.learning.cluster import Cluster
from pyro_causalnf.learning.learner import Learner
from pyro_causalnf.learning.trainer import Trainer
from pyro_causalnf.mechanisms import Mechanism
from pyro_causalnf.observations import Observations
from pyro_causalnf.observations.order import SKETCH_SIZE
from pyro_causalnf.scm import StructuralModel
from pyro_causalnf.seeding import seeded
from pyro_causalnf.tables.columns import Kind, LabelledColumn
from pyro_causalnf.tables.frames import Table, backend_of, named_columns, to_pandas
from pyro_causalnf.tables.schema import Schema
from pyro_causalnf.tables.setup import Setup, column_of, fingerprint, observed_information, row_order
from pyro_causalnf.tables.streams import Stream, survey
from pyro_causalnf.tables.study import Study, is_label
from pyro_causalnf.uncertainty import keep_posterior, with_posterior

__all__ = ["TableFit"]

Parts = tuple[CausalGraph, dict[str, Mechanism], Schema, Setup]

_FEW_ROWS = 10


@dataclass
class TableFit:
    """The arguments of one call of `fit`, where they are described, and the steps that use them."""

    graph: CausalGraph
    learners: Mapping[str, Learner]
    kinds: Mapping[Hashable, Kind]
    weights: Any
    counts: Any
    intervened: Any
    dequantize: bool
    seed: int
    progress: bool
    device: torch.device
    checkpoint: Checkpoint

    def on_table(self, table: Table) -> Parts:
        """Fit to a table in memory."""
        frame = to_pandas(table)
        schema, data = self._prepare(frame, backend_of(table))
        rows = len(frame) if data.counts is None else int(data.counts.sum())
        return self._parts(self._trainer(schema).fit(data), schema, data, rows, fingerprint(schema, data), frame)

    def on_stream(self, source: Any, cluster: Cluster) -> Parts:
        """Infer the columns and choose the forms on a sample, then fit the weights to every batch."""
        stream = Stream(source, {*map(str, self.graph.nodes), *map(str, self._extra_columns())}, self.weights, cluster)
        found = survey(stream, self.seed, cluster)
        schema, sample = self._prepare(found.sample, found.backend)
        trainer = self._trainer(schema)
        mechanisms = cluster.from_first(lambda: trainer.fit(sample))

        weight_scale = found.weight_scale
        if self.counts is not None and self.weights is not None:
            # The survey's scale knows no counts, so the sample's stands in.
            study = self._counted(found.sample)[0]
            weight_scale = float(sample.weight.sum() / (study.weight @ study.counts))  # type: ignore
        sketches, counted_rows = [torch.zeros(SKETCH_SIZE, dtype=torch.float64)], []

        def batches() -> Iterator[Observations]:
            count = 0
            for frame in stream:
                count += len(frame)
                study, cells = self._counted(frame)
                if not len(next(iter(cells.values()))):
                    continue
                batch = study.observations(schema.encode(cells), weight_scale)
                sketches.append(fingerprint(schema, batch))
                counted_rows.append(len(batch) if batch.counts is None else int(batch.counts.sum()))
                yield batch
            if count != found.own_rows:
                raise ValueError(
                    f"The stream gave {found.own_rows} rows when first read, and then {count}. "
                    "Pass a function that starts from the first batch on each call."
                )

        if len(found.sample) < found.rows:
            mechanisms = trainer.refit(mechanisms, batches(), cluster)
        else:
            # The sample was all the rows, so a second pass only counts them.
            deque(batches(), maxlen=0)
        rows, sketch = map(sum, zip(*cluster.gather((sum(counted_rows), sum(sketches))), strict=True))
        return self._parts(mechanisms, schema, sample, rows, sketch)

    def _prepare(self, frame: pd.DataFrame, backend: str) -> tuple[Schema, Observations]:
        if not len(frame):
            raise ValueError("The table is empty: it has no rows to fit. Check the filter or the file it came from.")
        labels = set(map(str, frame.columns))
        if hidden := [node for node in self.graph.declared.selected if node in self.graph and node not in labels]:
            self.graph = self.graph.with_unobserved(hidden)
        study, cells = self._counted(frame)
        if not len(next(iter(cells.values()))):
            raise ValueError("The weights or counts are all 0, so there are no rows to fit.")
        for node, mask in study.intervened.items():
            if (mask | cells[node].isna().to_numpy()).all():
                raise ValueError(
                    f"{node!r} is set in every row, so its own mechanism cannot be learnt. If it was always assigned "
                    "at random, remove its incoming edges and leave it out of intervened."
                )
        schema = Schema.infer(cells, self.kinds, study.intervened, self.dequantize, backend, study.counts, self.graph)
        with seeded(self.seed):
            values = schema.encode(cells)
        # In a fixed order, the rows give the same model however the table was sorted.
        order = row_order(schema, study.observations(values)).numpy()
        with seeded(self.seed):
            for node in sorted(values):
                column = schema.columns[node]
                values[node] = (
                    torch.from_numpy(column.encode(cells[node].iloc[order])) if self.dequantize else values[node][order]
                )
        data = study[order].observations(values)
        _warn_if_thin(self.graph, data)
        return schema, data

    def _counted(self, frame: pd.DataFrame) -> tuple[Study, dict[str, pd.Series]]:
        """Read the rows whose weight and count are above 0."""
        cells = self._cells(frame)
        study = Study.read(frame, cells, self.weights, self.intervened, self.counts)
        if (counted := study.counted) is None:
            return study, cells
        return study[counted], {node: column[counted] for node, column in cells.items()}

    def _cells(self, frame: pd.DataFrame) -> dict[str, pd.Series]:
        cells = named_columns(frame, set(self.graph.nodes))
        if absent := [node for node in self.graph.nodes if node not in cells]:
            raise KeyError(
                f"The graph has nodes with no column: {listing(absent)}. {unknown('column', absent[0], frame.columns)} "
                + _why_absent(frame, absent)
            )
        return cells

    def _extra_columns(self) -> list[Any]:
        given = [
            self.weights,
            self.counts,
            *(self.intervened.values() if isinstance(self.intervened, dict) else [self.intervened]),
        ]
        if not all(entry is None or is_label(entry) for entry in given):
            raise TypeError("For a stream or a distributed fit, weights, counts and intervened must name columns.")
        return [entry for entry in given if entry is not None]

    def _trainer(self, schema: Schema) -> Trainer:
        domains = {node: column.domain for node, column in schema.columns.items()}
        return Trainer(self.graph, domains, self.seed, self.progress, self.checkpoint, self.device, self.learners)

    def _parts(
        self,
        mechanisms: dict[str, Mechanism],
        schema: Schema,
        sample: Observations,
        rows: int,
        sketch: Any,
        frame: pd.DataFrame | None = None,
    ) -> Parts:
        """Give every learnt mechanism a posterior, and note what queries need to know of the table's `rows` rows."""
        for node, column in schema.columns.items():
            if isinstance(column, LabelledColumn) and mechanisms[node].domain.levels != column.domain.levels:
                raise ValueError(
                    f"Column {node!r} holds the labels {column.describe()}, coded 0, 1, ..., but its mechanism can "
                    f"give other values. Return a Categorical over its {len(column.labels)} codes."
                )
        model = StructuralModel(self.graph, mechanisms)
        model.copula = fit_copula(model, sample)
        if lacking := [node for node, m in mechanisms.items() if m.learner is not None and not with_posterior(m)]:
            multiple = rows / (len(sample) if sample.counts is None else float(sample.counts.sum()))
            with seeded(self.seed):
                filled = complete(model, sample)
                for node in lacking:
                    own = filled.rows(node, mechanisms[node].parents)
                    keep_posterior(mechanisms[node], own, multiple * own.total)
        weights, intervened, counts = (
            column_of(given, frame) for given in (self.weights, self.intervened, self.counts)
        )
        remembered = sketch.tolist(), observed_information(self.graph, sample), model.copula
        return self.graph, mechanisms, schema, Setup(self.seed, rows, weights, intervened, counts, *remembered)


def _why_absent(frame: pd.DataFrame, absent: list[Any]) -> str:
    if absent[0] in map(str, frame.index.names):
        return "It is in the index: call reset_index() first."
    if absent[0].casefold() in (str(label).strip().casefold() for label in frame.columns):
        return "Names must match in case and spaces too: rename the columns."
    if any(absent[0] in str(label) and set(str(label)) & set(";,|\t") for label in frame.columns):
        return "The likely cause is a file read with the wrong separator: pass sep= when reading it."
    if any(str(label).startswith(("Unnamed: ", "_duplicated_")) for label in frame.columns):
        return "The likely cause is a title above the header: pass skiprows= when reading the file."
    return "If a node was never measured, say so with graph.with_unobserved([...])."


def _warn_if_thin(graph: CausalGraph, data: Observations) -> None:
    count = len(data) if data.weight is None else float(data.weight.sum())
    if count < _FEW_ROWS:
        warn(f"The table counts for only {count:.3g} rows, so the model's answers are little more than guesses.")
        return
    missing, copies = data.missing(), torch.ones(len(data)) if data.counts is None else data.counts
    for cause, effect in ((str(cause), str(effect)) for cause, effect in graph.edges):
        masks = [missing[node] for node in (cause, effect) if node in missing]
        if masks and (together := int(copies[~torch.stack(masks).any(0)].sum())) < _FEW_ROWS:
            warn(f"{cause!r} and {effect!r} are both observed in only {together} rows, so their edge is barely known.")
