"""How a table's rows came about: their weights and counts, and the cells that experiments set."""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyro_causalnf.errors import unknown
from pyro_causalnf.observations import Observations
from pyro_causalnf.seeding import generator
from pyro_causalnf.tables.columns import is_whole, to_numbers
from pyro_causalnf.tables.rowwise import per_row

__all__ = ["Study", "entries", "expanded", "is_label"]


def is_label(given: object) -> bool:
    """Whether an argument names a column, rather than holding an entry per row."""
    return isinstance(given, str | int)


@dataclass(frozen=True)
class Study:
    """Each row's sampling weight and count, and for each node the rows in which an experiment set it."""

    weight: np.ndarray | None
    intervened: Mapping[str, np.ndarray]
    counts: np.ndarray | None = None

    @classmethod
    def read(
        cls, frame: pd.DataFrame, nodes: Collection[str], weights: Any, intervened: Any, counts: Any = None
    ) -> "Study":
        """Read the arguments of `fit` of the same names."""
        weight, count = (_sizes(frame, given, what) for given, what in ((weights, "weights"), (counts, "counts")))
        if count is not None and not is_whole(count):
            raise ValueError("The counts must be whole numbers of rows. Pass sampling weights as weights= instead.")
        if weight is not None and count is not None and np.array_equal(weight, count) and len(np.unique(count)) > 1:
            raise ValueError(
                "The weights are the counts, so each row would count by their square. Leave out weights=. A model "
                "that was fitted with counts= finds that column by itself."
            )
        return cls(weight, {} if intervened is None else _experiments(frame, nodes, intervened), count)

    def __getitem__(self, rows: np.ndarray) -> "Study":
        weight, counts = (None if sizes is None else sizes[rows] for sizes in (self.weight, self.counts))
        return Study(weight, {node: mask[rows] for node, mask in self.intervened.items()}, counts)

    @property
    def counted(self) -> np.ndarray | None:
        """Mark the rows whose weight and count are above 0, or return None if all are."""
        masks = [sizes > 0 for sizes in (self.weight, self.counts) if sizes is not None]
        return None if np.all(masks) else np.all(masks, axis=0)

    def observations(self, values: Mapping[str, Tensor], weight_scale: float | None = None) -> Observations:
        """Attach the study to encoded rows.

        Weights are multiplied by `weight_scale`. By default they then add up to Kish's effective sample size.
        """
        device = next(iter(values.values())).device
        excluded = {node: torch.tensor(mask, device=device) for node, mask in self.intervened.items()}
        for node, mask in excluded.items():
            if values[node][mask].isnan().any():
                raise ValueError(
                    f"Column {node!r} is missing in a row where it was set. Fill in the value it was given."
                )
        counts = None if self.counts is None else torch.tensor(self.counts, device=device)
        if self.weight is None:
            return Observations(values, counts, excluded, counts)
        weight, copies = torch.tensor(self.weight, device=device), 1.0 if counts is None else counts
        if weight_scale is not None:
            return Observations(values, weight * weight_scale * copies, excluded, counts)
        # Rounding removes the last trace of the weights' own scale.
        weight = (weight / weight.max().clamp(min=1e-300)).float().double()
        return Observations(values, weight * copies * _kish_scale(weight, copies), excluded, counts)


def entries(frame: pd.DataFrame, given: Any, what: str) -> pd.Series:
    """Read an argument that names a column or holds an entry per row."""
    if is_label(given) and given not in frame.columns:
        raise KeyError(f"In {what}: {unknown('column', given, frame.columns)}")
    return per_row(frame[given] if is_label(given) else given, frame.index, what)


def expanded(data: Observations, most: int) -> tuple[Tensor, Observations]:
    """Repeat each row of a frequency table by its count, or take a random sample of about `most` such rows.

    Returns:
        Each new row's place in `data`, and the new rows. A table without counts is returned whole.
    """
    rows = torch.arange(len(data), device=data.device)
    if data.counts is None or data.weight is None:
        return rows, data
    share = torch.full_like(data.counts, most / max(float(data.counts.sum()), most))
    rows = rows.repeat_interleave(torch.binomial(data.counts.round(), share, generator(data.device)).long())
    weight = None if torch.equal(data.weight, data.counts) else data.weight / data.counts.clamp(min=1)
    return rows, replace(data, weight=weight, counts=None)[rows]


def _kish_scale(weight: Tensor, copies: Tensor | float) -> Tensor:
    # Sums of sorted terms do not depend on the order of the rows.
    first, second = ((copies * weight**power).sort().values.sum() for power in (1, 2))
    return first / second.clamp(min=1e-300)


def _sizes(frame: pd.DataFrame, given: Any, what: str) -> np.ndarray | None:
    if given is None:
        return None
    sizes = to_numbers(entries(frame, given, what), what)
    if (bad := ~(sizes >= 0)).any():
        raise ValueError(f"The {what} must be numbers of at least 0, but one is {sizes[bad][0]}.")
    return sizes


def _experiments(frame: pd.DataFrame, nodes: Collection[str], intervened: Any) -> dict[str, np.ndarray]:
    masks: dict[Hashable, np.ndarray] = {}
    if isinstance(intervened, Mapping | pd.DataFrame):
        for label, given in intervened.items():
            flags = entries(frame, given, f"intervened[{label!r}]")
            if not flags.isin([True, False]).all():
                raise ValueError(f"intervened[{label!r}] must be True or False in every row.")
            masks[label] = flags.to_numpy(dtype=bool)
    else:
        positions, names = pd.factorize(entries(frame, intervened, "intervened"))
        masks = {name: positions == at for at, name in enumerate(names) if name != ""}
    if strays := [label for label in masks if str(label) not in nodes]:
        raise KeyError(f"In intervened: {unknown('node', strays[0], nodes)} Use None for a row where nothing was set.")
    return {str(label): masks[label] for label in sorted(masks, key=str)}
