"""The number to average for an outcome of any kind."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from pyro_causalnf.tables import TableModel
from pyro_causalnf.tables.columns import Column, DequantizedColumn, LabelledColumn, NumericColumn

__all__ = ["Outcome", "levels_of"]


def levels_of(column: Column) -> list[Any]:
    """List a column's levels as the table writes them."""
    return column.readable(np.array(column.domain.levels)).tolist()


@dataclass(frozen=True)
class Outcome:
    """A `Measure`: the outcome itself, or whether it is at the encoded level `event`.

    Attributes:
        name: The mean, as a print-out names it.
        bounds: Where the mean must lie.
        step: By how much one event changes a row's measure, or 0 if it is continuous.
    """

    name: str
    bounds: tuple[float, float]
    step: float
    event: float | None = None

    @classmethod
    def read(cls, model: TableModel, label: Hashable, event: Any = None) -> "Outcome":
        """Read the arguments `outcome` and `event` of `effect`."""
        column = model.schema.columns[model.schema.node(label)]
        domain, levels = column.domain, column.domain.levels
        if isinstance(column, DequantizedColumn):
            raise ValueError(f"Effects need the exact likelihood of {label!r}. Fit again with dequantize=False.")
        if event is not None:
            if not domain.discrete:
                raise ValueError(f"{label!r} is continuous, so event={event!r} has no probability. Leave event out.")
            if (code := float(column.encode(pd.Series([event]))[0])) not in levels and levels:
                raise ValueError(f"The data never held {label} = {event!r}. Valid choices: {column.describe()}.")
            return cls(f"P({label} = {event!r})", (0.0, 1.0), 1.0, code)
        if isinstance(column, LabelledColumn) and len(levels) == 2:
            return cls.read(model, label, column.labels[1])
        if isinstance(column, LabelledColumn) or domain.kind == "categorical":
            raise ValueError(
                f"{label!r} has levels ({column.describe()}) and no mean. Name one with event= for its probability."
            )
        if isinstance(column, NumericColumn) and column.wild:
            raise ValueError(column.wild_message("The mean depends on whether that value is real."))
        bounds = (levels[0], levels[-1]) if levels else (domain.lower, domain.upper)
        if not (mechanism := model.mechanism(model.schema.node(label))).support_is_inferred and (
            mechanism.domain != domain or not levels
        ):
            bounds = (-math.inf, math.inf)  # A hand-written mechanism need not keep to its column's values.
        return cls(f"mean of {label}", bounds, min(np.diff(levels), default=float(domain.kind == "integer")))

    @property
    def is_probability(self) -> bool:
        return self.bounds[0] >= 0 and self.bounds[1] <= 1

    @property
    def difference_bounds(self) -> tuple[float, float]:
        width = self.bounds[1] - self.bounds[0]
        return -width, width

    def __call__(self, value: Tensor) -> Tensor:
        return (value if self.event is None else (value == self.event).double())[None]
