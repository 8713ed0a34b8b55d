"""From arrays of estimates to labelled results."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from pandas.api.types import is_list_like
from torch import Tensor
from torch.distributions import Distribution

from pyro_causalnf.estimators.effects.query import Query
from pyro_causalnf.estimators.effects.result import Effect
from pyro_causalnf.tables import Do

__all__ = ["Report", "comparison"]


def comparison(query: Query, do: Do, versus: Do | None) -> str:
    """Name two scenarios, as in "t = 1 versus t = 0"."""
    schema, (factual, worlds) = query.model.schema, query.examples
    names = (
        ", ".join(
            _setting(label, given, factual[schema.node(label)], world[schema.node(label)])
            for label, given in (scenario or {}).items()
        )
        for scenario, world in zip((do, versus), worlds, strict=True)
    )
    return " versus ".join(name or "no intervention" for name in names)


def _setting(label: Hashable, given: Any, before: Tensor, after: Tensor) -> str:
    if isinstance(given, Mapping | Distribution):
        return f"{label} ~ {given}"
    if not callable(given):
        return f"{label} = {'a value per row' if is_list_like(given) and getattr(given, 'ndim', 1) else given}"
    # A function is known only by what it does to the rows.
    shift, factor = (after - before).median(), (after / before).nanmedian()
    if len(before.unique()) > 2 and torch.allclose(after, before + shift):
        return f"{label} {'-' if shift < 0 else '+'} {shift.abs():g}"
    if len(before.unique()) > 2 and torch.allclose(after, before * factor):
        return f"{label} * {factor:g}"
    name = getattr(given, "__name__", "")
    return f"{label} = {name if name.isidentifier() else 'f'}({label})"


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
        population = self.query.population
        rows = round(float(population.copies[population.chosen()].sum()))
        if self.robust:
            caveat = "; widened in case the rows were picked by their outcome (see selected_on_outcome=)"
            method = "doubly robust" + caveat * (self.query.selected is None)
        else:
            method = "from the model alone" + ", given each row's outcome" * self.query.is_abducted
        return f"{rows:,} row{'s' * (rows != 1)}; {method}{self.query.remark}"


def _product(axes: Sequence[pd.Index]) -> pd.Index | None:
    if len(axes) < 2:
        return axes[0] if axes else None
    places = np.indices([len(axis) for axis in axes]).reshape(len(axes), -1)
    return pd.MultiIndex.from_arrays(
        [axis.get_level_values(k).take(at) for axis, at in zip(axes, places, strict=True) for k in range(axis.nlevels)]
    )
