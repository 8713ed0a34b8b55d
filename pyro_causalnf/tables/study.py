"""How a table's rows came about: their weights, and the cells that experiments set."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_causalnf.errors import unknown
from pyro_causalnf.observations import Observations
from pyro_causalnf.observations.table import effective_weights
from pyro_causalnf.tables.columns import is_whole, to_numbers
from pyro_causalnf.tables.rowwise import per_row

__all__ = ["Setup", "Study", "is_label"]


def is_label(given: object) -> bool:
    """Whether an argument names a column, rather than holding an entry per row."""
    return isinstance(given, str | int)


@dataclass(frozen=True)
class Setup:
    """What a model was fitted with, apart from its graph and its columns.

    Attributes:
        seed: The fit's seed.
        rows: How many rows it read.
        weights: The name of the column of weights, True if they were passed as values, None if there were none.
        intervened: Likewise for the record of experiments.
    """

    seed: int = 0
    rows: int = 0
    weights: str | int | None = None
    intervened: str | int | None = None

    @classmethod
    def of(cls, seed: int, rows: int, weights: Any, intervened: Any) -> "Setup":
        """Record the arguments of `fit`, without their entries per row."""
        return cls(
            seed, rows, *(given if given is None or is_label(given) else True for given in (weights, intervened))
        )


@dataclass(frozen=True)
class Study:
    """The weight of each row, and for each node the rows in which an experiment set it."""

    weight: np.ndarray | None
    intervened: Mapping[str, np.ndarray]

    @classmethod
    def read(cls, frame: pd.DataFrame, nodes: Collection[str], weights: Any, intervened: Any) -> "Study":
        """Read the arguments of `fit` of the same names."""
        return cls(
            None if weights is None else _weights(_entries(frame, weights, "weights")),
            {} if intervened is None else _experiments(frame, nodes, intervened),
        )

    def __getitem__(self, rows: np.ndarray) -> "Study":
        weight = None if self.weight is None else self.weight[rows]
        return Study(weight, {node: mask[rows] for node, mask in self.intervened.items()})

    def dataset(self, values: Mapping[str, Tensor], weight_scale: float | None = None) -> Observations:
        """Attach the study to encoded rows. Weights are multiplied by `weight_scale`, by default a fitting one."""
        device = next(iter(values.values())).device
        excluded = {node: torch.tensor(mask, device=device) for node, mask in self.intervened.items()}
        for node, mask in excluded.items():
            if values[node][mask].isnan().any():
                raise ValueError(
                    f"Column {node!r} is missing in a row where it was set. Fill in the value it was given."
                )
        if self.weight is None:
            return Observations(values, None, excluded)
        weight = torch.tensor(self.weight, device=device)
        if weight_scale is not None:
            return Observations(values, weight * weight_scale, excluded)
        return Observations(values, weight if _are_counts(values, self.weight) else effective_weights(weight), excluded)


def _are_counts(values: Mapping[str, Tensor], weight: np.ndarray) -> bool:
    """Whether this is a frequency table: whole weights on distinct combinations of a few levels."""
    if not is_whole(weight) or any(len(column.unique()) > max(2, len(weight) // 2) for column in values.values()):
        return False
    return len(torch.stack(list(values.values()), 1).unique(dim=0)) == len(weight)


def _entries(frame: pd.DataFrame, given: Any, what: str) -> pd.Series:
    if not is_label(given):
        return per_row(given, frame.index, what)
    if given not in frame.columns:
        raise KeyError(f"In {what}: {unknown('column', given, frame.columns)}")
    return per_row(frame[given], frame.index, what)


def _weights(entries: pd.Series) -> np.ndarray:
    weight = to_numbers(entries, "weights")
    if (bad := ~(weight >= 0)).any():
        raise ValueError(f"The weights must be numbers of at least 0, but one is {weight[bad][0]}.")
    return weight


def _experiments(frame: pd.DataFrame, nodes: Collection[str], intervened: Any) -> dict[str, np.ndarray]:
    masks: dict[Hashable, np.ndarray] = {}
    if isinstance(intervened, Mapping | pd.DataFrame):
        for label, given in intervened.items():
            entries = _entries(frame, given, f"intervened[{label!r}]")
            if not entries.isin([True, False]).all():
                raise ValueError(f"intervened[{label!r}] must be True or False in every row.")
            masks[label] = entries.to_numpy(dtype=bool)
    else:
        positions, names = pd.factorize(_entries(frame, intervened, "intervened"))
        masks = {name: positions == at for at, name in enumerate(names) if name != ""}
    if strays := [label for label in masks if str(label) not in nodes]:
        raise KeyError(f"In intervened: {unknown('node', strays[0], nodes)} Use None for a row where nothing was set.")
    return {str(label): mask for label, mask in masks.items()}
