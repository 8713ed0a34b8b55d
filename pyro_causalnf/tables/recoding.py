"""Move a mechanism between models whose tables give their labels different codes."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from pyro_causalnf.learning.learner import Learner, NodeTask, Reduce
from pyro_causalnf.mechanisms import Domain, Mechanism, Values
from pyro_causalnf.mechanisms.domain import nearest_codes
from pyro_causalnf.mechanisms.memo import constant
from pyro_causalnf.mechanisms.scalar.levels import over_levels
from pyro_causalnf.observations import Batches, Rows
from pyro_causalnf.saving import saved_as
from pyro_causalnf.tables.columns import Column

__all__ = ["Recoded", "column_for", "recoded", "remember_columns"]

Codes: TypeAlias = tuple[tuple[float, ...], tuple[float, ...]]
"""A node's increasing values in the model, and what a mechanism from another model calls each."""


def remember_columns(mechanism: Mechanism, node: str, columns: Mapping[str, Column]) -> tuple[Column, ...]:
    """Return the columns of the node and its parents in the first model that held a mechanism, which may be this."""
    return vars(mechanism).setdefault("_columns", tuple(columns[name] for name in (node, *mechanism.parents)))


def column_for(mechanism: Mechanism, node: str, columns: Mapping[str, Column]) -> Column:
    """Return the column that holds a mechanism's values. It is the node's own if that has the same levels."""
    own, column = remember_columns(mechanism, node, columns)[0], columns[node]
    if not any(side.choices or side.is_coded for side in (own, column)):
        return column if mechanism.domain.levels else replace(column, domain=mechanism.domain)
    if own is column or (own.domain.levels and column.domain.levels and set(own.choices) == set(column.choices)):
        return column
    return replace(own, label=column.label)


def recoded(mechanism: Mechanism, node: str, columns: Mapping[str, Column]) -> Mechanism:
    """Wrap a mechanism so that it reads and gives the codes of `columns`, if they differ from its own."""
    if isinstance(mechanism, Recoded) and "_columns" in vars(mechanism.inner):
        mechanism = mechanism.inner  # it may know levels that its last model lacked
    own, *inputs = remember_columns(mechanism, node, columns)
    parents = []
    for parent, known in zip(mechanism.parents, inputs, strict=True):
        # An equation holds for any number, but a fit only for the levels that it saw.
        is_free = mechanism.learner is None and not known.is_coded and not columns[parent].is_coded
        try:
            parents.append(None if is_free else _codes(columns[parent], known))
        except ValueError as error:
            raise ValueError(
                f"The mechanism of {node!r} was made for other values of {parent!r}. Fit both models to the same "
                f"levels, with the same kinds= and dequantize=. {error}"
            ) from None
    outputs = _codes(columns[node], own) if own.domain.levels else None
    if outputs is None and not any(parents):
        return mechanism
    wrapped = Recoded(mechanism, mechanism.domain if outputs is None else columns[node].domain, parents, outputs)
    remember_columns(wrapped, node, columns)
    return wrapped


def _codes(column: Column, known: Column) -> Codes | None:
    """Translate a column's values into those of `known`. None means that they are the same."""
    if column is known:
        return None
    if not column.choices:
        if known.choices or known.is_coded != column.is_coded:
            raise ValueError(f"It is {column.kind} here, and was {known.kind}: {known.describe()}.")
        return None
    cells, known = np.fromiter(column.choices, object), replace(known, domain=replace(known.domain, is_open=False))
    if known.kind == "constant":
        known.encode(cells)  # refuses the other values, which a setting may take
    here, there = (tuple(side.encode_setting(cells).tolist()) for side in (column, known))
    return None if here == there else (here, there)


def _translated(value: Tensor, codes: Codes | None) -> Tensor:
    if codes is None:
        return value
    here, there = (constant(side, torch.float64, value.device) for side in codes)
    return there[nearest_codes(value.double(), here)]


@saved_as("Recoded")
class Recoded(Mechanism):
    """A mechanism from another model, with its parents' codes and its own translated.

    Args:
        inner: The mechanism.
        domain: The node's values in this model.
        inputs: The translation of each parent, or None.
        outputs: The translation of the node, or None.
    """

    saved_attributes = ()

    def __init__(self, inner: Mechanism, domain: Domain, inputs: Sequence[Codes | None], outputs: Codes | None) -> None:
        super().__init__(inner.parents, domain)
        self.inner = inner
        self.inputs = tuple(inputs)
        self.outputs = outputs
        self.history = inner.history
        self.learner = inner.learner and _RecodingLearner(inner.learner)
        vars(self).update(is_pure=inner.is_pure, support_is_inferred=inner.support_is_inferred)

    def forward(self, values: Values) -> TorchDistribution:
        distribution = self.inner(self._inner_values(values))
        if self.outputs is None:
            return distribution
        like = distribution.enumerate_support(expand=False)
        codes = constant(self.outputs[1], torch.float64, like.device).view(-1, *like.shape[1:])
        return over_levels(distribution.log_prob(codes).movedim(0, -1), self.domain, distribution.batch_shape)

    def describe(self) -> str:
        return self.inner.describe()

    def inner_batches(self, batches: Batches) -> list[Rows]:
        """Translate rows into the codes of `inner`."""
        return [
            replace(rows, parents=self._inner_values(rows.parents), value=_translated(rows.value, self.outputs))
            for rows in batches()
        ]

    def _inner_values(self, values: Values) -> Values:
        return {name: _translated(values[name], codes) for name, codes in zip(self.parents, self.inputs, strict=True)}


@dataclass(frozen=True)
class _RecodingLearner(Learner):
    """Refits the mechanism inside a `Recoded`. A fit from scratch needs no translation."""

    inner: Learner

    def fit(
        self, tasks: Sequence[NodeTask], device: torch.device, progress: bool = False
    ) -> Generator[tuple[str, Mechanism], None, None]:
        return self.inner.fit(tasks, device, progress)

    def refit(
        self, mechanisms: Mapping[str, Any], batches: Mapping[str, Batches], reduce: Reduce | None = None
    ) -> None:
        translated = {node: partial(mechanism.inner_batches, batches[node]) for node, mechanism in mechanisms.items()}
        self.inner.refit({node: mechanism.inner for node, mechanism in mechanisms.items()}, translated, reduce)
