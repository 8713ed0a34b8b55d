"""From arrays of estimates to labelled results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_scalar
from torch import Tensor

from pyro_causalnf.estimators.effects.query import Query
from pyro_causalnf.estimators.effects.result import Effect
from pyro_causalnf.tables import Do

__all__ = ["Report", "comparison"]


def comparison(do: Do, versus: Do | None) -> str:
    """Name two scenarios, as in "t = 1 versus t = 0"."""
    return " versus ".join(
        ", ".join(f"{node} = {given if is_scalar(given) else 'as given'}" for node, given in scenario.items())
        if scenario
        else "no intervention"
        for scenario in (do, versus)
    )


@dataclass(frozen=True)
class Report:
    """Labels the answers to one query.

    Attributes:
        robust: Whether they are doubly robust.
        dof: Each group's degrees of freedom.
    """

    query: Query
    robust: bool
    dof: Tensor
    level: float

    def effect(
        self, title: str, centre: Tensor, deviations: Tensor, axes: Sequence[pd.Index] = (), **options: Any
    ) -> Effect:
        """Label estimates whose last axis is the groups. `axes` label the axes before it."""
        labels = self.query.population.labels
        index = _product([*axes, *([] if labels is None else [labels])])
        flat = centre.flatten(), deviations.flatten(1), self.dof.expand(centre.shape).flatten()
        values, moves, dof = (tensor.cpu().numpy() for tensor in flat)
        title = title[0].upper() + title[1:]
        return Effect(title, self.basis(), self.level, index, values, moves, dof, **options)

    def basis(self) -> str:
        rows = len(self.query.population.chosen())
        method = "doubly robust" if self.robust else "from the model alone"
        return f"{rows:,} row{'s' * (rows != 1)}; {method}" + ", given each row's outcome" * self.query.is_abducted


def _product(axes: Sequence[pd.Index]) -> pd.Index | None:
    if len(axes) < 2:
        return axes[0] if axes else None
    places = np.indices([len(axis) for axis in axes]).reshape(len(axes), -1)
    return pd.MultiIndex.from_arrays(
        [axis.get_level_values(k).take(at) for axis, at in zip(axes, places, strict=True) for k in range(axis.nlevels)]
    )
