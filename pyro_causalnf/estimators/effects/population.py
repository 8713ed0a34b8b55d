"""The rows that an effect is averaged over."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from pyro_causalnf.errors import warn
from pyro_causalnf.observations import Observations
from pyro_causalnf.seeding import uniform
from pyro_causalnf.tables import Table, TableModel
from pyro_causalnf.tables.frames import to_pandas
from pyro_causalnf.tables.setup import row_order
from pyro_causalnf.tables.study import entries, expanded

__all__ = ["Population"]

MAX_GROUPS = 200
_MAX_PIECES = 50_000


@dataclass(frozen=True)
class Population:
    """A table's rows, sorted into the groups to average over.

    Attributes:
        data: All rows, also those outside every group, which still inform the correction. Their order depends only
            on their contents.
        position: Each row's place in the table.
        group: Each row's group, or -1.
        labels: The groups' names, or None for one unnamed group.
        is_fitted: Whether these are the rows that the model was fitted to.
        is_documented: Whether the rows come with the weights and the record of experiments that the fit had.
    """

    data: Observations
    position: Tensor
    group: Tensor
    labels: pd.Index | None
    is_fitted: bool
    is_documented: bool

    @classmethod
    def read(
        cls,
        model: TableModel,
        table: Table,
        among: Any = None,
        by: Any = None,
        weights: Any = None,
        counts: Any = None,
        per_row: bool = False,
    ) -> "Population":
        """Read the arguments of `effect` of the same names."""
        frame = to_pandas(table)
        if not len(frame):
            raise ValueError("The table is empty: it has no rows to average over.")
        data = model.dataset(frame, weights, counts=counts)
        counted = np.ones(len(frame), dtype=bool) if data.weight is None else (data.weight > 0).cpu().numpy()
        chosen = counted if among is None else counted & _mask(frame, among)
        if not chosen.any():
            raise ValueError("No rows are left to average over: among is False or the weight is 0 in all of them.")
        group, labels = (chosen - 1, None) if by is None else _groups(frame, by, chosen)
        is_fitted = model.setup.is_fitted_table(model.schema, data)
        if lacks_weights := model.setup.weights is not None and data.weight is data.counts:
            if is_fitted:
                raise ValueError(
                    "These are the rows that the model was fitted to, with weights. Pass weights= here too."
                )
            warn("The model was fitted with weights, but these rows count equally. Pass weights= to weight them.")
        is_documented = not lacks_weights and (model.setup.intervened is None or bool(data.excluded))
        groups = torch.from_numpy(group).to(data.device)
        order = row_order(model.schema, data, groups)
        population = cls(data[order], order, groups[order], labels, is_fitted, is_documented)
        return population if per_row else population._split()

    def _split(self) -> "Population":
        """Split each counted row that has a missing cell, so that one draw of the cell does not stand for them all."""
        data = self.data
        if data.counts is None or not (missing := data.missing()):
            return self
        counts = data.counts * torch.stack(list(missing.values())).any(0)
        pieces = (counts * (_MAX_PIECES / counts.sum()).clamp(max=1)).nan_to_num().ceil().clamp(min=1)
        rows = torch.arange(len(self), device=data.device).repeat_interleave(pieces.long())
        return replace(self, data=replace(data, weight=self.weight / pieces, counts=data.counts / pieces))[rows]

    def __len__(self) -> int:
        return len(self.group)

    def __getitem__(self, rows: slice | Tensor) -> "Population":
        return replace(self, data=self.data[rows], position=self.position[rows], group=self.group[rows])

    @property
    def num_groups(self) -> int:
        return 1 if self.labels is None else len(self.labels)

    @property
    def weight(self) -> Tensor:
        return torch.ones_like(self.group, dtype=torch.float64) if self.data.weight is None else self.data.weight

    @property
    def copies(self) -> Tensor:
        """How many independent rows each row stands for."""
        return torch.ones_like(self.weight) if self.data.counts is None else self.data.counts.clamp(min=1)

    def chosen(self, most: int | None = None) -> Tensor:
        """Return the positions of the rows that are in a group, thinned evenly to at most `most`."""
        rows = (self.group >= 0).nonzero()[:, 0]
        return rows if most is None else rows[:: math.ceil(len(rows) / most)]

    def thinned(self, most: int) -> tuple[Tensor, "Population"]:
        """Draw about `most` rows of each group and of the rest. Returns their positions, and them weighted up."""
        slot = self.group + 1
        chance = (most / slot.bincount()[slot]).clamp(max=1)
        rows = (uniform([len(self)], self.weight) < chance).nonzero()[:, 0]
        return rows, replace(self, data=replace(self.data, weight=self.weight / chance))[rows]

    def expanded(self, most: int) -> "Population":
        """Give each counted row of a frequency table a row of its own, or only a random `most` of them."""
        rows, data = expanded(self.data, most)
        return replace(self, data=data, position=self.position[rows], group=self.group[rows])

    def varies(self, node: str) -> Tensor:
        """Whether each group has rows at several values of a node."""
        value, blank = self.data.values[node], self.weight.new_zeros(self.num_groups + 1)
        low, high = (
            blank.scatter_reduce(0, self.group + 1, value, end, include_self=False) for end in ("amin", "amax")
        )
        return (low < high)[1:]

    def whole(self) -> "Population":
        """Return all rows as one group."""
        return replace(self, group=torch.zeros_like(self.group), labels=None)

    def members(self) -> Tensor:
        """Return a (groups, rows) matrix of ones and zeros."""
        return one_hot(self.group + 1, self.num_groups + 1).T[1:].double()

    def totals(self) -> Tensor:
        """Return each group's weight."""
        return (self.group + 1).bincount(self.weight, self.num_groups + 1)[1:]


def _mask(frame: pd.DataFrame, among: Any) -> np.ndarray:
    flags = entries(frame, among(frame) if callable(among) else among, "among")
    if not (valid := flags.isin([True, False])).all():
        raise ValueError(f"among must be True or False in every row, but it holds {flags[~valid].tolist()[0]!r}.")
    return flags.to_numpy(dtype=bool)


def _groups(frame: pd.DataFrame, by: Any, chosen: np.ndarray) -> tuple[np.ndarray, pd.Index]:
    is_several = isinstance(by, list) and 0 < len(by) != len(frame)
    columns = [entries(frame, given, "by")[chosen].reset_index(drop=True) for given in (by if is_several else [by])]
    keys = [column.rename("group") if column.name is None else column for column in columns]
    grouped = keys[0].groupby(keys, observed=True, dropna=False)
    if grouped.ngroups > MAX_GROUPS:
        raise ValueError(
            f"by makes {grouped.ngroups} groups, and the limit is {MAX_GROUPS}. Use pd.qcut, or per_row=True."
        )
    group = np.full(len(frame), -1)
    group[chosen] = grouped.ngroup()
    return group, grouped.size().index
