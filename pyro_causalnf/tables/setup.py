"""What a model remembers of the table it was fitted to. It keeps none of its rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_causalnf.graph import CausalGraph
from pyro_causalnf.inference import Pattern
from pyro_causalnf.observations import Observations
from pyro_causalnf.observations.order import SKETCH_SIZE, canonical_order, count_sketch
from pyro_causalnf.tables.columns import Column, DequantizedColumn
from pyro_causalnf.tables.schema import Schema
from pyro_causalnf.tables.study import is_label

__all__ = ["Setup", "column_of", "fingerprint", "observed_information", "row_order"]

# Unrelated sketches correlate by this many standard errors once in 30,000 times.
_CHANCE_CORRELATION = 4 / math.sqrt(SKETCH_SIZE)


@dataclass(frozen=True)
class Setup:
    """What a model was fitted with, apart from its graph and its columns.

    Attributes:
        seed: The fit's seed.
        rows: How many rows it read. A row of a frequency table counts as often as it says.
        weights: The name of the column of weights, True if they were passed as values, None if there were none.
        intervened: Likewise for the record of experiments.
        counts: Likewise for the counts.
        fingerprint: A count sketch of the rows. Files of format 1 have none.
        information: For each node whose fit read imputed cells, the share of its information that was observed.
        copula: The dependence among roots that the graph leaves out.
    """

    seed: int = 0
    rows: int = 0
    weights: str | int | None = None
    intervened: str | int | None = None
    counts: str | int | None = None
    fingerprint: Sequence[float] = field(default_factory=list, repr=False)
    information: Mapping[str, float] = field(default_factory=dict)
    copula: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def arguments(self, frame: pd.DataFrame, **given: Any) -> dict[str, Any]:
        """Fill in `weights`, `intervened` and `counts` with the columns that the fit named, if the table has them."""
        if given["counts"] is None and self.counts is True:
            raise ValueError("The model was fitted with counts, so pass counts= for these rows too.")
        fitted = {name: label for name in given if (label := getattr(self, name)) is not True}
        defaults = {name: label for name, label in fitted.items() if label is not None and label in frame.columns}
        return {name: defaults.get(name) if value is None else value for name, value in given.items()}

    def is_fitted_table(self, schema: Schema, data: Observations) -> bool:
        """Whether these are the fitted rows, in any order, but for too few to move an average by a standard error."""
        if not self.fingerprint:
            counted = data if data.weight is None else data[data.weight > 0]
            return len(data) == self.rows and all(_is_like(c, counted.values[n]) for n, c in schema.columns.items())
        different_rows = (fingerprint(schema, data) - torch.tensor(self.fingerprint)).square().sum()
        return bool(different_rows <= math.sqrt(self.rows) / 4)

    def shares_rows(self, schema: Schema, data: Observations) -> bool:
        """Whether enough of these rows were among the fitted ones to show in the fingerprint."""
        if not self.fingerprint:
            return self.is_fitted_table(schema, data)
        sketches = fingerprint(schema, data), torch.tensor(self.fingerprint)
        return bool(torch.cosine_similarity(*sketches, dim=0) > _CHANCE_CORRELATION)


def column_of(given: Any, frame: pd.DataFrame | None = None) -> Any:
    """Reduce an argument of `fit` to what a `Setup` keeps of it: the name of its column if it is one, or else True."""
    if given is None or is_label(given):
        return given
    name = getattr(given, "name", None)
    is_column = frame is not None and is_label(name) and name in frame.columns
    return name if is_column and np.array_equal(given, frame[name]) else True  # type: ignore[index]


def fingerprint(schema: Schema, data: Observations) -> Tensor:
    """Sketch the rows whose weight is above 0."""
    data = data if data.weight is None else data[data.weight > 0]
    return count_sketch(list(_stable_columns(schema, data.values).values()), data.counts)


def observed_information(graph: CausalGraph, data: Observations) -> dict[str, float]:
    """Estimate `Setup.information`, taking each imputed cell to halve its row's information."""
    pattern, shares = Pattern(graph, data), {}
    for node in map(str, graph.nodes):
        if masks := [
            pattern.missing[name] for name in (node, *map(str, graph.parents(node))) if name in pattern.missing
        ]:
            counted = ~pattern.excluded.get(node, torch.zeros_like(masks[0]))
            copies = counted.double() * (1 if data.counts is None else data.counts)
            shares[node] = float(copies @ 0.5 ** torch.stack(masks).sum(0).double() / copies.sum())
    return shares


def row_order(schema: Schema, data: Observations, *tie_breakers: Tensor) -> Tensor:
    """Return an order of the rows that depends only on their contents, so that random draws pair with them alike."""
    columns = _stable_columns(schema, data.values)
    # Continuous columns come first: they have few ties, and renaming a label leaves them alone.
    nodes = sorted(columns, key=lambda node: (bool((d := schema.columns[node].domain).levels), d.discrete))
    study = [*data.excluded.values(), *(sizes for sizes in (data.counts, data.weight) if sizes is not None)]
    return canonical_order([*map(columns.__getitem__, nodes), *study, *tie_breakers])


def _is_like(column: Column, values: Tensor) -> bool:
    """Whether values have the fitted column's shares of levels, or its range, which is all that format 1 records."""
    seen = values[~values.isnan()].cpu().numpy()
    if not len(seen) or isinstance(column, DequantizedColumn):
        return bool(len(seen))
    found = [np.mean(seen == level) for level in column.domain.levels] if column.shares else [seen.min(), seen.max()]
    return np.allclose(found, column.shares or column.span, rtol=1e-5, atol=0)


def _stable_columns(schema: Schema, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """List the columns by name, without any noise that their encoding added."""
    return {
        node: values[node].floor() if isinstance(schema.columns[node], DequantizedColumn) else values[node]
        for node in sorted(schema.columns)
    }
